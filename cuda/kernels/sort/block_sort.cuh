// Sorts the records that a team of threads holds in registers.
#pragma once

#include "sort/merge_path.cuh"

namespace jax_scan {

template <class T>
void put_in_order(T& low, T& high) {
  const T a = low, b = high;
  low = b < a ? b : a;
  high = b < a ? a : b;
}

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
          put_in_order(items[low], items[high]);
        }
      }
    }
  }
}

// A team of kTeam adjacent threads (a power of two) sorts its items, given in any order, into
// `run`. A member's items lie side by side there, so an odd kItems avoids bank conflicts.
// Warps in no team only keep the block's barriers.
template <int kTeam, class T, int kItems>
void team_sort(T (&items)[kItems], T* run, int member, bool in_team = true) {
  const auto sync_groups_of = [](int threads) { threads <= kWarp ? sync_warp() : sync_block(); };
  if (in_team) thread_sort(items);
  // Each round, groups of threads write the runs that they hold, every other one backwards, and
  // then pairs of groups merge those peaks. A pair's r-th thread takes results r * kItems onwards.
#pragma unroll 1
  for (int group = 1;; group *= 2) {
    const bool backwards = member & group;
    T* first = run + (backwards ? (member ^ (group - 1)) * kItems + kItems - 1 : member * kItems);
    const int direction = backwards ? -1 : 1;
    if (in_team) {
#pragma unroll
      for (int k = 0; k < kItems; ++k) first[k * direction] = items[k];
    }
    if (group == kTeam) return;

    const int rank = member & (2 * group - 1), length = group * kItems;
    sync_groups_of(2 * group);
    if (in_team)
      merge_peak(run + (member - rank) * kItems, length, 2 * length, rank * kItems, items);
    sync_groups_of(2 * group);
  }
}

}  // namespace jax_scan
