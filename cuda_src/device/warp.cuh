// Prefix sums over lanes and warps. All 32 lanes of a warp must make each call.
#pragma once

#include "core/config.h"

namespace kv::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// How many lanes below `lane` are in `mask`.
__device__ __forceinline__ int lanes_before(unsigned mask, int lane) {
  return __popc(mask & ((1u << lane) - 1));
}

// The sum of `value` over lanes 0 to `lane`.
template <class Integer>
__device__ __forceinline__ Integer warp_prefix_sum(Integer value, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    Integer lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += lower;
  }
  return value;
}

// Over the four lanes that share a row of an mma fragment.
__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Over each run of `lanes` neighbouring lanes, a power of two that is the same across the warp.
__device__ __forceinline__ float max_over_lanes(float x, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32 && distance < lanes; distance *= 2)
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

template <class Float>
__device__ __forceinline__ Float sum_over_lanes(Float x, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32 && distance < lanes; distance *= 2)
    x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

// Tells the compiler that a value, and so all that follows from it, is the same across the warp.
__device__ __forceinline__ int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Of one count for each warp of the CTA: the sum over the warps before this one, and over all.
struct WarpOffset {
  uint32_t before, total;
};

__device__ __forceinline__ WarpOffset offset_of_warp(const uint32_t* warp_counts) {
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t count = lane < blockDim.x / 32 ? warp_counts[lane] : 0;
  return {__reduce_add_sync(kAllLanes, lane < warp ? count : 0u), __reduce_add_sync(kAllLanes, count)};
}

}  // namespace kv::cuda
