#include "cpu/targets.h"

#include "cpu/sort_ids.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/update_rows.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// The rows of a sparse gradient, and their sums by id, in the wide type.
template <class T>
class Gradient {
 public:
  using A = Wide<T>;

  Gradient(const Device& device, const SparseRows& rows, const void* factors = nullptr,
           int64_t entries = 1)
      : width(rows.width),
        cost(2 * width + 16),
        values_(static_cast<const T*>(rows.values)),
        factors_(static_cast<const A*>(factors)),
        entries_(entries),
        stride_(rows.count > 0 ? width + 16 : 0),  // No two workers share a cache line.
        buffers_(device.scratch.Take<A>(device.WorkersFor(rows.count, cost) * stride_)),
        ahead_(RowsAtOnce(width * sizeof(T))) {}

  // Both results are valid until the same worker's next call.
  HWY_INLINE const A* At(int64_t position, int worker) const {
    if constexpr (std::is_same_v<T, A>) {
      if (factors_ == nullptr) return Row(position);
    }
    return Written(position, buffers_ + worker * stride_);
  }

  const A* SumOf(const SortedIds& ids, int64_t run, int worker) const {
    const int64_t first = ids.starts[run], last = ids.starts[run + 1];
    A* sum = buffers_ + worker * stride_;
    if (width == 1) {  // A bias. Masked vector moves would cost more than the arithmetic.
      A total = 0;
      for (int64_t entry = first; entry < last; ++entry) {
        const int64_t position = ids.entries[entry].position;
        total += Factor(position) != 0 ? Factor(position) * Widen(*Row(position)) : 0;
      }
      return &(*sum = total);
    }
    for (int64_t entry = first; entry < last; ++entry) {
      if (entry + ahead_ < ids.starts[ids.runs]) {
        PrefetchRow(Row(ids.entries[entry + ahead_].position), width);
      }
      const int64_t position = ids.entries[entry].position;
      if (last == first + 1) return At(position, worker);
      if (entry == first) {
        Written(position, sum);
      } else if (Factor(position) != 0) {
        AddScaled(Row(position), Factor(position), width, sum);
      }
    }
    return sum;
  }

  const int64_t width, cost;

 private:
  const T* Row(int64_t position) const {
    return values_ + (factors_ == nullptr ? position : position / entries_) * width;
  }
  A Factor(int64_t position) const { return factors_ == nullptr ? 1 : factors_[position]; }

  HWY_INLINE A* Written(int64_t position, A* to) const {
    if (Factor(position) == 0) {
      std::fill_n(to, width, 0);
    } else {
      Scale(Row(position), Factor(position), width, to);
    }
    return to;
  }

  const T* values_;
  const A* factors_;
  const int64_t entries_;
  const int64_t stride_;
  A* buffers_;
  const int64_t ahead_;
};

// A plain loop over the formula that the GPU shares, which the compiler vectorises.
template <Rule kRule, class T, class A>
HWY_INLINE void StepRow(const StepSettings<A> settings, const A* HWY_RESTRICT gradient,
                        int64_t width, T* HWY_RESTRICT weights, T* HWY_RESTRICT first,
                        T* HWY_RESTRICT second, T* HWY_RESTRICT third) {
  constexpr int kSlots = kRule == Rule::kRowAdagrad ? 0 : SlotsOf(kRule);
  A shared = 0;
  if constexpr (kRule == Rule::kRowAdagrad) {
    shared = Widen(*first) + Dot(gradient, gradient, width) / static_cast<A>(width);
    *first = Narrow<T>(shared);
  }
  for (int64_t i = 0; i < width; ++i) {
    A weight = Widen(weights[i]);
    A slots[kMaxSlots] = {kSlots > 0 ? Widen(first[i]) : shared, kSlots > 1 ? Widen(second[i]) : 0,
                          kSlots > 2 ? Widen(third[i]) : 0};
    Step<kRule>(settings, gradient[i], weight, slots);
    weights[i] = Narrow<T>(weight);
    if constexpr (kSlots > 0) first[i] = Narrow<T>(slots[0]);
    if constexpr (kSlots > 1) second[i] = Narrow<T>(slots[1]);
    if constexpr (kSlots > 2) third[i] = Narrow<T>(slots[2]);
  }
}

