#include "cpu/sort_ids.h"

#include <algorithm>
#include <numeric>

namespace manyclass::cpu {

SortedIds SortIds(const Device& device, const int64_t* ids, int64_t count, int64_t size,
                  int64_t skipped) {
  SortedIds::Entry* entries = device.scratch.Take<SortedIds::Entry>(2 * count);
  SortedIds::Entry* spare = entries + count;
  int64_t kept = 0, largest = 0;
  bool ascending = true;
  for (int64_t i = 0; i < count; ++i) {
    if (!InRange(ids[i], size) || ids[i] == skipped) continue;
    entries[kept++] = {ids[i], i};
    ascending &= ids[i] >= largest;
    largest = std::max(largest, ids[i]);
  }

  // A stable radix sort, in the fewest passes of equal digits that keep the counters in cache.
  constexpr int kMaxDigitBits = 11;
  if (!ascending) {
    const int bits = 64 - __builtin_clzll(largest);
    const int digit_bits = static_cast<int>(CeilDiv(bits, CeilDiv(bits, kMaxDigitBits)));
    const int64_t mask = (int64_t{1} << digit_bits) - 1;
    int64_t places[1 << kMaxDigitBits];
    for (int shift = 0; shift < bits; shift += digit_bits) {
      std::fill_n(places, mask + 1, 0);
      for (int64_t i = 0; i < kept; ++i) ++places[(entries[i].id >> shift) & mask];
      std::exclusive_scan(places, places + mask + 1, places, int64_t{0});
      for (int64_t i = 0; i < kept; ++i) {
        spare[places[(entries[i].id >> shift) & mask]++] = entries[i];
      }
      std::swap(entries, spare);
    }
  }

  int64_t* starts = device.scratch.Take<int64_t>(kept + 1);
  int64_t runs = 0;
  for (int64_t i = 0; i < kept; ++i) {
    starts[runs] = i;
    runs += i == 0 || entries[i].id != entries[i - 1].id;
  }
  starts[runs] = kept;
  return {entries, starts, runs};
}

}  // namespace manyclass::cpu
