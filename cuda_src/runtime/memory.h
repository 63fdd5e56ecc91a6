// Memory that the library allocates for users and for its own work.
#pragma once

#include "core/launch.h"
#include "core/view.h"

namespace kv::cuda {

// GPU memory, or with device == kHost pinned memory, of exactly this size.
void* allocate(int device, size_t bytes, const char* op);

// Queues an allocation to be freed. Freeing waits for the GPU and can break a graph capture, so it is left
// to free_discarded(); this call is safe anywhere.
void discard(int device, void* address, size_t bytes);

// Frees what was discarded: all of it, or only if much has piled up.
void free_discarded(bool all);

void pin(void* address, size_t bytes, bool read_only, const char* op);
void unpin(void* address, const char* op);

// Counts calls of unpin().
uint64_t unpin_count();

// Uninitialised GPU memory, 256-byte aligned, that lasts until the call ends in stream order. An explained
// call only counts it.
void* scratch(Launch& launch, size_t bytes);

// The same, but it lasts for as long as its owners, so that other streams may use it once they are in order
// with the launch's. The launch is one of them.
std::shared_ptr<char> shared_scratch(Launch& launch, size_t bytes);

// Eight bytes on the launch's GPU that start at zero and are never freed, for a graph to count its replays
// in.
unsigned long long* lasting_counter(const Launch& launch);

// A pinned buffer that goes back to a shared stock when its last owner drops it.
std::shared_ptr<char> borrow_pinned(size_t bytes, const char* op);

// Host bytes as scratch memory. The source is read before this returns.
void* upload(Launch& launch, const void* data, size_t bytes);

// Host indices as contiguous scratch memory, or GPU indices as they are. Under capture a host array is a
// ValueError that names `argument`.
View on_device(Launch& launch, const View& indices, const char* argument);

// The stream-ordered pool (a cudaMemPool_t) behind scratch().
void* memory_pool(int device);

}  // namespace kv::cuda
