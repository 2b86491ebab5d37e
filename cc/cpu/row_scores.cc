// Each block of the table is read, normalised and multiplied while it is in cache.
#include "cpu/targets.h"

#include "cpu/update_product_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row_scores.cc"
#include "hwy/foreach_target.h"

#include "cpu/panels-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace manyclass::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRowsPerTask = 171 * kHeight;

template <bool kPairs>
void Forward(const Device& device, const RowScoresArgs& args) {
  const Product& p = args.product;
  const int64_t panels = CeilDiv(p.columns, kWidth), count = panels * CeilDiv(p.rows, kRowsPerTask);
  const int64_t cost = (std::min(p.rows, kRowsPerTask) + 16) * (p.width + 16) * kWidth / 16;
  const Scorer<kPairs> scorer(device, p, device.WorkersFor(count, cost));
  device.For(count, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    Soon soon;
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % panels * kWidth, top = item / panels * kRowsPerTask;
      const int64_t size = std::min<int64_t>(kWidth, p.columns - first);
      const int64_t rows = std::min(kRowsPerTask, p.rows - top);
      scorer.Pack(first, rows, worker, soon);
      VisitShortFloat(p.type, [&](auto t) HWY_ATTR {
        auto* scores = static_cast<decltype(t)*>(args.scores) + top * p.columns + first;
        if constexpr (sizeof(t) == 4) {
          if (size == kWidth) return scorer.Score(top, rows, scores, p.columns, worker, soon);
        }
        for (int64_t row = 0; row < rows; row += kHeight) {
          const int64_t height = std::min<int64_t>(kHeight, rows - row);
          HWY_ALIGN float tile[kHeight][kWidth];
          for (int64_t i = 0; i < height; ++i) PrefetchRow(scores + (row + i) * p.columns, size);
          scorer.Score(top + row, height, tile[0], kWidth, worker, soon);
          for (int64_t i = 0; i < height; ++i)
            Scale(tile[i], 1, size, scores + (row + i) * p.columns);
        }
      });
    }
  });
}

void RowScores(const Device& device, const RowScoresArgs& args) {
  if (args.product.rows == 0 || args.product.columns == 0) return;
  VisitWords(args.product.type, [&](auto pairs) HWY_ATTR { Forward<pairs.value>(device, args); });
}

// The size of a block of the upstream gradient.
constexpr int64_t kColumns = 16 * kHeight, kRows = 22 * kHeight;

// In both gradients a vector spans the width, which is cut into panels of kWidth.
template <bool kPairs>
class Backward {
 public:
  static constexpr int64_t kPerWord = kPairs ? 2 : 1;

  Backward(const Device& device, const Product& product, const void* upstream)
      : device_(device),
        p_(product),
        upstream_(upstream),
        padded_(RoundedUp(p_.width, kWidth)),
        stride_(padded_ + kStep),  // Rows that are a power of two apart would share cache sets.
        input_depth_(CeilDiv(p_.rows, kPerWord)),
        own_size_(3 * kColumns * stride_ + 2 * kRows * kColumns),
        blocks_(CeilDiv(p_.columns, kColumns)),
        block_cost_((p_.rows + 16) * (p_.width + 16) * kColumns / 16),
        by_columns_(device.WorkersFor(blocks_, block_cost_)) {}

