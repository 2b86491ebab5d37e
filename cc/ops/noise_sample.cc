#include "ops/op.h"

namespace manyclass::ops {
namespace {

struct AliasTable : OpDefaults {
  static constexpr bool kHostOnly = true;

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape weights = Expect("weights", in[0], {{kUnknown}});
    if (weights.Dim(0) == 0 || weights.Dim(0) > kMaxAliasClasses) {
      Refuse("`weights` must have between 1 and 2^31 entries, got ", weights.Dim(0));
    }
    return {weights, weights};
  }

  static AliasTableArgs Bind(const Call& call) {
    return {static_cast<const double*>(call.in[0].data), call.in[0].size(),
            static_cast<double*>(call.out[0].data), call.out[1].ints()};
  }

  static void Check(const AliasTableArgs& args) {
    double sum = 0;
    for (int64_t i = 0; i < args.size; ++i) {
      const double weight = args.weights[i];
      if (!std::isfinite(weight) || weight < 0) {
        Refuse("`weights` must be finite and not negative, got ", weight, " for class ", i);
      }
      sum += weight;
    }
    if (!std::isnormal(sum)) Refuse("`weights` must have a positive, finite sum, got ", sum);
  }
};
MC_OP(AliasTable);

struct NoiseSample : OpDefaults {
  enum { kTable, kPositions, kSeed };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    const int64_t num_classes = attrs.Int("num_classes");
    if (num_classes < 1) Refuse("`num_classes` must be positive, got ", num_classes);
    if (!Compatible(in[kTable], {{0}})) Expect("table", in[kTable], {{num_classes}});
    Expect("seed", in[kSeed], {{2}});
    return {in[kPositions]};
  }

  static NoiseSampleArgs Bind(const Call& call) {
    const Buffer& table = call.in[kTable];
    if (table.type != DType::kInt64) Refuse("`table` must be int64");
    return {table.size() > 0 ? table.ints() : nullptr,
            call.in[kPositions].ints(),
            call.in[kSeed].ints(),
            call.attrs.Int("num_classes"),
            call.in[kPositions].size(),
            call.out[0].ints()};
  }
};
MC_OP(NoiseSample);

}  // namespace
}  // namespace manyclass::ops
