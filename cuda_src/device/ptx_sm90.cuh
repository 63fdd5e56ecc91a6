// wgmma: products of a whole warpgroup, which read their operands from shared memory. Only sm_90a has them.
//
// They multiply 64 rows, 16 from each of the four warps, and leave each warp its own in mma's layout.
#pragma once

#include "device/ptx_sm80.cuh"

namespace kv::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

constexpr int kSwizzleBytes = 128;

// An operand that starts at `address`, in a panel of swizzled 128-byte rows.
__device__ __forceinline__ uint64_t smem_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 8 * kSwizzleBytes / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | kEightRows << 16 | (address / 16 & 0x3fff);
}

#define KV_FOUR(c, i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define KV_SIXTEEN(c, i) KV_FOUR(c, i), KV_FOUR(c, i + 1), KV_FOUR(c, i + 2), KV_FOUR(c, i + 3)
#define KV_LOW "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KV_HIGH "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KV_PRODUCT(shape, operands, ...)                                                              \
  if constexpr (kType == kBFloat16)                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands ";" : __VA_ARGS__); \
  else                                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands ";" : __VA_ARGS__)

// Starts c = a * b, or with kAdds c += a * b, over 16 dims of queries `a` and of 8 * kEighths keys `b`.
template <DType kType, bool kAdds, int kEighths>
__device__ __forceinline__ void wgmma_ss(float (&c)[kEighths][4], uint64_t a, uint64_t b) {
  if constexpr (kEighths == 8) {
    KV_PRODUCT("m64n64k16", "{" KV_LOW ", " KV_HIGH "}, %32, %33, %34, 1, 1, 0, 0", KV_SIXTEEN(c, 0),
               KV_SIXTEEN(c, 4) : "l"(a), "l"(b), "n"(int(kAdds)));
  } else {
    KV_PRODUCT("m64n32k16", "{" KV_LOW "}, %16, %17, %18, 1, 1, 0, 0", KV_SIXTEEN(c, 0) : "l"(a), "l"(b),
               "n"(int(kAdds)));
  }
}

// Starts c += a * b, for the weights `a` of 16 keys and a panel `b` of their values.
template <DType kType>
__device__ __forceinline__ void wgmma_rs(float (*c)[4], uint4 a, uint64_t b) {
  KV_PRODUCT("m64n64k16", "{" KV_LOW ", " KV_HIGH "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1",
             KV_SIXTEEN(c, 0), KV_SIXTEEN(c, 4) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

#undef KV_PRODUCT
#undef KV_HIGH
#undef KV_LOW
#undef KV_SIXTEEN
#undef KV_FOUR

// Keeps the compiler from moving any use of these registers past this point.
template <int kCount>
__device__ __forceinline__ void fence_registers(float (&c)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// Before products whose registers other instructions have touched.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups of products.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// After a thread's writes to shared memory, and before the barrier that lets products read them.
__device__ __forceinline__ void fence_proxy_async() {
  if constexpr (kHasWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace kv::cuda
