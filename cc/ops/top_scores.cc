#include "ops/product.h"

namespace manyclass::ops {
namespace {

struct TopOp : OpDefaults {
  enum { kPlaces, kSpan, kAllowed, kExcluded, kOwn };

  static Shapes Outputs(const Shapes& in, int64_t rows, int64_t columns) {
    const int64_t k = Expect("places", in[kPlaces], {{kUnknown, 0}}).Dim(0);
    Expect("span", in[kSpan], {{3}});
    Expect("allowed", in[kAllowed], {{kUnknown}});
    Expect("excluded", in[kExcluded], {{kUnknown}});
    if (columns > kMostTopColumns || k > kMostTopColumns) {
      Refuse("at most 2^31 of as many classes can be selected, got ", k, " of ", columns);
    }
    return {{{rows, k}}, {{rows, k}}};
  }

  static Selection Of(const Call& call, int64_t columns) {
    const Shape& shape = call.out[0].shape;
    return {static_cast<const Span*>(call.in[kSpan].data),
            static_cast<const Float16*>(call.in[kAllowed].data),
            call.in[kExcluded].ints(),
            call.in[kAllowed].size(),
            call.in[kExcluded].size(),
            shape.Dim(0),
            columns,
            shape.Dim(1),
            static_cast<float*>(call.out[0].data),
            call.out[1].ints()};
  }
};

struct TopScores : TopOp {
  enum { kScores = kOwn, kBias };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape scores = Expect("scores", in[kScores], {{kUnknown, kUnknown}});
    if (in.size() > kBias + 1) Refuse("`bias` must list at most one tensor");
    if (in.size() > kBias) Expect("bias", in[kBias], scores.Rest());
    return Outputs(in, scores.Dim(0), scores.Dim(1));
  }

  static TopScoresArgs Bind(const Call& call) {
    const Buffer& scores = call.in[kScores];
    const void* bias = call.in.size() > kBias ? call.in[kBias].data : nullptr;
    return {Of(call, scores.shape.Dim(1)), static_cast<const float*>(scores.data),
            static_cast<const float*>(bias)};
  }
};
MC_OP(TopScores);

struct TopRows : TopOp {
  enum { kInputs = kOwn, kTable, kBias };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape table = Expect("table", in[kTable], {{kUnknown, kUnknown}});
    if (!Compatible(in[kBias], {{0}})) Expect("bias", in[kBias], table.Front());
    return Outputs(in, ExpectProduct(in[kInputs], table).Dim(0), table.Dim(0));
  }

  static TopRowsArgs Bind(const Call& call) {
    const Buffer& bias = call.in[kBias];
    if (bias.type != DType::kFloat32) Refuse("`bias` must be float32");
    const Product product =
        ProductOf(call.in[kInputs], call.in[kTable], nullptr, call.attrs.Bool("normalize"));
    const int64_t ceiling = call.attrs.Int("ceiling");
    return {Of(call, product.columns), product,
            bias.size() > 0 ? static_cast<const float*>(bias.data) : nullptr,
            ceiling == 0 ? INFINITY : static_cast<float>(ceiling)};
  }
};
MC_OP(TopRows);

}  // namespace
}  // namespace manyclass::ops
