// Lowers any op to an XLA custom call of its native kernel, which ffi/handlers.cc receives.
#include <set>

#include "tensorflow/bridge.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/xla_reads.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/layout_util.h"
#include "xla/shape_util.h"

namespace manyclass::bridge {
namespace {

xla::Shape RowMajor(tensorflow::DataType type, const std::vector<int64_t>& dims) {
  tensorflow::TensorShape shape;
  Must(tensorflow::TensorShape::BuildTensorShape(dims, &shape));
  xla::Shape converted;
  Must(tensorflow::TensorShapeToXLAShape(type, shape, &converted));
  xla::LayoutUtil::SetToDefaultLayout(&converted);
  return converted;
}

// Each variable's value at the start of the program, and its latest value.
std::vector<xla::XlaOp> ValuesOfVariables(tensorflow::XlaOpKernelContext* context) {
  std::vector<xla::XlaOp> values;
  for (const auto& variable : context->xla_context()->resources()) {
    values.insert(values.end(), {variable->initial_value(), variable->value()});
  }
  return values;
}

class Kernel : public tensorflow::XlaOpKernel {
 public:
  explicit Kernel(tensorflow::OpKernelConstruction* context) : XlaOpKernel(context) {
    context->SetStatus(Guarded([&] { node_.emplace(context); }));
  }

  void Compile(tensorflow::XlaOpKernelContext* context) override {
    context->SetStatus(Guarded([&] { Lower(context); }));
  }

 private:
  void Lower(tensorflow::XlaOpKernelContext* context) const {
    const ops::Op& op = node_->op;
    std::vector<xla::XlaOp> operands;
    std::vector<tensorflow::DataType> types;
    std::vector<xla::Shape> operand_shapes, result_shapes;
    ops::Shapes shapes;
    std::set<const tensorflow::XlaResource*> updated;
    for (int i = 0; i < context->num_inputs(); ++i) {
      tensorflow::DataType& type = types.emplace_back(context->input_type(i));
      if (type == tensorflow::DT_RESOURCE) {
        tensorflow::XlaResource* variable = nullptr;
        Must(context->GetResourceInput(i, &variable));
        if (node_->Updates(i) && !updated.insert(variable).second) RefuseRepeatedVariable();
        tensorflow::TensorShape shape;
        Must(context->GetVariableTypeAndShape(i, &type, &shape));
        TypeOf(type);  // Refuses a type that no kernel takes.
        Must(context->ReadVariableInput(i, type, &shape, &operands.emplace_back()));
      } else {
        operands.push_back(context->Input(i));
      }
      const absl::StatusOr<xla::Shape> actual = context->builder()->GetShape(operands.back());
      Must(actual.status());
      if (!actual->is_static()) {
        ops::Refuse(op.name, " needs shapes that do not depend on the data under XLA, got ",
                    actual->ToString(), ". Mark rows with ignore_index instead of removing them");
      }
      shapes.push_back({{actual->dimensions().begin(), actual->dimensions().end()}});
      operand_shapes.push_back(RowMajor(type, shapes.back().dims));
    }
    for (const ops::Shape& shape : op.Infer(shapes, node_->attrs)) {
      const int index = static_cast<int>(result_shapes.size());
      result_shapes.push_back(RowMajor(context->expected_output_dtype(index), shape.dims));
    }

    // A changed variable is one more result, in the memory of its operand.
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    if (op.reuse && result_shapes[0] == operand_shapes[op.reuse->input]) {
      aliases.push_back({{0}, {op.reuse->input, {}}});
    }
    for (int i = 0; i < context->num_inputs(); ++i) {
      if (!node_->Updates(i)) continue;
      aliases.push_back({{static_cast<int64_t>(result_shapes.size())}, {i, {}}});
      result_shapes.push_back(operand_shapes[i]);
    }

    std::string attrs = node_->attr_text;
    if (op.first_updated) {
      const auto reads = UnorderedReads(absl::MakeSpan(operands).subspan(*op.first_updated),
                                        operands, ValuesOfVariables(context));
      attrs += "ignored_operands=" + std::to_string(reads.size()) + ";";
      for (const xla::XlaOp read : reads) {
        operands.push_back(read);
        xla::LayoutUtil::SetToDefaultLayout(
            &operand_shapes.emplace_back(*context->builder()->GetShape(read)));
      }
    }

    // For a GPU, XLA fuses a call with the slices that it reads, and fails on a tuple of one there.
    const bool single = result_shapes.size() == 1;
    if (single && !aliases.empty()) aliases[0].first.clear();
    const xla::XlaOp results = xla::CustomCallWithLayout(
        context->builder(), "manyclass", operands,
        single ? result_shapes[0] : xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes,
        "{op = \"" + op.name + "\", attrs = \"" + attrs + "\"}",
        /*has_side_effect=*/false, aliases, /*literal=*/nullptr, xla::SCHEDULE_NONE,
        xla::API_VERSION_TYPED_FFI);
    const auto result_at = [&](int i) {
      return single ? results : xla::GetTupleElement(results, i);
    };
    int result = 0;
    for (; result < context->num_outputs(); ++result) context->SetOutput(result, result_at(result));
    for (int i = 0; i < context->num_inputs(); ++i) {
      if (!node_->Updates(i)) continue;
      Must(context->AssignVariable(i, types[i], result_at(result++)));
    }
  }

  std::optional<Node> node_;
};

// REGISTER_XLA_OP would be lost if any op had run before this library was loaded.
const bool kRegistered = [] {
  for (const ops::Op* op : ops::AllOps()) {
    tensorflow::KernelDefBuilder cpu(NameOf(*op).c_str()), gpu(NameOf(*op).c_str());
    Register<Kernel>(cpu.Device("XLA_CPU_JIT"));
    if (!op->host_only) Register<Kernel>(gpu.Device("XLA_GPU_JIT"));
  }
  return true;
}();

}  // namespace
}  // namespace manyclass::bridge
