#pragma once

#include <cuda_runtime.h>

#include "runtime/kernel.h"

namespace kv::cuda {

template <class Function>
struct Kernel : KernelState {
  Kernel(Function function, const char* signature)
      : KernelState(reinterpret_cast<const void*>(function), signature), function(function) {}
  Function function;
};

template <auto kFunction>
const char* signature_of() {
  return __PRETTY_FUNCTION__;
}

template <auto kFunction>
struct KernelInstance {
  static inline const Kernel<decltype(kFunction)> instance{kFunction, signature_of<kFunction>()};
};

// A __global__ function as launch_kernel takes it. Naming one here puts it in kernel_names().
template <auto kFunction>
const Kernel<decltype(kFunction)>* kernel() {
  return &KernelInstance<kFunction>::instance;
}

// Launches on the call's stream and checks the result. The call's device must be current.
template <class Function, class... Args>
void launch_kernel(const Launch& launch, const Kernel<Function>* kernel, const Grid& grid,
                   const Args&... args) {
  if (launch.explanation) return kernel->explain(launch, grid);
  if (grid.shared_bytes) kernel->allow_shared_memory(launch);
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
  check(cudaLaunchKernelEx(&config, kernel->function, args...), launch.op, "launching a kernel");
}

// Keeps an address in registers, where the compiler would work it out again at each use.
template <class Byte>
__device__ __forceinline__ Byte* settled(Byte* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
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
