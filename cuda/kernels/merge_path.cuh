// Merge path (Green, McColl and Bader, 2012). The first `diagonal` results of merging a and b are
// some i items of a and diagonal - i of b. Finding i for evenly spaced diagonals splits a merge
// into equal, independent pieces.
//
// Item a[i] is among those results if it does not follow b[diagonal - 1 - i]. That holds for a
// prefix of the candidates, whose length is the split. Ties take a, here and in the merge.
#pragma once

#include "common.cuh"

namespace jax_scan {

// Two sorted runs that lie back to back: a, then b.
template <class T, class Size>
struct RunPair {
  const T* a;
  Size a_count, b_count;

  // By bisection, for runs in shared memory.
  Size split(Size diagonal) const {
    Size low = greater<Size>(0, diagonal - b_count), high = lesser(diagonal, a_count);
    while (low < high) {
      const Size middle = (low + high) >> 1;
      if (within(middle, diagonal)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // By a whole warp, for runs in global memory: 32 probes at a time make a fifth of the round
  // trips.
  Size split_by_warp(Size diagonal) const {
    Size low = greater<Size>(0, diagonal - b_count), high = lesser(diagonal, a_count);
    while (low < high) {
      const Size step = (high - low + kWarp - 1) / kWarp;
      const Size probe = low + (thread_index() % kWarp + 1) * step - 1;
      low += step * count_ones(ballot(probe < high && within(probe, diagonal)));
      high = lesser(high, low + step - 1);
    }
    return low;
  }

  // Results `diagonal` to `diagonal` + kItems - 1, with padding past the end of the merge.
  template <int kItems>
  void merge(Size diagonal, T (&results)[kItems]) const {
    const Size end = a_count + b_count;
    Size i = split(diagonal), j = a_count + diagonal - i;
    T from_a = i < a_count ? a[i] : T::padding(), from_b = j < end ? a[j] : T::padding();
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      // One load serves both sides, so that lanes do not diverge.
      const bool take_b = from_b < from_a;
      results[k] = take_b ? from_b : from_a;
      if (k + 1 == kItems) break;
      i += !take_b;
      j += take_b;
      const Size next = take_b ? j : i;
      const T item = next < (take_b ? end : a_count) ? a[next] : T::padding();
      from_a = take_b ? from_a : item;
      from_b = take_b ? item : from_b;
    }
  }

 private:
  bool within(Size i, Size diagonal) const { return !(a[a_count + diagonal - 1 - i] < a[i]); }
};

}  // namespace jax_scan
