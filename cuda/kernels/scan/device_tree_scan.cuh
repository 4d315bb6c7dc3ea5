// An inclusive scan for operators that are costly or have a wide state, in one pass over memory.
//
// It is Brent and Kung's network, which applies the operator about twice an item, and groups the
// operands exactly as lax.associative_scan does. On the way up, each block of 2^k steps leaves its
// total in its last step. On the way down, the steps before it complete that total to a prefix.
//
// The tree goes on above the tiles. Tile i publishes the total of the largest block of tiles that
// ends with it, and the binary digits of i name the blocks that precede it. So a tile waits for
// only a logarithmic chain of others, all of a lower index (see look_back.cuh).
//
// The operator's code appears once, however deep the tree.
//
// Config names the types (Op, Leaves), kRank, kSources, kCaptured, kReverse and the fields of
// TreeTuning.
#pragma once

#include "core/slots.cuh"
#include "scan/tree_tile.cuh"

namespace jax_scan {

template <class Config>
struct TreeScanArguments {
  TreeArrays<Config> arrays;
  i64 links, across;  // tiles along a sequence, and across all sequences
  Slot<u32>* totals;  // [across, links - 1, lanes, words]; zeroed
};

template <class Config>
class DeviceTreeScan {
  using Tile = TreeTile<Config>;
  static constexpr int kThreads = Config::kThreads, kLanes = Config::kLanes;
  static constexpr int kSteps = Config::kSteps, kWords = Tile::kWords;
  static constexpr bool kChained = Config::kLevels > 0;
  static_assert(!kChained || kSteps == 1 << floor_log2(kSteps));
  static_assert(sizeof(typename Tile::Storage) <= Config::kSharedBytes);

 public:
  explicit DeviceTreeScan(const TreeScanArguments<Config>& arguments)
      : args_(arguments),
        link_(kChained ? block_index() / u32(arguments.across) : 0),
        first_sequence_(i64(block_index() - link_ * u32(arguments.across)) * kLanes),
        tile_(arguments.arrays, first_sequence_, i64(link_) * kSteps) {}

  void run() const {
    const int steps = tile_.steps, levels = bit_width(steps);
    tile_.load();
    wait_for_copies();
    sync_block();
#pragma unroll 1
    for (int half = 1; 2 * half <= steps; half *= 2) {
      combine(tile_.lanes, half - 1, 2 * half - 1, 2 * half, steps);
    }
    const int carry = kChained ? join_chain() : kNone;
#pragma unroll 1
    for (int half = lesser(1 << (levels - 1), 1 << floor_log2(kSteps - 1)); half > 0; half /= 2) {
      combine(tile_.lanes, carry, half - 1, 2 * half, steps);
    }
    tile_.store();
  }

 private:
  static constexpr int kNone = -1;
  static constexpr int spare(int level) { return kSteps + level; }

  // Prepends to the steps first, first + stride, ... below `end` the step half a stride before
  // each. The first of them gets `before_first` instead, which may be none. Every thread calls it.
  JAX_SCAN_NOINLINE static void combine(int lanes, int before_first, int first, int stride,
                                        int end) {
#pragma unroll 1
    for (u32 i = thread_index() + (before_first == kNone) * kLanes;; i += kThreads) {
      const int lane = i % kLanes, step = first + i / kLanes * stride;
      if (step >= end) break;
      if (lane >= lanes) continue;
      const auto later = Tile::at(step, lane);
      const auto earlier = Tile::at(step == first ? before_first : step - stride / 2, lane);
      const auto result = Config::Op::combine(earlier, later, Tile::captured(lane));
#pragma unroll
      for (int word = 0; word < kWords; ++word) later[word] = result[word];
    }
    sync_block();
  }

  void prepend(int earlier, int later) const { combine(tile_.lanes, earlier, later, 1, later + 1); }

  // Completes a full tile's last step, and returns the step that holds all before the tile.
  int join_chain() const {
    const bool is_full = tile_.steps == kSteps;
    const int joined = is_full ? count_ones(link_ ^ (link_ + 1)) - 1 : 0;  // its trailing ones
#pragma unroll 1
    for (int level = 0; level < joined; ++level) {
      receive(level, level + 1);
      prepend(spare(level), kSteps - 1);
    }
    if (link_ + 1 < u32(args_.links)) publish();
    receive(joined, bit_width(link_));

    int carry = kNone;
#pragma unroll 1
    for (int level = bit_width(link_) - 1; level >= 0; --level) {
      if (link_ >> level & 1) {
        if (carry != kNone) prepend(carry, spare(level));
        carry = spare(level);
      }
      if (level == joined && is_full && carry != kNone) prepend(carry, kSteps - 1);
    }
    return carry;
  }

  Slot<u32>* totals(u32 link) const {
    return args_.totals + (first_sequence_ * (args_.links - 1) + i64(link) * tile_.lanes) * kWords;
  }

  void publish() const {
#pragma unroll 1
    for (int i = thread_index(); i < tile_.lanes * kWords; i += kThreads) {
      totals(link_)[i].publish(false, Tile::at(kSteps - 1, i / kWords)[i % kWords]);
    }
  }

  // Puts into their spare steps the totals of the preceding blocks of 2^low to 2^(high - 1) tiles.
  void receive(int low, int high) const {
    constexpr int kAll = kLanes * kWords;
#pragma unroll 1
    for (int i = low * kAll + thread_index(); i < high * kAll; i += kThreads) {
      const int level = i / kAll, own = i % kAll;
      if (!(link_ >> level & 1) || own >= tile_.lanes * kWords) continue;
      Watch<Slot<u32>, 1> total(totals((link_ >> level << level) - 1) + own, 0, 1);
      total.wait(kOpen);
      Tile::at(spare(level), own / kWords)[own % kWords] = total[0].value();
    }
    sync_block();
  }

  const TreeScanArguments<Config>& args_;
  const u32 link_;
  const i64 first_sequence_;
  const Tile tile_;
};

}  // namespace jax_scan
