#include "runtime/steps.h"

#include <algorithm>
#include <chrono>

namespace kv::cuda {

void Steps::follow(int device, void* stream) {
  DeviceScope scope(device, op_);
  followed_.emplace_back(device, op_).record(stream);
}

bool Steps::may_start(int milliseconds) const {
  return std::all_of(followed_.begin(), followed_.end(),
                     [&](const Event& event) { return event.wait_for(milliseconds); });
}

void Steps::mark(std::optional<Event>& event, int device, void* stream, bool timed) {
  if (device == kHost) return;
  DeviceScope scope(device, op_);
  Event recorded(device, op_, timed);
  recorded.record(stream);
  event.emplace(std::move(recorded));
}

void Steps::run(const Launch& launch, const StepFunction& run_step) {
  if (launch.device != kHost) {
    DeviceScope scope(launch);
    for (const Event& event : followed_) event.hold_back(launch.stream);
  }
  const auto started = std::chrono::steady_clock::now();
  mark(start_, launch.device, launch.stream, true);
  for (int64_t done = run_step(0); done < num_layers(); done += run_step(done)) {
    mark(ends_[done - 1], launch.device, launch.stream, false);
    publish(done);
  }
  host_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

void Steps::mark_end(int device, void* stream) { mark(ends_.back(), device, stream, true); }

void Steps::publish(int64_t layers) {
  {
    std::lock_guard lock(mutex_);
    published_ = layers;
  }
  progress_.notify_all();
}

void Steps::publish_all(std::exception_ptr error) {
  error_ = error;
  publish(num_layers());
}

bool Steps::reach(int64_t layer, int milliseconds) {
  auto is_published = [&] { return published_ > layer; };
  if (is_published() || !milliseconds) return is_published();
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, std::chrono::milliseconds(milliseconds), is_published);
}

void Steps::reach_end() {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return is_at_end(); });
}

const Event* Steps::end_of(int64_t layer) const {
  for (const int64_t published = published_; layer < published; ++layer) {
    if (ends_[layer]) return &*ends_[layer];
  }
  return nullptr;
}

void Steps::check() const {
  if (is_at_end() && error_) std::rethrow_exception(error_);
}

double Steps::seconds() const {
  return start_ && ends_.back() ? ends_.back()->seconds_since(*start_) : host_seconds_;
}

}  // namespace kv::cuda
