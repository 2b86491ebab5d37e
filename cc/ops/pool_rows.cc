#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

struct PoolRows : OpDefaults {
  enum { kTable, kIds, kWeights, kSplits };

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape table = Expect("table", in[kTable], {{kUnknown, kUnknown}});
    Expect("weights", in[kWeights], in[kIds]);
    const int64_t splits = Expect("splits", in[kSplits], {{kUnknown}}).Dim(0);
    if (splits == 0) Refuse("`splits` must have one entry more than there are bags, got none");
    return {{{splits == kUnknown ? kUnknown : splits - 1, table.Dim(1)}}};
  }

  static PoolRowsArgs Bind(const Call& call) {
    const Buffer &table = call.in[kTable], &sums = call.out[0];
    return {sums.type,
            table.type,
            table.data,
            call.in[kIds].ints(),
            call.in[kWeights].data,
            call.in[kSplits].ints(),
            table.shape.Dim(0),
            table.shape.Dim(1),
            call.in[kIds].size(),
            sums.shape.Dim(0),
            sums.data};
  }

  static void Check(const PoolRowsArgs& args) {
    CheckIds("ids", args.ids, args.count, args.table_rows);
  }
};
MC_OP(PoolRows);

}  // namespace
}  // namespace manyclass::ops