// Steps the rows id_of(i) by gradient_of(i), for the i in [begin, end) that are wanted(i).
template <Rule kRule, class T, class Wanted, class IdOf, class GradientOf>
void Update(const UpdateRowsArgs& args, int64_t begin, int64_t end, Wanted wanted, IdOf id_of,
            GradientOf gradient_of) {
  const auto settings = *static_cast<const StepSettings<Wide<T>>*>(args.settings);
  const int64_t width = args.gradient.width, slot_width = kRule == Rule::kRowAdagrad ? 1 : width;
  const int64_t burst = RowsAtOnce((width + SlotsOf(kRule) * slot_width) * sizeof(T));
  const auto slot = [&](int index, int64_t id) {
    return index < SlotsOf(kRule) ? static_cast<T*>(args.slots[index]) + id * slot_width : nullptr;
  };
  T* table = static_cast<T*>(args.table);
  while (begin < end) {
    int64_t chosen[kMostRowsAtOnce], count = 0;
    for (; begin < end && count < burst; ++begin) {
      chosen[count] = begin;
      count += wanted(begin);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = id_of(chosen[i]);
      PrefetchRow(table + id * width, width);
      for (int index = 0; index < SlotsOf(kRule); ++index) PrefetchRow(slot(index, id), slot_width);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = id_of(chosen[i]);
      const auto* gradient = gradient_of(chosen[i]);
      const auto step = [&](int64_t width) HWY_ATTR {
        StepRow<kRule>(settings, gradient, width, table + id * width, slot(0, id), slot(1, id),
                       slot(2, id));
      };
      width == 1 ? step(1) : step(width);
    }
  }
}

// Lone ids go in the gradient's own order, which reads it as a stream. Only the rest are sorted.
template <Rule kRule, class T>
void UpdateAll(const Device& device, const UpdateRowsArgs& args, const Gradient<T>& gradient,
               const Repeats& repeats) {
  const int64_t* ids = args.gradient.ids;
  device.For(args.gradient.count, gradient.cost,
             [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
               Update<kRule, T>(
                   args, begin, end, [&](int64_t i) { return repeats.Lone(ids[i]); },
                   [&](int64_t i) { return ids[i]; },
                   [&](int64_t i) HWY_ATTR { return gradient.At(i, worker); });
             });
  const SortedIds& sorted = repeats.sorted;
  device.For(sorted.runs, gradient.cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    Update<kRule, T>(
        args, begin, end, [](int64_t) { return true; }, [&](int64_t run) { return sorted.Id(run); },
        [&](int64_t run) HWY_ATTR { return gradient.SumOf(sorted, run, worker); });
  });
}

void UpdateOuterRows(const Device& device, const UpdateOuterRowsArgs& outer) {
  const UpdateRowsArgs& args = outer.update;
  const SparseRows& rows = args.gradient;
  if (rows.width == 0) return;
  const Repeats repeats(device, rows.ids, rows.count, rows.table_rows);
  VisitFloat(rows.type, [&](auto t) HWY_ATTR {
    const Gradient<decltype(t)> gradient(device, rows, outer.factors, outer.entries);
    VisitRule(args.rule, [&](auto rule) HWY_ATTR {
      UpdateAll<decltype(rule)::value>(device, args, gradient, repeats);
    });
  });
}

void UpdateRows(const Device& device, const UpdateRowsArgs& args) {
  UpdateOuterRows(device, {args, nullptr, 1});
}

void SumRows(const Device& device, const SumRowsArgs& args) {
  VisitFloat(args.gradient.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    const SparseRows& rows = args.gradient;
    const SortedIds ids = SortIds(device, rows.ids, rows.count, rows.table_rows);
    const Gradient<T> gradient(device, rows);
    T* out = static_cast<T*>(args.sums);
    device.For(ids.runs, gradient.cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      for (int64_t run = begin; run < end; ++run) {
        args.ids[run] = ids.Id(run);
        Scale(gradient.SumOf(ids, run, worker), 1, rows.width, out + run * rows.width);
      }
    });
    std::fill(args.ids + ids.runs, args.ids + rows.count, -1);
    Zero(device, out + ids.runs * rows.width, (rows.count - ids.runs) * rows.width * sizeof(T));
  });
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(UpdateOuterRows)
MC_DISPATCH(UpdateRows)
MC_DISPATCH(SumRows)
}  // namespace manyclass::cpu
#endif
