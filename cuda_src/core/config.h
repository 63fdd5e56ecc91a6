#pragma once

#include <cstddef>
#include <cstdint>

// Marks code that kernels and the host share.
#ifdef __CUDACC__
#define KV_HD __host__ __device__ __forceinline__
#else
#define KV_HD inline __attribute__((always_inline))
#endif

// Unrolls a loop of such code in kernels, and leaves it to the compiler on the host.
#ifdef __CUDA_ARCH__
#define KV_PRAGMA(text) _Pragma(#text)
#define KV_UNROLL(count) KV_PRAGMA(unroll count)
#else
#define KV_UNROLL(count)
#endif

// Compiles a function for AVX2 too, and picks when the library loads. Multiplications and additions are
// never fused unless the code calls fma, so both give the same bits.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define KV_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define KV_VECTORISED
#endif

namespace kv {

// A device is a CUDA ordinal, or this.
constexpr int kHost = -1;

// The most blocks, slots or rows that an index can name, and the most indices in one call.
constexpr int64_t kMaxIndex = INT32_MAX;

constexpr int kLineBytes = 128;  // of a GPU's caches

template <class T>
KV_HD constexpr T ceil_div(T count, T unit) {
  return (count + unit - 1) / unit;
}

}  // namespace kv
