#include "runtime/pending.h"

#include <cuda_runtime.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/device.h"
#include "runtime/feeder.h"

namespace kv::cuda {
namespace {

struct Hold {
  Event event;
  std::vector<std::shared_ptr<const void>> held;
  void* owner;
};

struct GraphHold {
  std::vector<std::shared_ptr<const void>> held;
  void* owner;
  GraphHold* next = nullptr;
};

struct State {
  std::mutex mutex;
  // A queue for each device and stream, so that one stalled stream delays no other's memory.
  std::map<std::pair<int, void*>, std::deque<Hold>> queues;
  std::vector<std::pair<int, void*>> pooled;
  std::atomic<bool> busy{false};
  std::atomic<GraphHold*> left_by_graphs{nullptr};  // a stack
};

State& state = *new State;  // never destroyed: work may be in flight at exit

// Runs on a thread of the driver's, where it may neither call CUDA nor wait for a lock whose holder does.
void CUDART_CB leave_for_collection(void* pointer) {
  auto* hold = static_cast<GraphHold*>(pointer);
  hold->next = state.left_by_graphs.load();
  while (!state.left_by_graphs.compare_exchange_weak(hold->next, hold)) {
  }
}

// Gives what the launch holds to the graph that its stream is capturing. Returns whether `owner` was kept.
bool hold_for_graph(Launch& launch, void* owner) {
  RelaxedCapture relaxed;
  auto hold = std::make_unique<GraphHold>();
  for (const std::shared_ptr<const void>& memory : std::exchange(launch.held, {})) {
    if (TableDeleter* table = std::get_deleter<TableDeleter>(memory))
      table->is_captured = true;
    else
      hold->held.push_back(memory);
  }
  if (!owner && hold->held.empty()) return false;
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  check(cudaStreamGetCaptureInfo(cudaStream_t(launch.stream), &status, nullptr, &graph), launch.op,
        "querying the capture");
  if (status != cudaStreamCaptureStatusActive) return false;  // it is spoilt, and will give no graph
  cudaUserObject_t object;
  check(cudaUserObjectCreate(&object, hold.get(), leave_for_collection, 1, cudaUserObjectNoDestructorSync),
        launch.op, "tying memory to a graph");
  GraphHold* given = hold.release();
  cudaError_t retained = cudaGraphRetainUserObject(graph, object);
  if (retained == cudaSuccess) given->owner = owner;
  cudaUserObjectRelease(object);
  check(retained, launch.op, "tying memory to a graph");
  return owner != nullptr;
}

}  // namespace

bool finish(Launch& launch, void* owner) {
  if (!owner && launch.held.empty() && launch.scratch.empty()) return false;
  DeviceScope scope(launch);
  if (!launch.scratch.empty()) {
    RelaxedCapture relaxed;
    for (void* address : launch.scratch) cudaFreeAsync(address, cudaStream_t(launch.stream));
    launch.scratch.clear();
  }
  if (!owner && launch.held.empty()) return false;
  if (is_capturing(launch)) return hold_for_graph(launch, owner);
  Event event(launch.device, launch.op);
  event.record(launch.stream);
  std::lock_guard lock(state.mutex);
  state.queues[{launch.device, launch.stream}].push_back({std::move(event), std::move(launch.held), owner});
  launch.held.clear();
  state.busy = true;
  return owner != nullptr;
}

bool has_pending() {
  return state.busy.load(std::memory_order_relaxed) || state.left_by_graphs.load(std::memory_order_relaxed);
}

void collect(std::vector<void*>& owners) {
  if (!has_pending() || !is_started()) return;
  RelaxedCapture relaxed;
  for (GraphHold* next = state.left_by_graphs.exchange(nullptr); next;) {
    std::unique_ptr<GraphHold> hold(next);
    next = hold->next;
    if (hold->owner) owners.push_back(hold->owner);
  }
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
  wait_for_feeders();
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
