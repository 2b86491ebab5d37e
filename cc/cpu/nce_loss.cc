#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nce_loss.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 32;  // Entries whose rows stay in cache between two passes.

// Walks the (row, entry) pairs ahead of the arithmetic, and asks for their rows of the tables.
template <class Table>
class Prefetcher {
 public:
  Prefetcher(const NceLossArgs& args, int64_t begin, int64_t end)
      : args_(args), row_(begin), end_(args.Entries() > 0 ? end : begin) {
    for (int i = 0; i < 2 * kBlock; ++i) Advance();
  }

  void Advance() {
    if (row_ == end_) return;
    const int64_t id = args_.Id(row_, entry_);
    for (int p = 0; p < args_.num_pairs && InRange(id, args_.num_classes); ++p) {
      const NcePair& pair = args_.pairs[p];
      PrefetchRow(static_cast<const Table*>(pair.table) + id * pair.width, pair.width);
    }
    if (++entry_ == args_.Entries()) entry_ = 0, ++row_;
  }

 private:
  const NceLossArgs& args_;
  int64_t row_, end_, entry_ = 0;
};

// LogisticOf for each lane.
template <class V>
HWY_INLINE void Logistics(V x, V& softplus, V& sigmoid) {
  const V one = Splat<hn::TFromV<V>>(1);
  const V small = Exp(hn::Neg(hn::Abs(x))), sum = hn::Add(one, small);
  const V inverse = hn::Div(one, sum), rounded_off = hn::Sub(small, hn::Sub(sum, one));
  const auto positive = hn::Gt(x, Splat<hn::TFromV<V>>(0));
  softplus = hn::Add(hn::IfThenElseZero(positive, x), hn::MulAdd(rounded_off, inverse, Log(sum)));
  sigmoid = hn::Mul(hn::IfThenElse(positive, one, small), inverse);
}

// NceCostOf for `count` entries, whose signs are -1 if true, 1 if negative and 0 if padding.
// Writes their slopes and returns their summed cost.
template <class A>
HWY_INLINE A Costs(const A* scores, const A* log_expected, const A* signs, int64_t count,
                   bool sigmoid, A* slopes) {
  auto total = Splat<A>(0);
  ForVectors<A>(count, [&](int64_t i, auto part) HWY_ATTR {
    const auto sign = Load(signs + i, part);
    auto minus_log = hn::Neg(Load(scores + i, part)), factor = Splat<A>(1);
    if (sigmoid) Logistics(minus_log, minus_log, factor);
    Vec<A> cost, miss;
    Logistics(hn::Mul(hn::Neg(sign), hn::Add(minus_log, Load(log_expected + i, part))), cost, miss);
    const auto used = hn::Ne(sign, Splat<A>(0));
    total = hn::Add(total, hn::IfThenElseZero(used, cost));
    Store(hn::IfThenElseZero(used, hn::Mul(hn::Mul(sign, miss), factor)), slopes + i, part);
  });
  return Sum(total);
}

// The entries of a row from `first` on, up to kBlock of them. Returns their cost. Each of the two
// passes over their rows asks for half of the rows to come, so that memory is never idle.
template <class T, class Table, class A = Wide<T>>
A Block(const NceLossArgs& args, int64_t row, int64_t first, Prefetcher<Table>& prefetcher) {
  const int64_t count = std::min(kBlock, args.Entries() - first), at = row * args.Entries() + first;
  const auto* offsets = static_cast<const A*>(args.offsets);
  A *scores = static_cast<A*>(args.scores) + at, *slopes = static_cast<A*>(args.slopes) + at;
  A signs[kBlock], log_expected[kBlock];
  const auto row_of = [&](const NcePair& pair, int64_t i) {
    return static_cast<const Table*>(pair.table) + args.Id(row, first + i) * pair.width;
  };
  for (int64_t i = 0; i < count; ++i) {
    if (i % 2 == 0) prefetcher.Advance();
    signs[i] = args.IsPadding(row, first + i) ? 0 : first + i < args.num_true ? -1 : 1;
    log_expected[i] = static_cast<const A*>(args.log_expected)[(at + i) * args.expected_stride];
    A z = offsets != nullptr && signs[i] != 0 ? offsets[at + i] : 0;
    for (int p = 0; p < args.num_pairs && signs[i] != 0; ++p) {
      const NcePair& pair = args.pairs[p];
      z += Dot(static_cast<const T*>(pair.inputs) + row * pair.width, row_of(pair, i), pair.width);
    }
    scores[i] = z;
  }
  const A cost = Costs(scores, log_expected, signs, count, args.sigmoid, slopes);
  for (int64_t i = 0; i < count; ++i) {
    if (i % 2 == 1) prefetcher.Advance();
    for (int p = 0; p < args.num_pairs && signs[i] != 0; ++p) {
      const NcePair& pair = args.pairs[p];
      AddScaled(row_of(pair, i), slopes[i], pair.width,
                static_cast<A*>(pair.directions) + row * pair.width);
    }
  }
  return cost;
}

template <class T, class Table>
void Rows(const NceLossArgs& args, int64_t begin, int64_t end) {
  using A = Wide<T>;
  const int64_t entries = args.Entries();
  Prefetcher<Table> prefetcher(args, begin, end);
  for (int64_t row = begin; row < end; ++row) {
    for (int p = 0; p < args.num_pairs; ++p) {
      const NcePair& pair = args.pairs[p];
      std::fill_n(static_cast<A*>(pair.directions) + row * pair.width, pair.width, 0);
    }
    const NceLossArgs::RowKind kind = args.KindOf(row);
    double loss = kind == NceLossArgs::RowKind::kInvalid ? NAN : 0;
    if (kind == NceLossArgs::RowKind::kCounts) {
      for (int64_t first = 0; first < entries; first += kBlock) {
        loss += Block<T>(args, row, first, prefetcher);
      }
    } else {
      std::fill_n(static_cast<A*>(args.scores) + row * entries, entries, 0);
      std::fill_n(static_cast<A*>(args.slopes) + row * entries, entries, 0);
      for (int64_t entry = 0; entry < entries; ++entry) prefetcher.Advance();
    }
    static_cast<A*>(args.loss)[row] = static_cast<A>(loss);
  }
}

void NceLoss(const Device& device, const NceLossArgs& args) {
  int64_t cost = 64;
  for (int p = 0; p < args.num_pairs; ++p) cost += 2 * args.pairs[p].width;
  VisitWithTable(args.type, args.table_type, [&](auto t, auto table) HWY_ATTR {
    if (args.rows == 0) return;
    device.For(args.rows, args.Entries() * cost, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      Rows<decltype(t), decltype(table)>(args, begin, end);
    });
  });
}

void NceLossGrad(const Device& device, const NceLossGradArgs& args) {
  VisitWithTable(args.type, args.table_type, [&](auto t, auto table) HWY_ATTR {
    using T = decltype(t);
    using Table = decltype(table);
    const auto outer_products = [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t at = begin; at < end; ++at) {
        const auto slope = static_cast<const Wide<T>*>(args.slopes)[at];
        Table* to = static_cast<Table*>(args.gradient) + at * args.width;
        if (slope == 0) {
          std::fill_n(to, args.width, Table{});
        } else {
          const T* input = static_cast<const T*>(args.inputs) + at / args.entries * args.width;
          Scale(input, slope, args.width, to);
        }
      }
    };
    device.For(args.rows * args.entries, args.width, outer_products);
  });
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(NceLoss)
MC_DISPATCH(NceLossGrad)
}  // namespace manyclass::cpu
#endif
