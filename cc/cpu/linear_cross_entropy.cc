// The logits lie class by class, so a vector spans rows of the batch and each product broadcasts
// the table's numbers from where they lie. Only the small operands are repacked.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear_cross_entropy.cc"
#include "hwy/foreach_target.h"

#include "cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRows = kLinearRows;
constexpr int64_t kChunk = 16 * kHeight;  // Classes whose logits stay in cache between two uses.

// Up to kRows rows of the batch. Arrays of rows are padded to `lanes` with rows that do not count.
struct Block {
  const LinearCrossEntropyArgs& args;
  float* logits;      // [classes, kRows], and then their gradient.
  float* transposed;  // The inputs as panels [kRows / kWidth, width, kWidth]...
  float* panels;      // ...and as [ceil(width / kWidth), kRows, kWidth].
  int64_t count = 0, lanes = 0;
  float label[kRows] = {}, own_score[kRows] = {};  // The label is -1 if the row does not count.
  float shift[kRows] = {}, others[kRows] = {}, uniform[kRows] = {}, target[kRows] = {};

  void Pack(int64_t first, const SoftmaxRows& rows) {
    const int64_t width = args.width;
    count = rows.rows, lanes = CeilDiv(count, kWidth) * kWidth;
    for (int64_t r = 0; r < lanes; ++r) {
      const bool counts = r < count && rows.Counts(r);
      const float* input = counts ? args.inputs + (first + r) * width : nullptr;
      const int64_t id = counts ? rows.labels[r] : -1;
      label[r] = static_cast<float>(id);
      for (int64_t d = 0; d < CeilDiv(width, kWidth) * kWidth; ++d) {
        const float x = counts && d < width ? input[d] : 0;
        panels[(d / kWidth * kRows + r) * kWidth + d % kWidth] = x;
        if (d < width) transposed[(r / kWidth * width + d) * kWidth + r % kWidth] = x;
      }
    }
    Soon none;
    // By the arithmetic of the other scores, so that equal rows of the table tie.
    for (int64_t r = 0; r < count; ++r) {
      if (!rows.Counts(r)) continue;
      const float* own = args.table + rows.labels[r] * width;
      float scores[kWidth];
      Multiply({own, width, 1}, transposed + r / kWidth * kWidth * width, kWidth, scores, kWidth, 1,
               width, false, none);
      own_score[r] = scores[r % kWidth] + args.bias[rows.labels[r]];
    }
  }

  void AskForNext(int64_t first, bool for_table, Soon& soon) const {
    const int64_t bytes = std::min(kChunk, args.classes - first) * sizeof(float);
    soon.Add(args.table + first * args.width, bytes * args.width);
    soon.Add(logits + first * kRows, bytes * kRows);
    if (for_table) soon.Add(args.for_table + first * args.width, bytes * args.width);
  }

  // Finds the logits of the classes [begin, end), and merges their statistics into `stats`.
  void Forward(int64_t begin, int64_t end, RowStats<float>* stats) const {
    const int64_t width = args.width;
    Soon soon;
    AskForNext(end, false, soon);
    soon.SpreadOver(kChunk / kHeight * width * lanes / kWidth);
    for (int64_t r = 0; r < lanes; r += kWidth) {
      Multiply({args.table + begin * width, width, 1}, transposed + r * width, kWidth,
               logits + begin * kRows + r, kRows, end - begin, width, false, soon);
    }
    const auto nothing = Splat<float>(-INFINITY), zero = Splat(0.f), one = Splat(1.f);
    const float cap = args.Settings().cap;
    for (int64_t r = 0; r < lanes; r += kStep) {
      const auto labels = Load(label + r, All()), to_beat = Load(own_score + r, All());
      auto largest = nothing, sum = zero, own = zero, total = zero, ahead = zero;
      for (int64_t c = begin; c < end; ++c) {
        const auto id = Splat(static_cast<float>(c));
        const auto logit = hn::Add(Load(logits + c * kRows + r, All()), Splat(args.bias[c]));
        const auto is_own = hn::Eq(id, labels);
        const auto wins = hn::Or(hn::And(hn::Lt(id, labels), hn::Ge(logit, to_beat)),
                                 hn::AndNot(is_own, hn::Gt(logit, to_beat)));
        const auto capped = SoftCap(logit, cap);
        const auto other = hn::IfThenElse(is_own, nothing, capped);
        own = hn::IfThenElse(is_own, logit, own);
        total = hn::Add(total, hn::IfThenZeroElse(is_own, capped));
        ahead = hn::Add(ahead, hn::IfThenElseZero(wins, one));
        largest = hn::Max(largest, other);
        Store(other, logits + c * kRows + r, All());
      }
      const auto safe = hn::IfThenZeroElse(hn::Eq(largest, nothing), largest);
      for (int64_t c = begin; c < end; ++c) {
        sum = hn::Add(sum, Exp(hn::Sub(Load(logits + c * kRows + r, All()), safe)));
      }
      float found[kRowStatsSize][kStep];
      int field = 0;
      for (const auto& values : {largest, sum, own, total, ahead}) {
        Store(values, found[field++], All());
      }
      for (int64_t i = 0; i < kStep; ++i) {
        stats[r + i] =
            Merge(stats[r + i], {found[0][i], found[1][i], found[2][i], found[3][i], found[4][i]});
      }
    }
  }

