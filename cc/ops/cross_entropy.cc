#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

enum { kScores, kLabels };

HardRows BindHardRows(const Call& call) {
  return {call.in[kScores].type,   call.in[kScores].data,          call.in[kLabels].ints(),
          call.in[kLabels].size(), call.in[kScores].shape.Dim(-1), call.attrs.Int("ignore_index")};
}

struct CrossEntropy : OpDefaults {
  static Shapes Infer(const Shapes& in, const Attrs&) {
    return {ExpectHardLabels(in[kLabels], in[kScores])};
  }

  static CrossEntropyArgs Bind(const Call& call) { return {BindHardRows(call), call.out[0].data}; }

  static void Check(const CrossEntropyArgs& args) {
    CheckIds("labels", args.in.labels, args.in.rows, args.in.columns, args.in.ignore_index);
  }
};
MC_OP(CrossEntropy);

struct CrossEntropyGrad : OpDefaults {
  enum { kUpstream = 2 };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    Expect("upstream", in[kUpstream], ExpectHardLabels(in[kLabels], in[kScores]));
    return {in[kScores]};
  }

  static CrossEntropyGradArgs Bind(const Call& call) {
    return {BindHardRows(call), call.in[kUpstream].data, call.out[0].data};
  }
};
MC_OP(CrossEntropyGrad);

enum { kSmoothing = 2, kSlopes, kUpstream };

// Returns the leading dimensions.
Shape InferSoftRows(const Shapes& in) {
  Expect("smoothing", in[kSmoothing], {});
  const Shape both = Expect("labels", in[kLabels], in[kScores], ", as the scores do, when soft");
  ExpectAnAxis("scores", both);
  if (both.Dim(-1) == 0) Refuse("the scores must have at least one class, got shape ", both);
  return both.Front();
}

SoftRows BindSoftRows(const Call& call) {
  const Buffer& scores = call.in[kScores];
  return {scores.type,
          scores.data,
          call.in[kLabels].data,
          call.in[kSmoothing].data,
          scores.shape.Front().Elements(),
          scores.shape.Dim(-1),
          call.attrs.Bool("from_logits")};
}

struct SoftCrossEntropy : OpDefaults {
  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = InferSoftRows(in);
    return {rows + Shape{{1}}, rows + Shape{{kSoftSlopesSize}}};
  }

  static SoftCrossEntropyArgs Bind(const Call& call) {
    return {BindSoftRows(call), call.out[0].data, call.out[1].data};
  }
};
MC_OP(SoftCrossEntropy);

struct SoftCrossEntropyGrad : OpDefaults {
  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = InferSoftRows(in);
    Expect("slopes", in[kSlopes], rows + Shape{{kSoftSlopesSize}});
    Expect("upstream", in[kUpstream], rows + Shape{{1}});
    return {in[kScores]};
  }

  static SoftCrossEntropyGradArgs Bind(const Call& call) {
    return {BindSoftRows(call), call.in[kSlopes].data, call.in[kUpstream].data, call.out[0].data};
  }
};
MC_OP(SoftCrossEntropyGrad);

}  // namespace
}  // namespace manyclass::ops
