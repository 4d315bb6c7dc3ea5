// One pass of a radix sort within a block: finds each item's slot in the stable order of a digit.
//
// Warps hold consecutive stretches of the items, and item k of a thread is number k * 32 +
// warp_lane in its warp's. Each warp counts its digits. A scan over digits, then warps, turns those
// counts into the first slot for each, from which the warp hands out slots in order.
#pragma once

#include "core/operators.cuh"
#include "scan/block_scan.cuh"

namespace jax_scan {

constexpr int kRadix = 256;

// Sums over the threads that stand for digits: at most the block's first kRadix.
template <class Count, int kThreads>
struct DigitScan {
  using Block = BlockScan<Add<Count>, kThreads, lesser(kThreads, kRadix), 1, false>;
  using Storage = typename Block::Storage;

  // Every thread calls it.
  static Count before(Count count, Storage& storage) {
    Prefix<Add<Count>, Block::kLevels> prefix;
    const int thread = thread_index();
    return Block::scan({count, false}, thread % kRadix, thread < kRadix, prefix, storage).value -
           count;
  }
};

template <int kThreads, int kItems>
class DigitSort {
  static_assert(kThreads >= kRadix || kRadix % kThreads == 0);
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kOwned = greater(kRadix / kThreads, 1);  // adjacent digits a thread sums

  struct alignas(lesser(4 * kOwned, 16)) Counts {
    u32 of[kOwned];
  };

 public:
  struct Storage {
    // A thread with nothing to count uses a spare counter of its own, which costs less than a
    // branch.
    alignas(16) u32 counters[kWarps][kRadix + kWarp];
    typename DigitScan<u32, kThreads>::Storage scan;
  };

  // A thread gets the first slot of its digits, and the count of the most common of them.
  struct Tally {
    u32 count, start;
    bool is_constant;  // all items have one digit
  };

  DigitSort(Storage& storage, int size) : storage_(storage), size_(size) {}

  static int item(int k) {
    return thread_index() / kWarp * (kWarp * kItems) + k * kWarp + thread_index() % kWarp;
  }
  bool holds(int k) const { return k * kWarp < size_ - item(0); }

  // Every thread calls it with its items' digits, and then has rank() replace them by their slots.
  Tally count(u32 (&digits)[kItems]) const {
    const int thread = thread_index();
#pragma unroll
    for (int i = 0; i < kRadix / 4; i += kWarp) {
      reinterpret_cast<Chunk<16>*>(own_counters())[i + thread % kWarp] = {};
    }
    sync_warp();
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      if (!holds(k)) digits[k] = spare();
      atomic_add(own_counters() + digits[k], 1u);
    }
    sync_block();

    const auto owned = [&](int warp) -> Counts& {
      return reinterpret_cast<Counts*>(storage_.counters[warp])[thread];
    };
    Counts totals{};
    if (thread < kRadix) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) add(totals, owned(warp));
    }
    Counts next;
    u32 sum = 0, most = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      next.of[i] = sum;
      sum += totals.of[i];
      most = greater(most, totals.of[i]);
    }
    const u32 start = DigitScan<u32, kThreads>::before(sum, storage_.scan);
    if (thread < kRadix) {
#pragma unroll
      for (u32& slot : next.of) slot += start;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const Counts counts = owned(warp);
        owned(warp) = next;
        add(next, counts);
      }
    }
    return {most, start, sync_block_any(most == size_)};
  }

  // Unless `surely`, threads with equal digits may get their slots in any order. GPUs keep the
  // threads' order, but do not promise to, so the caller checks its result and may have to rank
  // again.
  void rank(u32 (&digits)[kItems], bool surely) const {
    const u32 sample = digits[kItems / 2];
    const bool is_crowded =
        count_ones(ballot(sample == shuffle_word(sample, kWarp / 2))) > kWarp / 2;
    surely || is_crowded ? rank_by_votes(digits) : rank_by_turns(digits);
  }

 private:
  // Ranks by one atomic an item. Its time grows with the threads that share a digit.
  void rank_by_turns(u32 (&digits)[kItems]) const {
#pragma unroll
    for (u32& digit : digits) digit = take_turn(own_counters() + digit);
  }

  // Threads vote on each bit to find those with their digit, and the last takes slots for all.
  void rank_by_votes(u32 (&digits)[kItems]) const {
    const int warp_lane = thread_index() % kWarp;
    sync_warp();
#pragma unroll
    for (u32& digit : digits) {
      u32 peers = ballot(digit < kRadix);
#pragma unroll
      for (int bit = 1; bit < kRadix; bit *= 2) peers &= warp_lanes_that_agree(digit & bit);
      const u32 rank = count_ones(peers & ((1u << warp_lane) - 1));
      const int last = bit_width(peers) - 1;
      const u32 first =
          atomic_add(own_counters() + (warp_lane == last ? digit : spare()), rank + 1);
      digit = shuffle_word(first, last) + rank;
    }
  }

  static void add(Counts& sums, const Counts counts) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) sums.of[i] += counts.of[i];
  }
  static u32 spare() { return kRadix + thread_index() % kWarp; }
  u32* own_counters() const { return storage_.counters[thread_index() / kWarp]; }

  Storage& storage_;
  const int size_;
};

}  // namespace jax_scan
