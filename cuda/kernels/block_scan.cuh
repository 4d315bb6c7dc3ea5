// Scans the totals of the kParts threads that share a sequence, with a Sklansky network: at level
// l, a part whose bit l is set receives the total of the 2^l parts below its own group of 2^l.
// Unlike the usual shift-and-add network, every total it uses is some part's own prefix, which
// monotone sums need (thread_scan.cuh).
#pragma once

#include "thread_scan.cuh"

namespace jax_scan {

// Consecutive parts of a sequence are kLanes threads apart. Both numbers are powers of two.
template <class Op, int kThreads, int kParts, int kLanes, bool kSegmented>
struct BlockScan {
  static constexpr int kLevels = floor_log2(kParts);
  static constexpr int kWarpLevels = lesser(kLevels, floor_log2(kWarp / kLanes));
  static constexpr bool kCrossesWarps = kLevels > kWarpLevels;

  struct Storage {
    Span<Op> warp_totals[kCrossesWarps ? kThreads / kWarp * kLanes : 1];
  };

  // Gives `prefix` all that precedes this part, and returns the span up to the part's end. Every
  // thread calls it. Parts without items follow those with items, so no operator sees their totals.
  template <class Receiver>
  static Span<Op> scan(Span<Op> total, int part, bool has_items, Receiver& prefix,
                       Storage& storage) {
    const auto receive = [&](int level, Span<Op> earlier) {
      earlier.closed = kSegmented && earlier.closed;
      prefix.prepend(level, earlier);
      total = total.after(earlier);
    };

    const int lane = thread_index() % kWarp, warp = thread_index() / kWarp;
#pragma unroll
    for (int level = 0; level < kWarpLevels; ++level) {
      const int source = lane - ((part & ((1 << level) - 1)) + 1) * kLanes;
      const Span<Op> earlier{shuffle(total.value, source & (kWarp - 1)),
                             kSegmented && (ballot(total.closed) >> (source & (kWarp - 1)) & 1)};
      if (has_items && part >> level & 1) receive(level, earlier);
    }

    if constexpr (kCrossesWarps) {
      Span<Op>* own = storage.warp_totals + warp * kLanes + lane % kLanes;
      if (lane >= kWarp - kLanes) *own = total;
      sync_block();
      if (has_items) receive_warps<0>(own, part >> kWarpLevels, receive);
    }
    return total;
  }

 private:
  // The network's upper levels. `rank` counts this warp among those of its sequence.
  template <int kLevel, class Receive>
  static void receive_warps(const Span<Op>* own, int rank, Receive receive) {
    if constexpr (kWarpLevels + kLevel < kLevels) {
      constexpr int kCount = 1 << kLevel;
      if (rank & kCount) {
        receive(kWarpLevels + kLevel, total_of<kCount>(own - (rank % kCount + kCount) * kLanes));
      }
      receive_warps<kLevel + 1>(own, rank, receive);
    }
  }

  template <int kCount>
  static Span<Op> total_of(const Span<Op>* first) {
    if constexpr (kCount == 1) {
      return {first->value, kSegmented && first->closed};
    } else {
      return total_of<kCount / 2>(first + kCount / 2 * kLanes).after(total_of<kCount / 2>(first));
    }
  }
};

}  // namespace jax_scan
