#pragma once

#include <functional>

#include "core/config.h"

namespace kv::cpu {

constexpr int kMaxThreads = 1024;

int num_threads();
void set_num_threads(int count);

// Calls work(begin, end) on disjoint ranges that cover [0, count), each of at least `grain` items where
// there are that many, on the caller's thread and the pool's. Subnormals are kept whatever the caller's
// floating-point mode. The first exception is rethrown here.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace kv::cpu
