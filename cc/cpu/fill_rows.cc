#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/fill_rows.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// A plain loop over the formula that the GPU shares, which the compiler vectorises.
template <bool kNormal, class T>
void Fill(const FillRowsArgs& args, int64_t begin, int64_t end) {
  const FillSettings settings = *args.settings;
  const TableKey key = *args.key;
  const int64_t width = args.width;
  for (int64_t row = begin; row < end; ++row) {
    const RowBits bits = RowBits::Of(key, row);
    T* HWY_RESTRICT to = static_cast<T*>(args.table) + row * width;
    for (int64_t i = 0; i < width; ++i) {
      to[i] = Narrow<T>(RandomElement<kNormal>(settings, bits, static_cast<uint32_t>(i)));
    }
  }
}

void FillRows(const Device& device, const FillRowsArgs& args) {
  VisitFloat(args.type, [&](auto t) HWY_ATTR {
    using T = decltype(t);
    if (args.rows == 0 || args.width == 0) return;
    device.For(args.rows, 4 * args.width + 16, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      args.normal ? Fill<true, T>(args, begin, end) : Fill<false, T>(args, begin, end);
    });
  });
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(FillRows)
}  // namespace manyclass::cpu
#endif
