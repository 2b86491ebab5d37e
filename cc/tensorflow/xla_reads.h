// Keeps XLA from copying a variable that an op updates in place.
//
// XLA copies an operand before it is changed in place, unless every read of the operand provably
// comes first. Most lookups provably come first, since the gradient depends on them. The exceptions
// are a lookup that only a metric uses, and a lookup in which the loss is linear. So the update
// takes the results of such lookups as further operands, which it ignores. A control dependency
// would not do: XLA then fails to rewrite a gather into the form that it can compile, and aborts.
#ifndef MANYCLASS_TENSORFLOW_XLA_READS_H_
#define MANYCLASS_TENSORFLOW_XLA_READS_H_

#include <vector>

#include "xla/hlo/builder/xla_builder.h"

namespace manyclass::bridge {

// Returns the results of the earlier lookups in `variables` on which none of `operands` depends.
// `all_variables` holds the values of every variable that the program uses.
std::vector<xla::XlaOp> UnorderedReads(absl::Span<const xla::XlaOp> variables,
                                       absl::Span<const xla::XlaOp> operands,
                                       absl::Span<const xla::XlaOp> all_variables);

}  // namespace manyclass::bridge

#endif  // MANYCLASS_TENSORFLOW_XLA_READS_H_
