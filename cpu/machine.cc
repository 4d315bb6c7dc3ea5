#include "machine.h"

#include <sys/mman.h>

#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jax_scan {
namespace {

// A helper may start after the caller has returned. It then finds no task, and touches only this.
struct Job {
  Job(i64 tasks, const std::function<void(i64)>& task) : tasks(tasks), task(task) {
    std::fegetenv(&environment);
  }

  void work() {
    i64 finished = 0;
    std::exception_ptr thrown;
    for (i64 index; (index = next++) < tasks; ++finished) {
      try {
        task(index);
      } catch (...) {
        thrown = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex);
    if (thrown) failure = thrown;
    if ((done += finished) == tasks) all_done.notify_one();
  }

  // Subnormal numbers are flushed as on the caller's thread, whichever thread takes a task.
  void help() {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment);
    work();
    std::fesetenv(&own);
  }

  const i64 tasks;
  const std::function<void(i64)>& task;
  std::fenv_t environment;
  std::atomic<i64> next = 0;

  std::mutex mutex;
  std::condition_variable all_done;
  i64 done = 0;
  std::exception_ptr failure;
};

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + bytes) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void Threads::run(i64 tasks, const std::function<void(i64)>& task) const {
  const i64 helpers = tasks > 1 ? std::min(tasks, count()) - 1 : 0;
  if (helpers == 0) {
    for (i64 index = 0; index < tasks; ++index) task(index);
    return;
  }
  const auto job = std::make_shared<Job>(tasks, task);
  for (i64 i = 0; i < helpers; ++i) pool_->Schedule([job] { job->help(); });
  job->work();
  std::unique_lock lock(job->mutex);
  job->all_done.wait(lock, [&] { return job->done == tasks; });
  if (job->failure) std::rethrow_exception(job->failure);
}

}  // namespace jax_scan
