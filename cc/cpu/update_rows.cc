#include "cpu/targets.h"

#include "cpu/sort_ids.h"
#include "cpu/update_product_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/update_rows.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct ScaledRow {
  const T* values;
  Wide<T> factor;
};

// The rows of a sparse gradient, and their sums by id.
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
        sums_(device.scratch.Take<A>(device.WorkersFor(rows.count, cost) * stride_)),
        zeros_(device.scratch.Take<T>(stride_)),
        ahead_(RowsAtOnce(width * sizeof(T))) {
    std::fill_n(zeros_, stride_, T{});
  }

  HWY_INLINE ScaledRow<T> At(int64_t position) const {
    if (factors_ == nullptr) return {values_ + position * width, 1};
    const A factor = factors_[position];
    return {factor == 0 ? zeros_ : values_ + position / entries_ * width, factor};
  }

  // Sums the gradient rows of one distinct id. The result is valid until the worker's next call.
  const A* SumOf(const SortedIds& ids, int64_t run, int worker) const {
    const int64_t first = ids.starts[run], last = ids.starts[run + 1];
    A* sum = sums_ + worker * stride_;
    if (width == 1) {  // A bias. Masked vector moves would cost more than the arithmetic.
      A total = 0;
      for (int64_t entry = first; entry < last; ++entry) {
        const ScaledRow<T> row = At(ids.entries[entry].position);
        total += row.factor * Widen(*row.values);
      }
      *sum = total;
      return sum;
    }
    RowSum<T, A> rows(sum, width);
    for (int64_t entry = first; entry < last; ++entry) {
      if (entry + ahead_ < ids.starts[ids.runs]) {
        PrefetchRow(At(ids.entries[entry + ahead_].position).values, width);
      }
      const ScaledRow<T> row = At(ids.entries[entry].position);
      rows.Add(row.values, row.factor);
    }
    rows.Finish();
    return sum;
  }

  const int64_t width, cost;

 private:
  const T* values_;
  const A* factors_;
  const int64_t entries_, stride_;
  A* sums_;
  T* zeros_;
  const int64_t ahead_;
};

// A plain loop over the formula that the GPU shares, which the compiler vectorises.
template <Rule kRule, bool kAtRandom, class G, class T, class Slot, class A>
HWY_INLINE void StepRow(const StepSettings<A> settings, const Rounding<kAtRandom> rounding,
                        const G* HWY_RESTRICT gradient, A factor, int64_t width,
                        T* HWY_RESTRICT weights, Slot* HWY_RESTRICT first,
                        Slot* HWY_RESTRICT second, Slot* HWY_RESTRICT third) {
  constexpr int kSlots = kRule == Rule::kRowAdagrad ? 0 : SlotsOf(kRule);
  A shared = 0;
  if constexpr (kRule == Rule::kRowAdagrad) {
    const A mean_square = Dot(gradient, gradient, width) / static_cast<A>(width);
    shared = Widen(*first) + factor * (factor * mean_square);
    *first = Narrow<Slot>(shared);
  }
  for (int64_t i = 0; i < width; ++i) {
    A weight = Widen(weights[i]);
    A slots[kMaxSlots] = {kSlots > 0 ? Widen(first[i]) : shared, kSlots > 1 ? Widen(second[i]) : 0,
                          kSlots > 2 ? Widen(third[i]) : 0};
    Step<kRule>(settings, factor * Widen(gradient[i]), weight, slots);
    weights[i] = rounding.template Round<T>(weight, i, 0);
    if constexpr (kSlots > 0) first[i] = rounding.template Round<Slot>(slots[0], i, 1);
    if constexpr (kSlots > 1) second[i] = rounding.template Round<Slot>(slots[1], i, 2);
    if constexpr (kSlots > 2) third[i] = rounding.template Round<Slot>(slots[2], i, 3);
  }
}

// A row of one slot, or null if the rule has no such slot.
template <Rule kRule, class Slot>
HWY_INLINE Slot* SlotRow(const UpdateRowsArgs& args, int index, int64_t id) {
  const int64_t width = SlotWidth(kRule, args.gradient.width);
  return index < SlotsOf(kRule) ? static_cast<Slot*>(args.slots[index]) + id * width : nullptr;
}

// Steps the rows id_of(i) by gradient_of(i), for the i in [begin, end) that are wanted(i).
template <Rule kRule, bool kAtRandom, class T, class Slot, class Wanted, class IdOf,
          class GradientOf>
void Update(const UpdateRowsArgs& args, int64_t begin, int64_t end, Wanted wanted, IdOf id_of,
            GradientOf gradient_of) {
  const auto settings = *static_cast<const StepSettings<Wide<T>>*>(args.settings);
  const int64_t width = args.gradient.width, slot_width = SlotWidth(kRule, width);
  const int64_t burst = RowsAtOnce(width * sizeof(T) + SlotsOf(kRule) * slot_width * sizeof(Slot));
  const auto slot = [&](int index, int64_t id)
                        HWY_ATTR { return SlotRow<kRule, Slot>(args, index, id); };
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
      const auto gradient = gradient_of(chosen[i]);
      const Rounding<kAtRandom> rounding(args, id);
      const auto step = [&](int64_t width) HWY_ATTR {
        StepRow<kRule>(settings, rounding, gradient.values, gradient.factor, width,
                       table + id * width, slot(0, id), slot(1, id), slot(2, id));
      };
      width == 1 ? step(1) : step(width);
    }
  }
}

