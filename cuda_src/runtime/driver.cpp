#include "runtime/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>

#include "runtime/device.h"

namespace kv::cuda {
namespace {

struct Driver {
  void* library;

  template <class Function>
  Function find(const char* name) const {
    return reinterpret_cast<Function>(dlsym(library, name));
  }

  decltype(&cuCtxGetCurrent) current_context = find<decltype(current_context)>("cuCtxGetCurrent");
  decltype(&cuCtxPushCurrent) push_context = find<decltype(push_context)>("cuCtxPushCurrent_v2");
  decltype(&cuCtxPopCurrent) pop_context = find<decltype(pop_context)>("cuCtxPopCurrent_v2");
  CUresult (*context_device)(CUdevice*) = find<decltype(context_device)>("cuCtxGetDevice");
  CUresult (*stream_context)(CUstream, CUcontext*) = find<decltype(stream_context)>("cuStreamGetCtx");
  decltype(&cuDevicePrimaryCtxGetState) primary_context_state =
      find<decltype(primary_context_state)>("cuDevicePrimaryCtxGetState");
  decltype(&cuPointerGetAttributes) pointer_attributes =
      find<decltype(pointer_attributes)>("cuPointerGetAttributes");
  decltype(&cuMemRetainAllocationHandle) retain_mapped =
      find<decltype(retain_mapped)>("cuMemRetainAllocationHandle");
  decltype(&cuMemRelease) release_mapped = find<decltype(release_mapped)>("cuMemRelease");
  decltype(&cuMemGetAccess) mapped_access = find<decltype(mapped_access)>("cuMemGetAccess");
};

// Null until something else has loaded the driver.
const Driver* loaded_driver() {
  static std::atomic<const Driver*> known{nullptr};
  if (const Driver* driver = known.load()) return driver;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!library) return nullptr;
  static const Driver driver{library};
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

int device_of_context_of(void* stream) {
  const Driver* driver = loaded_driver();
  CUcontext context;
  if (!driver || driver->stream_context(CUstream(stream), &context) != CUDA_SUCCESS ||
      driver->push_context(context) != CUDA_SUCCESS) {
    return -1;
  }
  CUdevice device = -1;
  driver->context_device(&device);
  driver->pop_context(&context);
  return device;
}

void* pool_of(const char* address) {
  CUmemoryPool pool = nullptr;
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
  void* value = &pool;
  loaded_driver()->pointer_attributes(1, &name, &value, reinterpret_cast<CUdeviceptr>(address));
  return pool;
}

bool is_mapped(const char* address, int device, int* access) {
  const Driver* driver = loaded_driver();
  CUmemGenericAllocationHandle handle;
  if (driver->retain_mapped(&handle, const_cast<char*>(address)) != CUDA_SUCCESS) return false;
  driver->release_mapped(handle);
  unsigned long long flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, device};
  driver->mapped_access(&flags, &location, reinterpret_cast<CUdeviceptr>(address));
  *access = int(flags);
  return true;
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
