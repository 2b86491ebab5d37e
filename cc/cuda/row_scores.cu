// A thread for each element of a product.
#include "cuda/product.cuh"

namespace manyclass::cuda {
namespace {

template <class T>
MC_KERNEL void Score(Product p, T* scores) {
  ForEach(p.rows * p.columns,
          [&](int64_t i) { scores[i] = Narrow<T>(SumOf(p, i / p.columns, i % p.columns)); });
}

MC_KERNEL void FindFactors(Product p, float* factors) {
  ForEach(p.columns, [&](int64_t column) { factors[column] = FactorAt(p, p.Start(column)); });
}

MC_KERNEL void Gradients(RowScoresGradArgs args, const float* factors) {
  const Product& p = args.product;
  ForEach(p.rows * p.width, [&](int64_t i) {
    float sum = 0;
    for (int64_t column = 0; column < p.columns; ++column) {
      sum += Element(p.type, args.upstream, i / p.width * p.columns + column) *
             VectorAt(p, p.Start(column), factors[column], i % p.width);
    }
    args.for_inputs[i] = sum;
  });
  ForEach(args.for_vectors == nullptr ? 0 : p.columns * p.width, [&](int64_t i) {
    float sum = 0;
    for (int64_t row = 0; row < p.rows; ++row) {
      sum += Element(p.type, args.upstream, row * p.columns + i / p.width) *
             Element(p.type, p.inputs, row * p.width + i % p.width);
    }
    args.for_vectors[i] = sum;
  });
}

MC_KERNEL void Project(RowScoresGradArgs args, const float* factors) {
  const Product& p = args.product;
  ForEach(p.columns, [&](int64_t column) {
    const int64_t start = p.Start(column);
    const float factor = factors[column];
    float *sums = args.for_vectors + column * p.width, along = 0;
    for (int64_t d = 0; d < p.width; ++d) along += sums[d] * VectorAt(p, start, factor, d);
    for (int64_t d = 0; d < p.width; ++d) {
      sums[d] = (sums[d] - along * VectorAt(p, start, factor, d)) * factor;
    }
  });
}

}  // namespace

void Run(const Device& device, const RowScoresArgs& args) {
  const Product& p = args.product;
  VisitShortFloat(p.type, [&](auto t) {
    using T = decltype(t);
    Launch(device, GridFor(p.rows * p.columns), Score<T>, p, static_cast<T*>(args.scores));
  });
}

void Run(const Device& device, const RowScoresGradArgs& args) {
  const Product& p = args.product;
  if (p.width == 0) return;
  float* factors = device.scratch.Take<float>(p.columns);
  Launch(device, GridFor(p.columns), FindFactors, p, factors);
  Launch(device, GridFor(Max(p.rows, p.columns) * p.width), Gradients, args, factors);
  if (p.normalize && args.for_vectors != nullptr) {
    Launch(device, GridFor(p.columns), Project, args, factors);
  }
}

}  // namespace manyclass::cuda
