// What XLA's GPU runtime does for a custom call. Only the stream and the allocator are ours.
#include "xla_invoke.h"

#include "card.h"
#include "xla/ffi/call_frame.h"
#include "xla/ffi/ffi_registry.h"
#include "xla/ffi/invoke.h"
#include "xla/stream_executor/device_address_allocator.h"
#include "xla/stream_executor/stream.h"

namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace emulation {
namespace {

namespace ffi = ::xla::ffi;
namespace se = ::stream_executor;
using ::absl::Status;
using Address = se::DeviceAddressBase;

// A handler gets the platform's handle, and can reach nothing else.
class Stream : public se::Stream {
 public:
  explicit Stream(Card& card) : card_(card) {}
  PlatformSpecificHandle platform_specific_handle() const override { return {card_.stream()}; }
  bool ok() const override { return true; }

 private:
#define MC_UNREACHED(...) \
  __VA_ARGS__ override { std::abort(); }
  MC_UNREACHED(absl::StatusOr<se::Stream*> GetOrCreateSubStream())
  MC_UNREACHED(void ReturnSubStream(se::Stream*))
  MC_UNREACHED(Status WaitFor(se::Stream*))
  MC_UNREACHED(Status WaitFor(se::Event*))
  MC_UNREACHED(Status RecordEvent(se::Event*))
  MC_UNREACHED(Status Memcpy(void*, const Address&, uint64_t))
  MC_UNREACHED(Status Memcpy(Address*, const void*, uint64_t))
  MC_UNREACHED(Status BlockHostUntilDone())
  MC_UNREACHED(Status DoHostCallbackWithStatus(absl::AnyInvocable<Status() &&>))
  MC_UNREACHED(se::StreamExecutor* parent() const)
  MC_UNREACHED(se::CudaComputeCapability GetCudaComputeCapability() const)
  MC_UNREACHED(se::RocmComputeCapability GetRocmComputeCapability() const)
  MC_UNREACHED(se::OneAPIComputeCapability GetOneAPIComputeCapability() const)
  MC_UNREACHED(std::variant<se::StreamPriority, int> priority() const)
  MC_UNREACHED(const std::string& GetName() const)
  MC_UNREACHED(void SetName(std::string))

  Card& card_;
};

class Allocator : public se::DeviceAddressAllocator {
 public:
  explicit Allocator(Card& card) : DeviceAddressAllocator(nullptr), card_(card) {}

  absl::StatusOr<se::ScopedDeviceAddress<uint8_t>> Allocate(int device, uint64_t bytes, bool,
                                                            int64_t) override {
    void* memory = card_.Allocate(bytes);
    if (memory == nullptr) return absl::ResourceExhaustedError("the host is out of memory");
    return se::ScopedDeviceAddress<uint8_t>(Address(memory, bytes), device, this);
  }

  Status Deallocate(int, Address memory) override {
    card_.Free(memory.opaque(), memory.size());
    return absl::OkStatus();
  }

 private:
  MC_UNREACHED(absl::StatusOr<se::Stream*> GetStream(int))

  Card& card_;
};

xla::PrimitiveType TypeOf(const manyclass::ops::Buffer& buffer) {
  constexpr xla::PrimitiveType kByDType[] = {xla::F16, xla::BF16, xla::F32,
                                             xla::F64, xla::S32,  xla::S64};
  return kByDType[static_cast<int>(buffer.type)];
}

void Must(const Status& status) {
  if (absl::IsInvalidArgument(status)) throw manyclass::BadInput(std::string(status.message()));
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

}  // namespace

void InvokeOnGpu(std::string_view op, std::string_view attrs, const Buffers& operands,
                 const Buffers& results) {
  const absl::StatusOr<ffi::HandlerRegistration> handler = ffi::FindHandler("manyclass", "CUDA");
  Must(handler.status());
  if (ffi::IsCommandBufferCompatible(handler->metadata)) {
    throw std::runtime_error("a command buffer would replay kernels on freed scratch memory");
  }

  Card card;
  ffi::CallFrameBuilder builder(operands.size(), results.size());
  for (const auto& buffer : operands) {
    const Address address(card.Operand(buffer.data, buffer.bytes()), buffer.bytes());
    builder.AddBufferArg(address, TypeOf(buffer), buffer.shape.dims);
  }
  for (const auto& buffer : results) {
    const Address address(card.Result(buffer.data, buffer.bytes()), buffer.bytes());
    builder.AddBufferRet(address, TypeOf(buffer), buffer.shape.dims);
  }
  ffi::CallFrameBuilder::AttributesBuilder attributes;
  attributes.Insert("op", std::string(op));
  attributes.Insert("attrs", std::string(attrs));
  builder.AddAttributes(attributes.Build());
  ffi::CallFrame frame = builder.Build();

  Stream stream(card);
  Allocator allocator(card);
  ffi::InvokeContext context;
  context.device_ordinal = 0;
  auto& gpu = context.backend_context.emplace<ffi::InvokeContext::GpuContext>();
  gpu.stream = &stream;
  gpu.allocator = &allocator;
  const Status status = ffi::Invoke(ffi::GetXlaFfiApi(), handler->bundle.execute, frame, context);
  card.Finish();
  Must(status);
}

}  // namespace emulation