  // Writes the gradient of the inputs, and that of the vectors unless `for_vectors` is null.
  void Write(float* for_inputs, float* for_vectors) {
    const int64_t slabs = CeilDiv(p_.rows, kRows);
    const int64_t by_rows = device_.WorkersFor(slabs, blocks_ * block_cost_ / slabs);
    // Splitting by columns needs separate sums for each part. Splitting by rows reads the table
    // once more.
    const bool at_once =
        by_rows == 1 || (blocks_ >= 8 * by_columns_ && by_columns_ * p_.rows * stride_ <= 1 << 24);
    const int64_t sets = at_once ? by_columns_ : 1;
    own_ = device_.scratch.Take<float>(std::max(by_columns_, by_rows) * own_size_);
    float* sums = device_.scratch.Take<float>(sets * p_.rows * stride_);
    Zero(device_, sums, sets * p_.rows * stride_ * sizeof(float));
    if (for_vectors != nullptr) PackInputs();

    if (at_once || for_vectors != nullptr) {
      Split(by_columns_, blocks_, [&](int64_t part, int64_t begin, int64_t end) HWY_ATTR {
        float* own = at_once ? sums + part * p_.rows * stride_ : nullptr;
        Work(part, begin, end, 0, p_.rows, own, for_vectors);
      });
    }
    if (!at_once) {
      Split(by_rows, slabs, [&](int64_t part, int64_t begin, int64_t end) HWY_ATTR {
        Work(part, 0, blocks_, begin * kRows, std::min(end * kRows, p_.rows), sums, nullptr);
      });
    }
    device_.For(p_.rows, sets * p_.width, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) {
        float* to = for_inputs + row * p_.width;
        Scale(sums + row * stride_, 1, p_.width, to);
        for (int64_t i = 1; i < sets; ++i)
          AddScaled(sums + (i * p_.rows + row) * stride_, 1, p_.width, to);
      }
    });
  }

  // Gives each vector's gradient to the receiver, and computes no gradient of the inputs.
  void HandOver(const GradientReceiver& receiver) {
    own_ = device_.scratch.Take<float>(by_columns_ * own_size_);
    PackInputs();
    Split(by_columns_, blocks_, [&](int64_t part, int64_t begin, int64_t end) HWY_ATTR {
      HandOverColumns(receiver, part, begin * kColumns, std::min(end * kColumns, p_.columns));
    });
  }

 private:
  // Calls body(part, begin, end). The parts are fixed, so that no sum depends on which thread is
  // faster.
  template <class Body>
  void Split(int64_t parts, int64_t units, Body body) const {
    device_.For(parts, INT32_MAX, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t i = begin; i < end; ++i) body(i, units * i / parts, units * (i + 1) / parts);
    });
  }

  // Writes row `k` of the panels [padded_ / kWidth, depth, kWidth], from kPerWord vectors.
  void PackLine(const Column* vectors, int64_t k, int64_t depth, float* panels) const {
    const Column even = vectors[0], odd = vectors[kPerWord - 1];
    for (int64_t d = 0; d < padded_; d += kStep) {
      auto words = even.At(d);
      if constexpr (kPairs) words = Pairs(words, odd.At(d));
      Store(words, panels + (d / kWidth * depth + k) * kWidth + d % kWidth, All());
    }
  }

  void PackInputs() {
    inputs_ = device_.scratch.Take<float>(input_depth_ * padded_);
    const Product inputs = {p_.type, p_.type, nullptr, p_.inputs, nullptr, 0,
                            p_.rows, p_.rows, 1,       p_.width,  false};
    float* rooms =
        device_.scratch.Take<float>(device_.WorkersFor(input_depth_, padded_) * 2 * padded_);
    device_.For(input_depth_, padded_, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      for (int64_t k = begin; k < end; ++k) {
        Column rows[kPerWord];
        for (int i = 0; i < kPerWord; ++i) {
          rows[i] = ColumnOf(inputs, k * kPerWord + i, false, rooms + (2 * worker + i) * padded_);
        }
        PackLine(rows, k, input_depth_, inputs_);
      }
    });
  }

  // Packs a block of the upstream gradient twice. `down` has rows of kColumns words, in which pairs
  // join two rows. `across` keeps the original layout.
  void PackUpstream(int64_t top, int64_t height, int64_t first, int64_t size, float* down,
                    float* across) const {
    if constexpr (kPairs) {
      const auto* from = static_cast<const BFloat16*>(upstream_) + top * p_.columns + first;
      const Tag<uint32_t> words;
      for (int64_t i = 0; i < height; i += 2) {
        const BFloat16* even = from + i * p_.columns;
        for (int64_t row = i; row < std::min(i + 2, height); ++row) {
          across[row * kColumns / 2 + (size - 1) / 2] = 0;
          memcpy(across + row * kColumns / 2, from + row * p_.columns, 2 * size);
        }
        ForVectors<float>(size, [&](int64_t j, auto part) HWY_ATTR {
          const auto low = hn::ShiftRight<16>(hn::BitCast(words, Load(even + j, part)));
          const auto high = i + 1 < height ? Load(even + p_.columns + j, part) : Splat(0.f);
          Store(hn::Or(hn::BitCast(Tag<float>(), low), high), down + i / 2 * kColumns + j, All());
        });
      }
    } else {
      for (int64_t i = 0; i < height; ++i) {
        Widen(p_.type, upstream_, (top + i) * p_.columns + first, size, down + i * kColumns);
      }
    }
  }

  void AskForUpstream(int64_t top, int64_t bottom, int64_t first, int64_t block, Soon& soon) const {
    const int64_t bytes = SizeOf(p_.type), size = std::min(block, p_.columns - first);
    for (int64_t row = top; size > 0 && row < std::min(top + kRows, bottom); ++row) {
      soon.Add(static_cast<const char*>(upstream_) + (row * p_.columns + first) * bytes,
               size * bytes);
    }
  }

  void AskForReceiver(const GradientReceiver& receiver, int64_t begin, int64_t end,
                      Soon& soon) const {
    AskForColumns(p_, begin, end, soon);
    for (const auto& [start, bytes] : receiver.used) {
      for (int64_t column = begin; column < end; ++column) {
        const int64_t id = p_.ids[column];
        if (InRange(id, p_.table_rows))
          soon.Add(static_cast<const char*>(start) + id * bytes, bytes);
      }
    }
  }

  // Writes a column's gradient. If it is `large`, it bypasses the caches, which avoids reading it
  // first.
  void Project(const Column& column, const float* sums, float* to, bool large) const {
    const float along = p_.normalize ? Dot(sums, column.values, column.size) * column.factor : 0;
    const auto back = Splat(along * column.factor), inverse_norm = Splat(column.inverse_norm);
    const bool streams = large && reinterpret_cast<uintptr_t>(to) % 64 == 0;
    ForVectors<float>(p_.width, [&](int64_t d, auto part) HWY_ATTR {
      auto gradient = Load(sums + d, part);
      if (p_.normalize)
        gradient = hn::Mul(hn::NegMulAdd(back, LoadAt(column.values, d, column.size), gradient),
                           inverse_norm);
      streams&& std::is_same_v<decltype(part), All> ? hn::Stream(gradient, Tag<float>(), to + d)
                                                    : Store(gradient, to + d, part);
    });
  }

  // Adds the contribution of some blocks of columns and the rows [top, bottom) to the gradients.
  void Work(int64_t part, int64_t begin, int64_t end, int64_t top, int64_t bottom,
            float* for_inputs, float* for_vectors) const {
    float *room = own_ + part * own_size_, *panels = room + kColumns * stride_;
    float *sums = panels + kColumns * stride_, *down = sums + kColumns * stride_;
    float* across = kPairs ? down + kRows * kColumns : down;
    Soon soon;
    for (int64_t first = begin * kColumns; first < end * kColumns; first += kColumns) {
      const int64_t size = std::min(kColumns, p_.columns - first), depth = CeilDiv(size, kPerWord);
      Column columns[kColumns];
      for (int64_t k = 0; k < depth && (for_inputs != nullptr || p_.normalize); ++k) {
        for (int64_t j = k * kPerWord; j < (k + 1) * kPerWord; ++j) {
          columns[j] = ColumnOf(p_, first + j, !kPairs, room + j * stride_);
        }
        if (for_inputs != nullptr) PackLine(columns + k * kPerWord, k, depth, panels);
      }
      for (int64_t row = top; row < bottom; row += kRows) {
        const int64_t height = std::min(kRows, bottom - row);
        PackUpstream(row, height, first, size, down, across);
        soon.Clear();
        if (row + kRows < bottom) {
          AskForUpstream(row + kRows, bottom, first, kColumns, soon);
        } else {
          AskForUpstream(top, bottom, first + kColumns, kColumns, soon);
          AskForColumns(p_, first + kColumns, first + 2 * kColumns, soon);
        }
        soon.SpreadOver(height * size * padded_ / (kHeight * kWidth * kPerWord) *
                        ((for_vectors != nullptr) + (for_inputs != nullptr)));
        for (int64_t d = 0; d < padded_ && for_inputs != nullptr; d += kWidth) {
          Multiply<kPairs>({across, kColumns / kPerWord, 1}, panels + d * depth, kWidth,
                           for_inputs + row * stride_ + d, stride_, height, depth, true, soon);
        }
        if (for_vectors != nullptr) AddToVectors(down, row, height, size, sums, soon);
      }
      for (int64_t j = 0; j < size && for_vectors != nullptr; ++j) {
        if (p_.normalize && j + 4 < size) PrefetchRow(columns[j + 4].values, p_.width);
        Project(columns[j], sums + j * stride_, for_vectors + (first + j) * p_.width,
                p_.columns * p_.width > 1 << 22);
      }
    }
    hwy::FlushStream();
  }

  // Adds the contribution of `height` rows from `row` on to the `sums` of `size` columns.
  void AddToVectors(const float* down, int64_t row, int64_t height, int64_t size, float* sums,
                    Soon& soon) const {
    for (int64_t d = 0; d < padded_; d += kWidth) {
      Multiply<kPairs>({down, 1, kColumns}, inputs_ + d * input_depth_ + row / kPerWord * kWidth,
                       kWidth, sums + d, stride_, size, CeilDiv(height, kPerWord), row > 0, soon);
    }
  }

  // Gives the receiver the gradient of the columns [begin, end). The products do not read the
  // table, so they have time to prefetch the same block's rows and slots.
  void HandOverColumns(const GradientReceiver& receiver, int64_t part, int64_t begin,
                       int64_t end) const {
    float *room = own_ + part * own_size_, *gradient = room + kColumns * stride_;
    float *sums = gradient + kColumns * stride_, *down = sums + kColumns * stride_;
    // A block of wide rows would not stay in the cache together with its slots.
    const int64_t block = p_.width > 256 ? kColumns / 2 : kColumns;
    Soon soon;
    for (int64_t first = begin; first < end; first += block) {
      const int64_t size = std::min(block, end - first), slabs = CeilDiv(p_.rows, kRows);
      for (int64_t slab = 0; slab < slabs; ++slab) {
        const int64_t row = slab * kRows, height = std::min(kRows, p_.rows - row);
        PackUpstream(row, height, first, size, down, down + kRows * kColumns);
        soon.Clear();
        AskForReceiver(receiver, first + size * slab / slabs, first + size * (slab + 1) / slabs,
                       soon);
        const bool last = slab + 1 == slabs;
        AskForUpstream(last ? 0 : row + kRows, p_.rows, first + last * block, block, soon);
        soon.SpreadOver(height * size * padded_ / (kHeight * kWidth * kPerWord));
        AddToVectors(down, row, height, size, sums, soon);
      }
      for (int64_t j = 0; j < size; ++j) {
        Project(ColumnOf(p_, first + j, !kPairs, room), sums + j * stride_, gradient, false);
        receiver.take(first + j, gradient);
      }
    }
  }

  const Device& device_;
  const Product p_;
  const void* const upstream_;
  const int64_t padded_, stride_, input_depth_, own_size_, blocks_, block_cost_;
  const int64_t by_columns_;  // The number of parts if the threads split the columns.
  float *own_ = nullptr, *inputs_ = nullptr;
};

