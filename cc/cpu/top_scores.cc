// A row keeps whatever beats the k-th best of an earlier moment, and prunes that when it has
// doubled. So nearly every score costs one comparison, straight after its product.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/top_scores.cc"
#include "hwy/foreach_target.h"

#include "cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// One row's candidates, among columns that it is offered in rising order.
struct Shortlist {
  Entry* entries;
  int64_t count = 0;
  float bar = NAN;  // Nothing is at or below a NaN.

  static int64_t Room(int64_t k, int64_t columns) { return std::min(2 * k + 32, columns); }

  void Prune(int64_t k) {
    if (count <= k) return;
    std::nth_element(entries, entries + k - 1, entries + count, std::greater<>());
    count = k, bar = ScoreOf(entries[k - 1]);
  }

  HWY_NOINLINE void Take(const Selection& s, int64_t row, int64_t first, Vec<float> scores,
                         uint64_t lanes) {
    float each[kStep];
    Store(scores, each, All());
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = __builtin_ctzll(lanes);
      if (!s.Permits(row, first + lane)) continue;
      entries[count++] = EntryOf(each[lane], first + lane);
      if (count == 2 * s.k + 32) Prune(s.k);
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
        list.Offer(s, row, i, Load(args.scores + row * s.columns + i, part), part);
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
  const Scorer<kPairs> scorer(device, args.product, device.WorkersFor(parts * slices, INT32_MAX));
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
        Scan(args, scorer, top + row, std::min(height, rows - row), panels * part / parts * kWidth,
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
