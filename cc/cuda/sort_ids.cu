// A bitonic sort of tiles in shared memory, then merges in which each entry finds its own place.
#include "cuda/sort_ids.cuh"

#include <utility>

#include "cuda/team.cuh"

namespace manyclass::cuda {
namespace {

constexpr int kTile = 2048;
constexpr int kWays = 4;  // Sorted stretches that one pass merges.

struct Entries {
  int64_t *ids, *positions;
};

// Each thread compares one pair, so a tile is twice the block.
__global__ __launch_bounds__(kTile / 2) void SortTiles(const int64_t* in, int64_t count,
                                                       int64_t size, int64_t skipped, Entries out) {
  __shared__ int64_t ids[kTile];
  __shared__ int places[kTile];
  const int thread = threadIdx.x, threads = blockDim.x, tile = 2 * threads;
  for (int64_t first = int64_t{blockIdx.x} * tile; first < count;
       first += int64_t{gridDim.x} * tile) {
    for (int i = thread; i < tile; i += threads) {
      int64_t id = INT64_MAX;
      if (first + i < count) {
        id = in[first + i];
        if (!InRange(id, size) || id == skipped) id = -1;
      }
      ids[i] = id;
      places[i] = i;
    }
    __syncthreads();
    for (int sorted = 2; sorted <= tile; sorted *= 2) {
      for (int gap = sorted / 2; gap > 0; gap /= 2) {
        const int low = 2 * thread - (thread & (gap - 1)), high = low + gap;
        const int64_t low_id = ids[low], high_id = ids[high];
        const int low_place = places[low], high_place = places[high];
        const bool ascending = low_id < high_id || (low_id == high_id && low_place < high_place);
        if (ascending != ((low & sorted) == 0)) {
          ids[low] = high_id, ids[high] = low_id;
          places[low] = high_place, places[high] = low_place;
        }
        __syncthreads();
      }
    }
    for (int i = thread; i < tile && first + i < count; i += threads) {
      out.ids[first + i] = ids[i];
      out.positions[first + i] = first + places[i];
    }
  }
}

// `length` is that of the sorted stretches, a power of two.
MC_KERNEL void MergeStretches(Entries in, int64_t count, int64_t length, Entries out) {
  ForEach(count, [&](int64_t i) {
    const int64_t id = in.ids[i], own = i & -length, first = i & -(kWays * length);
    int64_t place = first + (i - own);
    for (int64_t other = first; other < Min(count, first + kWays * length); other += length) {
      if (other == own) continue;
      place += CountBelow(in.ids + other, Min(length, count - other), other < own ? id + 1 : id);
    }
    out.ids[place] = id;
    out.positions[place] = in.positions[i];
  });
}

// The sorted ids, cut into one chunk for each block.
struct Chunks {
  const int64_t* ids;
  int64_t count, chunks, length;
  int64_t* runs_in;  // [chunks - 1]: how many runs start in each but the last.

  MC_DEVICE bool StartsRun(int64_t i) const {
    return i < count && ids[i] != (i > 0 ? ids[i - 1] : -1);
  }
};

MC_KERNEL void CountRuns(Chunks in) {
  const Team block(kThreads);
  block.ForItems(in.chunks - 1, [&](int64_t chunk, bool) {
    int64_t runs = 0;
    for (int64_t i = block.lane; i < in.length; i += kThreads) {
      runs += in.StartsRun(chunk * in.length + i);
    }
    runs = block.Sum(runs);
    if (block.lane == 0) in.runs_in[chunk] = runs;
  });
}

MC_KERNEL void ListRuns(Chunks in, int64_t* runs, int64_t* distinct, int64_t* starts) {
  const Team block(kThreads);
  block.ForItems(in.chunks, [&](int64_t chunk, bool) {
    int64_t listed = 0;
    for (int64_t earlier = block.lane; earlier < chunk; earlier += kThreads) {
      listed += in.runs_in[earlier];
    }
    listed = block.Sum(listed);
    const int64_t end = Min(in.count, (chunk + 1) * in.length);
    for (int64_t first = chunk * in.length; first < end; first += kThreads) {
      const int64_t i = first + block.lane;
      const bool starts_run = in.StartsRun(i);
      const Scanned<int> found = block.Scan<int>(starts_run);
      if (starts_run) {
        distinct[listed + found.before] = in.ids[i];
        starts[listed + found.before] = i;
      }
      listed += found.total;
    }
    if (chunk == in.chunks - 1 && block.lane == 0) {
      *runs = listed;
      starts[listed] = in.count;
    }
  });
}

}  // namespace

SortedIds SortIds(const Device& device, const int64_t* ids, int64_t count, int64_t size,
                  int64_t skipped) {
  const auto take = [&](int64_t length) { return device.scratch.Take<int64_t>(length); };
  // The pair that ends up spare holds the distinct ids and the starts, which are one longer.
  Entries sorted = {take(count), take(count + 1)}, spare = {take(count), take(count + 1)};
  const int tile = PowerOfTwoFor(count, 2 * kWarp, kTile);
  Launch(device, {CeilDiv(count, tile), tile / 2}, SortTiles, ids, count, size, skipped, sorted);
  for (int64_t length = tile; length < count; length *= kWays) {
    Launch(device, GridFor(count), MergeStretches, sorted, count, length, spare);
    std::swap(sorted, spare);
  }

  constexpr int64_t kMostChunks = 1024;
  const int64_t length = kThreads * Max<int64_t>(CeilDiv(count, kMostChunks * kThreads), 4);
  const int64_t chunks = Max<int64_t>(CeilDiv(count, length), 1);
  const Chunks in = {sorted.ids, count, chunks, length, take(chunks - 1)};
  int64_t* runs = take(1);
  Launch(device, {chunks - 1}, CountRuns, in);
  Launch(device, {chunks}, ListRuns, in, runs, spare.ids, spare.positions);
  return {sorted.ids, sorted.positions, runs, spare.ids, spare.positions};
}

}  // namespace manyclass::cuda