  // Adds the part of the classes [begin, end) to the gradients. `for_inputs` is [width, kRows].
  void Backward(int64_t begin, int64_t end, float* for_inputs) const {
    const int64_t width = args.width;
    const float cap = args.Settings().cap;
    for (int64_t c = begin; c < end; ++c) {
      auto total = Splat(0.f);
      for (int64_t r = 0; r < lanes; r += kStep) {
        const auto labels = Load(label + r, All());
        const auto logit = Load(logits + c * kRows + r, All());
        const auto power = Exp(hn::Sub(logit, Load(shift + r, All())));
        const auto of_other = hn::MulAdd(power, Load(others + r, All()), Load(uniform + r, All()));
        const auto slope =
            hn::IfThenElse(hn::Eq(labels, Splat(static_cast<float>(c))), Load(target + r, All()),
                           ThroughCap(of_other, logit, cap));
        const auto kept = hn::IfThenZeroElse(hn::Lt(labels, Splat(0.f)), slope);
        total = hn::Add(total, kept);
        Store(kept, logits + c * kRows + r, All());
      }
      args.for_bias[c] += Sum(total);
    }
    Soon soon;
    AskForNext(end, !args.frozen, soon);
    soon.SpreadOver((2 - args.frozen) * kChunk / kHeight * width * lanes / kWidth);
    for (int64_t d = 0; d < width && !args.frozen; d += kWidth) {
      const Strided slopes = {logits + begin * kRows, kRows, 1};
      float* to = args.for_table + begin * width + d;
      if (d + kWidth <= width) {
        Multiply(slopes, panels + d * kRows, kWidth, to, width, end - begin, count, true, soon);
        continue;
      }
      HWY_ALIGN float rest[kChunk][kWidth];
      Multiply(slopes, panels + d * kRows, kWidth, rest[0], kWidth, end - begin, count, false,
               soon);
      for (int64_t c = 0; c < end - begin; ++c) AddScaled(rest[c], 1, width - d, to + c * width);
    }
    for (int64_t r = 0; r < lanes; r += kWidth) {
      Multiply({args.table + begin * width, 1, width}, logits + begin * kRows + r, kRows,
               for_inputs + r, kRows, width, end - begin, true, soon);
    }
  }
};

void LinearCrossEntropy(const Device& device, const LinearCrossEntropyArgs& args) {
  const int64_t width = args.width, chunks = CeilDiv(args.classes, kChunk);
  // Each part keeps sums of its own, so that no result depends on which thread is faster.
  const int64_t parts = device.WorkersFor(chunks, kChunk * (width + 1) * kStep);
  const auto for_chunks = [&](auto body) HWY_ATTR {
    device.For(parts, INT32_MAX, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t part = begin; part < end; ++part) {
        for (int64_t i = chunks * part / parts; i < chunks * (part + 1) / parts; ++i) {
          body(i * kChunk, std::min(args.classes, (i + 1) * kChunk), part);
        }
      }
    });
  };
  Zero(device, args.for_table, args.TableGradientBytes());
  Zero(device, args.for_bias, args.classes * sizeof(float));
  Block block = {args, device.scratch.Take<float>(args.classes * kRows),
                 device.scratch.Take<float>(width * kRows),
                 device.scratch.Take<float>((width + kWidth) * kRows)};
  PreferHugePages(block.logits, args.classes * kRows * sizeof(float));
  auto* stats = device.scratch.Take<RowStats<float>>(parts * kRows);
  float* for_inputs = device.scratch.Take<float>(parts * width * kRows);
  const Span span = {0, args.classes, args.classes};
  const SoftmaxSettings<float> settings = args.Settings();

  for (int64_t first = 0; first < args.rows; first += kRows) {
    RowSlopes<float> slopes[kRows];
    const int64_t count = std::min(kRows, args.rows - first);
    const auto softmax = args.Softmax(first, count, nullptr, &span, &settings, slopes);
    block.Pack(first, softmax.in);
    std::fill_n(stats, parts * kRows, NoStats<float>());
    for_chunks([&](int64_t begin, int64_t end, int64_t part)
                   HWY_ATTR { block.Forward(begin, end, stats + part * kRows); });
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t p = 1; p < parts; ++p) stats[r] = Merge(stats[r], stats[p * kRows + r]);
      FinishRow(softmax, r, stats[r]);
      const float weight = args.weights[first + r];
      if (weight == 0) block.label[r] = -1;
      block.shift[r] = slopes[r].shift, block.others[r] = weight * slopes[r].others;
      block.uniform[r] = weight * slopes[r].uniform, block.target[r] = weight * slopes[r].target;
    }
    std::fill_n(for_inputs, parts * width * kRows, 0.f);
    for_chunks([&](int64_t begin, int64_t end, int64_t part)
                   HWY_ATTR { block.Backward(begin, end, for_inputs + part * width * kRows); });
    for (int64_t p = 1; p < parts; ++p) {
      AddScaled(for_inputs + p * width * kRows, 1, width * kRows, for_inputs);
    }
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t d = 0; d < width; ++d) {
        args.for_inputs[(first + r) * width + d] = for_inputs[d * kRows + r];
      }
    }
  }
}

void LinearCrossEntropyGrad(const Device& device, const LinearCrossEntropyGradArgs& args) {
  const LinearCrossEntropyArgs& again = args.again;
  const float factor = *args.factor;
  if (factor == 0) {
    return LinearCrossEntropy(device, args.WithLosses(device.scratch.Take<float>(3 * again.rows)));
  }
  const auto scale = [&](const float* from, int64_t count, float* to) HWY_ATTR {
    device.For(count, 1, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      Scale(from + begin, factor, end - begin, to + begin);
    });
  };
  scale(again.for_table, again.TableGradientBytes() / sizeof(float), again.for_table);
  scale(args.earlier_for_inputs, again.rows * again.width, again.for_inputs);
  scale(args.earlier_for_bias, again.classes, again.for_bias);
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(LinearCrossEntropy)
MC_DISPATCH(LinearCrossEntropyGrad)
}  // namespace manyclass::cpu
#endif
