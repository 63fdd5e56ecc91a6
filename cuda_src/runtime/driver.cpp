#include "runtime/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>

#include "runtime/device.h"

namespace kv::cuda {
namespace {

struct Driver {
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuDevicePrimaryCtxGetState) primary_context_state;
  decltype(&cuPointerGetAttributes) pointer_attributes;
};

// Null until something else has loaded the driver.
const Driver* loaded_driver() {
  static std::atomic<const Driver*> known{nullptr};
  if (const Driver* driver = known.load()) return driver;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!library) return nullptr;
  static const Driver driver{
      reinterpret_cast<decltype(Driver::current_context)>(dlsym(library, "cuCtxGetCurrent")),
      reinterpret_cast<decltype(Driver::primary_context_state)>(dlsym(library, "cuDevicePrimaryCtxGetState")),
      reinterpret_cast<decltype(Driver::pointer_attributes)>(dlsym(library, "cuPointerGetAttributes"))};
  return known = &driver;
}

}  // namespace

bool is_started() {
  const Driver* driver = loaded_driver();
  unsigned flags;
  int active;
  return driver && driver->primary_context_state(0, &flags, &active) == CUDA_SUCCESS;
}

bool has_current_context() {
  const Driver* driver = loaded_driver();
  CUcontext context = nullptr;
  return driver && driver->current_context(&context) == CUDA_SUCCESS && context;
}

bool has_primary_context(int device) {
  const Driver* driver = loaded_driver();
  unsigned flags;
  int active = 0;
  return driver && driver->primary_context_state(device, &flags, &active) == CUDA_SUCCESS && active;
}

const char* end_of_pinned_range(const char* address) {
  const Driver* driver = loaded_driver();
  if (!driver) return nullptr;
  unsigned type = 0;
  CUdeviceptr pointer = reinterpret_cast<CUdeviceptr>(address), on_device = 0, start = 0;
  size_t bytes = 0;
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                 CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* values[] = {&type, &on_device, &start, &bytes};
  if (driver->pointer_attributes(4, names, values, pointer) != CUDA_SUCCESS || type != CU_MEMORYTYPE_HOST)
    return nullptr;
  // Where the GPU knows the memory by another address, as under WSL, it is staged like pageable memory.
  if ((on_device && on_device != pointer) || pointer - start >= bytes) return nullptr;
  return reinterpret_cast<const char*>(start + bytes);
}

}  // namespace kv::cuda
