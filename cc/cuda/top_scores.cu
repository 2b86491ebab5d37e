// Each score is read once. A block goes through a part of a row, and keeps in shared memory what
// beats its k-th best so far. A second launch goes through the parts' best in the same way.
//
// For a k too large for that, a chunk of columns at a time joins each row's best so far, as
// Entries. KthValue finds the k-th of them, those that reach it stay, and a bitonic network sorts
// the last survivors.
#include "cuda/product.cuh"

namespace manyclass::cuda {
namespace {

MC_DEVICE float ScoreAt(const TopScoresArgs& args, int64_t row, int64_t column) {
  const float score = args.scores[row * args.selection.columns + column];
  return args.bias == nullptr ? score : score + args.bias[column];
}

MC_DEVICE float ScoreAt(const TopRowsArgs& args, int64_t row, int64_t column) {
  return args.Score(Rounded(args.product.type, SumOf(args.product, row, column)), column);
}

constexpr int kMostSifted = 1024;                             // The largest k.
constexpr int kPerThread = 8, kTile = kPerThread * kThreads;  // Read between two barriers.
constexpr int kRoom = 2 * kMostSifted + kTile;
// In a shorter part of a row, sorting would cost more than reading.
constexpr int64_t kLeastPart = 8 * kTile;

// What Sift reads: a row's scores...
template <class Args>
struct Scores {
  Args args;

  MC_DEVICE int64_t Count(const Selection& s) const { return s.span->Columns(s.columns); }
  MC_DEVICE Entry At(int64_t row, int64_t i) const { return EntryOf(ScoreAt(args, row, i), i); }
  MC_DEVICE bool Permits(const Selection& s, int64_t row, int64_t i) const {
    return s.Permits(row, i);
  }
};

// ...or the best of its parts.
struct Finalists {
  Entry* entries;  // [rows, count]
  int64_t count;

  MC_DEVICE int64_t Count(const Selection&) const { return count; }
  MC_DEVICE Entry At(int64_t row, int64_t i) const { return entries[row * count + i]; }
  MC_DEVICE bool Permits(const Selection&, int64_t, int64_t) const { return true; }
};

// The block sorts `count` entries, best first, in a bitonic network.
MC_DEVICE void Sort(Entry* entries, int count) {
  int size = 1;
  while (size < count) size *= 2;
  for (int i = count + threadIdx.x; i < size; i += kThreads) entries[i] = kNoEntry;
  __syncthreads();
  for (int sorted = 2; sorted <= size; sorted *= 2) {
    for (int gap = sorted / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Entry earlier = entries[low], later = entries[low + gap];
        if ((earlier < later) == ((low & sorted) == 0)) {
          entries[low] = later, entries[low + gap] = earlier;
        }
      }
      __syncthreads();
    }
  }
}

// Finds the best of each of a row's parts, which have `length` places. With one part they are the
// result, and with more they go to `finalists`.
template <class Source>
MC_KERNEL void Sift(Selection s, Source source, int64_t parts, int64_t length, Entry* finalists) {
  __shared__ Entry kept[kRoom];
  __shared__ int filled;
  const int k = static_cast<int>(s.k), thread = threadIdx.x;
  for (int64_t item = blockIdx.x; item < s.rows * parts; item += gridDim.x) {
    const int64_t row = item / parts, begin = item % parts * length;
    const int64_t end = Min(begin + length, source.Count(s));
    Entry bar = kNoEntry;
    int count = 0;
    if (thread == 0) filled = 0;
    for (int64_t first = begin; first < end; first += kTile) {
      Entry entries[kPerThread];
#pragma unroll
      for (int n = 0; n < kPerThread; ++n) {
        const int64_t i = first + n * kThreads + thread;
        entries[n] = source.At(row, Min(i, end - 1));  // No branch, so the loads overlap.
      }
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kPerThread; ++n) {
        const int64_t i = first + n * kThreads + thread;
        if (entries[n] > bar && i < end && source.Permits(s, row, i)) {
          kept[atomicAdd(&filled, 1)] = entries[n];
        }
      }
      __syncthreads();
      count = filled;
      if (count < Max(2 * k, kThreads)) continue;
      Sort(kept, count);
      count = k, bar = kept[k - 1];
      if (thread == 0) filled = k;
    }
    Sort(kept, count);
    for (int place = thread; place < k; place += kThreads) {
      const Entry entry = place < count ? kept[place] : kNoEntry;
      if (parts == 1) {
        s.Write(row, place, entry);
      } else {
        finalists[item * k + place] = entry;
      }
    }
  }
}

