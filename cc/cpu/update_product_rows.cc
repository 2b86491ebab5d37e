// A row whose id occurs once is stepped as soon as its gradient is known, while both are in cache.
// The gradients of repeated ids are set aside, and UpdateRows sums and applies them at the end.
#include "cpu/update_product_rows.h"

#include <algorithm>

#include "cpu/sort_ids.h"

namespace manyclass::cpu {
namespace {

std::vector<GradientReceiver::Array> SlotArrays(const UpdateRowsArgs& update) {
  const int64_t width = SlotWidth(update.rule, update.gradient.width);
  std::vector<GradientReceiver::Array> slots;
  for (int i = 0; i < SlotsOf(update.rule); ++i) {
    slots.push_back({update.slots[i], width * SizeOf(update.slot_type)});
  }
  return slots;
}

}  // namespace

void Run(const Device& device, const UpdateProductRowsArgs& args) {
  const SparseRows& given = args.update.gradient;
  const int64_t columns = args.product.columns, width = given.width;
  if (width == 0 || given.table_rows == 0) return;

  int64_t* ids = device.scratch.Take<int64_t>(columns + given.count);
  std::copy_n(given.ids, given.count, std::copy_n(args.product.ids, columns, ids));
  const Repeats repeats(device, ids, columns + given.count, given.table_rows);

  // The rows that wait are the given ones, and then those of the product whose ids repeat.
  int64_t* waiting_ids = device.scratch.Take<int64_t>(columns + given.count);
  int64_t* places = device.scratch.Take<int64_t>(columns);
  int64_t waiting = std::copy_n(given.ids, given.count, waiting_ids) - waiting_ids;
  for (int64_t column = 0; column < columns; ++column) {
    places[column] = repeats.Lone(ids[column]) ? -1 : waiting++;
    if (places[column] >= 0) waiting_ids[places[column]] = ids[column];
  }
  float* waiting_rows = device.scratch.Take<float>(waiting * width);
  Copy(device, given.values, waiting_rows, given.count * width * sizeof(float));

  const auto take = [&](int64_t column, const float* gradient) {
    if (places[column] < 0) return StepOneRow(args.update, ids[column], gradient);
    std::copy_n(gradient, width, waiting_rows + places[column] * width);
  };
  HandOverGradients(device, args.product, args.upstream, {take, SlotArrays(args.update)});

  UpdateRowsArgs rest = args.update;
  rest.gradient = {DType::kFloat32, waiting_ids, waiting_rows, waiting, width, given.table_rows};
  Run(device, rest);
}

}  // namespace manyclass::cpu
