// A thread that puts steps on a GPU's stream, so that the caller does not pay the driver for each. It never
// needs Python's lock, so a busy interpreter can't starve the stream.
#pragma once

#include "runtime/steps.h"

namespace kv::cuda {

class Feeder {
 public:
  Feeder();
  // Does not wait: the thread ends when it has nothing left.
  ~Feeder();
  Feeder(const Feeder&) = delete;

  // After those pushed earlier: runs the steps, finishes the launch, and publishes them all, with any error.
  // `owner` goes to finish(), and must keep the launch and what `run_step` uses alive.
  void push(std::shared_ptr<Steps> steps, Launch& launch, StepFunction run_step, void* owner);

  // What was pushed last, unless it is all published.
  std::shared_ptr<Steps> unfinished() const;

  // Throws the first error that nobody has seen, and forgets them all.
  void check();

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::weak_ptr<Steps> last_;
};

// Waits until all that any feeder has been given so far is on its stream.
void wait_for_feeders();

}  // namespace kv::cuda
