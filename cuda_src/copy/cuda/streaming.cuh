// Hints to L2, for copies that are larger than it.
//
// A line that is loaded to be evicted last, and set back to normal once it has been used, makes such a copy
// about 2% faster on Hopper. Lines that were not set back would stay, and slow the kernels that follow.
#pragma once

#include "copy/cuda/tuning.h"
#include "device/warp.cuh"

namespace kv::cuda {

template <class Word = uint4>
__device__ __forceinline__ Word load_held(const char* at) {
  uint64_t policy;
  Word word;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (sizeof(Word) == 16) {
    asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(at), "l"(policy)
                 : "memory");
  } else if constexpr (sizeof(Word) == 8) {
    asm volatile("ld.global.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(word.x), "=r"(word.y)
                 : "l"(at), "l"(policy)
                 : "memory");
  } else {
    asm volatile("ld.global.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(word) : "l"(at), "l"(policy) : "memory");
  }
  return word;
}

// Sets back the cache line that holds this address.
__device__ __forceinline__ void release_line(const char* at) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(at) / kLineBytes * kLineBytes;
  asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(start) : "memory");
}

// Every lane calls this for what it has loaded and used. Together they must have loaded whole lines.
__device__ __forceinline__ void release_held(const char* at) {
  if (reinterpret_cast<uintptr_t>(at) % kLineBytes == 0) release_line(at);
}

// Asks L2 for the sectors that a lane's run covers in part, unless the next lane's covers the rest. A store
// to part of a sector is slow if it misses. All lanes of a warp make this call.
__device__ __forceinline__ void prefetch_ends(const char* at, uint32_t bytes) {
  const uint64_t start = reinterpret_cast<uint64_t>(at), end = start + bytes;
  const bool follows = __shfl_up_sync(kAllLanes, end, 1) == start;
  const bool is_followed = __shfl_down_sync(kAllLanes, start, 1) == end;
  if (bytes && !follows && start % kSectorBytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(start));
  if (bytes && !is_followed && end % kSectorBytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(end - 1));
}

}  // namespace kv::cuda
