#include "runtime/kernel.h"

#include <cuda_runtime.h>

namespace kv::cuda {
namespace {

std::string sizes_text(dim3 sizes) {
  std::string text = concatenate(sizes.x);
  if (sizes.y > 1 || sizes.z > 1) text += concatenate(" x ", sizes.y);
  if (sizes.z > 1) text += concatenate(" x ", sizes.z);
  return text;
}

}  // namespace

void KernelState::explain(const Launch& launch, const Grid& grid) const {
  std::string detail = concatenate(sizes_text(grid.ctas), " CTAs of ", sizes_text(grid.threads), " threads");
  if (grid.shared_bytes) detail += concatenate(", ", grid.shared_bytes, " bytes of shared memory");
  launch.explanation->lines.push_back({Explanation::kKernel, name(), detail});
}

void KernelState::allow_shared_memory(const Launch& launch) const {
  static_assert(kMaxDevices <= 64);
  uint64_t device_bit = uint64_t{1} << launch.device;
  if (allowed_devices_.load(std::memory_order_acquire) & device_bit) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function_), launch.op, "loading a kernel");
  int most = device_info(launch.device).max_shared_bytes - int(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize, most), launch.op,
        "raising a kernel's shared memory");
  allowed_devices_.fetch_or(device_bit, std::memory_order_release);
}

}  // namespace kv::cuda
