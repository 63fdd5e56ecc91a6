#include "runtime/pending.h"

#include <cuda_runtime.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "runtime/device.h"

namespace kv::cuda {
namespace {

struct Hold {
  Event event;
  std::vector<std::shared_ptr<const void>> held;
  void* owner;
};

struct State {
  std::mutex mutex;
  // A queue for each device and stream, so that one stalled stream delays no other's memory.
  std::map<std::pair<int, void*>, std::deque<Hold>> queues;
  std::vector<std::pair<int, void*>> pooled;
  std::atomic<bool> busy{false};
};

State& state = *new State;  // never destroyed: work may be in flight at exit

}  // namespace

bool finish(Launch& launch, void* owner) {
  if (!owner && launch.held.empty() && launch.scratch.empty()) return false;
  DeviceScope scope(launch);
  if (!launch.scratch.empty()) {
    RelaxedCapture relaxed;
    for (void* address : launch.scratch) cudaFreeAsync(address, cudaStream_t(launch.stream));
    launch.scratch.clear();
  }
  if ((!owner && launch.held.empty()) || is_capturing(launch)) {
    launch.held.clear();
    return false;
  }
  Event event(launch.device, launch.op);
  event.record(launch.stream);
  std::lock_guard lock(state.mutex);
  state.queues[{launch.device, launch.stream}].push_back({std::move(event), std::move(launch.held), owner});
  launch.held.clear();
  state.busy = true;
  return owner != nullptr;
}

bool has_pending() { return state.busy.load(std::memory_order_relaxed); }

void collect(std::vector<void*>& owners) {
  if (!has_pending() || !is_started()) return;
  RelaxedCapture relaxed;
  std::vector<Hold> done;  // dropped after the lock, since that can discard memory
  std::vector<std::pair<int, void*>> pooled;
  {
    std::lock_guard lock(state.mutex);
    for (auto entry = state.queues.begin(); entry != state.queues.end();) {
      std::deque<Hold>& queue = entry->second;
      for (; !queue.empty() && queue.front().event.is_done(); queue.pop_front()) {
        if (queue.front().owner) owners.push_back(queue.front().owner);
        done.push_back(std::move(queue.front()));
      }
      entry = queue.empty() ? state.queues.erase(entry) : std::next(entry);
    }
    pooled.swap(state.pooled);
    state.busy = !state.queues.empty();
  }
  for (auto [device, address] : pooled) {
    DeviceScope scope(device, "free");
    cudaFreeAsync(address, cudaStream_t(private_stream(device, StreamUse::kHousekeeping)));
  }
}

void order_after_pending(int device, void* stream, const char* op) {
  if (!has_pending()) return;
  DeviceScope scope(device, op);
  if (is_capturing({op, device, stream})) return;
  std::lock_guard lock(state.mutex);
  for (const auto& [key, queue] : state.queues) {
    if (key != std::pair(device, stream)) queue.back().event.hold_back(stream);
  }
}

void discard_pooled(int device, void* address) {
  std::lock_guard lock(state.mutex);
  state.pooled.emplace_back(device, address);
  state.busy = true;
}

}  // namespace kv::cuda
