#pragma once

#include <cstring>
#include <initializer_list>
#include <string>

#include "core/dtype.h"

namespace kv {

constexpr int kMaxDims = 16;

// One strided array. Only the first `ndim` sizes and strides are set.
//
// Neither `data` nor the strides need be multiples of `itemsize`, except in GPU indices, which are checked
// on import. The stride of an axis of size 1 is 0.
struct View {
  char* data;
  int device;  // kHost for pinned memory too
  DType dtype;
  int itemsize;
  int ndim;
  int64_t shape[kMaxDims];
  int64_t strides[kMaxDims];  // bytes

  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }

  // The bytes of a non-empty view lie in [data + lowest_offset(), data + end_offset()).
  int64_t lowest_offset() const;
  int64_t end_offset() const;

  // Sets row-major strides.
  void make_contiguous();
  bool is_contiguous() const;
};

// As Python prints a tuple: "(3, 4)".
std::string shape_text(const View& view);

// Throws ValueError unless the view has these sizes; kAnySize matches any. `axes` is like "[tokens, topk]".
constexpr int64_t kAnySize = -1;
void require_axes(const char* op, const char* name, const View& view, const char* axes,
                  std::initializer_list<int64_t> sizes);

// Throws ValueError if `count` is past kMaxIndex.
void require_countable(const char* op, const char* what, int64_t count);

}  // namespace kv
