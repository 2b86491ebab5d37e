// A chunk of columns at a time joins each row's best so far, as Entries. KthValue finds the k-th
// of them, those that reach it stay, and a bitonic network sorts the last survivors.
#include "cuda/product.cuh"

namespace manyclass::cuda {
namespace {

struct Lists {
  Entry* best;     // [rows, room], where `room` is a power of two.
  Entry* all;      // [rows, k + chunk]
  Entry* bars;     // [rows]
  unsigned* kept;  // [rows]
  int64_t* rank;   // That of the k-th best in `all`, counted from the worst.
  int64_t room, chunk;
};

MC_DEVICE float ScoreAt(const TopScoresArgs& args, int64_t row, int64_t column) {
  return args.scores[row * args.selection.columns + column];
}

MC_DEVICE float ScoreAt(const TopRowsArgs& args, int64_t row, int64_t column) {
  return args.Score(Rounded(args.product.type, SumOf(args.product, row, column)), column);
}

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

// Each entry meets the one whose place differs from its own by the bits of `mask`.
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
