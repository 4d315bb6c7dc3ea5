// Sorts the records that a team of threads holds in registers.
#pragma once

#include "merge_path.cuh"

namespace jax_scan {

// Batcher's odd-even merge network, cut off at kItems. It is not stable, and need not be: records
// are distinct.
template <class T, int kItems>
void thread_sort(T (&items)[kItems]) {
  constexpr int kLevels = floor_log2(2 * kItems - 1);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
#pragma unroll
    for (int stage = 0; stage < kLevels; ++stage) {
#pragma unroll
      for (int low = 0; low < kItems; ++low) {
        const int run = 1 << level, gap = run >> stage, high = low + gap;
        // The first stage compares the halves; later ones, each odd block with the next.
        const bool leads = ((low & gap) == 0) == (stage == 0);
        if (gap > 0 && leads && high < kItems && low / (2 * run) == high / (2 * run)) {
          const T a = items[low], b = items[high];
          items[low] = b < a ? b : a;
          items[high] = b < a ? a : b;
        }
      }
    }
  }
}

// Thread t's items go to tile[t * kItems + k]. An odd kItems avoids bank conflicts.
template <class T, int kItems>
void write_blocked(const T (&items)[kItems], T* tile) {
#pragma unroll
  for (int k = 0; k < kItems; ++k) tile[thread_index() * kItems + k] = items[k];
}

// Each team of kTeam adjacent threads (a power of two) sorts its items, given in any order, into
// its stretch of `tile`. The whole block may read the result on return.
template <int kTeam, class T, int kItems>
void block_sort(T (&items)[kItems], T* tile) {
  const auto sync_groups_of = [](int threads) { threads <= kWarp ? sync_warp() : sync_block(); };
  thread_sort(items);
  write_blocked(items, tile);
  // Each round, a group of threads merges the runs of its two halves. The group's r-th thread
  // produces results r * kItems onwards.
#pragma unroll 1
  for (int group = 2; group <= kTeam; group *= 2) {
    const int rank = thread_index() & (group - 1), run = group / 2 * kItems;
    sync_groups_of(group);
    RunPair<T, int>{tile + (thread_index() - rank) * kItems, run, run}.merge(rank * kItems, items);
    sync_groups_of(group);
    write_blocked(items, tile);
  }
  sync_block();
}

}  // namespace jax_scan
