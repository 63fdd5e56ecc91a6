// Tensor maps, through which a Hopper kernel has the copy unit (TMA) load tiles.
#pragma once

#include "core/launch.h"

namespace kv::cuda {

// A CUtensorMap. A kernel takes it inside a __grid_constant__ parameter.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// The first axis is contiguous. The address and the other strides are multiples of 16.
struct Tensor4d {
  const char* data;
  int itemsize;  // 1 or 2
  int64_t sizes[4];
  int64_t stride_bytes[3];  // of the other axes
};

constexpr int64_t kMaxTensorStride = (int64_t{1} << 40) - 1;

// A box is 128 bytes of the first axis for `box_rows` indices of the second, and lands in shared memory
// swizzled.
TensorMap make_tensor_map(const Launch& launch, const Tensor4d& tensor, int box_rows);

}  // namespace kv::cuda
