#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nce_loss.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

// Walks the (row, entry) pairs ahead of the arithmetic, and asks for their rows of the tables.
template <class Table>
class Prefetcher {
 public:
  Prefetcher(const NceLossArgs& args, int64_t begin, int64_t end)
      : args_(args), row_(begin), end_(args.Entries() > 0 ? end : begin) {
    for (int i = 0; i < 8; ++i) Advance();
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

template <class T, class Table>
void Rows(const NceLossArgs& args, int64_t begin, int64_t end) {
  using A = Wide<T>;
  const int64_t entries = args.Entries();
  const auto* offsets = static_cast<const A*>(args.offsets);
  const auto* log_expected = static_cast<const A*>(args.log_expected);
  Prefetcher<Table> prefetcher(args, begin, end);
  for (int64_t row = begin; row < end; ++row) {
    for (int p = 0; p < args.num_pairs; ++p) {
      const NcePair& pair = args.pairs[p];
      std::fill_n(static_cast<A*>(pair.directions) + row * pair.width, pair.width, 0);
    }
    const NceLossArgs::RowKind kind = args.KindOf(row);
    double loss = kind == NceLossArgs::RowKind::kInvalid ? NAN : 0;
    for (int64_t entry = 0; entry < entries; ++entry) {
      prefetcher.Advance();
      const int64_t at = row * entries + entry, id = args.Id(row, entry);
      A& score = static_cast<A*>(args.scores)[at] = 0;
      A& slope = static_cast<A*>(args.slopes)[at] = 0;
      if (kind != NceLossArgs::RowKind::kCounts || args.IsPadding(row, entry)) continue;
      A z = offsets != nullptr ? offsets[at] : 0;
      for (int p = 0; p < args.num_pairs; ++p) {
        const NcePair& pair = args.pairs[p];
        z += Dot(static_cast<const T*>(pair.inputs) + row * pair.width,
                 static_cast<const Table*>(pair.table) + id * pair.width, pair.width);
      }
      const NceCost<A> cost = NceCostOf(z, log_expected[at * args.expected_stride],
                                        entry < args.num_true, args.sigmoid);
      score = z;
      slope = cost.slope;
      loss += cost.cost;
      for (int p = 0; p < args.num_pairs; ++p) {
        const NcePair& pair = args.pairs[p];
        AddScaled(static_cast<const Table*>(pair.table) + id * pair.width, cost.slope, pair.width,
                  static_cast<A*>(pair.directions) + row * pair.width);
      }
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
