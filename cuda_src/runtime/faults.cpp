#include <cuda_runtime.h>

#include <atomic>
#include <mutex>

#include "core/error.h"
#include "runtime/device.h"

namespace kv::cuda {
namespace {

std::atomic<FaultRecord*> shared_record{nullptr};  // one for all GPUs
std::mutex mutex;

}  // namespace

FaultSink fault_sink(const Launch& launch) {
  if (!shared_record.load(std::memory_order_acquire)) {
    std::lock_guard lock(mutex);
    if (!shared_record) {
      RelaxedCapture relaxed;
      void* memory;
      check(cudaHostAlloc(&memory, sizeof(FaultRecord), cudaHostAllocPortable | cudaHostAllocMapped),
            launch.op, "allocating pinned memory");
      shared_record = new (memory) FaultRecord{0, 0};
    }
  }
  return {shared_record.load(std::memory_order_acquire), reinterpret_cast<uint64_t>(launch.op)};
}

void record_fault(const Launch& launch, FaultKind kind, int64_t value) {
  FaultSink sink = fault_sink(launch);
  std::lock_guard lock(mutex);
  if (sink.record->tag == 0) *sink.record = {value, sink.op | uint64_t(kind) << 56};
}

void raise_recorded_fault() {
  // Pinned memory is not mapped in a forked child, where the driver counts as not started.
  if (!shared_record || !is_started()) return;
  std::lock_guard lock(mutex);
  volatile FaultRecord* record = shared_record.load();
  uint64_t tag = record->tag;
  if (tag == 0) return;
  std::atomic_thread_fence(std::memory_order_acquire);
  int64_t value = record->value;
  record->tag = 0;
  fail(ErrorKind::kIndex, reinterpret_cast<const char*>(tag << 8 >> 8), "the ", name_of(FaultKind(tag >> 56)),
       " ", value, " in a GPU array was out of range; the kernel skipped or clamped it");
}

}  // namespace kv::cuda
