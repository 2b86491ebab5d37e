// Optimizer steps on the rows of a table that a sparse gradient names.
//
//   table [[1], [1]], ids [1, 1], gradient [[2], [3]], SGD at 0.1  ->  table [[1], [0.5]]
//
// The gradients of a repeated id are summed first, in an order that depends only on the ids.
#ifndef MANYCLASS_COMMON_UPDATE_ROWS_H_
#define MANYCLASS_COMMON_UPDATE_ROWS_H_

#include "common/row_bits.h"

namespace manyclass {

enum class Rule { kAssign, kSgd, kMomentum, kNesterov, kAdam, kAmsgrad, kAdagrad, kRowAdagrad };

inline constexpr int kMaxSlots = 3;

MC_INLINE constexpr int SlotsOf(Rule rule) {
  if (rule == Rule::kAssign || rule == Rule::kSgd) return 0;
  return rule == Rule::kAmsgrad ? 3 : rule == Rule::kAdam ? 2 : 1;
}

// The width of a slot's rows, for a table whose rows have `width`.
MC_INLINE constexpr int64_t SlotWidth(Rule rule, int64_t width) {
  return rule == Rule::kRowAdagrad ? 1 : width;
}

template <class A>
struct StepSettings {
  A rate;           // For Adam, with the bias correction folded in.
  A shrink;         // Decoupled weight decay times the learning rate.
  A coupled_decay;  // Adds coupled_decay * weight to the gradient.
  A first;          // The momentum, or Adam's 1 - beta_1.
  A second;         // Adam's 1 - beta_2.
  A epsilon;
};
inline constexpr int64_t kStepSettingsSize = 6;

// Steps one weight `w` and its slots `s` by the gradient `g`, as Keras' optimizers do. kRowAdagrad
// has one slot for the row: the caller adds the row's mean g * g to it beforehand, so that mean
// does not include the coupled decay.
template <Rule kRule, class A>
MC_INLINE void Step(const StepSettings<A>& c, A g, A& w, A (&s)[kMaxSlots]) {
  if constexpr (kRule == Rule::kAssign) {
    w = g;
    return;
  }
  g += c.coupled_decay * w;
  w -= c.shrink * w;
  if constexpr (kRule == Rule::kSgd) {
    w -= c.rate * g;
  } else if constexpr (kRule == Rule::kMomentum || kRule == Rule::kNesterov) {
    s[0] = s[0] * c.first - c.rate * g;
    w += kRule == Rule::kMomentum ? s[0] : s[0] * c.first - c.rate * g;
  } else if constexpr (kRule == Rule::kAdam || kRule == Rule::kAmsgrad) {
    s[0] += (g - s[0]) * c.first;
    s[1] += (g * g - s[1]) * c.second;
    if constexpr (kRule == Rule::kAmsgrad) s[2] = s[2] > s[1] ? s[2] : s[1];
    w -= c.rate * s[0] / (std::sqrt(s[SlotsOf(kRule) - 1]) + c.epsilon);
  } else {
    if constexpr (kRule == Rule::kAdagrad) s[0] += g * g;
    w -= c.rate * g / std::sqrt(s[0] + c.epsilon);
  }
}

template <Rule kRule>
using RuleTag = std::integral_constant<Rule, kRule>;

template <class Visit>
void VisitRule(Rule rule, Visit visit) {
  switch (rule) {
    case Rule::kAssign:
      return visit(RuleTag<Rule::kAssign>{});
    case Rule::kSgd:
      return visit(RuleTag<Rule::kSgd>{});
    case Rule::kMomentum:
      return visit(RuleTag<Rule::kMomentum>{});
    case Rule::kNesterov:
      return visit(RuleTag<Rule::kNesterov>{});
    case Rule::kAdam:
      return visit(RuleTag<Rule::kAdam>{});
    case Rule::kAmsgrad:
      return visit(RuleTag<Rule::kAmsgrad>{});
    case Rule::kAdagrad:
      return visit(RuleTag<Rule::kAdagrad>{});
    case Rule::kRowAdagrad:
      return visit(RuleTag<Rule::kRowAdagrad>{});
  }
}

struct SparseRows {
  DType type;
  const int64_t* ids;  // [count]. An id outside [0, table_rows) is skipped.
  const void* values;  // [count, width] of T
  int64_t count, width, table_rows;
  // The caller's promise that no id repeats, except that the first may come again with zero rows.
  // A class sample is padded like that. A GPU then sorts nothing, and passes over those repeats.
  bool distinct = false;
};

struct UpdateRowsArgs {
  SparseRows gradient;
  Rule rule;
  const void* settings;    // One StepSettings of Wide<T>.
  void* table;             // [table_rows, width] of T
  void* slots[kMaxSlots];  // Like the table; [table_rows] for kRowAdagrad.
  DType slot_type;         // T, or float32 if T has 16 bits, in which squares would underflow.
  // If given, T is float32, but the table and the slots of its shape are bfloat16.
  const TableKey* rounding = nullptr;
};

// Rounds one row's results to the stored type, at random or to the nearest value.
template <bool kAtRandom>
struct Rounding {
  RowBits bits;

  MC_INLINE Rounding(const UpdateRowsArgs& args, int64_t id) {
    if constexpr (kAtRandom) bits = RowBits::Of(*args.rounding, id);
  }

  // `part` is 0 for the weight, and 1 and up for the slots.
  template <class To, class A>
  MC_INLINE To Round(A x, int64_t column, int part) const {
    if constexpr (kAtRandom && std::is_same_v<To, BFloat16>) {
      const auto at = static_cast<uint32_t>(column);
      return RoundAtRandom(x, (part < 2 ? bits.First(at) : bits.Second(at)) >> (part % 2 * 16));
    } else {
      return Narrow<To>(x);
    }
  }
};

// Calls visit(T{}, Table{}, Slot{}, RuleTag). Table differs from T only if it rounds at random.
template <class Visit>
void VisitUpdate(const UpdateRowsArgs& args, Visit visit) {
  VisitRule(args.rule, [&](auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    if (args.rounding != nullptr) {
      using Slot = std::conditional_t<kRule == Rule::kRowAdagrad, float, BFloat16>;
      return visit(float{}, BFloat16{}, Slot{}, rule);
    }
    VisitFloat(args.gradient.type, [&](auto t) {
      using Wider = std::conditional_t<(SlotsOf(kRule) > 0), Wide<decltype(t)>, decltype(t)>;
      args.slot_type == args.gradient.type ? visit(t, t, t, rule) : visit(t, t, Wider{}, rule);
    });
  });
}

// UpdateRows for a gradient that is given as outer products, as NCE's is, without writing it out.
// The gradient's row i is factors[i] times row i / entries of `gradient.values`, and is exactly 0
// where the factor is 0.
struct UpdateOuterRowsArgs {
  UpdateRowsArgs update;
  const void* factors;  // [count] of Wide<T>
  int64_t entries;
};

// The squared norm of a gradient of outer products. The rows of a repeated id are summed first.
struct SquareRowsArgs {
  SparseRows gradient;
  const void* factors;  // [count] of Wide<T>
  int64_t entries;
  void* squares;  // [count] of Wide<T>: each id's squared norm at its first entry, else 0.
};

// Sums the rows of repeated ids. The result is padded to the gradient's length.
struct SumRowsArgs {
  SparseRows gradient;
  int64_t* ids;  // [count]: the distinct ids, ascending, then -1.
  void* sums;    // [count, width] of T, zero where the id is -1.
};

}  // namespace manyclass

#endif  // MANYCLASS_COMMON_UPDATE_ROWS_H_
