// In the emulated library, the custom calls that XLA compiles for the host go to the GPU's handler.
#include <atomic>

#include "ffi/handlers.h"
#include "xla/ffi/api/api.h"
#include "xla_invoke.h"

namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace emulation {
namespace {

using ::manyclass::DType;

std::atomic<int64_t> finished_calls{0};

std::string_view Attribute(const XLA_FFI_Attrs& attrs, std::string_view name) {
  const auto text = [](const void* span) {
    const auto [start, length] = *static_cast<const XLA_FFI_ByteSpan*>(span);
    return std::string_view(start, length);
  };
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (text(attrs.names[i]) == name) return text(attrs.attrs[i]);
  }
  manyclass::ops::Refuse("the custom call has no attribute ", name);
}

Buffers BuffersOf(void** list, int64_t size) {
  static const std::map<XLA_FFI_DataType, DType> kTypes = {
      {XLA_FFI_DataType_F16, DType::kFloat16}, {XLA_FFI_DataType_BF16, DType::kBFloat16},
      {XLA_FFI_DataType_F32, DType::kFloat32}, {XLA_FFI_DataType_F64, DType::kFloat64},
      {XLA_FFI_DataType_S32, DType::kInt32},   {XLA_FFI_DataType_S64, DType::kInt64}};
  Buffers buffers;
  for (int64_t i = 0; i < size; ++i) {
    const auto& from = *static_cast<const XLA_FFI_Buffer*>(list[i]);
    buffers.push_back({kTypes.at(from.dtype), {{from.dims, from.dims + from.rank}}, from.data});
  }
  return buffers;
}

XLA_FFI_Error* Error(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* OnHost(XLA_FFI_CallFrame* frame) try {
  if (frame->attrs.size == 0) return manyclass_on_host(frame);  // XLA is asking for its version.
  const std::string_view op = Attribute(frame->attrs, "op");
  if (manyclass::ops::FindOp(op).host_only) return manyclass_on_host(frame);
  InvokeOnGpu(op, Attribute(frame->attrs, "attrs"), BuffersOf(frame->args.args, frame->args.size),
              BuffersOf(frame->rets.rets, frame->rets.size));
  ++finished_calls;
  return nullptr;
} catch (const manyclass::BadInput& error) {
  return Error(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, error.what());
} catch (const std::exception& error) {
  return Error(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
}
XLA_FFI_REGISTER_HANDLER(xla::ffi::GetXlaFfiApi(), "manyclass", "Host", OnHost);

}  // namespace

extern "C" __attribute__((visibility("default"))) int64_t manyclass_gpu_handler_calls() {
  return finished_calls;
}

}  // namespace emulation
