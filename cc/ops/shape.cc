#include "ops/shape.h"

#include <algorithm>

namespace manyclass::ops {

Shape Shape::Slice(int begin, int end) const {
  if (!ranked) return Unranked();
  return {{dims.begin() + begin, dims.begin() + end}};
}

int64_t Shape::Elements() const {
  if (std::count(dims.begin(), dims.end(), 0) > 0) return 0;
  if (!ranked || std::count(dims.begin(), dims.end(), kUnknown) > 0) return kUnknown;
  int64_t elements = 1;
  for (int64_t dim : dims) {
    if (__builtin_mul_overflow(elements, dim, &elements)) Refuse("shape ", *this, " is too large");
  }
  return elements;
}

Shape operator+(const Shape& a, const Shape& b) {
  if (!a.ranked || !b.ranked) return Shape::Unranked();
  Shape joined = a;
  joined.dims.insert(joined.dims.end(), b.dims.begin(), b.dims.end());
  return joined;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  if (!shape.ranked) return out << "[...]";
  out << '[';
  for (int i = 0; i < shape.rank(); ++i) {
    out << (i > 0 ? ", " : "") << (shape.dims[i] < 0 ? "?" : std::to_string(shape.dims[i]));
  }
  return out << ']';
}

bool Compatible(const Shape& a, const Shape& b) {
  const auto fit = [](int64_t x, int64_t y) { return x == y || x == kUnknown || y == kUnknown; };
  return !a.ranked || !b.ranked ||
         std::equal(a.dims.begin(), a.dims.end(), b.dims.begin(), b.dims.end(), fit);
}

Shape Expect(const char* name, const Shape& shape, const Shape& wanted, const char* reason) {
  if (!Compatible(shape, wanted)) {
    Refuse("`", name, "` must have shape ", wanted, reason, ", got ", shape);
  }
  if (!shape.ranked || !wanted.ranked) return shape.ranked ? shape : wanted;
  Shape merged = shape;
  for (int i = 0; i < merged.rank(); ++i) merged.dims[i] = std::max(shape.dims[i], wanted.dims[i]);
  return merged;
}

void ExpectAnAxis(const char* name, const Shape& shape) {
  if (shape.ranked && shape.rank() == 0) {
    Refuse("`", name, "` must have at least one axis, got a scalar");
  }
}

}  // namespace manyclass::ops
