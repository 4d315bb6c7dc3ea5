// Merge path (Green, McColl and Bader, 2012). The first `diagonal` results of merging a and b are
// some i items of a and diagonal - i of b. Finding i for evenly spaced diagonals splits a merge
// into equal, independent pieces.
//
// Item a[i] is among those results if it does not follow b[diagonal - 1 - i]. That holds for a
// prefix of the candidates, whose length is the split.
#pragma once

#include "common.cuh"

namespace jax_scan {

// The split of two runs that lie one after the other in global memory. A warp makes 32 probes at a
// time, which takes a fifth of the round trips of bisection.
template <class T>
i64 split_by_warp(const T* a, i64 a_count, i64 b_count, i64 diagonal) {
  i64 low = greater<i64>(0, diagonal - b_count), high = lesser(diagonal, a_count);
  while (low < high) {
    const i64 step = (high - low + kWarp - 1) / kWarp;
    const i64 probe = low + (thread_index() % kWarp + 1) * step - 1;
    const bool within = probe < high && !(a[a_count + diagonal - 1 - probe] < a[probe]);
    low += step * count_ones(ballot(within));
    high = lesser(high, low + step - 1);
  }
  return low;
}

// Results `diagonal` to `diagonal` + kItems - 1 of merging a peak: `size` items, of which the first
// `rising` are a, and the rest are b backwards. The merge eats the peak from both ends. An end that
// runs out meets the other run's greatest items, so no bound needs checking.
template <class T, int kItems>
void merge_peak(const T* peak, int rising, int size, int diagonal, T (&results)[kItems]) {
  const int gap = size - 1 - diagonal;  // between the two ends, whatever the split
  int low = greater(0, diagonal - (size - rising)), high = lesser(diagonal, rising);
  while (low < high) {
    const int middle = (low + high) >> 1;
    if (peak[middle + gap + 1] < peak[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }

  // One load a step replaces whichever end was taken, so that lanes do not diverge.
  const T* left = peak + low;
  T loaded = left[0], other = left[gap];
  bool loaded_right = false;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const bool takes_other = other < loaded;
    results[k] = takes_other ? other : loaded;
    if (k + 1 == kItems) break;
    other = takes_other ? loaded : other;
    loaded_right ^= takes_other;
    if (!loaded_right) ++left;
    loaded = left[loaded_right ? gap - k - 1 : 0];
  }
}

}  // namespace jax_scan
