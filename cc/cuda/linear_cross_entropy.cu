// A thread for each element of a product. That is far slower than cuBLAS, so tf_ops takes the
// chunked path wherever it sees a GPU; this serves graphs that were traced without one.
#include "cuda/launch.cuh"

namespace manyclass::cuda {
namespace {

struct Constants {
  Span span;
  SoftmaxSettings<float> settings;
};

MC_KERNEL void WriteConstants(LinearCrossEntropyArgs args, Constants* constants) {
  ForEach(1, [&](int64_t) { *constants = {{0, args.classes, args.classes}, args.Settings()}; });
}

// In both kernels, `inputs` and `for_inputs` start at the block's first row.
MC_KERNEL void Logits(LinearCrossEntropyArgs args, SoftmaxRows block, float* logits) {
  ForEach(block.rows * args.classes, [&](int64_t i) {
    const int64_t row = i / args.classes, c = i % args.classes;
    float sum = 0;
    for (int64_t d = 0; d < args.width; ++d) {
      sum += args.inputs[row * args.width + d] * args.table[c * args.width + d];
    }
    logits[i] = sum + args.bias[c];
  });
}

MC_KERNEL void Gradients(LinearCrossEntropyArgs args, SoftmaxRows block, const float* slopes) {
  const int64_t width = args.width, classes = args.classes;
  ForEach(block.rows * width, [&](int64_t i) {
    float sum = 0;
    for (int64_t c = 0; c < classes; ++c) {
      sum += slopes[i / width * classes + c] * args.table[c * width + i % width];
    }
    args.for_inputs[i] = sum;
  });
  ForEach(classes * (width + 1), [&](int64_t i) {  // The bias is column `width`.
    const int64_t c = i / (width + 1), d = i % (width + 1);
    if (args.frozen && d < width) return;
    float sum = 0;
    for (int64_t row = 0; row < block.rows; ++row) {
      if (!block.Counts(row)) continue;
      sum += slopes[row * classes + c] * (d < width ? args.inputs[row * width + d] : 1);
    }
    (d < width ? args.for_table[c * width + d] : args.for_bias[c]) += sum;
  });
}

}  // namespace

void Run(const Device& device, const LinearCrossEntropyArgs& args) {
  Zero(device, args.for_table, args.TableGradientBytes());
  Zero(device, args.for_bias, args.classes * sizeof(float));
  float* logits = device.scratch.Take<float>(Min(kLinearRows, args.rows) * args.classes);
  auto* slopes = device.scratch.Take<RowSlopes<float>>(kLinearRows);
  auto* constants = device.scratch.Take<Constants>(1);
  Launch(device, GridFor(1), WriteConstants, args, constants);
  for (int64_t first = 0; first < args.rows; first += kLinearRows) {
    const int64_t count = Min(kLinearRows, args.rows - first);
    const auto softmax =
        args.Softmax(first, count, logits, &constants->span, &constants->settings, slopes);
    LinearCrossEntropyArgs own = args;
    own.inputs += first * args.width, own.for_inputs += first * args.width;
    Launch(device, GridFor(count * args.classes), Logits, own, softmax.in, logits);
    Run(device, softmax);
    Run(device, SoftmaxCrossEntropyGradArgs{softmax.in, slopes, args.weights + first, logits});
    Launch(device, GridFor(args.classes * (args.width + 1)), Gradients, own, softmax.in, logits);
  }
}

// The host cannot see the factor, and computing afresh is right whatever it is.
void Run(const Device& device, const LinearCrossEntropyGradArgs& args) {
  Run(device, args.WithLosses(device.scratch.Take<float>(3 * args.again.rows)));
}

}  // namespace manyclass::cuda
