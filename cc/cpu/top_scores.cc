// Each row keeps a list of the scores that beat its "bar", the k-th best score at the last pruning.
// The list is pruned when it has doubled. So nearly every score costs one comparison, straight
// after its product. With many rows and columns, most products are ruled out in 8 bits and never
// computed in float32.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/top_scores.cc"
#include "hwy/foreach_target.h"

#include "cpu/screen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// std::nth_element for distinct entries, with first rounds that have no branch to mispredict.
void BestFirst(Entry* begin, Entry* nth, Entry* end) {
  for (int round = 0; round < 12 && end - begin > 4; ++round) {
    const Entry a = *begin, b = begin[(end - begin) / 2], c = end[-1];
    const Entry pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    Entry* split = begin;
    for (Entry* at = begin; at < end; ++at) {
      const Entry entry = *at;
      *at = *split, *split = entry;
      split += entry >= pivot;
    }
    (nth < split ? end : begin) = split;
  }
  std::nth_element(begin, nth, end, std::greater<>());
}

// One row's candidates. Columns must be offered in rising order.
struct Shortlist {
  Entry* entries;
  int64_t count = 0;
  float bar = NAN;  // No score compares at or below NaN, so at first every score is kept.

  static int64_t Full(int64_t k) { return 2 * k + 32; }
  static int64_t Room(int64_t k, int64_t columns) { return std::min(Full(k), columns); }

  void Prune(int64_t k) {
    if (count <= k) return;
    BestFirst(entries, entries + k - 1, entries + count);
    count = k, bar = ScoreOf(entries[k - 1]);
  }

  void Add(int64_t k, float score, int64_t column) {
    entries[count++] = EntryOf(score, column);
    if (count == Full(k)) Prune(k);
  }

  HWY_NOINLINE void Take(const Selection& s, int64_t row, int64_t first, Vec<float> scores,
                         uint64_t lanes) {
    float each[kStep];
    Store(scores, each, All());
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __builtin_ctzll(lanes);
      if (s.Permits(row, first + lane)) Add(s.k, each[lane], first + lane);
    }
  }

  template <class Part>
  HWY_INLINE void Offer(const Selection& s, int64_t row, int64_t first, Vec<float> scores,
                        Part part) {
    const Tag<float> d;
    auto wins = hn::Not(hn::Le(scores, Splat(bar)));
    if constexpr (std::is_same_v<Part, First>) wins = hn::And(wins, hn::FirstN(d, part.count));
    if (HWY_UNLIKELY(!hn::AllFalse(d, wins)))
      Take(s, row, first, scores, hn::BitsFromMask(d, wins));
  }

  void Write(const Selection& s, int64_t row) {
    Prune(s.k);
    std::sort(entries, entries + count, std::greater<>());
    for (int64_t i = 0; i < s.k; ++i) s.Write(row, i, i < count ? entries[i] : kNoEntry);
  }
};

void TopScores(const Device& device, const TopScoresArgs& args) {
  const Selection& s = args.selection;
  if (s.rows == 0 || s.k == 0) return;
  const int64_t columns = s.span->Columns(s.columns), room = Shortlist::Room(s.k, columns);
  const int64_t cost = columns + 32 * s.k;
  Entry* entries = device.scratch.Take<Entry>(device.WorkersFor(s.rows, cost) * room);
  device.For(s.rows, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      Shortlist list = {entries + worker * room};
      ForVectors<float>(columns, [&](int64_t i, auto part) HWY_ATTR {
        auto scores = Load(args.scores + row * s.columns + i, part);
        if (args.bias != nullptr) scores = hn::Add(scores, Load(args.bias + i, part));
        list.Offer(s, row, i, scores, part);
      });
      list.Write(s, row);
    }
  });
}

// Offers the columns [begin, end) to the lists of `rows` rows from `top` on.
template <bool kPairs>
void Scan(const TopRowsArgs& args, const Scorer<kPairs>& scorer, int64_t top, int64_t rows,
          int64_t begin, int64_t end, Shortlist* lists, int worker) {
  const auto ceiling = Splat(args.ceiling);
  Soon soon;
  for (int64_t first = begin; first < end; first += kWidth) {
    const int64_t size = std::min<int64_t>(kWidth, end - first);
    HWY_ALIGN float bias[kWidth] = {}, tile[kHeight][kWidth];
    if (args.bias != nullptr) std::copy_n(args.bias + first, size, bias);
    const bool scored = scorer.ScoreFew(top, rows, first, tile, worker);
    if (!scored) scorer.Pack(first, rows, worker, soon);
    for (int64_t row = 0; row < rows; row += kHeight) {
      const int64_t height = std::min<int64_t>(kHeight, rows - row);
      if (!scored) scorer.Score(top + row, height, tile[0], kWidth, worker, soon);
      if (args.product.type != DType::kFloat32)
        Round(args.product.type, tile[0], 1, height * kWidth, tile[0]);
      for (int64_t i = 0; i < height; ++i) {
        ForVectors<float>(size, [&](int64_t j, auto part) HWY_ATTR {
          const auto scores = hn::Add(Load(tile[i] + j, All()), Load(bias + j, All()));
          const auto capped = hn::IfThenElse(hn::Gt(scores, ceiling), ceiling, scores);
          lists[row + i].Offer(args.selection, top + row + i, first + j, capped, part);
        });
      }
    }
  }
}

