#include "runtime/peers.h"

#include <cuda_runtime.h>

#include <atomic>

#include "core/error.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

std::atomic<uint64_t> enabled_peers[kMaxDevices];  // a bit for each

MemoryAccess with_flags(Allocator allocator, int flags) {
  return {allocator, flags != cudaMemAccessFlagsProtNone, flags == cudaMemAccessFlagsProtReadWrite};
}

}  // namespace

MemoryAccess memory_access(int device, const char* address, const char* op) {
  DeviceScope scope(device, op);
  RelaxedCapture relaxed;
  if (void* pool = pool_of(address)) {
    cudaMemAccessFlags flags;
    cudaMemLocation location{cudaMemLocationTypeDevice, device};
    check(cudaMemPoolGetAccess(&flags, cudaMemPool_t(pool), &location), op, "querying a memory pool");
    return with_flags(Allocator::kPool, flags);
  }
  if (int flags; is_mapped(address, device, &flags)) return with_flags(Allocator::kMapped, flags);
  return {Allocator::kPlain, true, true};
}

void require_access(const MemoryAccess& access, bool written, int device, int peer, const char* op) {
  if (written ? access.writable : access.readable) return;
  fail(ErrorKind::kValue, op, "cuda:", device, " must be allowed to ", written ? "write" : "read",
       " the arrays on cuda:", peer, "; got ",
       access.allocator == Allocator::kPool
           ? "memory from a pool, as with cudaMallocAsync. Allow it with cudaMemPoolSetAccess"
           : "mapped memory, as with expandable_segments. Allow it with cuMemSetAccess",
       ", or use method=\"dma\", or copy through the host");
}

void enable_peer_access(int device, int peer, const char* op) {
  if (enabled_peers[device] >> peer & 1) return;
  DeviceScope scope(device, op);
  int possible;
  check(cudaDeviceCanAccessPeer(&possible, device, peer), op, "querying peer access");
  if (!possible)
    fail(ErrorKind::kValue, op, "cuda:", device, " has no peer access to cuda:", peer,
         "; copy through the host");
  RelaxedCapture relaxed;
  cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled)
    cudaGetLastError();
  else
    check(status, op, "enabling peer access");
  cudaMemAccessDesc access{{cudaMemLocationTypeDevice, device}, cudaMemAccessFlagsProtReadWrite};
  check(cudaMemPoolSetAccess(cudaMemPool_t(memory_pool(peer)), &access, 1), op, "enabling peer access");
  enabled_peers[device] |= uint64_t{1} << peer;
}

}  // namespace kv::cuda
