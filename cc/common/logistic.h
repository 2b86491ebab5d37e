// The logistic function and its integral, without overflow.
#ifndef MANYCLASS_COMMON_LOGISTIC_H_
#define MANYCLASS_COMMON_LOGISTIC_H_

#include "common/types.h"

namespace manyclass {

template <class A>
struct Logistic {
  A softplus;  // log(1 + exp(x))
  A sigmoid;   // Its derivative.
};

template <class A>
MC_INLINE Logistic<A> LogisticOf(A x) {
  const A small = std::exp(-std::fabs(x));
  return {(x > 0 ? x : A{0}) + std::log1p(small), (x > 0 ? A{1} : small) / (1 + small)};
}

}  // namespace manyclass

#endif  // MANYCLASS_COMMON_LOGISTIC_H_
