#include "tensorflow/xla_reads.h"

#include <deque>
#include <set>

namespace manyclass::bridge {
namespace {

using Instruction = xla::HloInstructionProto;
using Instructions = std::deque<Instruction>;  // An instruction comes after its operands.
using Ids = std::set<int64_t>;

// XlaBuilder has no public way to list its instructions. An explicit instantiation may name private
// members, and the one below defines these two functions.
const Instructions& InstructionsOf(const xla::XlaBuilder& builder);
int64_t& IdOf(xla::XlaOp& op);

template <Instructions xla::XlaBuilder::* kInstructions, int64_t xla::XlaOp::* kId>
struct Access {
  friend const Instructions& InstructionsOf(const xla::XlaBuilder& builder) {
    return builder.*kInstructions;
  }
  friend int64_t& IdOf(xla::XlaOp& op) { return op.*kId; }
};
template struct Access<&xla::XlaBuilder::instructions_, &xla::XlaOp::handle_>;

Ids IdsOf(absl::Span<const xla::XlaOp> ops) {
  Ids ids;
  for (xla::XlaOp op : ops) ids.insert(IdOf(op));
  return ids;
}

Ids WithAncestors(Ids ids, const Instructions& all) {
  for (auto instruction = all.rbegin(); instruction != all.rend(); ++instruction) {
    if (ids.count(instruction->id()) == 0) continue;
    ids.insert(instruction->operand_ids().begin(), instruction->operand_ids().end());
  }
  return ids;
}

bool Uses(const Instruction& instruction, const Ids& ids) {
  return absl::c_any_of(instruction.operand_ids(), [&](int64_t id) { return ids.count(id) > 0; });
}

// Returns `ids`, and those of `others` that share a tuple with one of them, as a loop's inputs do.
Ids PassedWith(const Ids& ids, const Ids& others, const Instructions& all) {
  Ids found = ids;
  for (const Instruction& instruction : all) {
    if (instruction.opcode() != "tuple" || !Uses(instruction, ids)) continue;
    for (const int64_t id : instruction.operand_ids()) {
      if (others.count(id) > 0) found.insert(id);
    }
  }
  return found;
}

// Whether this is one of our ops, a TensorFlow lookup, or a loop, branch or call that may contain
// either. Any other reader visits the whole table, which costs as much as the copy.
bool MayReadRows(const Instruction& instruction) {
  const auto& opcode = instruction.opcode();
  return opcode == "custom-call" || opcode == "gather" || opcode == "dynamic-slice" ||
         opcode == "while" || opcode == "conditional" || opcode == "call";
}

// Whether the handler can take a result of this shape as an operand. A loop also returns each
// variable that it reads. Those must be left out: XLA would copy one to keep its old value.
bool CanBeOperand(const xla::ShapeProto& shape, const std::vector<const Instruction*>& variables) {
  constexpr xla::PrimitiveType kTypes[] = {xla::F16, xla::BF16, xla::F32,
                                           xla::F64, xla::S32,  xla::S64};
  const auto is_like = [&](const Instruction* variable) {
    return absl::c_equal(shape.dimensions(), variable->shape().dimensions());
  };
  return absl::c_linear_search(kTypes, shape.element_type()) &&
         !absl::c_linear_search(shape.is_dynamic_dimension(), true) &&
         absl::c_none_of(variables, is_like);
}

}  // namespace

std::vector<xla::XlaOp> UnorderedReads(absl::Span<const xla::XlaOp> variables,
                                       absl::Span<const xla::XlaOp> operands,
                                       absl::Span<const xla::XlaOp> all_variables) {
  const Instructions& all = InstructionsOf(*variables[0].builder());
  const Ids updated = IdsOf(variables), ordered = WithAncestors(IdsOf(operands), all);
  const Ids returned = PassedWith(updated, IdsOf(all_variables), all);
  Ids holders = updated, tuples_read;
  std::vector<const Instruction*> stored;
  std::vector<xla::XlaOp> reads;
  for (const Instruction& instruction : all) {
    const int64_t id = instruction.id();
    if (returned.count(id) > 0) stored.push_back(&instruction);
    const bool holds = Uses(instruction, holders);
    // A loop takes its inputs as a tuple.
    if (holds && instruction.opcode() == "tuple") holders.insert(id);
    const bool is_read =
        holds ? MayReadRows(instruction) && ordered.count(id) == 0
              : instruction.opcode() == "get-tuple-element" && Uses(instruction, tuples_read);
    if (!is_read) continue;
    if (instruction.shape().element_type() == xla::TUPLE) tuples_read.insert(id);
    if (CanBeOperand(instruction.shape(), stored)) IdOf(reads.emplace_back(variables[0])) = id;
  }
  return reads;
}

}  // namespace manyclass::bridge
