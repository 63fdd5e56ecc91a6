// Questions for the driver that must not start it or create a context, as the runtime's would.
#pragma once

namespace kv::cuda {

bool has_current_context();
bool has_primary_context(int device);

// The GPU of a stream other than the default ones; -1 if the driver does not know it.
int device_of_context_of(void* stream);

// The memory pool (a cudaMemPool_t) that a GPU address comes from, or null.
void* pool_of(const char* address);

// Whether a GPU address was mapped with cuMemMap, and if so the CUmemAccess_flags that `device` has there.
bool is_mapped(const char* address, int device, int* access);

// The end of the page-locked range that holds this host address, or null if a GPU can't use the address.
const char* end_of_pinned_range(const char* address);

}  // namespace kv::cuda
