#include "ops/op.h"

namespace manyclass::ops {
namespace {

constexpr int64_t kMaxOutputElements = int64_t{1} << 40;

std::map<std::string, Op, std::less<>>& Registry() {
  static std::map<std::string, Op, std::less<>> ops;
  return ops;
}

template <class Device>
[[maybe_unused]] void KeepValues(const Op& op, const Device& device, const Call& call) {
  if (!op.reuse || !op.reuse->keeps_values) return;
  const Buffer& source = call.in[op.reuse->input];
  if (source.data != call.out[0].data) Copy(device, source.data, call.out[0].data, source.bytes());
}

}  // namespace

bool AddOp(Op op) { return Registry().emplace(op.name, op).second; }

const Op& FindOp(std::string_view name) {
  const auto found = Registry().find(name);
  if (found == Registry().end()) Refuse("there is no op named ", name);
  return found->second;
}

Shapes Op::Infer(const Shapes& in, const Attrs& attrs) const {
  Shapes out = infer(in, attrs);
  for (const Shape& shape : out) {
    if (shape.Elements() > kMaxOutputElements) {
      Refuse("an output may have at most 2^40 elements, but this one would have shape ", shape);
    }
  }
  return out;
}

#if MC_WITH_CPU
void Op::Run(const cpu::Device& device, const Call& call, bool check_values) const {
  if (check_values || host_only) check(call);
#if MC_EMULATE_CUDA  // A test build, in which host memory stands in for a GPU's.
  if (!host_only) return Run(cuda::Device{nullptr, device.scratch}, call);
#endif
  for (const Buffer& output : call.out) cpu::PreferHugePages(output.data, output.bytes());
  KeepValues(*this, device, call);
  on_cpu(device, call);
}
#endif

#if MC_WITH_CUDA
void Op::Run(const cuda::Device& device, const Call& call) const {
  if (host_only) Refuse(name, " runs on the host only");
  KeepValues(*this, device, call);
  on_cuda(device, call);
}
#endif

}  // namespace manyclass::ops
