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

// Runs some layers from `first` on, and returns how many.
using StepFunction = std::function<int64_t(int64_t first)>;

// A layer is published once the host has done its part of that layer's step. On a GPU, an event then marks
// the step's end.
class Steps {
 public:
  Steps(int64_t num_layers, const char* op) : op_(op), ends_(num_layers) {}

  int64_t num_layers() const { return int64_t(ends_.size()); }

  // The first step comes after the work that is now queued on this stream.
  void follow(int device, void* stream);

  // Whether that work is done. A GPU's steps need not wait for it on the host.
  bool may_start(int milliseconds) const;

  // Runs every step on the launch's stream, or on the host, and publishes all but the last.
  void run(const Launch& launch, const StepFunction& run_step);

  // Call it after finish(), so that whoever sees the end can also release what the launch held.
  void mark_end(int device, void* stream);

  void publish_all(std::exception_ptr error = nullptr);

  // Whether the layer is published.
  bool reach(int64_t layer, int milliseconds);
  void reach_end();
  bool is_at_end() const { return published_ == num_layers(); }

  // The end of a published layer's step; null if it is over.
  const Event* end_of(int64_t layer) const;

  // Throws what publish_all() was given, if anything.
  void check() const;
  std::atomic<bool> is_error_seen{false};

  // From the start of the first step to the end of the last, which must be over.
  double seconds() const;

 private:
  void mark(std::optional<Event>& event, int device, void* stream, bool timed);
  void publish(int64_t layers);

  const char* op_;
  std::vector<Event> followed_;
  std::optional<Event> start_;
  std::vector<std::optional<Event>> ends_;  // at the last layer of each step
  double host_seconds_ = 0;
  std::exception_ptr error_;
  std::atomic<int64_t> published_{0};
  std::mutex mutex_;
  std::condition_variable progress_;
};

}  // namespace kv::cuda
