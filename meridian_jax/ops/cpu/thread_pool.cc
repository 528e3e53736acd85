// A forward pass is hundreds of kernels, some shorter than the time that it takes to wake a thread.
// So workers spin for a moment between kernels, and sleep once no kernel has come for a while.
//
// The caller takes tasks too, and waits only for tasks that a worker has begun. It therefore
// finishes even if no worker is ever scheduled. A second caller does not wait for the first: it
// runs its own tasks alone.
#include "thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace meridian {
namespace {

constexpr std::chrono::microseconds kSpinTime{500};

// Spins until ready() holds or kSpinTime has passed, and returns which. It yields now and then,
// since the thread that it waits for may need this core.
template <class Ready>
bool SpinUntil(const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : ranges_(threads) {
    try {
      for (int worker = 1; worker < threads; ++worker) {
        std::thread thread([this, worker] { Serve(worker); });
#if defined(__linux__)
        pthread_setname_np(thread.native_handle(), "meridian-cpu");
#endif
        thread.detach();
      }
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that started take over the others' ranges.
    }
  }

  // Returns false, having run nothing, if another caller has the pool.
  bool TryRun(int64_t count, void (*run)(const void*, int64_t), const void* context) {
    std::unique_lock<std::mutex> caller(caller_mutex_, std::try_to_lock);
    if (!caller) return false;
    run_ = run;
    context_ = context;
    std::fegetenv(&environment_);
    const int64_t threads = ranges_.size();
    for (int64_t thread = 0; thread < threads; ++thread) {
      ranges_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      ranges_[thread].end = count * (thread + 1) / threads;
    }
    open_job_ = ++jobs_;
    if (sleeping_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    TakeTasks(0);
    open_job_ = kNoJob;
    while (!SpinUntil([this] { return working_ == 0; })) {
    }
    return true;
  }

 private:
  static constexpr uint64_t kNoJob = 0;

  struct alignas(64) Range {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  // Empties the thread's own range of tasks, and then helps with the others. An exception must not
  // unwind a caller whose tasks other threads still run.
  void TakeTasks(int thread) noexcept {
    for (size_t offset = 0; offset < ranges_.size(); ++offset) {
      Range& range = ranges_[(thread + offset) % ranges_.size()];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const int64_t index = range.next.fetch_add(1, std::memory_order_relaxed);
        if (index < range.end) run_(context_, index);
      }
    }
  }

  [[noreturn]] void Serve(int thread) {
    for (uint64_t last_job = kNoJob;;) {
      uint64_t job = kNoJob;
      auto has_new_job = [&] { return (job = open_job_) != kNoJob && job != last_job; };
      if (!SpinUntil(has_new_job)) {
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++sleeping_;
        wake_.wait(lock, has_new_job);
        --sleeping_;
      }
      last_job = job;
      ++working_;
      if (open_job_ == job) {  // If it is still open, its caller will wait for this thread.
        // XLA flushes subnormal numbers to zero. A result must not depend on which thread made it.
        std::fesetenv(&environment_);
        TakeTasks(thread);
      }
      --working_;
    }
  }

  // The open job. Only the holder of caller_mutex_ writes it, and only while no job is open.
  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::fenv_t environment_;
  std::vector<Range> ranges_;
  uint64_t jobs_ = 0;

  alignas(64) std::atomic<uint64_t> open_job_{kNoJob};
  alignas(64) std::atomic<int> working_{0};
  std::atomic<int> sleeping_{0};
  std::mutex caller_mutex_, sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed, because its workers last as long as the process.
std::atomic<ThreadPool*> shared_pool{nullptr};

}  // namespace

void StartThreads(int count) {
  static std::once_flag once;
  std::call_once(once, [count] { shared_pool = new ThreadPool(count); });
}

void RunTasks(int64_t count, void (*run)(const void*, int64_t), const void* context) {
  ThreadPool* pool = shared_pool;
  if (pool != nullptr && pool->TryRun(count, run, context)) return;
  for (int64_t index = 0; index < count; ++index) run(context, index);
}

}  // namespace meridian
