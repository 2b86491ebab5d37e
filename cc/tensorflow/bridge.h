// What the shape functions, the TensorFlow kernel and the XLA kernel share.
#ifndef MANYCLASS_TENSORFLOW_BRIDGE_H_
#define MANYCLASS_TENSORFLOW_BRIDGE_H_

#include <string>

#include "absl/status/status.h"
#include "ops/op.h"
#include "tensorflow/core/framework/kernel_def_builder.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace manyclass::bridge {

inline constexpr std::string_view kPrefix = "Manyclass>";

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw status;
}

// Runs `body`, and turns what it throws into a status.
template <class Body>
absl::Status Guarded(Body body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const absl::Status& status) {
    return status;
  } catch (const BadInput& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory for a kernel's scratch space");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

// A node's attributes as ops::Attrs reads them.
inline std::string AttrText(const tensorflow::NodeDef& node) {
  std::map<std::string, std::string> sorted;
  for (const auto& [name, value] : node.attr()) {
    if (name[0] == '_') continue;
    std::string& text = sorted[name];
    if (value.has_s()) text = value.s();
    if (value.has_i()) text = std::to_string(value.i());
    if (value.has_b()) text = value.b() ? "1" : "0";
    for (int64_t item : value.list().i()) text += (text.empty() ? "" : ",") + std::to_string(item);
  }
  std::string text;
  for (const auto& [name, value] : sorted) text += name + "=" + value + ";";
  return text;
}

inline DType TypeOf(tensorflow::DataType type) {
  if (type == tensorflow::DT_HALF) return DType::kFloat16;
  if (type == tensorflow::DT_BFLOAT16) return DType::kBFloat16;
  if (type == tensorflow::DT_FLOAT) return DType::kFloat32;
  if (type == tensorflow::DT_DOUBLE) return DType::kFloat64;
  if (type == tensorflow::DT_INT32) return DType::kInt32;
  if (type == tensorflow::DT_INT64) return DType::kInt64;
  ops::Refuse("a variable of type ", tensorflow::DataTypeString(type), " is not supported");
}

inline ops::Shape ShapeOf(const tensorflow::TensorShape& shape) {
  const auto dims = shape.dim_sizes();
  return {{dims.begin(), dims.end()}};
}

[[noreturn]] inline void RefuseRepeatedVariable() {
  ops::Refuse("`table` and `slots` must be different variables");
}

template <class Kernel>
void Register(tensorflow::KernelDefBuilder& builder) {
  const auto make = [](tensorflow::OpKernelConstruction* context) -> tensorflow::OpKernel* {
    return new Kernel(context);
  };
  tensorflow::kernel_factory::OpKernelRegistrar(builder.Build(), "Manyclass", make);
}

inline std::string NameOf(const ops::Op& op) { return std::string(kPrefix) + op.name; }

// A node's op and attributes. It refuses types that do not go together.
struct Node {
  explicit Node(tensorflow::OpKernelConstruction* context)
      : op(ops::FindOp(context->def().op().substr(kPrefix.size()))),
        attr_text(AttrText(context->def())),
        attrs(attr_text) {
    const auto& all = context->def().attr();
    if (!all.contains("Wide")) return;
    const tensorflow::DataType type = all.at("T").type();
    const bool unused = all.contains("Sources") && all.at("N").i() == 0;
    if (!unused &&
        (type == tensorflow::DT_DOUBLE) != (all.at("Wide").type() == tensorflow::DT_DOUBLE)) {
      ops::Refuse("`Wide` must be float64 for float64 inputs and float32 for others, got ",
                  tensorflow::DataTypeString(all.at("Wide").type()), " for ",
                  tensorflow::DataTypeString(type));
    }
  }

  bool Updates(int input) const { return op.first_updated && input >= *op.first_updated; }

  const ops::Op& op;
  const std::string attr_text;
  const ops::Attrs attrs;
};

}  // namespace manyclass::bridge

#endif  // MANYCLASS_TENSORFLOW_BRIDGE_H_
