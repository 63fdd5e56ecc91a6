#pragma once

#include <cstring>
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

// One int32 or int64 index. On the host it may be misaligned.
KV_HD int64_t load_index(const char* at, bool wide) {
#ifdef __CUDA_ARCH__
  return wide ? *reinterpret_cast<const int64_t*>(at) : *reinterpret_cast<const int32_t*>(at);
#else
  int64_t long_index;
  int32_t short_index;
  if (wide) return memcpy(&long_index, at, 8), long_index;
  return memcpy(&short_index, at, 4), short_index;
#endif
}

}  // namespace kv
