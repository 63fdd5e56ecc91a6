#include "runtime/feeder.h"

#include <pthread.h>

#include <deque>
#include <set>
#include <thread>
#include <utility>

#include "runtime/pending.h"

namespace kv::cuda {
namespace {

struct Job {
  std::shared_ptr<Steps> steps;
  Launch* launch;
  StepFunction run_step;
  void* owner;
};

struct State {
  std::mutex mutex;  // also of every feeder's queue
  std::set<std::shared_ptr<Steps>> unfed;
};

// Never destroyed: threads may outlive the interpreter. A forked child has none of them, and starts afresh.
State* state = [] {
  pthread_atfork(nullptr, nullptr, [] { state = new State; });
  return new State;
}();

void wait_for_stream(int device, void* stream, const char* op) {
  DeviceScope scope(device, op);
  Event event(device, op);
  event.record(stream);
  event.wait();
}

// Returns the first error, if any.
std::exception_ptr feed(const Job& job) {
  std::exception_ptr error;
  auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  };
  // Once it is finished, another thread may release the owner, and the launch with it.
  const int device = job.launch->device;
  void* const stream = job.launch->stream;
  const char* const op = job.launch->op;
  RelaxedCapture relaxed;
  attempt([&] { job.steps->run(*job.launch, job.run_step); });
  attempt([&] { finish(*job.launch, job.owner); });
  attempt([&] { job.steps->mark_end(device, stream); });
  // What it had queued must be over by the time that a wait raises the error.
  if (error) attempt([&] { wait_for_stream(device, stream, op); });
  return error;
}

}  // namespace

struct Feeder::Queue {
  State* const process = state;
  std::condition_variable changed;
  std::deque<Job> jobs;
  std::vector<std::shared_ptr<Steps>> failed;
  bool is_closed = false;

  void serve() {
    for (;;) {
      std::unique_lock lock(process->mutex);
      changed.wait(lock, [&] { return is_closed || !jobs.empty(); });
      if (jobs.empty()) return;
      const Job job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      const std::exception_ptr error = feed(job);
      std::lock_guard again(process->mutex);
      if (error) failed.push_back(job.steps);
      job.steps->publish_all(error);
      process->unfed.erase(job.steps);
    }
  }
};

Feeder::Feeder() : queue_(std::make_shared<Queue>()) {
  std::thread([queue = queue_] { queue->serve(); }).detach();
}

Feeder::~Feeder() {
  if (queue_->process != state) return;
  std::lock_guard lock(state->mutex);
  queue_->is_closed = true;
  queue_->changed.notify_one();
}

void Feeder::push(std::shared_ptr<Steps> steps, Launch& launch, StepFunction run_step, void* owner) {
  {
    std::lock_guard lock(state->mutex);
    queue_->jobs.push_back({steps, &launch, std::move(run_step), owner});
    state->unfed.insert(steps);
  }
  last_ = steps;
  queue_->changed.notify_one();
}

std::shared_ptr<Steps> Feeder::unfinished() const {
  std::shared_ptr<Steps> last = last_.lock();
  return last && !last->is_at_end() ? last : nullptr;
}

void Feeder::check() {
  std::unique_lock lock(state->mutex);
  const auto failed = std::exchange(queue_->failed, {});
  lock.unlock();
  for (const std::shared_ptr<Steps>& steps : failed) {
    if (!steps->is_error_seen) steps->check();
  }
}

void wait_for_feeders() {
  std::unique_lock lock(state->mutex);
  const auto unfed = state->unfed;
  lock.unlock();
  for (const std::shared_ptr<Steps>& steps : unfed) steps->reach_end();
}

}  // namespace kv::cuda
