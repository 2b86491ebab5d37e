// A thread for each pack of a row.
#include "cuda/pack.cuh"

namespace manyclass::cuda {
namespace {

template <class T>
MC_KERNEL void Fill(FillRowsArgs args, int64_t packs) {
  constexpr int N = kPerPack<T>;
  const FillSettings settings = *args.settings;
  const TableKey key = *args.key;
  ForEach(args.rows * packs, [&](int64_t item) {
    const int64_t row = item / packs, i = item % packs * N;
    const RowBits bits = RowBits::Of(key, row);
    StoreEach<N>(static_cast<T*>(args.table) + row * args.width, i, args.width, [&](int j) {
      const auto column = static_cast<uint32_t>(i + j);
      return args.normal ? RandomElement<true>(settings, bits, column)
                         : RandomElement<false>(settings, bits, column);
    });
  });
}

}  // namespace

void Run(const Device& device, const FillRowsArgs& args) {
  VisitFloat(args.type, [&](auto t) {
    const int64_t packs = CeilDiv(args.width, kPerPack<decltype(t)>);
    Launch(device, GridFor(args.rows * packs), Fill<decltype(t)>, args, packs);
  });
}

}  // namespace manyclass::cuda
