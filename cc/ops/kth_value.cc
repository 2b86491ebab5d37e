#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

int AxisOf(const Shape& x, const Attrs& attrs) {
  const int64_t axis = attrs.Int("axis");
  if (axis < -x.rank() || axis >= x.rank()) {
    Refuse("`axis` must be in [", -x.rank(), ", ", x.rank(), ") for `x` of shape ", x, ", got ",
           axis);
  }
  return static_cast<int>(axis < 0 ? axis + x.rank() : axis);
}

Shape Reduced(const Shape& x, const Attrs& attrs) {
  if (!x.ranked) return x;
  const int axis = AxisOf(x, attrs);
  if (x.Dim(axis) == 0) Refuse("`x` must not be empty along axis ", axis, ", got shape ", x);
  const Shape kept = attrs.Bool("keepdims") ? Shape{{1}} : Shape{};
  return x.Slice(0, axis) + kept + x.Slice(axis + 1, x.rank());
}

struct Layout {
  int64_t outer, size, inner;
};

Layout LayoutOf(const Shape& x, const Attrs& attrs) {
  const int axis = AxisOf(x, attrs);
  if (x.Elements() == 0) return {0, x.Dim(axis), 0};
  return {x.Slice(0, axis).Elements(), x.Dim(axis), x.Slice(axis + 1, x.rank()).Elements()};
}

struct KthValue : OpDefaults {
  enum { kX, kK };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    Expect("k", in[kK], {});
    return Shapes(2, Reduced(in[kX], attrs));
  }

  static KthValueArgs Bind(const Call& call) {
    const auto [outer, size, inner] = LayoutOf(call.in[kX].shape, call.attrs);
    return {call.in[kX].type, call.in[kX].data,  call.in[kK].ints(), outer, size, inner,
            call.out[0].data, call.out[1].ints()};
  }

  static void Check(const KthValueArgs& args) {
    if (*args.k < 1 || *args.k > args.size) {
      Refuse("`k` must be in [1, ", args.size, "], the length of the axis, got ", *args.k);
    }
  }
};
MC_OP(KthValue);

struct KthValueGrad : OpDefaults {
  enum { kX, kIndices, kUpstream };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    Expect("upstream", in[kUpstream], Expect("indices", in[kIndices], Reduced(in[kX], attrs)));
    return {in[kX]};
  }

  static KthValueGradArgs Bind(const Call& call) {
    const auto [outer, size, inner] = LayoutOf(call.in[kX].shape, call.attrs);
    return {call.in[kX].type, call.in[kUpstream].data, call.in[kIndices].ints(), outer, size, inner,
            call.out[0].data};
  }

  static void Check(const KthValueGradArgs& args) {
    CheckIds("indices", args.indices, args.outer * args.inner, args.size);
  }
};
MC_OP(KthValueGrad);

}  // namespace
}  // namespace manyclass::ops
