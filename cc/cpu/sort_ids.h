// Groups equal class ids, in time that grows with their number alone.
//
//   ids [7, 2, 7]  ->  entries [(2, 1), (7, 0), (7, 2)], starts [0, 1, 3], runs 2
#ifndef MANYCLASS_CPU_SORT_IDS_H_
#define MANYCLASS_CPU_SORT_IDS_H_

#include "cpu/device.h"

namespace manyclass::cpu {

struct SortedIds {
  struct Entry {
    int64_t id, position;
  };

  const Entry* entries;   // By id, then by position.
  const int64_t* starts;  // [runs + 1]: where each distinct id's entries begin.
  int64_t runs;

  int64_t Id(int64_t run) const { return entries[starts[run]].id; }
};

// Leaves out `skipped`, and whatever is outside [0, size).
SortedIds SortIds(const Device& device, const int64_t* ids, int64_t count, int64_t size,
                  int64_t skipped = -1);

}  // namespace manyclass::cpu

#endif  // MANYCLASS_CPU_SORT_IDS_H_
