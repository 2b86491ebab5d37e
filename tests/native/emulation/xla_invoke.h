#ifndef MANYCLASS_TESTS_NATIVE_EMULATION_XLA_INVOKE_H_
#define MANYCLASS_TESTS_NATIVE_EMULATION_XLA_INVOKE_H_

#include "ops/op.h"

namespace emulation {

using Buffers = std::vector<manyclass::ops::Buffer>;

// Has XLA call the handler that is registered for CUDA, on a Card, and waits for the results.
// It throws BadInput or std::runtime_error with XLA's message.
void InvokeOnGpu(std::string_view op, std::string_view attrs, const Buffers& operands,
                 const Buffers& results);

}  // namespace emulation

#endif  // MANYCLASS_TESTS_NATIVE_EMULATION_XLA_INVOKE_H_
