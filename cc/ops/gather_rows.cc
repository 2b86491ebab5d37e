#include "ops/labels.h"
#include "ops/op.h"

namespace manyclass::ops {
namespace {

struct GatherRows : OpDefaults {
  enum { kTable, kIds };

  static Shapes Infer(const Shapes& in, const Attrs& attrs) {
    ExpectAnAxis("table", in[kTable]);
    const Shape rows = in[kIds] + in[kTable].Rest();
    if (!attrs.Bool("normalize")) return {rows, {{0}}};
    if (in[kTable].ranked && (in[kTable].rank() < 2 || in[kTable].Dim(-1) == 0)) {
      Refuse("`table` must have rows of vectors to be normalised, got shape ", in[kTable]);
    }
    return {rows, rows.Front()};
  }

  static GatherRowsArgs Bind(const Call& call) {
    const Buffer& table = call.in[kTable];
    const Shape row = table.shape.Rest();
    const bool normalize = call.attrs.Bool("normalize");
    return {call.out[0].type,
            table.type,
            table.data,
            call.in[kIds].ints(),
            table.shape.Dim(0),
            normalize ? row.Front().Elements() : 1,
            normalize ? row.Dim(-1) : row.Elements(),
            call.in[kIds].size(),
            normalize,
            call.out[0].data,
            call.out[1].data,
            call.attrs.Flag("padded")};
  }

  static void Check(const GatherRowsArgs& args) {
    CheckIds("ids", args.ids, args.count, args.table_rows,
             args.padded ? std::optional<int64_t>(-1) : std::nullopt);
  }
};
MC_OP(GatherRows);

struct GatherRowsGrad : OpDefaults {
  enum { kUpstream, kRows, kInverseNorms };
  static constexpr std::optional<Reuse> kReuse = Reuse{kUpstream, false};

  static Shapes Infer(const Shapes& in, const Attrs&) {
    const Shape rows = Expect("upstream", in[kUpstream], in[kRows]);
    ExpectAnAxis("rows", rows);
    Expect("inverse_norms", in[kInverseNorms], rows.Front());
    return {rows};
  }

  static GatherRowsGradArgs Bind(const Call& call) {
    return {call.in[kRows].type,          call.out[0].type,
            call.in[kUpstream].data,      call.in[kRows].data,
            call.in[kInverseNorms].data,  call.in[kInverseNorms].size(),
            call.in[kRows].shape.Dim(-1), call.out[0].data};
  }
};
MC_OP(GatherRowsGrad);

struct AddRows : OpDefaults {
  enum { kTotal, kRows, kFirst };
  static constexpr std::optional<Reuse> kReuse = Reuse{kTotal, true};

  static Shapes Infer(const Shapes& in, const Attrs&) {
    ExpectAnAxis("total", in[kTotal]);
    Expect("rows", in[kRows], Shape{{kUnknown}} + in[kTotal].Rest());
    Expect("first", in[kFirst], {});
    return {in[kTotal]};
  }

  static AddRowsArgs Bind(const Call& call) {
    const Buffer& total = call.out[0];
    return {total.type,         call.in[kRows].data,         call.in[kFirst].ints(),
            total.shape.Dim(0), call.in[kRows].shape.Dim(0), total.shape.Rest().Elements(),
            total.data};
  }
};
MC_OP(AddRows);

}  // namespace
}  // namespace manyclass::ops