template <class Args>
void SelectFew(const Device& device, const Args& args) {
  const Selection& s = args.selection;
  const int64_t parts =
      Max<int64_t>(Min(s.columns / Max(kLeastPart, 64 * s.k), MostBlocks() / 4 / s.rows), 1);
  const Finalists finalists = {
      parts > 1 ? device.scratch.Take<Entry>(s.rows * parts * s.k) : nullptr, parts * s.k};
  Launch(device, {s.rows * parts}, Sift<Scores<Args>>, s, Scores<Args>{args}, parts,
         CeilDiv(s.columns, parts * kWarp) * kWarp, finalists.entries);
  if (parts == 1) return;
  Launch(device, {s.rows}, Sift<Finalists>, s, finalists, 1, finalists.count, nullptr);
}

struct Lists {
  Entry* best;     // [rows, room], where `room` is a power of two.
  Entry* all;      // [rows, k + chunk]
  Entry* bars;     // [rows]
  unsigned* kept;  // [rows]
  int64_t* rank;   // The rank of the k-th best entry in `all`, counted from the worst.
  int64_t room, chunk;
};

MC_KERNEL void Clear(int64_t rows, Lists lists) {
  ForEach(rows * lists.room, [&](int64_t i) {
    lists.best[i] = kNoEntry;
    if (i < rows) lists.kept[i] = 0;
    if (i == 0) *lists.rank = lists.chunk + 1;
  });
}

template <class Args>
MC_KERNEL void Join(Args args, Lists lists, int64_t first) {
  const Selection& s = args.selection;
  const int64_t size = s.k + lists.chunk, columns = s.span->Columns(s.columns);
  ForEach(s.rows * size, [&](int64_t i) {
    const int64_t row = i / size, place = i % size, column = first + place - s.k;
    if (place < s.k) {
      lists.all[i] = first == 0 ? kNoEntry : lists.best[row * lists.room + place];
    } else {
      const bool real = column < columns && s.Permits(row, column);
      lists.all[i] = real ? EntryOf(ScoreAt(args, row, column), column) : kNoEntry;
    }
  });
}

MC_KERNEL void Keep(Selection s, Lists lists) {
  const int64_t size = s.k + lists.chunk;
  ForEach(s.rows * size, [&](int64_t i) {
    const int64_t row = i / size;
    if (lists.all[i] == kNoEntry || lists.all[i] < lists.bars[row]) return;
    lists.best[row * lists.room + atomicAdd(lists.kept + row, 1u)] = lists.all[i];
  });
}

// Orders each entry and the entry whose index differs from its own by the bits of `mask`.
MC_KERNEL void Compare(Entry* entries, int64_t count, int64_t mask) {
  ForEach(count, [&](int64_t i) {
    if (i > (i ^ mask)) return;
    const Entry earlier = entries[i], later = entries[i ^ mask];
    entries[i] = Max(earlier, later), entries[i ^ mask] = Min(earlier, later);
  });
}

MC_KERNEL void Write(Selection s, Lists lists) {
  ForEach(s.rows * s.k, [&](int64_t i) {
    s.Write(i / s.k, i % s.k, lists.best[i / s.k * lists.room + i % s.k]);
  });
}

template <class Args>
void Select(const Device& device, const Args& args) {
  const Selection& s = args.selection;
  if (s.rows == 0 || s.k == 0) return;
  if (s.k <= kMostSifted) return SelectFew(device, args);
  int64_t room = 1;
  while (room < s.k) room *= 2;
  const int64_t chunk = Min(s.columns, Max((int64_t{1} << 26) / s.rows, s.k));
  const int64_t size = s.k + chunk;
  const Scratch& scratch = device.scratch;
  const Lists lists = {scratch.Take<Entry>(s.rows * room),
                       scratch.Take<Entry>(s.rows * size),
                       scratch.Take<Entry>(s.rows),
                       scratch.Take<unsigned>(s.rows),
                       scratch.Take<int64_t>(1),
                       room,
                       chunk};
  int64_t* places = scratch.Take<int64_t>(s.rows);
  int64_t first = 0;
  do {
    Launch(device, GridFor(s.rows * size), Join<Args>, args, lists, first);
    Launch(device, GridFor(s.rows * room), Clear, s.rows, lists);
    Run(device,
        KthValueArgs{DType::kInt64, lists.all, lists.rank, s.rows, size, 1, lists.bars, places});
    Launch(device, GridFor(s.rows * size), Keep, s, lists);
  } while ((first += chunk) < s.columns);
  for (int64_t run = 2; run <= room; run *= 2) {
    Launch(device, GridFor(s.rows * room), Compare, lists.best, s.rows * room, run - 1);
    for (int64_t mask = run / 4; mask > 0; mask /= 2) {
      Launch(device, GridFor(s.rows * room), Compare, lists.best, s.rows * room, mask);
    }
  }
  Launch(device, GridFor(s.rows * s.k), Write, s, lists);
}

}  // namespace

void Run(const Device& device, const TopScoresArgs& args) { Select(device, args); }
void Run(const Device& device, const TopRowsArgs& args) { Select(device, args); }

}  // namespace manyclass::cuda
