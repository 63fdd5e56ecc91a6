#include "core/index_array.h"

#include "core/error.h"

namespace kv {
namespace {

int64_t num_columns(const View& view) { return view.shape[view.ndim - 1]; }
int64_t num_rows(const View& view) { return view.size() ? view.size() / num_columns(view) : 0; }

IndexArray<1> row_of(const View& view, int64_t row) {
  View entries{view.data, view.device, view.dtype, view.itemsize, 1};
  entries.strides[0] = view.strides[view.ndim - 1];
  for (int axis = view.ndim - 2; axis >= 0; --axis) {
    entries.data += row % view.shape[axis] * view.strides[axis];
    row /= view.shape[axis];
  }
  return IndexArray<1>(entries);
}

std::string place_text(const View& view, int64_t row, int64_t column) {
  std::string text = concatenate(column);
  for (int axis = view.ndim - 2; axis >= 0; --axis) {
    text = concatenate(row % view.shape[axis], ", ", text);
    row /= view.shape[axis];
  }
  return text;
}

std::string rule_text(const IndexRule& rule) {
  if (rule.low >= 0) return concatenate("from ", rule.low, " to ", rule.high);
  if (rule.high == INT64_MAX) return "-1 or more";
  const char* article = rule.kind == kBadExpertId || rule.kind == kBadIndex ? "an " : "a ";
  std::string range = rule.kind == kBadTokenCount ? concatenate(" from 0 up to ", rule.high)
                                                  : concatenate(" from 0 and below ", rule.high + 1);
  return concatenate("-1 or ", article, name_of(rule.kind), range);
}

}  // namespace

void check_indices(const char* op, const char* name, const View& view, IndexRule rule, IndexSpan span,
                   int32_t* copy) {
  if (span.begin >= span.end) return;
  const IndexArray<1> entries = row_of(view, span.row);
  for (int64_t column = span.begin; column < span.end; ++column) {
    const int64_t as_signed = entries.load(column);
    const bool is_huge = view.dtype == kUInt64 && as_signed < 0;
    const int64_t entry = is_huge ? INT64_MAX : as_signed;
    if (!rule.admits(entry)) {
      fail(ErrorKind::kIndex, op, name, "[", place_text(view, span.row, column), "] must be ",
           rule_text(rule), rule.kind == kBadLength ? ", which block_table has room for" : "", "; got ",
           is_huge ? concatenate(uint64_t(as_signed)) : concatenate(entry));
    }
    if (rule.kind == kBadOffset) rule.low = entry;
    if (copy) *copy++ = int32_t(entry);
  }
}

void check_indices(const char* op, const char* name, const View& view, IndexRule rule, int32_t* copy) {
  const int64_t rows = num_rows(view), columns = num_columns(view);
  for (int64_t row = 0; row < rows; ++row) {
    check_indices(op, name, view, rule, {row, 0, columns}, copy ? copy + row * columns : nullptr);
  }
}

void pack_indices(const View& view, char* packed) {
  if (view.size() && view.is_contiguous()) {
    memcpy(packed, view.data, view.size() * view.itemsize);
    return;
  }
  for (int64_t row = 0, rows = num_rows(view); row < rows; ++row) {
    const IndexArray<1> entries = row_of(view, row);
    for (int64_t column = 0; column < num_columns(view); ++column, packed += view.itemsize) {
      memcpy(packed, entries.at(column), view.itemsize);
    }
  }
}

}  // namespace kv
