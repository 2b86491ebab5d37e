#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

struct LinearCrossEntropy : OpDefaults {
  enum { kInputs, kTable, kBias, kLabels, kWeights, kSmoothing };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    const Shape inputs = Expect("inputs", in[kInputs], {{kUnknown, kUnknown}});
    const Shape table = Expect("table", in[kTable], {{kUnknown, inputs.Dim(1)}});
    if (table.Dim(0) == 0 || table.Dim(0) > kMaxLinearClasses) {
      Refuse("`table` must have from 1 to 2^24 rows, got shape ", table);
    }
    const Shape bias = Expect("bias", in[kBias], table.Front());
    const Shape rows = Expect("labels", in[kLabels], inputs.Front());
    Expect("weights", in[kWeights], rows);
    if (!Compatible(in[kSmoothing], {{3}})) Expect("smoothing", in[kSmoothing], {});
    const Shape for_table = attrs.Flag("frozen") ? Shape{{0, table.Dim(1)}} : table;
    return {rows, rows, rows, inputs, for_table, bias};
  }

  static LinearCrossEntropyArgs Bind(const Call& call) {
    const auto floats = [](const Buffer& buffer) {
      if (buffer.type != DType::kFloat32) Refuse("`inputs` and `table` must be float32");
      return static_cast<float*>(buffer.data);
    };
    const Shape& table = call.in[kTable].shape;
    return {floats(call.in[kInputs]),
            floats(call.in[kTable]),
            floats(call.in[kBias]),
            call.in[kLabels].ints(),
            floats(call.in[kWeights]),
            floats(call.in[kSmoothing]),
            call.in[kLabels].size(),
            table.Dim(1),
            table.Dim(0),
            call.attrs.Int("ignore_index"),
            floats(call.out[0]),
            floats(call.out[1]),
            floats(call.out[2]),
            floats(call.out[3]),
            floats(call.out[4]),
            floats(call.out[5]),
            call.in[kSmoothing].size() > 1,
            call.attrs.Flag("frozen")};
  }

  static void Check(const LinearCrossEntropyArgs& args) {
    CheckIds("labels", args.labels, args.rows, args.classes, args.ignore_index);
  }
};
MC_OP(LinearCrossEntropy);

struct LinearCrossEntropyGrad : OpDefaults {
  enum { kFactor = 6, kForInputs, kForTable, kForBias };  // After the inputs of the earlier call.
  static constexpr std::optional<Reuse> kReuse = Reuse{kForTable, true};

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    const Shapes out = LinearCrossEntropy::Infer(in, attrs);
    Expect("factor", in[kFactor], {});
    return {Expect("for_table", in[kForTable], out[4]),
            Expect("for_inputs", in[kForInputs], out[3]), Expect("for_bias", in[kForBias], out[5])};
  }

  static LinearCrossEntropyGradArgs Bind(const Call& call) {
    const Buffer none = {DType::kFloat32, {}, nullptr};
    const Call again = {
        call.attrs, call.in, {none, none, none, call.out[1], call.out[0], call.out[2]}};
    const auto floats = [&](int input) { return static_cast<const float*>(call.in[input].data); };
    return {LinearCrossEntropy::Bind(again), floats(kFactor), floats(kForInputs), floats(kForBias)};
  }
};
MC_OP(LinearCrossEntropyGrad);

}  // namespace
}  // namespace manyclass::ops
