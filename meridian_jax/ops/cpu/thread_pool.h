// The threads that all kernels share.
#pragma once

#include <cstdint>

namespace meridian {

// Sets how many threads work on a kernel, its caller among them. Only the first call has an effect.
void StartThreads(int count);

void RunTasks(int64_t count, void (*run)(const void* context, int64_t index), const void* context);

// Calls task(index) for every index below count, and returns when all calls have ended. A thread
// mostly gets consecutive indices. `work` is the total in multiply-adds, or in steps of like cost:
// too little of it to repay waking a thread runs on the caller alone.
template <class Task>
void ParallelFor(int64_t count, int64_t work, const Task& task) {
  constexpr int64_t kLeastWorkToShare = 1 << 15;
  if (count == 1 || work < kLeastWorkToShare) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  auto run = [](const void* context, int64_t index) {
    (*static_cast<const Task*>(context))(index);
  };
  RunTasks(count, run, &task);
}

}  // namespace meridian
