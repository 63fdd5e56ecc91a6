// Work that one thread puts on a stream in steps, while others wait for single ones.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>

#include "runtime/device.h"

namespace kv::cuda {

using StepFunction = std::function<void(int64_t step)>;

// A step is published once the host has done its part. On a GPU it then has an event that marks its end.
class Steps {
 public:
  Steps(int64_t count, const char* op) : op_(op), ends_(count) {}

  int64_t count() const { return int64_t(ends_.size()); }

  // The first step comes after the work that is now queued on this stream.
  void follow(int device, void* stream);

  // Whether that work is done. A GPU's steps need not wait for it on the host.
  bool may_start(int milliseconds) const;

  // Runs every step on the launch's stream, or on the host, and publishes all but the last.
  void run(const Launch& launch, const StepFunction& run_step);

  // Call it after finish(), so that whoever sees the end can also release what the launch held.
  void mark_end(int device, void* stream);

  void publish_all(std::exception_ptr error = nullptr);

  // Whether the step is published.
  bool reach(int64_t step, int milliseconds);
  void reach_end();
  bool is_at_end() const { return published_ == count(); }

  // Of a published step; null if it is over.
  const Event* end_of(int64_t step) const { return ends_[step] ? &*ends_[step] : nullptr; }

  // Throws what publish_all() was given, if anything.
  void check() const;

  // From the start of the first step to the end of the last, which must be over.
  double seconds() const;

 private:
  void mark(std::optional<Event>& event, int device, void* stream, bool timed);
  void publish(int64_t steps);

  const char* op_;
  std::vector<Event> followed_;
  std::optional<Event> start_;
  std::vector<std::optional<Event>> ends_;
  double host_seconds_ = 0;
  std::exception_ptr error_;
  std::atomic<int64_t> published_{0};
  std::mutex mutex_;
  std::condition_variable progress_;
};

}  // namespace kv::cuda
