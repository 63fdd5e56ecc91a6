#include "runtime/residence.h"

#include <cuda_runtime.h>

#include <mutex>

#include "core/explanation.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/memory.h"
#include "runtime/pending.h"

namespace kv::cuda {
namespace {

// Up to this many arrays, every call asks the driver about each, and so notices unpinning by anyone. Longer
// lists are asked about again when the first array changes state or after unpin().
constexpr size_t kMostArraysAlwaysChecked = 256;

struct DeviceResidence : Residence {
  std::mutex mutex;
  std::vector<std::shared_ptr<const void>> mirrors;  // by device
  bool pinned = false;
  uint64_t unpins_when_checked = 0;
  std::vector<const char*> seams;
};

DeviceResidence& residence_of(const Storage& storage) {
  Residence* known = storage.residence.load();
  if (!known) {
    auto fresh = std::make_unique<DeviceResidence>();
    if (storage.residence.compare_exchange_strong(known, fresh.get())) known = fresh.release();
  }
  return static_cast<DeviceResidence&>(*known);
}

// The storage's constants if it has any, else its list of arrays. The upload is on a stream of the library's
// own, so it neither waits for the caller's work nor joins a capture.
std::shared_ptr<const void> mirror(const Storage& storage, int device, const char* op) {
  DeviceResidence& residence = residence_of(storage);
  std::lock_guard lock(residence.mutex);
  if (residence.mirrors.size() <= size_t(device)) residence.mirrors.resize(device + 1);
  if (residence.mirrors[device]) return residence.mirrors[device];

  bool constant = !storage.constants.empty();
  const void* data = constant ? static_cast<const void*>(storage.constants.data()) : storage.arrays.data();
  size_t bytes = constant ? storage.constants.size() * sizeof(float) : storage.arrays.size() * sizeof(char*);
  DeviceScope scope(device, op);
  RelaxedCapture relaxed;
  auto stream = cudaStream_t(private_stream(device, StreamUse::kHousekeeping));
  void* address;
  check(cudaMallocFromPoolAsync(&address, bytes, cudaMemPool_t(memory_pool(device)), stream), op,
        "allocating a cache's table");
  std::shared_ptr<void> owned(address, TableDeleter{device});
  check(cudaMemcpyAsync(address, data, bytes, cudaMemcpyHostToDevice, stream), op,
        "uploading a cache's table");
  check(cudaStreamSynchronize(stream), op, "uploading a cache's table");
  return residence.mirrors[device] = owned;
}

const void* held_mirror(Launch& launch, const Storage& storage) {
  if (launch.explanation) return placeholder_address();
  std::shared_ptr<const void> copy = mirror(storage, launch.device, launch.op);
  if (launch.held.empty() || launch.held.back() != copy) launch.held.push_back(copy);
  return copy.get();
}

bool are_pinned(const Storage& storage, size_t count, std::vector<const char*>* seams) {
  for (size_t index = 0; index < count; ++index) {
    const char* array = storage.arrays[index];
    if (!is_pinned(array + storage.lowest_offset, array + storage.end_offset, seams)) return false;
  }
  return true;
}

}  // namespace

char* const* device_table(Launch& launch, const Storage& storage) {
  return static_cast<char* const*>(held_mirror(launch, storage));
}

char* device_constants(Launch& launch, const Storage& storage) {
  return static_cast<char*>(const_cast<void*>(held_mirror(launch, storage)));
}

void make_resident(const Storage& storage, int device) {
  if (storage.arrays.size() > 1 || !storage.constants.empty()) mirror(storage, device, "KVCache");
}

PartView device_view(Launch& launch, const Part& part, int64_t layer) {
  PartView view = host_view(part, layer);
  if (view.table) {
    view.table = device_table(launch, *part.storage);
  } else if (part.storage && !part.storage->constants.empty()) {
    view.origin.bytes += reinterpret_cast<int64_t>(device_constants(launch, *part.storage)) -
                         reinterpret_cast<int64_t>(part.storage->arrays[0]);
  }
  return view;
}

bool is_pinned(const char* begin, const char* end, std::vector<const char*>* seams) {
  while (begin < end) {
    begin = end_of_pinned_range(begin);
    if (!begin) return false;
    if (seams && begin < end) seams->push_back(begin);
  }
  return true;
}

bool is_pinned(const Storage& storage, std::vector<const char*>* seams) {
  if (storage.always_pinned) return true;
  if (storage.arrays.size() <= kMostArraysAlwaysChecked)
    return are_pinned(storage, storage.arrays.size(), seams);
  DeviceResidence& residence = residence_of(storage);
  std::lock_guard lock(residence.mutex);
  if (!residence.pinned || residence.unpins_when_checked != unpin_count() ||
      !are_pinned(storage, 1, nullptr)) {
    residence.unpins_when_checked = unpin_count();
    residence.seams.clear();
    residence.pinned = are_pinned(storage, storage.arrays.size(), &residence.seams);
  }
  if (seams) seams->insert(seams->end(), residence.seams.begin(), residence.seams.end());
  return residence.pinned;
}

}  // namespace kv::cuda
