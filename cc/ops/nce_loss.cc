#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

enum { kLabels, kNegatives };

NceEntries BindEntries(const Call& call) {
  const Buffer &labels = call.in[kLabels], &negatives = call.in[kNegatives];
  return {labels.ints(),
          negatives.ints(),
          labels.shape.Dim(0),
          labels.shape.Dim(1),
          negatives.shape.Dim(1),
          call.attrs.Int("num_classes"),
          call.attrs.Int("ignore_index")};
}

struct NceIds : OpDefaults {
  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    const int64_t num_classes = attrs.Int("num_classes");
    if (num_classes < 1) Refuse("`num_classes` must be positive, got ", num_classes);
    const Shape labels = Expect("labels", in[kLabels], {{kUnknown, kUnknown}});
    const Shape negatives = Expect("negatives", in[kNegatives], {{labels.Dim(0), kUnknown}},
                                   ", a row for each row of labels");
    int64_t entries = kUnknown;
    if (labels.Dim(1) != kUnknown && negatives.Dim(1) != kUnknown &&
        __builtin_add_overflow(labels.Dim(1), negatives.Dim(1), &entries)) {
      Refuse("`labels` and `negatives` have too many columns: ", labels, " and ", negatives);
    }
    return {Shape{{negatives.Dim(0), entries}}};
  }

  static NceIdsArgs Bind(const Call& call) { return {BindEntries(call), call.out[0].ints()}; }
};
MC_OP(NceIds);

struct NceLoss : OpDefaults {
  // After these come every pair's inputs, and then every pair's table.
  enum { kOffsets = kNegatives + 1, kLogExpected, kInputs };
  enum { kLoss, kScores, kSlopes, kDirections };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    const int64_t num_classes = attrs.Int("num_classes");
    const size_t pairs = attrs.Int("N");
    if (pairs > kMaxNcePairs) Refuse("at most ", kMaxNcePairs, " inputs are allowed, got ", pairs);
    if (in.size() != kInputs + 2 * pairs) Refuse("`weights` must hold one table for each input");

    const Shape ids = NceIds::Infer(in, attrs)[0];
    int64_t rows = ids.Dim(0);
    Shapes out(kDirections);
    for (size_t i = 0; i < pairs; ++i) {
      const Shape inputs =
          Expect("inputs", in[kInputs + i], {{rows, kUnknown}}, ", a row for each row of labels");
      const Shape table = Expect("weights", in[kInputs + pairs + i], {{num_classes, inputs.Dim(1)}},
                                 " to match the classes and `inputs`");
      rows = inputs.Dim(0);
      out.push_back({{rows, table.Dim(1)}});
    }
    const Shape each = {{rows, ids.Dim(1)}};
    if (!Compatible(in[kOffsets], {{0}})) Expect("offsets", in[kOffsets], each);
    if (!Compatible(in[kLogExpected], {})) Expect("log_expected", in[kLogExpected], each);
    out[kLoss] = {{rows}};
    out[kScores] = out[kSlopes] = each;
    return out;
  }

  static NceLossArgs Bind(const Call& call) {
    NceLossArgs args = {};
    static_cast<NceEntries&>(args) = BindEntries(call);
    args.num_pairs = static_cast<int>(call.attrs.Int("N"));
    args.type = args.table_type = call.out[kLoss].type;
    for (int i = 0; i < args.num_pairs; ++i) {
      const Buffer& inputs = call.in[kInputs + i];
      const Buffer& table = call.in[kInputs + args.num_pairs + i];
      if (i > 0 && table.type != args.table_type) Refuse("all `weights` must have one type");
      args.type = inputs.type;
      args.table_type = table.type;
      args.pairs[i] = {inputs.data, table.data, call.out[kDirections + i].data,
                       inputs.shape.Dim(1)};
    }
    args.offsets = call.in[kOffsets].size() > 0 ? call.in[kOffsets].data : nullptr;
    args.log_expected = call.in[kLogExpected].data;
    args.expected_stride = call.in[kLogExpected].shape.rank() > 0 ? 1 : 0;
    args.sigmoid = call.attrs.Choice("activation", {"sigmoid", "exp"}) == 0;
    args.loss = call.out[kLoss].data;
    args.scores = call.out[kScores].data;
    args.slopes = call.out[kSlopes].data;
    return args;
  }

  static void Check(const NceLossArgs& args) {
    CheckIds("labels", args.labels, args.rows * args.num_true, args.num_classes, args.ignore_index);
    CheckIds("negatives", args.negatives, args.rows * args.num_negatives, args.num_classes);
  }
};
MC_OP(NceLoss);

struct NceLossGrad : OpDefaults {
  enum { kInputs, kSlopes };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape inputs = Expect("inputs", in[kInputs], {{kUnknown, kUnknown}});
    return {Expect("slopes", in[kSlopes], {{inputs.Dim(0), kUnknown}}) + inputs.Rest()};
  }

  static NceLossGradArgs Bind(const Call& call) {
    const Buffer& gradient = call.out[0];
    return {call.in[kInputs].type,
            gradient.type,
            call.in[kInputs].data,
            call.in[kSlopes].data,
            gradient.size() > 0 ? gradient.shape.Dim(0) : 0,
            gradient.shape.Dim(1),
            gradient.shape.Dim(2),
            gradient.data};
  }
};
MC_OP(NceLossGrad);

}  // namespace
}  // namespace manyclass::ops
