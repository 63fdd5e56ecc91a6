#include "runtime/memory.h"

#include <cuda_runtime.h>

#include <atomic>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/explanation.h"
#include "core/index_array.h"
#include "runtime/device.h"
#include "runtime/pending.h"

namespace kv::cuda {
namespace {

// Discarded allocations are freed, which waits for the GPU, once there are this many bytes or pieces.
constexpr size_t kMostDiscardedBytes = 256 << 20;
constexpr size_t kMostDiscardedPieces = 256;
// What the scratch pool of each GPU, and the stock of pinned buffers, keep for the next call.
constexpr uint64_t kPoolKeptBytes = 256 << 20;
constexpr size_t kStockKeptBytes = 128 << 20;
constexpr size_t kSmallestPinnedBytes = 16 << 10;

struct Allocation {
  int device;
  void* address;
};

struct State {
  std::mutex mutex;
  std::vector<Allocation> discarded;
  size_t discarded_bytes = 0;
  std::multimap<size_t, char*> stock;
  size_t stock_bytes = 0;
  cudaMemPool_t pools[kMaxDevices] = {};
  std::atomic<uint64_t> unpins{0};
};

State& state = *new State;  // never destroyed: arrays are dropped until the interpreter has gone

cudaError_t try_allocate(int device, size_t bytes, void** address) {
  RelaxedCapture relaxed;
  if (device != kHost) return cudaMalloc(address, bytes);
  return cudaHostAlloc(address, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
}

}  // namespace

void* allocate(int device, size_t bytes, const char* op) {
  int current;
  check(cudaGetDevice(&current), op, "finding a GPU");
  DeviceScope scope(device == kHost ? current : device, op);
  free_discarded(false);
  void* address;
  cudaError_t status = try_allocate(device, bytes, &address);
  if (status == cudaErrorMemoryAllocation) {
    free_discarded(true);
    status = try_allocate(device, bytes, &address);
  }
  // Sizes that no machine has come back as an invalid value or as the system's own refusal.
  if (status == cudaErrorInvalidValue || status == cudaErrorOperatingSystem)
    status = cudaErrorMemoryAllocation;
  if (status != cudaSuccess) {
    check(
        status, op,
        ("allocating " + std::to_string(bytes) + (device == kHost ? " pinned" : " GPU") + " bytes").c_str());
  }
  return address;
}

void discard(int device, void* address, size_t bytes) {
  std::lock_guard lock(state.mutex);
  state.discarded.push_back({device, address});
  state.discarded_bytes += bytes;
}

void free_discarded(bool all) {
  std::vector<Allocation> batch;
  {
    std::lock_guard lock(state.mutex);
    if (!all && state.discarded_bytes < kMostDiscardedBytes && state.discarded.size() < kMostDiscardedPieces)
      return;
    batch.swap(state.discarded);
    state.discarded_bytes = 0;
  }
  if (batch.empty() || !is_started()) return;
  RelaxedCapture relaxed;
  for (auto [device, address] : batch) {
    if (device == kHost) {
      cudaFreeHost(address);
    } else {
      DeviceScope scope(device, "free");
      cudaFree(address);
    }
  }
}

void pin(void* address, size_t bytes, bool read_only, const char* op) {
  RelaxedCapture relaxed;
  unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
  cudaError_t status = cudaHostRegister(address, bytes, flags);
  // The flag is a last resort: not every GPU has it, and it would bar writes through other views.
  if (status != cudaSuccess && read_only)
    status = cudaHostRegister(address, bytes, flags | cudaHostRegisterReadOnly);
  if (status == cudaErrorHostMemoryAlreadyRegistered) {
    fail(ErrorKind::kValue, op,
         "array must be wholly pageable or wholly pinned; part of it is pinned already");
  }
  check(status, op, "pinning memory");
}

void unpin(void* address, const char* op) {
  if (!is_started()) return;
  wait_for_devices(op);
  cudaError_t status = cudaHostUnregister(address);
  ++state.unpins;
  check(status, op, "unpinning memory");
}

uint64_t unpin_count() { return state.unpins; }

void* memory_pool(int device) {
  std::lock_guard lock(state.mutex);
  cudaMemPool_t& pool = state.pools[device];
  if (!pool) {
    RelaxedCapture relaxed;
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    check(cudaMemPoolCreate(&pool, &properties), "cuda", "creating a memory pool");
    uint64_t kept_bytes = kPoolKeptBytes;
    cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
    // Otherwise reusing a block could make one stream wait for an unrelated one.
    int allowed = 0;
    cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &allowed);
  }
  return pool;
}

void* scratch(Launch& launch, size_t bytes) {
  if (launch.explanation) {
    launch.explanation->scratch_bytes += bytes;
    return placeholder_address();
  }
  DeviceScope scope(launch);
  RelaxedCapture relaxed;
  void* address;
  check(cudaMallocFromPoolAsync(&address, std::max<size_t>(bytes, 1),
                                cudaMemPool_t(memory_pool(launch.device)), cudaStream_t(launch.stream)),
        launch.op, "allocating scratch memory");
  launch.scratch.push_back(address);
  return address;
}

std::shared_ptr<char> shared_scratch(Launch& launch, size_t bytes) {
  char* address = static_cast<char*>(scratch(launch, bytes));
  launch.scratch.pop_back();
  std::shared_ptr<char> owned(address,
                              [device = launch.device](char* dropped) { discard_pooled(device, dropped); });
  launch.held.push_back(owned);
  return owned;
}

unsigned long long* lasting_counter(const Launch& launch) {
  constexpr size_t kSlabCounters = 4096;
  struct Slab {
    unsigned long long *next, *end;
  };
  static std::mutex mutex;
  static Slab slabs[kMaxDevices];
  if (launch.explanation) return nullptr;
  std::lock_guard lock(mutex);
  Slab& slab = slabs[launch.device];
  if (slab.next == slab.end) {
    RelaxedCapture relaxed;
    auto stream = cudaStream_t(private_stream(launch.device, StreamUse::kHousekeeping));
    unsigned long long* counters;
    const size_t bytes = kSlabCounters * sizeof *counters;
    const char* action = "allocating a graph's counter";
    check(cudaMallocFromPoolAsync(&counters, bytes, cudaMemPool_t(memory_pool(launch.device)), stream),
          launch.op, action);
    check(cudaMemsetAsync(counters, 0, bytes, stream), launch.op, action);
    check(cudaStreamSynchronize(stream), launch.op, action);
    slab = {counters, counters + kSlabCounters};
  }
  return slab.next++;
}

std::shared_ptr<char> borrow_pinned(size_t wanted_bytes, const char* op) {
  size_t bytes = kSmallestPinnedBytes;
  while (bytes < wanted_bytes) bytes *= 2;
  char* buffer = nullptr;
  {
    std::lock_guard lock(state.mutex);
    if (auto found = state.stock.find(bytes); found != state.stock.end()) {
      buffer = found->second;
      state.stock.erase(found);
      state.stock_bytes -= bytes;
    }
  }
  if (!buffer)
    check(try_allocate(kHost, bytes, reinterpret_cast<void**>(&buffer)), op, "allocating a pinned buffer");
  return std::shared_ptr<char>(buffer, [bytes](char* returned) {
    std::unique_lock lock(state.mutex);
    if (state.stock_bytes + bytes > kStockKeptBytes) {
      lock.unlock();
      return discard(kHost, returned, bytes);
    }
    state.stock.emplace(bytes, returned);
    state.stock_bytes += bytes;
  });
}

namespace {

// Scratch memory with the bytes that fill(buffer) has written.
template <class Fill>
void* send_up(Launch& launch, size_t bytes, Fill fill) {
  DeviceScope scope(launch);
  void* address = scratch(launch, bytes);
  if (launch.explanation || bytes == 0) return address;
  std::shared_ptr<char> pinned = borrow_pinned(bytes, launch.op);
  fill(pinned.get());
  launch.held.push_back(pinned);
  check(cudaMemcpyAsync(address, pinned.get(), bytes, cudaMemcpyHostToDevice, cudaStream_t(launch.stream)),
        launch.op, "uploading indices");
  return address;
}

}  // namespace

void* upload(Launch& launch, const void* data, size_t bytes) {
  return send_up(launch, bytes, [&](char* buffer) { memcpy(buffer, data, bytes); });
}

View on_device(Launch& launch, const View& indices, const char* argument) {
  if (indices.device != kHost) return indices;
  DeviceScope scope(launch);
  refuse_capture(launch, (std::string(argument) + " on the host").c_str());
  View packed = indices;
  packed.make_contiguous();
  packed.device = launch.device;
  packed.data = static_cast<char*>(send_up(launch, indices.size() * indices.itemsize,
                                           [&](char* buffer) { pack_indices(indices, buffer); }));
  return packed;
}

}  // namespace kv::cuda
