#include "core/view.h"

#include <algorithm>

#include "core/error.h"

namespace kv {

int64_t View::lowest_offset() const {
  int64_t offset = 0;
  for (int axis = 0; axis < ndim; ++axis) offset += std::min<int64_t>(0, (shape[axis] - 1) * strides[axis]);
  return offset;
}

int64_t View::end_offset() const {
  int64_t offset = itemsize;
  for (int axis = 0; axis < ndim; ++axis) offset += std::max<int64_t>(0, (shape[axis] - 1) * strides[axis]);
  return offset;
}

void View::make_contiguous() {
  int64_t stride = itemsize;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    strides[axis] = shape[axis] > 1 ? stride : 0;
    stride *= shape[axis];
  }
}

bool View::is_contiguous() const {
  if (size() == 0) return true;
  int64_t stride = itemsize;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

std::string shape_text(const View& view) {
  std::string text = "(";
  for (int axis = 0; axis < view.ndim; ++axis) text += (axis ? ", " : "") + std::to_string(view.shape[axis]);
  return text + (view.ndim == 1 ? ",)" : ")");
}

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

}  // namespace kv
