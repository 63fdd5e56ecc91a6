// Instructions that steer L2.
#pragma once

#include "device/ptx_sm80.cuh"

namespace kv::cuda {

// With `evicts_first`, the bytes that are read under this policy leave L2 before anything else does.
__device__ __forceinline__ uint64_t l2_policy(bool evicts_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

// It fetches no more of a line than it is asked for.
__device__ __forceinline__ void cp_async_16(uint32_t to, const char* from, bool present, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0), "l"(policy)
               : "memory");
}

// The address and the size are multiples of 16. Before sm_90 it does nothing.
__device__ __forceinline__ void prefetch_bulk_to_l2(const char* at, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes) : "memory");
#endif
}

}  // namespace kv::cuda