// The sizes from which screening pays. These constants affect only the speed.
constexpr int64_t kLeastScreenedRows = 16, kLeastScreenedWidth = 32, kLeastScreenedColumns = 4096;
constexpr int64_t kPause = 24;  // Panels to scan in float32, after a panel with too many survivors.
// A panel may use the unused allowance of survivors of up to this many panels.
constexpr int64_t kMostSaved = 16;

// Screening pays if at most one in this many products survives.
int64_t ProductsPerSurvivor(int64_t width) { return 28 + 1024 / width; }

// Until this many columns have been seen, a row's bar is too low for screening to pay.
int64_t ColumnsBeforeScreening(const TopRowsArgs& args) {
  return RoundedUp(2 * args.selection.k * ProductsPerSurvivor(args.product.width), kWidth);
}

// Gives the lists the same entries as Scan, but computes only the survivors' products in float32.
template <bool kQuads>
class ScreenedScan {
 public:
  ScreenedScan(const TopRowsArgs& args, Screen<kQuads>& screen, int64_t top, int64_t rows,
               Shortlist* lists)
      : args_(args), screen_(screen), top_(top), rows_(rows), lists_(lists) {
    screen.SetInputs(top, rows);
  }

  // Offers the columns from `first` on. Returns `end`, or the first panel with too many survivors.
  int64_t Until(int64_t first, int64_t end) {
    const int64_t share = CeilDiv(rows_ * kWidth, ProductsPerSurvivor(args_.product.width));
    for (int64_t allowance = 0; first < end; first += kWidth) {
      const int64_t size = std::min<int64_t>(kWidth, end - first), rows = Sift(first, size);
      const Survivors* found = screen_.survivors();
      const uint64_t real = UINT64_MAX >> (64 - size);
      allowance = std::min(allowance + share, kMostSaved * share);
      for (int64_t i = 0; i < rows; ++i) allowance -= hwy::PopCount(found[i].columns & real);
      if (allowance < 0) break;
      for (int64_t i = 0; i < rows; ++i) {
        for (uint64_t left = found[i].columns & real; left != 0; left &= left - 1)
          Queue(found[i].row, first + __builtin_ctzll(left));
      }
    }
    ScoreQueued();
    return std::min(first, end);
  }

 private:
  int64_t Sift(int64_t first, int64_t size) {
    HWY_ALIGN float bias[kWidth] = {};
    if (args_.bias != nullptr) std::copy_n(args_.bias + first, size, bias);
    for (int64_t j = 0; args_.selection.allowed_size > 0 && j < size; ++j)
      bias[j] = args_.selection.Allows(first + j) ? bias[j] : -INFINITY;
    return screen_.Sift(first, bias, [lists = lists_](int64_t row) { return lists[row].bar; });
  }

  void Queue(int64_t row, int64_t column) {
    if (!args_.selection.Permits(top_ + row, column)) return;
    queued_rows_[queued_] = row, queued_columns_[queued_] = column;
    if (++queued_ == kStep) ScoreQueued();
  }

  void ScoreQueued() {
    if (queued_ == 0) return;
    float products[kStep];
    Store(screen_.Products(queued_rows_, queued_columns_), products, All());
    for (int i = 0; i < queued_; ++i) {
      Shortlist& list = lists_[queued_rows_[i]];
      const float score = args_.Score(products[i], queued_columns_[i]);
      if (!(score <= list.bar)) list.Add(args_.selection.k, score, queued_columns_[i]);
    }
    queued_ = 0;
  }

  const TopRowsArgs& args_;
  Screen<kQuads>& screen_;
  const int64_t top_, rows_;
  Shortlist* lists_;
  int64_t queued_rows_[kStep] = {}, queued_columns_[kStep] = {};
  int queued_ = 0;
};

