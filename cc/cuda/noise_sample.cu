#include "cuda/launch.cuh"

namespace manyclass::cuda {
namespace {

MC_KERNEL void Draw(NoiseSampleArgs args) {
  const uint64_t stream = args.Stream();
  ForEach(args.count, [&](int64_t i) { args.ids[i] = args.Draw(stream, i); });
}

}  // namespace

void Run(const Device& device, const NoiseSampleArgs& args) {
  Launch(device, GridFor(args.count), Draw, args);
}

}  // namespace manyclass::cuda
