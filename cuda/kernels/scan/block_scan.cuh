// Scans the totals of the kParts threads that share a sequence, with a Sklansky network of a higher
// radix. At each level, pieces of equal size form groups, and a part receives the fold of the
// pieces before its own in its group. Unlike the usual shift-and-add network, every total it uses
// is some part's own prefix, which monotone sums need (thread_scan.cuh).
#pragma once

#include "scan/thread_scan.cuh"

namespace jax_scan {

// Consecutive parts of a sequence are kAdjacentLanes threads apart. Both numbers are powers of two.
template <class Op, int kThreads, int kParts, int kAdjacentLanes, bool kSegmented>
struct BlockScan {
  static constexpr int kWarpParts = lesser(kParts, kWarp / kAdjacentLanes);
  static constexpr bool kCrossesWarps = kParts > kWarpParts;
  // A float sum pays for each level again at every item. Others pay only for the folds here.
  static constexpr int kDigitBits = Op::kIsFloatSum ? 3 : 1;
  static constexpr int kWarpLevels = (floor_log2(kWarpParts) + kDigitBits - 1) / kDigitBits;
  static constexpr int kLevels = kWarpLevels + kCrossesWarps;

  struct Storage {
    Span<Op> warp_totals[kCrossesWarps ? kThreads / kWarp * kAdjacentLanes : 1];
  };

  // Gives `prefix` all that precedes this part, and returns the span up to the part's end. Every
  // thread calls it. Parts without items follow those with items, so no operator sees their totals.
  // A doubt that arises in a warp reaches the spans of all parts of its sequence.
  template <class Receiver>
  static Span<Op> scan(Span<Op> total, int part, bool has_items, Receiver& prefix,
                       Storage& storage) {
    // A part's prefix covers the same items as its neighbour's total, so one audit serves both.
    typename Op::Audit audit;
    const auto receive = [&](int level, const Span<Op>& earlier) {
      prefix.prepend(level, earlier);
      total = total.after(earlier, audit);
    };

    const int warp_lane = thread_index() % kWarp, warp = thread_index() / kWarp;
#pragma unroll
    for (int level = 0; level < kWarpLevels; ++level) {
      const int piece = 1 << level * kDigitBits;  // parts
      const int pieces = lesser(1 << kDigitBits, kWarpParts / piece);
      const int place = part % (piece * pieces), before = has_items ? place / piece : 0;
      const u32 starts = kSegmented ? ballot(total.has_start) : 0;
      Span<Op> earlier{};
#pragma unroll
      for (int i = 0; i < (1 << kDigitBits) - 1; ++i) {
        if (i + 1 >= pieces) break;
        const int source =
            warp_lane + ((i + 1) * piece - 1 - place) * kAdjacentLanes;  // the piece's last part
        const Span<Op> next{shuffle(total.value, source), bool(starts >> source & 1)};
        if (i < before) earlier = i == 0 ? next : next.after(earlier);
      }
      if (before > 0) receive(level, earlier);
    }

    // The last level's pieces are warps.
    Span<Op>* own = storage.warp_totals +
                    (kCrossesWarps ? warp * kAdjacentLanes + warp_lane % kAdjacentLanes : 0);
    if (kCrossesWarps && warp_lane >= kWarp - kAdjacentLanes) *own = total;
    if constexpr (Op::kIsChecked) {  // one vote gathers doubt more cheaply than the folds would
      total.doubtful = any_part(total.judged(audit).doubtful, part, storage);
    } else if constexpr (kCrossesWarps) {
      sync_block();
    }
    if constexpr (kCrossesWarps) {
      const int before = part / kWarpParts;
      if (has_items && before > 0) {
        const auto warp_total = [&](int i) {
          const Span<Op>& stored = own[(i - before) * kAdjacentLanes];
          return Span<Op>{stored.value, kSegmented && stored.has_start};
        };
        const auto earlier =
            fold_spans<Op, kParts / kWarpParts - 1, Op::kIsCheap>(before, warp_total);
        receive(kWarpLevels, earlier);
        total.doubtful |= earlier.doubtful | audit.doubts(total.value);
      }
    }
    return total;
  }

  // Whether any part of this thread's sequence has `vote`, which is rare. Every thread calls it.
  // If sequences cross warps, it is also a barrier.
  static bool any_part(bool vote, int part, Storage& storage) {
    if constexpr (kCrossesWarps) {
      if (!JAX_SCAN_RARELY(sync_block_any(vote))) return false;
      const int warp_lane = thread_index() % kWarp,
                first_warp = thread_index() / kWarp - part / kWarpParts;
      Span<Op>* warps =
          storage.warp_totals + first_warp * kAdjacentLanes + warp_lane % kAdjacentLanes;
      vote = any_in_warp(vote);
      if (warp_lane < kAdjacentLanes) warps[part / kWarpParts * kAdjacentLanes].doubtful = vote;
      sync_block();
#pragma unroll 1
      for (int i = 0; i < kParts / kWarpParts; ++i) vote |= warps[i * kAdjacentLanes].doubtful;
      return vote;
    } else {
      return any_in_warp(vote);
    }
  }

 private:
  // The same, among the parts that this warp holds.
  static bool any_in_warp(bool vote) {
    if constexpr (kWarpParts == 1) return vote;
    constexpr int kWidth = kWarpParts * kAdjacentLanes;
    constexpr u32 kEveryPart = ((u64(1) << kWidth) - 1) / ((u64(1) << kAdjacentLanes) - 1);
    const int warp_lane = thread_index() % kWarp;
    return ballot(vote) >> (warp_lane / kWidth * kWidth + warp_lane % kAdjacentLanes) & kEveryPart;
  }
};

}  // namespace jax_scan