// Scan, with only its arguments from `top` on still to be given.
using ScanTask = std::function<void(int64_t, int64_t, int64_t, int64_t, Shortlist*, int)>;

// Screens wherever that discards enough, and leaves the other columns to Scan.
template <bool kQuads>
ScanTask ScreenedTask(const Device& device, const TopRowsArgs& args, const Scorer<false>& scorer,
                      int64_t most_rows, int workers) {
  auto* screens = device.scratch.Take<Screen<kQuads>>(workers);
  for (int i = 0; i < workers; ++i)
    new (screens + i) Screen<kQuads>(device.scratch, args.product, most_rows);
  return [&args, scorer, screens](int64_t top, int64_t rows, int64_t begin, int64_t end,
                                  Shortlist* lists, int worker) HWY_ATTR {
    ScreenedScan<kQuads> screened(args, screens[worker], top, rows, lists);
    for (int64_t plain = ColumnsBeforeScreening(args); begin < end; plain = kPause * kWidth) {
      const int64_t stop = std::min(end, begin + plain);
      Scan(args, scorer, top, rows, begin, stop, lists, worker);
      begin = screened.Until(stop, end);
    }
  };
}

// Chooses the scan for tasks of at most `rows` rows and about `columns` columns.
template <bool kPairs>
ScanTask ScanFor(const Device& device, const TopRowsArgs& args, [[maybe_unused]] int64_t rows,
                 [[maybe_unused]] int64_t columns, int workers) {
  const Product& p = args.product;
  const Scorer<kPairs> scorer(device, p, workers);
  if constexpr (kHasScreen && !kPairs) {
    if (p.type == DType::kFloat32 && rows >= kLeastScreenedRows && p.width >= kLeastScreenedWidth &&
        p.width <= kMostScreenedWidth &&
        columns >= ColumnsBeforeScreening(args) + kLeastScreenedColumns) {
      return MultipliesQuads() ? ScreenedTask<true>(device, args, scorer, rows, workers)
                               : ScreenedTask<false>(device, args, scorer, rows, workers);
    }
  }
  return [&args, scorer](auto... rest) { Scan(args, scorer, rest...); };
}

// The workers split the columns, and the rows too if the columns are few.
template <bool kPairs>
void Search(const Device& device, const TopRowsArgs& args) {
  const Selection& s = args.selection;
  const int64_t columns = s.span->Columns(s.columns), panels = CeilDiv(columns, kWidth);
  const int64_t parts = std::clamp<int64_t>(columns / (16 * s.k + 4096), 1, device.workers);
  const int64_t slices = std::min(device.workers / parts, CeilDiv(s.rows, 4 * kHeight));
  const int64_t room = Shortlist::Room(s.k, columns);
  const int64_t most = std::clamp<int64_t>((1 << 22) / (room + 1), 8 * kHeight, 171 * kHeight);
  const int64_t height = CeilDiv(s.rows, CeilDiv(s.rows, most * slices) * slices),
                wave = height * slices;
  const ScanTask scan = ScanFor<kPairs>(device, args, height, columns / parts,
                                        device.WorkersFor(parts * slices, INT32_MAX));
  Entry* entries = device.scratch.Take<Entry>(wave * parts * room);
  Shortlist* lists = device.scratch.Take<Shortlist>(parts * wave);
  for (int64_t top = 0; top < s.rows; top += wave) {
    const int64_t rows = std::min(wave, s.rows - top);
    for (int64_t i = 0; i < parts * wave; ++i)
      lists[i] = {entries + (i % wave * parts + i / wave) * room};
    device.For(parts * slices, INT32_MAX, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task % parts, row = task / parts * height;
        if (row >= rows) continue;
        scan(top + row, std::min(height, rows - row), panels * part / parts * kWidth,
             std::min(columns, panels * (part + 1) / parts * kWidth), lists + part * wave + row,
             worker);
      }
    });
    device.For(rows, 64 * s.k, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) {
        Shortlist& all = lists[row];
        for (int64_t part = 1; part < parts; ++part) {
          const Shortlist& more = lists[part * wave + row];
          memmove(all.entries + all.count, more.entries, more.count * sizeof(Entry));
          all.count += more.count;
        }
        all.Write(s, top + row);
      }
    });
  }
}

void TopRows(const Device& device, const TopRowsArgs& args) {
  if (args.selection.rows == 0 || args.selection.k == 0) return;
  VisitWords(args.product.type, [&](auto pairs) HWY_ATTR { Search<pairs.value>(device, args); });
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(TopRows)
MC_DISPATCH(TopScores)
}  // namespace manyclass::cpu
#endif
