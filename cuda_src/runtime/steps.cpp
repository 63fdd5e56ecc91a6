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
  for (int64_t step = 0; step < count(); ++step) {
    if (step) {
      mark(ends_[step - 1], launch.device, launch.stream, false);
      publish(step);
    }
    run_step(step);
  }
  host_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

void Steps::mark_end(int device, void* stream) { mark(ends_.back(), device, stream, true); }

void Steps::publish(int64_t steps) {
  {
    std::lock_guard lock(mutex_);
    published_ = steps;
  }
  progress_.notify_all();
}

void Steps::publish_all(std::exception_ptr error) {
  error_ = error;
  publish(count());
}

bool Steps::reach(int64_t step, int milliseconds) {
  auto is_published = [&] { return published_ > step; };
  if (is_published() || !milliseconds) return is_published();
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, std::chrono::milliseconds(milliseconds), is_published);
}

void Steps::reach_end() {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return is_at_end(); });
}

void Steps::check() const {
  if (is_at_end() && error_) std::rethrow_exception(error_);
}

double Steps::seconds() const {
  return start_ && ends_.back() ? ends_.back()->seconds_since(*start_) : host_seconds_;
}

}  // namespace kv::cuda
