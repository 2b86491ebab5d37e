// The k best classes of each row, from given scores or while they are computed.
//
//   scores [[5, 7, 5, NaN]], k = 3  ->  values [[NaN, 7, 5]], ids [[3, 1, 0]]
//
// NaN ranks first. Among equal scores, the lower id ranks first. If fewer than k classes are
// permitted, the remaining places get the id -1 and the value 0.
#ifndef MANYCLASS_COMMON_TOP_SCORES_H_
#define MANYCLASS_COMMON_TOP_SCORES_H_

#include "common/kth_value.h"
#include "common/row_scores.h"
#include "common/softmax_cross_entropy.h"

namespace manyclass {

inline constexpr int64_t kMostTopColumns = int64_t{1} << 31;

// A score and its column, packed into one integer. A better entry is a larger integer.
using Entry = int64_t;
inline constexpr Entry kNoEntry = INT64_MIN;

MC_INLINE Entry EntryOf(float score, int64_t column) {
  return KeyOf(score) * (int64_t{1} << 32) + (int64_t{UINT32_MAX} - column);
}

MC_INLINE float ScoreOf(Entry entry) {
  const int32_t key = static_cast<int32_t>(entry >> 32);
  if (key > kInfinityBits<float>) return NAN;
  return key < 0 ? -BitsAs<float>(-key) : BitsAs<float>(key);
}

struct Selection {
  const Span* span;         // The classes that the columns hold.
  const Float16* allowed;   // [allowed_size], 0 for a banned class. If empty, all are allowed.
  const int64_t* excluded;  // [excluded_size]: row * num_classes + id, ascending, and then -1.
  int64_t allowed_size, excluded_size, rows, columns, k;
  float* values;  // [rows, k]
  int64_t* ids;   // [rows, k]

  // Allows and Permits both need a column below span->Columns(columns). Permits also applies the
  // row's exclusions.
  MC_INLINE bool Allows(int64_t column) const {
    const int64_t id = span->first + column;
    return allowed_size == 0 || (id < allowed_size && allowed[id].bits != 0);
  }

  MC_INLINE bool Permits(int64_t row, int64_t column) const {
    if (!Allows(column)) return false;
    const uint64_t key = static_cast<uint64_t>(row) * span->num_classes + span->first + column;
    int64_t low = 0, high = excluded_size;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      const uint64_t there = excluded[middle];
      if (there == key) return false;
      there < key ? low = middle + 1 : high = middle;
    }
    return true;
  }

  MC_INLINE void Write(int64_t row, int64_t place, Entry entry) const {
    const bool real = entry != kNoEntry;
    values[row * k + place] = real ? ScoreOf(entry) : 0;
    ids[row * k + place] = real ? span->first + (UINT32_MAX - (entry & UINT32_MAX)) : -1;
  }
};

struct TopScoresArgs {
  Selection selection;
  const float* scores;  // [rows, columns]
  const float* bias;    // [columns], or null. It is added to each row's scores.
};

// A score is the product in the inputs' type, plus the bias, but no more than `ceiling`.
struct TopRowsArgs {
  Selection selection;
  Product product;    // It covers all rows of the table, with one vector in each.
  const float* bias;  // [columns], or null.
  float ceiling;

  MC_INLINE float Score(float rounded_product, int64_t column) const {
    const float score = bias == nullptr ? rounded_product : rounded_product + bias[column];
    return score > ceiling ? ceiling : score;
  }
};

}  // namespace manyclass

#endif  // MANYCLASS_COMMON_TOP_SCORES_H_
