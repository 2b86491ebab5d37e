// The signature of every op. The headers in common/ say what the tensors hold.
//
// An exported model may contain any of these, so a signature only ever gains attributes with
// defaults.
#include "tensorflow/bridge.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace manyclass::bridge {
namespace {

using ::tensorflow::shape_inference::InferenceContext;
using ::tensorflow::shape_inference::ShapeHandle;

ops::Shape InputShape(InferenceContext* context, int input, bool is_variable) {
  ShapeHandle handle = context->input(input);
  if (is_variable) {
    const auto* held = context->input_handle_shapes_and_types(input);
    if (held == nullptr || held->empty()) return ops::Shape::Unranked();
    handle = held->front().shape;
  }
  if (!context->RankKnown(handle)) return ops::Shape::Unranked();
  ops::Shape shape;
  for (int i = 0; i < context->Rank(handle); ++i) {
    shape.dims.push_back(context->Value(context->Dim(handle, i)));
  }
  return shape;
}

// The op's own Infer, as a shape function.
auto InferredBy(const char* name) {
  return [name](InferenceContext* context) {
    return Guarded([&] {
      const tensorflow::OpDef* definition = nullptr;
      Must(tensorflow::OpRegistry::Global()->LookUpOpDef(std::string(kPrefix) + name, &definition));
      tensorflow::NodeDef node;
      for (const auto& attr : definition->attr()) {
        const tensorflow::AttrValue* value = context->GetAttr(attr.name());
        (*node.mutable_attr())[attr.name()] = value != nullptr ? *value : attr.default_value();
      }
      tensorflow::DataTypeVector types;
      Must(tensorflow::InputTypesForNode(node, *definition, &types));
      if (static_cast<int>(types.size()) != context->num_inputs()) {
        ops::Refuse("expected ", types.size(), " inputs, got ", context->num_inputs());
      }
      ops::Shapes in;
      for (int i = 0; i < context->num_inputs(); ++i) {
        in.push_back(InputShape(context, i, types[i] == tensorflow::DT_RESOURCE));
      }
      int output = 0;
      for (const ops::Shape& shape : ops::FindOp(name).Infer(in, ops::Attrs(AttrText(node)))) {
        std::vector<tensorflow::shape_inference::DimensionHandle> dims;
        for (int64_t dim : shape.dims) dims.push_back(context->MakeDim(dim));
        context->set_output(output++,
                            shape.ranked ? context->MakeShape(dims) : context->UnknownShape());
      }
    });
  };
}

// `Wide` is float64 for float64 and float32 otherwise. A `Source` is a table or its variable.
#define FLOATS "{half, bfloat16, float, double}"
#define WIDE "Wide: {float, double}"
#define SOURCES "{half, bfloat16, float, double, resource}"

REGISTER_OP("Manyclass>ClassCenterSample")
    .Input("labels: int64")
    .Input("seed: int64")
    .Output("remapped: int64")
    .Output("sampled: int64")
    .Output("counts: int64")
    .Attr("num_classes: list(int)")
    .Attr("num_samples: list(int)")
    .Attr("rank: int = 0")
    .Attr("ignore_index: int = -100")
    .Attr("fixed_length: bool = false")
    .Attr("aligned: bool = false")  // Whether `sampled` is padded to a multiple of 8.
    .SetShapeFn(InferredBy("ClassCenterSample"));

#define SOFTMAX_ROWS           \
  Input("scores: T")           \
      .Input("labels: int64")  \
      .Input("span: int64")    \
      .Input("settings: Wide") \
      .Attr("T: " FLOATS)      \
      .Attr(WIDE)              \
      .Attr("ignore_index: int = -100")

REGISTER_OP("Manyclass>SoftmaxStats")
    .SOFTMAX_ROWS.Input("reference: Wide")
    .Output("stats: Wide")
    .SetShapeFn(InferredBy("SoftmaxStats"));

REGISTER_OP("Manyclass>SoftmaxCrossEntropy")
    .SOFTMAX_ROWS.Input("stats: Wide")
    .Input("margins: Wide")
    .Output("loss: Wide")
    .Output("plain_loss: Wide")
    .Output("ahead: Wide")
    .Output("slopes: Wide")
    .Attr("margin: {'none', 'falling', 'cosine'} = 'none'")
    .SetShapeFn(InferredBy("SoftmaxCrossEntropy"));

REGISTER_OP("Manyclass>SoftmaxCrossEntropyGrad")
    .SOFTMAX_ROWS.Input("slopes: Wide")
    .Input("upstream: Wide")
    .Output("gradient: T")
    .SetShapeFn(InferredBy("SoftmaxCrossEntropyGrad"));

#define LINEAR_ROWS                      \
  Input("inputs: float")                 \
      .Input("table: Source")            \
      .Input("bias: float")              \
      .Input("labels: int64")            \
      .Input("weights: float")           \
      .Input("smoothing: float")         \
      .Attr("Source: {float, resource}") \
      .Attr("ignore_index: int = -100")  \
      .Attr("frozen: bool = false")  // If true, `for_table` has no rows.

REGISTER_OP("Manyclass>LinearCrossEntropy")
    .LINEAR_ROWS.Output("loss: float")
    .Output("plain_loss: float")
    .Output("ahead: float")
    .Output("for_inputs: float")
    .Output("for_table: float")
    .Output("for_bias: float")
    .SetShapeFn(InferredBy("LinearCrossEntropy"));

REGISTER_OP("Manyclass>LinearCrossEntropyGrad")
    .LINEAR_ROWS.Input("factor: float")
    .Input("earlier_for_inputs: float")
    .Input("earlier_for_table: float")
    .Input("earlier_for_bias: float")
    .Output("for_table: float")
    .Output("for_inputs: float")
    .Output("for_bias: float")
    .SetShapeFn(InferredBy("LinearCrossEntropyGrad"));

#define SIGMOID_ROWS          \
  Input("scores: T")          \
      .Input("keys: int64")   \
      .Input("targets: Wide") \
      .Input("span: int64")   \
      .Input("weights: Wide") \
      .Attr("T: " FLOATS)     \
      .Attr(WIDE)

REGISTER_OP("Manyclass>SigmoidCrossEntropy")
    .SIGMOID_ROWS.Output("loss: Wide")
    .Output("best_score: Wide")
    .Output("best: int64")
    .SetShapeFn(InferredBy("SigmoidCrossEntropy"));

REGISTER_OP("Manyclass>SigmoidCrossEntropyGrad")
    .SIGMOID_ROWS.Input("upstream: Wide")
    .Output("gradient: T")
    .SetShapeFn(InferredBy("SigmoidCrossEntropyGrad"));

#define LINEAR_SIGMOID_ROWS              \
  Input("inputs: float")                 \
      .Input("table: Source")            \
      .Input("bias: float")              \
      .Input("keys: int64")              \
      .Input("targets: float")           \
      .Input("weights: float")           \
      .Attr("Source: {float, resource}") \
      .Attr("frozen: bool = false")

REGISTER_OP("Manyclass>LinearSigmoid")
    .LINEAR_SIGMOID_ROWS.Output("loss: float")
    .Output("best: int64")
    .Output("for_inputs: float")
    .Output("for_table: float")
    .Output("for_bias: float")
    .SetShapeFn(InferredBy("LinearSigmoid"));

REGISTER_OP("Manyclass>LinearSigmoidGrad")
    .LINEAR_SIGMOID_ROWS.Input("factor: float")
    .Input("earlier_for_inputs: float")
    .Input("earlier_for_table: float")
    .Input("earlier_for_bias: float")
    .Output("for_table: float")
    .Output("for_inputs: float")
    .Output("for_bias: float")
    .SetShapeFn(InferredBy("LinearSigmoidGrad"));

#define PRODUCT                                          \
  Input("inputs: T")                                     \
      .Input("table: Source")                            \
      .Attr("T: {half, bfloat16, float}")                \
      .Attr("Source: {half, bfloat16, float, resource}") \
      .Attr("normalize: bool = false")                   \
      .SetIsStateful()

// With `whole`, `ids` is empty and stands for all rows. `Table` is the type of the table's
// gradient.
#define SOME_ROWS PRODUCT.Input("ids: int64").Attr("whole: bool = false").Attr("Table: " FLOATS)

REGISTER_OP("Manyclass>RowScores")
    .SOME_ROWS.Output("scores: T")
    .SetShapeFn(InferredBy("RowScores"));

REGISTER_OP("Manyclass>RowScoresGrad")
    .SOME_ROWS.Input("upstream: T")
    .Output("for_inputs: float")
    .Output("for_vectors: float")
    .Attr("frozen: bool = false")  // If true, `for_vectors` is empty.
    .SetShapeFn(InferredBy("RowScoresGrad"));

// `places` has shape [k, 0], since XLA needs k as a shape.
#define SELECTION               \
  Input("places: float")        \
      .Input("span: int64")     \
      .Input("allowed: half")   \
      .Input("excluded: int64") \
      .Output("values: float")  \
      .Output("ids: int64")

REGISTER_OP("Manyclass>TopScores")
    .SELECTION.Input("scores: float")
    .Input("bias: N * float")  // None, or one to add to each row.
    .Attr("N: int >= 0 = 0")
    .SetShapeFn(InferredBy("TopScores"));

REGISTER_OP("Manyclass>TopRows")
    .SELECTION.PRODUCT
    .Input("bias: Bias")  // It may be empty.
    .Attr("Bias: {float, resource}")
    .Attr("ceiling: int = 0")  // 0 for none.
    .SetShapeFn(InferredBy("TopRows"));

#define HARD_ROWS             \
  Input("probs: T")           \
      .Input("labels: int64") \
      .Attr("T: " FLOATS)     \
      .Attr(WIDE)             \
      .Attr("ignore_index: int = -100")

REGISTER_OP("Manyclass>CrossEntropy")
    .HARD_ROWS.Output("loss: Wide")
    .SetShapeFn(InferredBy("CrossEntropy"));

REGISTER_OP("Manyclass>CrossEntropyGrad")
    .HARD_ROWS.Input("upstream: Wide")
    .Output("gradient: T")
    .SetShapeFn(InferredBy("CrossEntropyGrad"));

#define SOFT_ROWS               \
  Input("scores: T")            \
      .Input("labels: Wide")    \
      .Input("smoothing: Wide") \
      .Attr("T: " FLOATS)       \
      .Attr(WIDE)               \
      .Attr("from_logits: bool")

REGISTER_OP("Manyclass>SoftCrossEntropy")
    .SOFT_ROWS.Output("loss: Wide")
    .Output("slopes: Wide")
    .SetShapeFn(InferredBy("SoftCrossEntropy"));

REGISTER_OP("Manyclass>SoftCrossEntropyGrad")
    .SOFT_ROWS.Input("slopes: Wide")
    .Input("upstream: Wide")
    .Output("gradient: T")
    .SetShapeFn(InferredBy("SoftCrossEntropyGrad"));

REGISTER_OP("Manyclass>KthValue")
    .Input("x: T")
    .Input("k: int64")
    .Output("values: T")
    .Output("indices: int64")
    .Attr("T: {half, bfloat16, float, double, int32, int64}")
    .Attr("axis: int = -1")
    .Attr("keepdims: bool = false")
    .SetShapeFn(InferredBy("KthValue"));

REGISTER_OP("Manyclass>KthValueGrad")
    .Input("x: T")
    .Input("indices: int64")
    .Input("upstream: T")
    .Output("gradient: T")
    .Attr("T: " FLOATS)
    .Attr("axis: int = -1")
    .Attr("keepdims: bool = false")
    .SetShapeFn(InferredBy("KthValueGrad"));

REGISTER_OP("Manyclass>GatherRows")
    .Input("table: Source")
    .Input("ids: int64")
    .Output("rows: T")
    .Output("inverse_norms: Wide")
    .Attr("Source: " SOURCES)
    .Attr("Table: " FLOATS)
    .Attr("T: " FLOATS)
    .Attr(WIDE)
    .Attr("normalize: bool = false")
    .Attr("padded: bool = false")
    .SetIsStateful()
    .SetShapeFn(InferredBy("GatherRows"));

REGISTER_OP("Manyclass>GatherRowsGrad")
    .Input("upstream: T")
    .Input("rows: T")
    .Input("inverse_norms: Wide")
    .Output("gradient: Table")
    .Attr("Table: " FLOATS)
    .Attr("T: " FLOATS)
    .Attr(WIDE)
    .SetShapeFn(InferredBy("GatherRowsGrad"));

REGISTER_OP("Manyclass>PoolRows")
    .Input("table: Source")
    .Input("ids: int64")
    .Input("weights: Wide")
    .Input("splits: int64")
    .Output("sums: T")
    .Attr("Source: " SOURCES)
    .Attr("Table: " FLOATS)
    .Attr("T: " FLOATS)
    .Attr(WIDE)
    .Attr("fixed_weights: bool = false")  // Whether the weights get no gradient.
    .SetIsStateful()
    .SetShapeFn(InferredBy("PoolRows"));

REGISTER_OP("Manyclass>AddRows")
    .Input("total: T")
    .Input("rows: T")
    .Input("first: int64")
    .Output("sum: T")
    .Attr("T: " FLOATS)
    .SetShapeFn(InferredBy("AddRows"));

#define ROW_STEP                                                                           \
  Input("ids: int64")                                                                      \
      .Input("values: T")                                                                  \
      .Input("settings: Wide")                                                             \
      .Input("table: resource")                                                            \
      .Input("slots: N * resource")                                                        \
      .Attr("T: " FLOATS)                                                                  \
      .Attr(WIDE)                                                                          \
      .Attr("N: int >= 0")                                                                 \
      .Attr(                                                                               \
          "rule: {'assign', 'sgd', 'momentum', 'nesterov', 'adam', 'amsgrad', 'adagrad', " \
          "'row_adagrad'}")                                                                \
      .Attr("distinct: bool = false")                                                      \
      .SetIsStateful()

REGISTER_OP("Manyclass>UpdateRows").ROW_STEP.SetShapeFn(InferredBy("UpdateRows"));

REGISTER_OP("Manyclass>UpdateOuterRows")
    .Input("factors: Wide")
    .ROW_STEP.SetShapeFn(InferredBy("UpdateOuterRows"));

REGISTER_OP("Manyclass>UpdateRoundedRows")
    .Input("key: int64")
    .ROW_STEP.SetShapeFn(InferredBy("UpdateRoundedRows"));

REGISTER_OP("Manyclass>UpdateRoundedOuterRows")
    .Input("key: int64")
    .Input("factors: Wide")
    .ROW_STEP.SetShapeFn(InferredBy("UpdateRoundedOuterRows"));

#define PRODUCT_STEP                           \
  Input("inputs: Factor")                      \
      .Input("scored: int64")                  \
      .Input("upstream: Factor")               \
      .Attr("Factor: {half, bfloat16, float}") \
      .Attr("normalize: bool = false")         \
      .ROW_STEP

REGISTER_OP("Manyclass>UpdateProductRows").PRODUCT_STEP.SetShapeFn(InferredBy("UpdateProductRows"));

REGISTER_OP("Manyclass>UpdateRoundedProductRows")
    .Input("key: int64")
    .PRODUCT_STEP.SetShapeFn(InferredBy("UpdateRoundedProductRows"));

REGISTER_OP("Manyclass>FillRows")
    .Input("key: int64")
    .Input("settings: float")
    .Input("table: resource")
    .Attr("normal: bool")
    .SetIsStateful()
    .SetShapeFn(InferredBy("FillRows"));

REGISTER_OP("Manyclass>SumRows")
    .Input("ids: int64")
    .Input("values: T")
    .Output("distinct_ids: int64")
    .Output("sums: T")
    .Attr("T: " FLOATS)
    .Attr("table_rows: int")
    .SetShapeFn(InferredBy("SumRows"));

REGISTER_OP("Manyclass>SquareRows")
    .Input("factors: Wide")
    .Input("ids: int64")
    .Input("values: T")
    .Output("squares: Wide")
    .Attr("T: " FLOATS)
    .Attr(WIDE)
    .Attr("table_rows: int")
    .Attr("distinct: bool = false")
    .SetShapeFn(InferredBy("SquareRows"));

REGISTER_OP("Manyclass>AliasTable")
    .Input("weights: double")
    .Output("probs: double")
    .Output("table: int64")
    .SetShapeFn(InferredBy("AliasTable"));

REGISTER_OP("Manyclass>NoiseSample")
    .Input("table: Source")
    .Input("positions: int64")
    .Input("seed: int64")
    .Output("ids: int64")
    .Attr("Source: {int64, resource}")
    .Attr("num_classes: int")
    .SetIsStateful()
    .SetShapeFn(InferredBy("NoiseSample"));

REGISTER_OP("Manyclass>NceIds")
    .Input("labels: int64")
    .Input("negatives: int64")
    .Output("ids: int64")
    .Attr("num_classes: int")
    .Attr("ignore_index: int = -100")
    .SetShapeFn(InferredBy("NceIds"));

REGISTER_OP("Manyclass>NceLoss")
    .Input("labels: int64")
    .Input("negatives: int64")
    .Input("offsets: Wide")
    .Input("log_expected: Wide")
    .Input("inputs: N * T")
    .Input("weights: Sources")
    .Output("loss: Wide")
    .Output("scores: Wide")
    .Output("slopes: Wide")
    .Output("directions: N * Wide")
    .Attr("N: int >= 0")
    .Attr("Sources: list(" SOURCES ") >= 0")
    .Attr("Table: " FLOATS)
    .Attr("T: " FLOATS " = DT_FLOAT")
    .Attr(WIDE)
    .Attr("num_classes: int")
    .Attr("activation: {'sigmoid', 'exp'} = 'sigmoid'")
    .Attr("ignore_index: int = -100")
    .SetIsStateful()
    .SetShapeFn(InferredBy("NceLoss"));

REGISTER_OP("Manyclass>NceLossGrad")
    .Input("inputs: T")
    .Input("slopes: Wide")
    .Output("gradient: Table")
    .Attr("Table: " FLOATS)
    .Attr("T: " FLOATS)
    .Attr(WIDE)
    .SetShapeFn(InferredBy("NceLossGrad"));

}  // namespace
}  // namespace manyclass::bridge
