#include <algorithm>

#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

// The inputs that all three ops start with.
enum { kScores, kLabels, kSpan, kSettings, kOwnInputs };
constexpr int64_t kSpanSize = 3;

// Returns the labels' shape, which every per-row tensor shares.
Shape InferRows(const Shapes& in) {
  if (!Compatible(in[kSettings], {{kSoftmaxSettingsSize}})) {
    Expect("settings", in[kSettings], {{kShortSettingsSize}});
  }
  const Shape rows = ExpectHardLabels(in[kLabels], in[kScores]);
  if (!Compatible(in[kSpan], {{kSpanSize}})) {  // Then the columns' ids follow it.
    const int64_t columns = in[kScores].Dim(-1);
    const bool unknown = columns == kUnknown;
    Expect("span", in[kSpan],
           {{unknown ? kUnknown : std::min(columns, INT64_MAX - kSpanSize) + kSpanSize}});
  }
  return rows;
}

SoftmaxRows BindRows(const Call& call) {
  return {call.in[kScores].type,
          call.in[kScores].data,
          call.in[kLabels].ints(),
          static_cast<const Span*>(call.in[kSpan].data),
          call.in[kSettings].data,
          call.in[kLabels].size(),
          call.in[kScores].shape.Dim(-1),
          call.attrs.Int("ignore_index"),
          call.in[kSpan].size() > kSpanSize ? call.in[kSpan].ints() + kSpanSize : nullptr,
          call.in[kSettings].size() == kShortSettingsSize};
}

struct SoftmaxStats : OpDefaults {
  enum { kReference = kOwnInputs };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = InferRows(in);
    if (!Compatible(in[kReference], {{0}}) && !Compatible(in[kReference], rows)) {
      Expect("reference", in[kReference], rows + Shape{{2}});
    }
    return {rows + Shape{{kRowStatsSize}}};
  }

  static SoftmaxStatsArgs Bind(const Call& call) {
    const Buffer& reference = call.in[kReference];
    const int64_t width = reference.shape.rank() > call.in[kLabels].shape.rank() ? 2 : 1;
    return {
        BindRows(call), {reference.size() > 0 ? reference.data : nullptr, width}, call.out[0].data};
  }
};
MC_OP(SoftmaxStats);

struct SoftmaxCrossEntropy : OpDefaults {
  enum { kStats = kOwnInputs, kMargins };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = InferRows(in);
    if (!Compatible(in[kStats], {{0}})) {
      ExpectAnAxis("stats", in[kStats]);
      Expect("stats", in[kStats], Shape{{kUnknown}} + rows + Shape{{kRowStatsSize}});
    }
    if (!Compatible(in[kMargins], {{3}})) Expect("margins", in[kMargins], rows + Shape{{3}});
    return {rows, rows, rows, rows + Shape{{kRowSlopesSize}}};
  }

  static SoftmaxCrossEntropyArgs Bind(const Call& call) {
    return {BindRows(call),
            call.in[kStats].data,
            call.in[kStats].shape.Dim(0),
            static_cast<Margin>(call.attrs.Choice("margin", {"none", "falling", "cosine"})),
            call.in[kMargins].data,
            call.in[kMargins].shape.rank() > 1 ? 3 : 0,
            call.out[0].data,
            call.out[1].data,
            call.out[2].data,
            call.out[3].data};
  }

  static void Check(const SoftmaxCrossEntropyArgs& args) {
    const SoftmaxRows& in = args.in;
    CheckIds("labels", in.labels, in.rows, in.span->num_classes, in.ignore_index);
  }
};
MC_OP(SoftmaxCrossEntropy);

struct SoftmaxCrossEntropyGrad : OpDefaults {
  enum { kSlopes = kOwnInputs, kUpstream };
  static constexpr std::optional<Reuse> kReuse = Reuse{kScores, false};

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = Expect("upstream", in[kUpstream], InferRows(in));
    Expect("slopes", in[kSlopes], rows + Shape{{kRowSlopesSize}});
    return {in[kScores]};
  }

  static SoftmaxCrossEntropyGradArgs Bind(const Call& call) {
    return {BindRows(call), call.in[kSlopes].data, call.in[kUpstream].data, call.out[0].data};
  }
};
MC_OP(SoftmaxCrossEntropyGrad);

}  // namespace
}  // namespace manyclass::ops
