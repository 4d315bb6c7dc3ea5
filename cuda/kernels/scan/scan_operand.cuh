// How a scan reads each of its operands. A broadcast operand is read as it lies, never expanded.
#pragma once

#include "core/tile_io.cuh"

namespace jax_scan {

// Where a tile lies, and whether its sequences have steps before and after it in the direction of
// travel.
struct Frame {
  Shape shape;
  Box box;
  bool has_earlier, has_later;
};

// Consecutive items of one sequence. Steps count in the direction of travel, from the tile's start.
struct Part {
  int slice, column, step, count;
};

// Walks along one sequence.
template <class T, class Stride>
struct Cursor {
  T* first;
  Stride stride;
  T& operator[](int step) const { return first[step * stride]; }
};

// An [outer or 1, n, inner or 1] array, which goes through shared memory.
template <class T, bool kHasOuter, bool kHasInner>
struct Staged;

// Any other broadcast, which is read from global memory. The operand spans kOuterGroups groups of
// adjacent outer axes, and kInnerGroups of inner ones.
template <class T, int kOuterGroups, bool kHasSteps, int kInnerGroups>
struct Direct;

struct Absent;

// The leaves of a generated operator's state: see scan_tuple.cuh.
template <class... Leaves>
struct Tuple;
template <class Kind>
constexpr bool kIsTuple = false;
template <class... Leaves>
constexpr bool kIsTuple<Tuple<Leaves...>> = true;

// Which neighbour of its own step an item needs.
enum Reach { kOwn, kBehind, kAhead };

template <class Config, class Kind, Reach kReach = kOwn>
class Operand;

template <class Config, class T, bool kHasOuter, bool kHasInner, Reach kReach>
class Operand<Config, Staged<T, kHasOuter, kHasInner>, kReach> {
  static constexpr int kSlices = kHasOuter ? Config::kSlices : 1;
  static constexpr int kSteps = Config::kParts * Config::kItems + (kReach != kOwn);
  static constexpr int kColumns = kHasInner ? Config::kColumns : 1;
  static constexpr bool kSpaced = Config::kParts * Config::kAdjacentLanes < kWarp;
  using Tile = Either<Config::kSpans || !kHasInner,
                      Slab<T, Config::kThreads, kSlices, kSteps * kColumns, kSpaced>,
                      Panel<T, Config::kThreads, kSlices * kSteps, kColumns, Config::kRagged>>;

 public:
  using Value = T;
  using Argument = T*;
  using Storage = typename Tile::Storage;
  using Walker = Cursor<T, int>;

  Operand(Storage& storage, Argument array, const Frame& frame)
      : array_(array),
        lead_((kReach == kAhead) == Config::kReverse && has_halo(frame)),
        steps_(frame.box.steps),
        tile_(storage, {frame.shape.outer, frame.shape.n, kHasInner ? frame.shape.inner : 1},
              own_box(frame)) {}

  void load() const { load_stage(tile_, array_); }
  void prefetch_into_l2() const { tile_.prefetch_into_l2(array_); }
  void store() const { store_stage<(Config::kPrefetch > 0)>(tile_, array_); }

  Walker cursor(const Part& part) const {
    const int step = lead_ + (Config::kReverse ? steps_ - 1 - part.step : part.step);
    const auto [origin, slice_pitch, step_pitch] = tile_.placement();
    return {origin + (kHasOuter ? part.slice : 0) * slice_pitch + step * step_pitch +
                (kHasInner ? part.column : 0),
            Config::kReverse ? -step_pitch : step_pitch};
  }

 private:
  // The halo is one step of a neighbouring tile.
  static bool has_halo(const Frame& frame) {
    return kReach == kBehind ? frame.has_earlier : kReach == kAhead && frame.has_later;
  }

  Box own_box(const Frame& frame) const {
    Box box = frame.box;
    box.step -= lead_;
    box.steps += has_halo(frame);
    if (!kHasOuter) box.slice = 0, box.slices = 1;
    if (!kHasInner) box.column = 0, box.columns = 1;
    return box;
  }

  T* array_;
  int lead_;  // 1 if the halo precedes the tile in memory
  int steps_;
  Tile tile_;
};

template <class Config, class T, int kOuterGroups, bool kHasSteps, int kInnerGroups, Reach kReach>
class Operand<Config, Direct<T, kOuterGroups, kHasSteps, kInnerGroups>, kReach> {
 public:
  using Value = T;
  struct Argument {
    const T* array;
    // The stride of a step. Then for each group, how to find its index in a slice or column number
    // (a divisor and a modulus), and its stride.
    i64 map[1 + 3 * (kOuterGroups + kInnerGroups)];
  };
  struct Storage {};
  using Walker = Cursor<const T, i64>;

  Operand(Storage&, const Argument& argument, const Frame& frame)
      : argument_(argument), box_(frame.box) {}

  void load() const {}
  void prefetch_into_l2() const {}

  Walker cursor(const Part& part) const {
    const i64 stride = kHasSteps ? argument_.map[0] : 0;
    i64 offset = stride * (box_.step + (Config::kReverse ? box_.steps - 1 - part.step : part.step));
#pragma unroll
    for (int group = 0; group < kOuterGroups + kInnerGroups; ++group) {
      const u64 number = group < kOuterGroups ? box_.slice + part.slice : box_.column + part.column;
      const i64* map = argument_.map + 1 + 3 * group;
      offset += number / map[0] % map[1] * map[2];
    }
    return {argument_.array + offset, Config::kReverse ? -stride : stride};
  }

 private:
  const Argument& argument_;
  const Box box_;
};

// An absent operand reads as zeros.
template <class Config, Reach kReach>
class Operand<Config, Absent, kReach> {
 public:
  using Value = bool;
  using Argument = i64;
  struct Storage {};
  struct Zeros {
    bool operator[](int) const { return false; }
  };

  Operand(Storage&, Argument, const Frame&) {}
  void load() const {}
  void prefetch_into_l2() const {}
  Zeros cursor(const Part&) const { return {}; }
};

}  // namespace jax_scan
