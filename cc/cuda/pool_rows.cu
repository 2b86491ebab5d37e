// A team for each bag. A lane sums one pack of columns over the bag's rows, in registers.
#include "cuda/pack.cuh"

namespace manyclass::cuda {
namespace {

template <class T, class Table, class A = Wide<T>>
MC_KERNEL void Pool(PoolRowsArgs args, int lanes) {
  constexpr int N = kPerPack<T>;
  const Team team(lanes);
  team.ForItems(args.bags, [&](int64_t bag, bool active) {
    const int64_t begin = args.Start(bag), end = args.Start(bag + 1);
    for (int64_t i = team.lane * N; active && i < args.width; i += team.lanes * N) {
      A sum[N] = {};
      for (int64_t first = begin; first < end; first += kInFlight) {
        Pack<Table, N> packs[kInFlight] = {};
        A weights[kInFlight] = {};
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const Table* row = first + n < end ? args.Row<Table>(first + n) : nullptr;
          if (row == nullptr) continue;
          packs[n] = Load<N>(row, i, args.width);
          weights[n] = static_cast<const A*>(args.weights)[first + n];
        }
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
#pragma unroll
          for (int j = 0; j < N; ++j) sum[j] += weights[n] * Widen(packs[n][j]);
        }
      }
      StoreEach<N>(static_cast<T*>(args.sums) + bag * args.width, i, args.width,
                   [&](int j) { return sum[j]; });
    }
  });
}

}  // namespace

void Run(const Device& device, const PoolRowsArgs& args) {
  VisitWithTable(args.type, args.table_type, [&](auto t, auto table) {
    if (args.bags == 0 || args.width == 0) return;
    const int lanes = LanesFor<decltype(t)>(args.width, 1);
    Launch(device, GridFor(args.bags, lanes), Pool<decltype(t), decltype(table)>, args, lanes);
  });
}

}  // namespace manyclass::cuda
