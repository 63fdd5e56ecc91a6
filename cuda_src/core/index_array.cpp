#include "core/index_array.h"

#include <algorithm>

#include "core/error.h"

namespace kv {

void require_axes(const char* op, const char* name, const View& view, const char* axes,
                  std::initializer_list<int64_t> sizes) {
  auto matches = [](int64_t expected, int64_t size) { return expected == kAnySize || expected == size; };
  if (view.ndim == int(sizes.size()) && std::equal(sizes.begin(), sizes.end(), view.shape, matches)) return;
  std::string expected;
  for (int64_t size : sizes) {
    expected += (expected.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  fail(ErrorKind::kValue, op, name, " must have shape ", axes, " = (", expected, "); got ", shape_text(view));
}

void require_countable(const char* op, const char* what, int64_t count) {
  if (count > kMaxIndex) fail(ErrorKind::kValue, op, what, " must be at most ", kMaxIndex, "; got ", count);
}

std::vector<int32_t> checked_entries(const char* op, const char* name, const View& view, int64_t limit) {
  std::vector<int32_t> entries(view.size());
  if (entries.empty()) return entries;
  IndexTable<2> table(view);
  int64_t columns = view.shape[view.ndim - 1], rows = view.size() / columns;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      int64_t entry = table.load(row, column);
      if (entry < -1 || entry >= limit) {
        fail(ErrorKind::kIndex, op, name, "[", view.ndim == 2 ? std::to_string(row) + ", " : "", column,
             "] must be -1 or in [0, ", limit, "); got ", entry);
      }
      entries[row * columns + column] = int32_t(entry);
    }
  }
  return entries;
}

}  // namespace kv
