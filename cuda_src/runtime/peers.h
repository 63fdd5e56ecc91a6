// Whether one GPU's kernels may touch another's memory.
#pragma once

namespace kv::cuda {

// Enabling peer access covers plain allocations only. A memory pool, and each range mapped with cuMemMap, has
// its own list of the GPUs that may use it.
enum class Allocator : int { kPlain, kPool, kMapped };

struct MemoryAccess {
  Allocator allocator;
  bool readable, writable;  // for plain memory, once peer access is enabled
};

// What `device` may do at an address in any GPU's memory.
MemoryAccess memory_access(int device, const char* address, const char* op);

// Throws ValueError unless that is enough. It asks the driver nothing.
void require_access(const MemoryAccess& access, bool written, int device, int peer, const char* op);

// Lets `device` reach the plain memory of `peer`, and the library's own pool there, or throws ValueError.
void enable_peer_access(int device, int peer, const char* op);

}  // namespace kv::cuda
