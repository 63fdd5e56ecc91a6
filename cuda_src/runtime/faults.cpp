#include "runtime/faults.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/error.h"
#include "runtime/device.h"

namespace kv::cuda {
namespace {

constexpr int kRecordsPerPage = 4096 / sizeof(FaultRecord);

struct State {
  std::atomic<FaultRecord*> shared{nullptr};  // the process's: one for all GPUs
  std::mutex mutex;
  std::vector<FaultRecord*> spare;
  // The own records of unfinished calls, until a fault in them has been passed on to the shared one.
  std::vector<FaultRecord*> watched;
};

State& state = *new State;  // never destroyed: work may be in flight at exit

// A record that a kernel may be filling.
FaultRecord read(const volatile FaultRecord& record) {
  uint64_t tag = record.tag;
  std::atomic_thread_fence(std::memory_order_acquire);
  return {record.value, tag};
}

// The caller of these three holds the mutex.
FaultRecord* take_record(const char* op) {
  if (state.spare.empty()) {
    RelaxedCapture relaxed;
    FaultRecord* page;
    check(cudaHostAlloc(&page, kRecordsPerPage * sizeof *page, cudaHostAllocPortable | cudaHostAllocMapped),
          op, "allocating pinned memory");
    for (int index = 0; index < kRecordsPerPage; ++index) state.spare.push_back(page + index);
  }
  FaultRecord* record = state.spare.back();
  state.spare.pop_back();
  *record = {0, 0};
  return record;
}

void keep_first(FaultRecord& record, FaultRecord fault) {
  if (read(record).tag == 0) record = fault;
}

// Whether there was a fault.
bool pass_on(const FaultRecord* own) {
  FaultRecord fault = read(*own);
  if (fault.tag) keep_first(*state.shared, fault);
  return fault.tag;
}

FaultRecord* shared_record(const char* op) {
  if (FaultRecord* known = state.shared.load(std::memory_order_acquire)) return known;
  std::lock_guard lock(state.mutex);
  if (!state.shared) state.shared = take_record(op);
  return state.shared;
}

// Pinned memory is not mapped in a forked child, where the driver counts as not started.
bool has_records() { return state.shared && is_started(); }

void give_back(FaultRecord* own) {
  if (!has_records()) return;
  std::lock_guard lock(state.mutex);
  state.spare.push_back(own);
}

void stop_watching(const FaultRecord* own) {
  if (!has_records()) return;
  std::lock_guard lock(state.mutex);
  auto found = std::find(state.watched.begin(), state.watched.end(), own);
  if (found == state.watched.end()) return;
  pass_on(own);
  state.watched.erase(found);
}

}  // namespace

FaultSink fault_sink(const Launch& launch) {
  return {launch.own_faults ? launch.own_faults : shared_record(launch.op),
          reinterpret_cast<uint64_t>(launch.op)};
}

std::shared_ptr<const FaultRecord> keep_own_faults(Launch& launch) {
  DeviceScope scope(launch);
  shared_record(launch.op);
  {
    std::lock_guard lock(state.mutex);
    launch.own_faults = state.watched.emplace_back(take_record(launch.op));
  }
  std::shared_ptr<const FaultRecord> own(launch.own_faults, give_back);
  // The launch lets go of this when its kernels are done, and so the record can't be reused before.
  launch.held.emplace_back(own.get(), [own](const FaultRecord*) { stop_watching(own.get()); });
  return own;
}

void record_fault(const Launch& launch, FaultKind kind, int64_t value) {
  FaultSink sink = fault_sink(launch);
  std::lock_guard lock(state.mutex);
  keep_first(*sink.record, {value, sink.op | uint64_t(kind) << 56});
}

void raise_fault(const FaultRecord& record) {
  auto [value, tag] = read(record);
  if (tag == 0) return;
  fail(ErrorKind::kIndex, reinterpret_cast<const char*>(tag << 8 >> 8), "the ", name_of(FaultKind(tag >> 56)),
       " ", value, " in a GPU array was out of range; the kernel skipped or clamped it");
}

void raise_recorded_fault() {
  if (!has_records()) return;
  std::lock_guard lock(state.mutex);
  auto& watched = state.watched;
  watched.erase(std::remove_if(watched.begin(), watched.end(), pass_on), watched.end());
  FaultRecord fault = read(*state.shared);
  if (fault.tag) state.shared.load()->tag = 0;
  raise_fault(fault);
}

}  // namespace kv::cuda