// Ids that occur once are updated in the gradient's own order, which reads the gradient
// sequentially. Meanwhile one worker sorts the other ids.
template <Rule kRule, class Table, class Slot, class T>
void UpdateAll(const Device& device, const UpdateRowsArgs& args, const Gradient<T>& gradient,
               Repeats& repeats) {
  constexpr bool kAtRandom = !std::is_same_v<T, Table>;
  const int64_t* ids = args.gradient.ids;
  const auto step_lone = [&](int64_t begin, int64_t end, int) HWY_ATTR {
    if (begin == 0) repeats.Sort();
    const auto lone = [&](int64_t i) { return repeats.Lone(ids[i]); };
    const auto row = [&](int64_t i) HWY_ATTR { return gradient.At(i); };
    Update<kRule, kAtRandom, Table, Slot>(
        args, begin, end, lone, [&](int64_t i) { return ids[i]; }, row);
  };
  const SortedIds& sorted = repeats.sorted;
  const auto step_sorted = [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    const auto id = [&](int64_t run) { return sorted.Id(run); };
    const auto sum = [&](int64_t run) HWY_ATTR {
      return ScaledRow<Wide<T>>{gradient.SumOf(sorted, run, worker), 1};
    };
    Update<kRule, kAtRandom, Table, Slot>(args, begin, end, [](int64_t) { return true; }, id, sum);
  };
  device.For(args.gradient.count, gradient.cost, step_lone);
  device.For(sorted.runs, gradient.cost, step_sorted);
}

void UpdateOuterRows(const Device& device, const UpdateOuterRowsArgs& outer) {
  const UpdateRowsArgs& args = outer.update;
  const SparseRows& rows = args.gradient;
  if (rows.width == 0) return;
  Repeats repeats(device, rows.ids, rows.count, rows.table_rows);
  VisitUpdate(args, [&](auto t, auto table, auto slot, auto rule) HWY_ATTR {
    const Gradient<decltype(t)> gradient(device, rows, outer.factors, outer.entries);
    UpdateAll<decltype(rule)::value, decltype(table), decltype(slot)>(device, args, gradient,
                                                                      repeats);
  });
}

void UpdateRows(const Device& device, const UpdateRowsArgs& args) {
  UpdateOuterRows(device, {args, nullptr, 1});
}

void StepOne(const UpdateRowsArgs& args, int64_t id, const float* gradient) {
  VisitUpdate(args, [&](auto t, auto table, auto slot, auto rule) HWY_ATTR {
    if constexpr (std::is_same_v<decltype(t), float>) {
      using Table = decltype(table);
      using Slot = decltype(slot);
      constexpr Rule kRule = decltype(rule)::value;
      const int64_t width = args.gradient.width;
      StepRow<kRule>(*static_cast<const StepSettings<float>*>(args.settings),
                     Rounding<!std::is_same_v<Table, float>>(args, id), gradient, 1.f, width,
                     static_cast<Table*>(args.table) + id * width,
                     SlotRow<kRule, Slot>(args, 0, id), SlotRow<kRule, Slot>(args, 1, id),
                     SlotRow<kRule, Slot>(args, 2, id));
    }
  });
}

void SquareRows(const Device& device, const SquareRowsArgs& args) {
  const SparseRows& rows = args.gradient;
  Repeats repeats(device, rows.ids, rows.count, rows.table_rows);
  repeats.Sort();
  VisitFloat(rows.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    const Gradient<T> gradient(device, rows, args.factors, args.entries);
    auto* squares = static_cast<Wide<T>*>(args.squares);
    device.For(rows.count, gradient.cost, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      const T* measured = nullptr;  // Successive entries share their row of values.
      Wide<T> square = 0;
      for (int64_t i = begin; i < end; ++i) {
        const ScaledRow<T> row = gradient.At(i);
        if (row.values != measured) square = Dot(row.values, row.values, rows.width);
        measured = row.values;
        squares[i] = repeats.Lone(rows.ids[i]) ? row.factor * (row.factor * square) : 0;
      }
    });
    const SortedIds& ids = repeats.sorted;
    device.For(ids.runs, gradient.cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      for (int64_t run = begin; run < end; ++run) {
        const Wide<T>* sum = gradient.SumOf(ids, run, worker);
        squares[ids.entries[ids.starts[run]].position] = Dot(sum, sum, rows.width);
      }
    });
  });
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
MC_DISPATCH(SquareRows)
MC_DISPATCH(SumRows)

void StepOneRow(const UpdateRowsArgs& args, int64_t id, const float* gradient) {
  static decltype(&StepOneRow) const kForms[] = MC_BY_TARGET(StepOne);
  kForms[ChosenTarget()](args, id, gradient);
}
}  // namespace manyclass::cpu
#endif
