#include "cpu/targets.h"

#include "cpu/sort_ids.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/update_rows.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// Each distinct id's gradient, in the wide type.
template <class T>
class Sums {
 public:
  using A = Wide<T>;

  Sums(const Device& device, const SparseRows& rows, const void* factors = nullptr,
       int64_t entries = 1)
      : ids(SortIds(device, rows.ids, rows.count, rows.table_rows)),
        width(rows.width),
        cost(2 * width + 16),
        values_(static_cast<const T*>(rows.values)),
        factors_(static_cast<const A*>(factors)),
        entries_(entries),
        stride_(ids.runs > 0 ? width + 16 : 0),  // No two workers share a cache line.
        buffers_(device.scratch.Take<A>(device.WorkersFor(ids.runs, cost) * stride_)),
        ahead_(RowsAhead(width * sizeof(T))) {}

  // Valid until the same worker's next call.
  const A* Of(int64_t run, int worker) const {
    const int64_t first = ids.starts[run], last = ids.starts[run + 1];
    A* sum = buffers_ + worker * stride_;
    if (factors_ != nullptr) return Products(first, last, sum);
    const T* row = Read(first);
    if constexpr (std::is_same_v<T, A>) {
      if (last == first + 1) return row;
    }
    Scale(row, 1, width, sum);
    for (int64_t i = first + 1; i < last; ++i) AddScaled(Read(i), 1, width, sum);
    return sum;
  }

  const SortedIds ids;
  const int64_t width, cost;

 private:
  const T* Read(int64_t entry) const {
    if (entry + ahead_ < ids.starts[ids.runs]) {
      PrefetchRow(values_ + ids.entries[entry + ahead_].position * width, width);
    }
    return values_ + ids.entries[entry].position * width;
  }

  const A* Products(int64_t first, int64_t last, A* sum) const {
    bool empty = true;
    for (int64_t entry = first; entry < last; ++entry) {
      if (entry + ahead_ < ids.starts[ids.runs]) {
        const int64_t next = ids.entries[entry + ahead_].position;
        __builtin_prefetch(factors_ + next);
        PrefetchRow(values_ + next / entries_ * width, width);
      }
      const int64_t position = ids.entries[entry].position;
      if (factors_[position] == 0) continue;
      const T* row = values_ + position / entries_ * width;
      empty ? Scale(row, factors_[position], width, sum)
            : AddScaled(row, factors_[position], width, sum);
      empty = false;
    }
    if (empty) std::fill_n(sum, width, 0);
    return sum;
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

template <Rule kRule, class T>
void Update(const UpdateRowsArgs& args, const Sums<T>& sums, int64_t begin, int64_t end,
            int worker) {
  const auto settings = *static_cast<const StepSettings<Wide<T>>*>(args.settings);
  const int64_t width = sums.width, slot_width = kRule == Rule::kRowAdagrad ? 1 : width;
  const int64_t ahead = RowsAhead(width * sizeof(T));
  const auto slot = [&](int index, int64_t id) {
    return index < SlotsOf(kRule) ? static_cast<T*>(args.slots[index]) + id * slot_width : nullptr;
  };
  T* table = static_cast<T*>(args.table);
  for (int64_t run = begin; run < end; ++run) {
    if (run + ahead < end) {
      const int64_t next = sums.ids.Id(run + ahead);
      PrefetchRow(table + next * width, width);
      for (int i = 0; i < SlotsOf(kRule); ++i) PrefetchRow(slot(i, next), slot_width);
    }
    const int64_t id = sums.ids.Id(run);
    StepRow<kRule>(settings, sums.Of(run, worker), width, table + id * width, slot(0, id),
                   slot(1, id), slot(2, id));
  }
}

void UpdateOuterRows(const Device& device, const UpdateOuterRowsArgs& outer) {
  const UpdateRowsArgs& args = outer.update;
  if (args.gradient.width == 0) return;
  VisitFloat(args.gradient.type, [&](auto t) HWY_ATTR {
    const Sums<decltype(t)> sums(device, args.gradient, outer.factors, outer.entries);
    VisitRule(args.rule, [&](auto rule) HWY_ATTR {
      device.For(sums.ids.runs, sums.cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
        Update<decltype(rule)::value>(args, sums, begin, end, worker);
      });
    });
  });
}

void UpdateRows(const Device& device, const UpdateRowsArgs& args) {
  UpdateOuterRows(device, {args, nullptr, 1});
}

void SumRows(const Device& device, const SumRowsArgs& args) {
  VisitFloat(args.gradient.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    const Sums<T> sums(device, args.gradient);
    const int64_t runs = sums.ids.runs, count = args.gradient.count;
    T* out = static_cast<T*>(args.sums);
    device.For(runs, sums.cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      for (int64_t run = begin; run < end; ++run) {
        args.ids[run] = sums.ids.Id(run);
        Scale(sums.Of(run, worker), 1, sums.width, out + run * sums.width);
      }
    });
    std::fill(args.ids + runs, args.ids + count, -1);
    Zero(device, out + runs * sums.width, (count - runs) * sums.width * sizeof(T));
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
