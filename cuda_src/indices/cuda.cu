#include "indices/cuda.h"

#include <algorithm>

#include "device/launch.cuh"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

constexpr unsigned kThreads = 256;
constexpr int64_t kMostWideningCtas = 1 << 16;

struct Widening {
  IndexArray<3> src;
  int64_t* dst;  // row-major
  int64_t count, middle_size, inner_size;
};

// Threads stride over the entries.
__global__ void __launch_bounds__(kThreads) widen_unsigned(const __grid_constant__ Widening job) {
  for (int64_t item = blockIdx.x * kThreads + threadIdx.x; item < job.count; item += gridDim.x * kThreads) {
    const int64_t line = item / job.inner_size;
    const int64_t as_signed =
        job.src.load(line / job.middle_size, line % job.middle_size, item % job.inner_size);
    job.dst[item] = !job.src.wide ? int64_t(uint32_t(as_signed)) : as_signed < 0 ? INT64_MAX : as_signed;
  }
}

// One thread for each position.
__global__ void __launch_bounds__(kThreads)
    look_up_slots(const __grid_constant__ SlotsPlan plan, const FaultSink faults) {
  grid_dependency_wait();
  launch_dependents();
  const uint32_t item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= plan.count) return;
  plan.fill(item,
            [&](FaultKind kind, int64_t index, int64_t limit) { return faults.checked(kind, index, limit); });
}

}  // namespace

View widen_indices(Launch& launch, const View& indices) {
  // A broadcast stays one: each entry in memory is widened once.
  View widened = indices;
  widened.dtype = kInt64;
  widened.itemsize = sizeof(int64_t);
  int64_t sizes[3] = {1, 1, 1}, count = 1;
  for (int axis = indices.ndim - 1; axis >= 0; --axis) {
    if (indices.strides[axis] == 0) continue;
    widened.strides[axis] = count * widened.itemsize;
    sizes[3 - indices.ndim + axis] = indices.shape[axis];
    count *= indices.shape[axis];
  }
  widened.data = static_cast<char*>(scratch(launch, count * widened.itemsize));
  const Widening job{IndexArray<3>(indices), reinterpret_cast<int64_t*>(widened.data), count, sizes[1],
                     sizes[2]};
  const unsigned ctas = unsigned(std::min(ceil_div<int64_t>(count, kThreads), kMostWideningCtas));
  launch_kernel(launch, kernel<widen_unsigned>(), {ctas, kThreads}, job);
  return widened;
}

void table_slots(Launch& launch, const SlotsPlan& plan) {
  const unsigned ctas = unsigned(ceil_div<int64_t>(plan.count, kThreads));
  launch_kernel(launch, kernel<look_up_slots>(), {ctas, kThreads, 0, true}, plan, fault_sink(launch));
}

}  // namespace kv::cuda
