// Merge path (Green, McColl and Bader, 2012). The first `diagonal` results of merging a and b are
// some i items of a and diagonal - i of b. Finding i for evenly spaced diagonals splits a merge
// into equal, independent pieces.
//
// Item a[i] is among those results if it does not follow b[diagonal - 1 - i]. That holds for a
// prefix of the candidates, whose length is the split.
#pragma once

#include "core/common.cuh"

namespace jax_scan {

// Finds the split of two runs that lie one after the other in global memory. A warp makes 32 probes
// at a time, which takes a fifth of the round trips of bisection. Far probes fall on the ends of
// tiles, so all blocks share them in L2.
template <int kTile, class T, class Less>
i64 split_by_warp(const T* a, i64 a_count, i64 b_count, i64 diagonal, Less less) {
  i64 low = greater<i64>(0, diagonal - b_count), high = lesser(diagonal, a_count);
  while (low < high) {
    u64 step = (high - low + kWarp - 1) / kWarp;
    if (step > kTile) step += kTile - 1 - (step - 1) % kTile;
    const i64 probe = low + (thread_index() % kWarp + 1) * step - 1;
    const bool within = probe < high && !less(a[a_count + diagonal - 1 - probe], a[probe]);
    low += step * count_ones(ballot(within));
    high = lesser<i64>(high, low + step - 1);
  }
  return low;
}

// A block's share in doubling the runs of a [rows, n] array: kTiles tiles of kTile consecutive
// results of one row. A pair of runs is a multiple of that length, so they all come from one pair.
//
// Looking for splits takes as long as merging a tile does, so several warps look at once.
template <class T, int kTile, int kTiles = 1>
class BlockMerge {
 public:
  struct Share {
    i64 first;
    int count;
    i64 from_a;
    const T *a, *b;  // the stretches to merge
    const T* own;    // the items now at the results' places
  };
  using Splits = i64[kTiles + 1];  // where each tile's results begin in the first run

  // Every thread of the block calls it, and there are more warps than tiles.
  template <class Less>
  BlockMerge(const T* source, u32 rows, i64 n, i64 run, Splits& splits, Less less)
      : splits_(splits), row_(block_index() % rows) {
    constexpr int kSpan = kTile * kTiles;
    const u32 index = block_index() / rows;
    first_ = i64(index) * kSpan;
    count_ = lesser<i64>(kSpan, n - first_);

    // The last pair of a row may be short, or lack its second run.
    diagonal_ = i64(index & u32(2 * run / kSpan - 1)) * kSpan;
    const i64 pair_start = first_ - diagonal_, left = n - pair_start;
    a_count_ = lesser(run, left);
    pair_ = source + row_ * n + pair_start;
    if (const int warp = warp_index(); warp <= kTiles) {
      const i64 b_count = lesser(run, left - a_count_);
      const i64 diagonal = diagonal_ + lesser(warp * kTile, count_);
      const i64 split = split_by_warp<kTile>(pair_, a_count_, b_count, diagonal, less);
      if (thread_index() % kWarp == 0) splits[warp] = split;
    }
    sync_block();
  }

  u32 row() const { return row_; }
  bool has(int tile) const { return tile * kTile < count_; }

  Share operator[](int tile) const {
    const int done = tile * kTile;
    const i64 split = splits_[tile], diagonal = diagonal_ + done;
    return {first_ + done, lesser(kTile, count_ - done),        splits_[tile + 1] - split,
            pair_ + split, pair_ + a_count_ + diagonal - split, pair_ + diagonal};
  }

 private:
  const Splits& splits_;
  const u32 row_;
  int count_;
  i64 first_, diagonal_, a_count_;
  const T* pair_;
};

// Makes kItems results, from `diagonal` on, of merging a peak: `size` items, of which the first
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

  // One load a step replaces whichever end was taken, so that threads do not diverge.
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
