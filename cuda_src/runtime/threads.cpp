#include "runtime/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace kv::cpu {
namespace {

// More threads than this seldom move more bytes, and they take cores from the engine.
constexpr int kMostDefaultThreads = 16;
// Several ranges a thread even out threads that wake late or share a core.
constexpr int64_t kRangesPerThread = 16;

// Turns off flush-to-zero, which other libraries turn on for a whole thread.
class StandardFloats {
#ifdef __x86_64__
 public:
  StandardFloats() { _mm_setcsr(0x1f80); }
  ~StandardFloats() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

struct Job {
  const std::function<void(int64_t, int64_t)>& work;
  int64_t count, range;
  int vacancies;    // how many more workers may join
  int workers = 0;  // how many are inside
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  void drain() {
    [[maybe_unused]] StandardFloats floats;
    try {
      for (int64_t begin; (begin = next.fetch_add(range)) < count;)
        work(begin, std::min(count, begin + range));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

// Any number of callers share the workers. Each caller works on its own job too, so none waits for another.
class Pool {
 public:
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    hire(job.vacancies);
    open_jobs_.push_back(&job);
    lock.unlock();
    wake_.notify_all();
    job.drain();
    lock.lock();
    close(job);
    left_.wait(lock, [&] { return job.workers == 0; });
  }

 private:
  void close(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
  }

  void hire(int count) {
    if (num_workers_ >= count) return;
    // Workers inherit a full mask, so that signals go to the threads that handle them.
    sigset_t all, saved;
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    try {
      for (; num_workers_ < count; ++num_workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The job still gets done, by the threads there are.
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      wake_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      ++job.workers;
      if (--job.vacancies == 0) close(job);
      lock.unlock();
      job.drain();
      lock.lock();
      close(job);
      if (--job.workers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, left_;
  std::vector<Job*> open_jobs_;
  int num_workers_ = 0;
};

// Never destroyed: its workers outlive the interpreter. A forked child has none of them, and starts afresh.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<int> thread_count = [] {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMostDefaultThreads;
  return std::clamp(cores, 1, kMostDefaultThreads);
}();

}  // namespace

int num_threads() { return thread_count; }
void set_num_threads(int count) { thread_count = count; }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  if (count <= 0) return;
  grain = std::max<int64_t>(grain, 1);
  int64_t threads = std::clamp<int64_t>(count / grain, 1, num_threads());
  int64_t range = threads == 1 ? count : std::max(grain, count / (threads * kRangesPerThread));
  Job job{work, count, range, int(threads - 1)};
  if (threads == 1)
    job.drain();
  else
    pool->run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace kv::cpu
