// Uses what the machine has: its vector instructions, and XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <functional>

#include "array.h"

namespace jax_scan {

// Tests change these. Only `piece` affects a result, in its rounding.
struct Tuning {
  bool wide_vectors = true;
  i64 threads = 0;      // in place of the pool's number
  i64 piece = 1 << 15;  // items; a task has about this many, which fit in a core's cache
};
inline Tuning tuning;

// Calls `work`, compiled for the widest vectors that this processor has. Multiplies and adds are
// never fused, so every processor gives the same bits.
#if defined(__x86_64__)
template <class Work>
__attribute__((target("avx2,bmi2"), flatten)) void with_avx2(const Work& work) {
  work();
}

template <class Work>
void vectorised(const Work& work) {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  has_avx2&& tuning.wide_vectors ? with_avx2(work) : work();
}
#else
template <class Work>
void vectorised(const Work& work) {
  work();
}
#endif

// While it lives, this thread computes with subnormal numbers, which XLA's threads take for zero.
class GradualUnderflow {
 public:
  GradualUnderflow() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  GradualUnderflow(const GradualUnderflow&) = delete;
  ~GradualUnderflow() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Call it before first writing to a large buffer, where page faults would take most of the time.
void prefer_huge_pages(void* memory, size_t bytes);

class Threads {
 public:
  Threads() = default;  // the caller's alone
  explicit Threads(ffi::ThreadPool& pool) : pool_(&pool) {}

  i64 count() const {
    return !pool_ ? 1 : tuning.threads ? tuning.threads : std::max<i64>(pool_->num_threads(), 1);
  }

  // Runs task(0) to task(tasks - 1), and rethrows a failure. The caller works too, and never
  // waits for a thread that has not started, so a busy pool cannot stall it.
  void run(i64 tasks, const std::function<void(i64)>& task) const;

 private:
  ffi::ThreadPool* pool_ = nullptr;
};

}  // namespace jax_scan