void RowScoresGrad(const Device& device, const RowScoresGradArgs& args) {
  const Product& p = args.product;
  if (p.rows == 0 || p.columns == 0 || p.width == 0) {
    Zero(device, args.for_inputs, p.rows * p.width * sizeof(float));
    if (args.for_vectors != nullptr)
      Zero(device, args.for_vectors, p.columns * p.width * sizeof(float));
    return;
  }
  VisitWords(p.type, [&](auto pairs) HWY_ATTR {
    Backward<pairs.value>(device, p, args.upstream).Write(args.for_inputs, args.for_vectors);
  });
}

void HandOver(const Device& device, const Product& p, const void* upstream,
              const GradientReceiver& receiver) {
  if (p.rows == 0) {  // Every gradient is zero, but a step can still change the rows.
    float* zeros = device.scratch.Take<float>(p.width);
    Zero(device, zeros, p.width * sizeof(float));
    for (int64_t column = 0; column < p.columns; ++column) receiver.take(column, zeros);
  } else if (p.columns > 0) {
    VisitWords(p.type, [&](auto pairs) HWY_ATTR {
      Backward<pairs.value>(device, p, upstream).HandOver(receiver);
    });
  }
}

}  // namespace
}  // namespace manyclass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyclass::cpu {
MC_DISPATCH(RowScores)
MC_DISPATCH(RowScoresGrad)

void HandOverGradients(const Device& device, const Product& product, const void* upstream,
                       const GradientReceiver& receiver) {
  static decltype(&HandOverGradients) const kForms[] = MC_BY_TARGET(HandOver);
  kForms[ChosenTarget()](device, product, upstream, receiver);
}
}  // namespace manyclass::cpu
#endif
