#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cross_entropy.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

void CrossEntropy(const Device& device, const CrossEntropyArgs& args) {
  VisitFloat(args.in.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    device.For(args.in.rows, 32, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      auto* loss = static_cast<Wide<T>*>(args.loss);
      for (int64_t row = begin; row < end; ++row) loss[row] = args.in.Loss<T>(row);
    });
  });
}

void CrossEntropyGrad(const Device& device, const CrossEntropyGradArgs& args) {
  const HardRows& in = args.in;
  Zero(device, args.gradient, in.rows * in.columns * SizeOf(in.type));
  VisitFloat(in.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    device.For(in.rows, 32, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) {
        if (!in.Counts(row)) continue;
        static_cast<T*>(args.gradient)[row * in.columns + in.labels[row]] =
            LogGradient<T>(in.Picked<T>(row), static_cast<const Wide<T>*>(args.upstream)[row]);
      }
    });
  });
}

template <class T>
struct SoftRow {
  using A = Wide<T>;

  SoftRow(const SoftRows& in, int64_t row)
      : scores(static_cast<const T*>(in.scores) + row * in.columns),
        labels(static_cast<const A*>(in.labels) + row * in.columns),
        columns(in.columns),
        kept(1 - *static_cast<const A*>(in.smoothing)),
        share(*static_cast<const A*>(in.smoothing) / static_cast<A>(in.columns)) {}

  A Label(int64_t i) const { return kept * labels[i] + share; }

  template <class Part>
  Vec<A> Label(int64_t i, Part part) const {
    return Inside(part, hn::MulAdd(Load(labels + i, part), Splat(kept), Splat(share)), Splat<A>(0));
  }

  // The sum of term(i, part) over the row. Blocks keep a long row's rounding error small.
  template <class Term>
  A Total(Term term) const {
    constexpr int64_t kBlock = 2048;
    double total = 0;
    for (int64_t first = 0; first < columns; first += kBlock) {
      auto sum = Splat<A>(0);
      ForVectors<A>(std::min(kBlock, columns - first), [&](int64_t i, auto part) HWY_ATTR {
        sum = hn::Add(sum, Inside(part, term(first + i, part), Splat<A>(0)));
      });
      total += Sum(sum);
    }
    return static_cast<A>(total);
  }

  // The sum of label * cost(score) over the labels that are not 0.
  template <class Cost>
  A Weighted(Cost cost) const {
    return Total([&](int64_t i, auto part) HWY_ATTR {
      const auto label = Label(i, part);
      return hn::IfThenZeroElse(hn::Eq(label, Splat<A>(0)),
                                hn::Mul(label, cost(Load(scores + i, part))));
    });
  }

  A LossOfProbabilities() const {
    const auto least = Splat<A>(kLeastProbability);
    return Weighted([&](Vec<A> p) HWY_ATTR {
      return hn::Neg(Log(hn::IfThenElse(hn::Lt(p, least), least, p)));
    });
  }

  A LossOfLogits(SoftSlopes<A>& slopes) const {
    auto largest = Splat<A>(-INFINITY);
    ForVectors<A>(columns, [&](int64_t i, auto part) HWY_ATTR {
      largest = hn::Max(largest, Inside(part, Load(scores + i, part), largest));
    });
    const A shift = SafeShift(hn::ReduceMax(Tag<A>(), largest));
    const A sum = Total([&](int64_t i, auto part) HWY_ATTR {
      return Exp(hn::Sub(Load(scores + i, part), Splat(shift)));
    });
    const A mass = Total([&](int64_t i, auto part) HWY_ATTR { return Label(i, part); });
    slopes = {shift, mass == 0 ? 0 : mass / sum};
    const auto log_sum = Splat(std::log(sum));
    return Weighted([&](Vec<A> logit)
                        HWY_ATTR { return hn::Add(hn::Sub(Splat(shift), logit), log_sum); });
  }

  const T* scores;
  const A* labels;
  int64_t columns;
  A kept, share;
};

void SoftCrossEntropy(const Device& device, const SoftCrossEntropyArgs& args) {
  VisitFloat(args.in.type, [&](auto t) HWY_ATTR {
    using A = Wide<decltype(t)>;
    device.For(args.in.rows, args.in.columns + 32, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t i = begin; i < end; ++i) {
        const SoftRow<decltype(t)> row(args.in, i);
        SoftSlopes<A>& slopes = static_cast<SoftSlopes<A>*>(args.slopes)[i] = {};
        static_cast<A*>(args.loss)[i] =
            args.in.from_logits ? row.LossOfLogits(slopes) : row.LossOfProbabilities();
      }
    });
  });
}

template <class T, class A = Wide<T>>
void SoftGradient(const SoftCrossEntropyGradArgs& args, int64_t index) {
  const SoftRow<T> row(args.in, index);
  const A upstream = static_cast<const A*>(args.upstream)[index];
  const auto slopes = static_cast<const SoftSlopes<A>*>(args.slopes)[index];
  T* gradient = static_cast<T*>(args.gradient) + index * row.columns;
  if (upstream == 0) {
    std::fill_n(gradient, row.columns, T{});
  } else if (args.in.from_logits) {
    ForVectors<A>(row.columns, [&](int64_t i, auto part) HWY_ATTR {
      const auto power = Exp(hn::Sub(Load(row.scores + i, part), Splat(slopes.shift)));
      const auto slope = hn::MulSub(power, Splat(slopes.factor), row.Label(i, part));
      Store(hn::Mul(slope, Splat(upstream)), gradient + i, part);
    });
  } else {
    for (int64_t i = 0; i < row.columns; ++i) {
      gradient[i] = LogGradient<T>(Widen(row.scores[i]), upstream * row.Label(i));
    }
  }
}

void SoftCrossEntropyGrad(const Device& device, const SoftCrossEntropyGradArgs& args) {
  VisitFloat(args.in.type, [&](auto t) HWY_ATTR {
    device.For(args.in.rows, args.in.columns + 16, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) SoftGradient<decltype(t)>(args, row);
    });
  });
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(CrossEntropy)
MC_DISPATCH(CrossEntropyGrad)
MC_DISPATCH(SoftCrossEntropy)
MC_DISPATCH(SoftCrossEntropyGrad)
}  // namespace manyclass::cpu
#endif
