// Hopper's own instructions: wgmma, TMA and their barriers. Only code for sm_90a may call them, apart from an
// Mbarrier's init(), arrive() and wait().
#pragma once

#include "device/ptx_sm80.cuh"

namespace kv::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// wgmma multiplies 64 rows, 16 from each of a warpgroup's four warps, and leaves each warp its own in mma's
// layout. Its operands lie in shared memory, in panels whose swizzled rows have this many bytes.
constexpr int kSwizzleBytes = 128;

// An operand that starts at `address`. `panel_bytes` counts only for a transposed one of several panels.
__device__ __forceinline__ uint64_t smem_descriptor(uint32_t address, int panel_bytes = 8 * kSwizzleBytes) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 8 * kSwizzleBytes / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | uint64_t(panel_bytes / 16) << 16 | (address / 16 & 0x3fff);
}

// The operand that starts `bytes` later.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, int bytes) {
  return descriptor >> 32 << 32 | uint32_t(uint32_t(descriptor) + bytes / 16);
}

// clang-format off
#define KV_LIST16  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KV_LIST32 KV_LIST16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KV_LIST40 KV_LIST32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KV_LIST48 KV_LIST40 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KV_LIST64 KV_LIST48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KV_LIST128 KV_LIST64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define KV_ACC4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define KV_ACC8(i) KV_ACC4(i), KV_ACC4(i + 1)
#define KV_ACC16(i) KV_ACC8(i), KV_ACC8(i + 2)
#define KV_ACC32(i) KV_ACC16(i), KV_ACC16(i + 4)
#define KV_ACC40(i) KV_ACC32(i), KV_ACC8(i + 8)
#define KV_ACC48(i) KV_ACC32(i), KV_ACC16(i + 8)
#define KV_ACC64(i) KV_ACC32(i), KV_ACC32(i + 8)
#define KV_ACC128(i) KV_ACC64(i), KV_ACC64(i + 16)
#define KV_WGMMA_AS(types, n, count, operands, ...)                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" KV_LIST##count "}, " operands ";" \
               : KV_ACC##count(0) : __VA_ARGS__)
#define KV_WGMMA(n, ...)                                                                             \
  if constexpr (kColumns == n && kType == kBFloat16) KV_WGMMA_AS("bf16.bf16", n, __VA_ARGS__);       \
  if constexpr (kColumns == n && kType == kFloat16) KV_WGMMA_AS("f16.f16", n, __VA_ARGS__)
// clang-format on

// Starts c = a * b^T, or with kAdds c += a * b^T, for 16 columns of `a` and of the kColumns rows of `b`.
template <DType kType, int kColumns, bool kAdds>
__device__ __forceinline__ void wgmma_ss(float (*c)[4], uint64_t a, uint64_t b) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 80 || kColumns == 96 || kColumns == 128);
#define KV_INPUTS "l"(a), "l"(b), "n"(int(kAdds))
  KV_WGMMA(32, 16, "%16, %17, %18, 1, 1, 0, 0", KV_INPUTS);
  KV_WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, 0", KV_INPUTS);
  KV_WGMMA(80, 40, "%40, %41, %42, 1, 1, 0, 0", KV_INPUTS);
  KV_WGMMA(96, 48, "%48, %49, %50, 1, 1, 0, 0", KV_INPUTS);
  KV_WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, 0", KV_INPUTS);
#undef KV_INPUTS
}

// Starts c += a * b, for 16 columns of `a` in registers and 16 rows of `b`.
template <DType kType, int kColumns>
__device__ __forceinline__ void wgmma_rs(float (*c)[4], uint4 a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 96 || kColumns == 128 || kColumns == 256);
#define KV_INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
  KV_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", KV_INPUTS);
  KV_WGMMA(96, 48, "{%48, %49, %50, %51}, %52, 1, 1, 1, 1", KV_INPUTS);
  KV_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", KV_INPUTS);
  KV_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", KV_INPUTS);
#undef KV_INPUTS
}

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

// Gives each thread of the warpgroup this many registers: more than it had at the start, or fewer.
template <int kCount>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// True in one lane of the warp. The compiler then knows that a TMA copy's operands are one thread's.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// A barrier in shared memory. A phase ends when `count` arrivals, and all the bytes that they expect, have
// come.
struct alignas(8) Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  // With a branch in its place, ptxas may take the caller's loop to diverge.
  __device__ __forceinline__ void arrive_if(bool arrives, int count) {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %2, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(
            shared_address(this)),
        "r"(count), "r"(int(arrives))
        : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of this parity. At the start, that of parity 1 counts as ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
#else
        "{ .reg .pred done; again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;"
#endif
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Starts the copy of one box of a four-dimensional tensor map. What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void tma_load_4d(uint32_t to, const void* map, int4 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier))
      : "memory");
}

// How L2 treats the bytes of a copy: as usual, or as the first to leave.
__device__ __forceinline__ uint64_t l2_policy(bool evicts_first) {
  uint64_t first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(usual));
  return evicts_first ? first : usual;
}

__device__ __forceinline__ void tma_load_4d(uint32_t to, const void* map, int4 at, Mbarrier& barrier,
                                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

}  // namespace kv::cuda
