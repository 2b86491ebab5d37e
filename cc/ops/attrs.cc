#include "ops/attrs.h"

#include <algorithm>
#include <charconv>

#include "ops/shape.h"

namespace manyclass::ops {
namespace {

// Removes and returns what stands before the first `separator`.
std::string_view TakeUntil(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

}  // namespace

Attrs::Attrs(std::string_view text) {
  while (!text.empty()) {
    const std::string_view name = TakeUntil(text, '=');
    values_.emplace(name, TakeUntil(text, ';'));
  }
}

const std::string& Attrs::Text(const char* name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) Refuse("attribute `", name, "` is missing");
  return found->second;
}

std::vector<int64_t> Attrs::Ints(const char* name) const {
  std::vector<int64_t> numbers;
  for (std::string_view text = Text(name); !text.empty();) {
    const std::string_view item = TakeUntil(text, ',');
    const auto read = std::from_chars(item.begin(), item.end(), numbers.emplace_back());
    if (read.ec != std::errc()) Refuse("`", name, "` must hold integers, got ", Text(name));
  }
  return numbers;
}

int64_t Attrs::Int(const char* name) const {
  const std::vector<int64_t> numbers = Ints(name);
  if (numbers.size() != 1) Refuse("`", name, "` must be one integer, got ", Text(name));
  return numbers[0];
}

int Attrs::Choice(const char* name, std::initializer_list<std::string_view> choices) const {
  const auto found = std::find(choices.begin(), choices.end(), Text(name));
  if (found == choices.end()) Refuse("`", name, "` cannot be ", Text(name));
  return static_cast<int>(found - choices.begin());
}

}  // namespace manyclass::ops
