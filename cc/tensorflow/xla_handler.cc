// Receives the custom calls that xla_kernel.cc emits, and runs their ops.
#include <cstdlib>
#include <memory>

#include "ops/op.h"
#include "xla/ffi/api/ffi.h"

namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();  // Its header clashes with the public one above.
}

namespace manyclass::bridge {
namespace {

namespace ffi = ::xla::ffi;

ops::Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  return {type == ffi::F16    ? DType::kFloat16
          : type == ffi::BF16 ? DType::kBFloat16
          : type == ffi::F32  ? DType::kFloat32
          : type == ffi::F64  ? DType::kFloat64
          : type == ffi::S32  ? DType::kInt32
                              : DType::kInt64,
          {{buffer.dimensions().begin(), buffer.dimensions().end()}},
          buffer.untyped_data()};
}

template <class Run>
ffi::Error Handle(std::string_view name, std::string_view attr_text, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, Run run) try {
  const ops::Attrs attrs(attr_text);
  ops::Call call = {attrs, {}, {}};
  for (size_t i = 0; i < operands.size(); ++i) {
    call.in.push_back(BufferOf(*operands.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call.out.push_back(BufferOf(**results.get<ffi::AnyBuffer>(i)));
  }
  run(ops::FindOp(name), call);
  return ffi::Error::Success();
} catch (const BadInput& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "out of memory for a kernel's scratch space"};
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

auto BindCall() {
  return ffi::Ffi::Bind()
      .Attr<std::string_view>("op")
      .Attr<std::string_view>("attrs")
      .RemainingArgs()
      .RemainingRets();
}

ffi::Error OnHost(std::string_view name, std::string_view attrs, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::ThreadPool pool) {
  std::vector<std::unique_ptr<void, void (*)(void*)>> borrowed;
  const auto allocate = [&](int64_t bytes) {
    return borrowed.emplace_back(std::aligned_alloc(64, CeilDiv(bytes, 64) * 64), std::free).get();
  };
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  const cpu::Device device = {std::max<int>(pool.num_threads(), 1), schedule, {allocate}};
  // Values go unchecked, as on a GPU, so that a compiled step means the same on both.
  return Handle(name, attrs, operands, results, [&](const ops::Op& op, const ops::Call& call) {
    op.Run(device, call, /*check_values=*/false);
  });
}
XLA_FFI_DEFINE_HANDLER(kOnHost, OnHost, BindCall().Ctx<ffi::ThreadPool>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "manyclass", "Host", kOnHost);

#if MC_WITH_GPU
ffi::Error OnGpu(std::string_view name, std::string_view attrs, ffi::RemainingArgs operands,
                 ffi::RemainingRets results, void* stream, ffi::ScratchAllocator memory) {
  const auto allocate = [&](int64_t bytes) { return memory.Allocate(bytes, 64).value_or(nullptr); };
  return Handle(name, attrs, operands, results, [&](const ops::Op& op, const ops::Call& call) {
    op.Run(cuda::Device{stream, {allocate}}, call);
  });
}
XLA_FFI_DEFINE_HANDLER(kOnGpu, OnGpu,
                       BindCall().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), "manyclass", "CUDA", kOnGpu);
#endif

}  // namespace
}  // namespace manyclass::bridge
