#include "ops/op.h"

namespace manyclass::ops {
namespace {

struct FillRows : OpDefaults {
  enum { kKey, kSettings, kTable };
  static constexpr std::optional<int> kFirstUpdated = kTable;

  static Shapes Infer(const Shapes& in, const Attrs&) {
    Expect("key", in[kKey], {{kTableKeySize}});
    Expect("settings", in[kSettings], {{kFillSettingsSize}});
    ExpectAnAxis("table", in[kTable]);
    return {};
  }

  static FillRowsArgs Bind(const Call& call) {
    const Buffer& table = call.in[kTable];
    return {table.type,
            static_cast<const TableKey*>(call.in[kKey].data),
            static_cast<const FillSettings*>(call.in[kSettings].data),
            call.attrs.Bool("normal"),
            table.shape.Dim(0),
            table.shape.Rest().Elements(),
            table.data};
  }
};
MC_OP(FillRows);

}  // namespace
}  // namespace manyclass::ops
