#include <string>

#include "cuda/launch.cuh"

namespace manyclass::cuda {

void Must(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

int64_t MostBlocks() {
  constexpr int64_t kBlocksPerMultiprocessor = 32;  // Several waves, so that the last is short.
  int current = 0, multiprocessors = 0;
  Must(cudaGetDevice(&current));
  Must(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, current));
  return multiprocessors * kBlocksPerMultiprocessor;
}

void Zero(const Device& device, void* to, int64_t bytes) {
  if (bytes > 0) Must(cudaMemsetAsync(to, 0, bytes, static_cast<cudaStream_t>(device.stream)));
}

void Copy(const Device& device, const void* from, void* to, int64_t bytes) {
  if (bytes == 0) return;
  Must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                       static_cast<cudaStream_t>(device.stream)));
}

}  // namespace manyclass::cuda
