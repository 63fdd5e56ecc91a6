#pragma once

#include <functional>

#include "core/config.h"

// Compiles a function for AVX2 too, and picks when the library loads. Multiplications and additions are
// never fused unless the code calls fma, so both give the same bits.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define KV_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define KV_VECTORISED
#endif

namespace kv::cpu {

constexpr int kMaxThreads = 1024;

int num_threads();
void set_num_threads(int count);

// Calls work(begin, end) on disjoint ranges that cover [0, count), each of at least `grain` items where
// there are that many, on the caller's thread and the pool's. Subnormals are kept whatever the caller's
// floating-point mode. The first exception is rethrown here.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace kv::cpu
