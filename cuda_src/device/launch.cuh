#pragma once

#include <cuda_runtime.h>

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

// Launches on the call's stream and checks the result. The call's device must be current.
template <class... Params, class... Args>
void launch_kernel(const Launch& launch, void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  if (grid.shared_bytes > 48 * 1024) {
    // Always the most: with each call's own size, two threads could lower it under each other.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), launch.op, "loading a kernel");
    int most = device_info(launch.device).max_shared_bytes - int(attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes < most) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), launch.op,
            "raising a kernel's shared memory");
    }
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{
      grid.ctas, grid.threads, grid.shared_bytes, cudaStream_t(launch.stream), attributes, 0};
  if (grid.overlaps && device_info(launch.device).runs_sm90_code) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_ctas > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {grid.cluster_ctas, 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, args...), launch.op, "launching a kernel");
}

// Waits until the kernels before this one have finished and their writes are visible.
__device__ __forceinline__ void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel, if it overlaps, start its CTAs.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace kv::cuda
