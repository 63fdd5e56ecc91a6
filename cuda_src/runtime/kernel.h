// What the host keeps for each kernel. device/launch.cuh launches them.
#pragma once

#include <vector_types.h>

#include <atomic>

#include "core/explanation.h"
#include "runtime/device.h"

namespace kv::cuda {

struct Grid {
  dim3 ctas;
  dim3 threads;
  size_t shared_bytes = 0;
  // Lets the kernel start while the one before it drains (sm_90 on). It must then call grid_dependency_wait()
  // before it touches global memory.
  bool overlaps = false;
  unsigned cluster_ctas = 1;  // along x; sm_90 on
};

class KernelState : public KernelName {
 public:
  KernelState(const void* function, const char* signature) : KernelName(signature), function_(function) {}

  void explain(const Launch& launch, const Grid& grid) const;

  // Lets the kernel take all the shared memory of the launch's GPU that its static variables leave. With each
  // call's own size, a launch would depend on those before it.
  void allow_shared_memory(const Launch& launch) const;

 private:
  const void* function_;
  mutable std::atomic<uint64_t> allowed_devices_{0};  // a bit for each
};

}  // namespace kv::cuda
