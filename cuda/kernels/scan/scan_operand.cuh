// How a scan reaches each of its arrays. A broadcast one is read as it lies, never expanded.
#pragma once

#include "core/tile_io.cuh"

namespace jax_scan {

// Where a tile lies. It is number `link` of `links` along its sequences, in the direction of
// travel.
struct Frame {
  Shape shape;
  Box box;
  u32 link, links;

  bool has_earlier() const { return link > 0; }
  bool has_later() const { return link + 1 < links; }
};

// Consecutive items of one sequence. Steps count in the direction of travel, from the tile's start.
struct Part {
  int slice, column, step, count;
};

// Walks along one sequence, in the order of memory. The array has kExcess more steps than the scan.
template <class T, class Stride, int kExcess>
struct Cursor {
  using Value = T;
  static constexpr int kExtraSteps = kExcess;
  T* first;
  Stride stride;
  T& operator[](int step) const { return first[step * stride]; }
};

// An [outer or 1, n + kExcess, inner or 1] array, which goes through shared memory. A tile also
// holds kBefore and kAfter steps of its neighbours.
template <class T, bool kHasOuter, bool kHasInner, int kBefore = 0, int kAfter = 0, int kExcess = 0>
struct Staged;

// An [outer, links, inner] array, which has one item for each sequence of a tile.
template <class T>
struct Totals;

// Any other broadcast, which is read from global memory. The operand spans kOuterGroups groups of
// adjacent outer axes, and kInnerGroups of inner ones.
template <class T, int kOuterGroups, bool kHasSteps, int kInnerGroups, int kExcess = 0>
struct Direct;

// What becomes of a stage at the end. It is dropped, copied out, or copied out after each kWidth
// adjacent columns have been folded into one by Op.
struct Dropped;
struct Stored;
template <class Op, int kWidth>
struct Across;

// One array of a kernel. A stage may be loaded from one array, and be stored to another.
template <int kNumber, class Kind, bool kLoaded = true, class End = Dropped>
struct Array;

// Moves a Slab or a Panel, whose box has at most kSlices of kSteps by kColumns.
template <class Config, class T, int kSlices, int kSteps, bool kHasInner, bool kLoaded, class End>
class Stage {
  static constexpr int kColumns = kHasInner ? Config::kColumns : 1;
  static constexpr bool kSpaced = Config::kParts * Config::kAdjacentLanes < kWarp;
  using Tile = Either<Config::kSpans || !kHasInner,
                      Slab<T, Config::kThreads, kSlices, kSteps * kColumns, kSpaced>,
                      Panel<T, Config::kThreads, kSlices * kSteps, kColumns, Config::kRagged,
                            Config::kRegular, Config::kStride>>;

 public:
  struct Argument {
    const T* input;
    T* output;
  };
  using Storage = typename Tile::Storage;

  Stage(Storage& storage, const Argument& argument, const Shape& shape, const Box& box)
      : argument_(argument), shape_(shape), box_(box), tile_(storage, shape, box) {}

  void load() const {
    if constexpr (kLoaded) load_stage(tile_, argument_.input);
  }
  void prefetch_into_l2() const {
    if constexpr (kLoaded) tile_.prefetch_into_l2(argument_.input);
  }
  void store() const { end(static_cast<End*>(nullptr)); }

 protected:
  Placement<T> placement() const { return tile_.placement(); }

 private:
  void end(Dropped*) const {}
  void end(Stored*) const { store_stage<(Config::kPrefetch > 0)>(tile_, argument_.output); }

  // Each thread starts at a column of its own, so that a warp reads from many banks.
  template <class Op, int kWidth>
  void end(Across<Op, kWidth>*) const {
    using Item = typename Op::State;
    static_assert(kColumns % kWidth == 0);
    constexpr int kGroups = kColumns / kWidth;
    const auto [origin, slice_pitch, step_pitch] = placement();
#pragma unroll 1
    for (int i = thread_index(); i < box_.slices * box_.steps * kGroups; i += Config::kThreads) {
      const int row = i / kGroups, column = i % kGroups * kWidth;
      if (column >= box_.columns) continue;
      const int slice = kSlices == 1 ? 0 : row / box_.steps, step = row - slice * box_.steps;
      const T* items = origin + slice * slice_pitch + step * step_pitch + column;
      const u32 first = u32(i) / (kWarp / lesser(kWidth & -kWidth, kWarp));
      Item total = bit_cast<Item>(items[first % kWidth]);
#pragma unroll 8
      for (u32 k = 1; k < kWidth; ++k) {
        total = Op::combine(total, bit_cast<Item>(items[(first + k) % kWidth]));
      }
      const i64 place = box_.start(shape_) + row * shape_.inner + column;
      argument_.output[place / kWidth] = bit_cast<T>(total);
    }
  }

  const Argument& argument_;
  const Shape shape_;
  const Box box_;
  const Tile tile_;
};

template <class Config, class Array>
class Operand;

template <class Config, int kNumber, class T, bool kHasOuter, bool kHasInner, int kBefore,
          int kAfter, int kExcess, bool kLoaded, class End>
class Operand<
    Config, Array<kNumber, Staged<T, kHasOuter, kHasInner, kBefore, kAfter, kExcess>, kLoaded, End>>
    : public Stage<Config, T, kHasOuter ? Config::kSlices : 1,
                   kBefore + Config::kParts * Config::kItems + kAfter, kHasInner, kLoaded, End> {
  static_assert(kAfter >= kExcess);  // so a box of several slices spans all of their steps

 public:
  using Walker = Cursor<T, int, kExcess>;

  Operand(typename Operand::Storage& storage, const typename Operand::Argument& argument,
          const Frame& frame)
      : Operand::Stage(
            storage, argument,
            {frame.shape.outer, frame.shape.n + kExcess, kHasInner ? frame.shape.inner : 1},
            own_box(frame)),
        lead_(lead(frame)) {}

  // `step` counts from the tile's first in memory.
  Walker cursor(int slice, int step, int column) const {
    const auto [origin, slice_pitch, step_pitch] = this->placement();
    return {origin + (kHasOuter ? slice : 0) * slice_pitch + (lead_ + step) * step_pitch +
                (kHasInner ? column : 0),
            step_pitch};
  }

 private:
  static int lead(const Frame& frame) { return kBefore ? lesser<i64>(kBefore, frame.box.step) : 0; }

  static Box own_box(const Frame& frame) {
    Box box = frame.box;
    if constexpr (kAfter > 0 || kExcess < 0) {
      box.steps = lesser<i64>(box.steps + kAfter, frame.shape.n + kExcess - box.step);
    }
    box.step -= lead(frame);
    box.steps += lead(frame);
    if constexpr (kExcess < 0) box.steps = greater(box.steps, 0);
    if (!kHasOuter) box.slice = 0, box.slices = 1;
    if (!kHasInner) box.column = 0, box.columns = 1;
    return box;
  }

  const int lead_;  // the steps that precede the tile's own
};

template <class Config, int kNumber, class T, bool kLoaded, class End>
class Operand<Config, Array<kNumber, Totals<T>, kLoaded, End>>
    : public Stage<Config, T, Config::kSlices, 1, true, kLoaded, End> {
 public:
  using Walker = Cursor<T, int, 0>;

  Operand(typename Operand::Storage& storage, const typename Operand::Argument& argument,
          const Frame& frame)
      : Operand::Stage(storage, argument, {frame.shape.outer, frame.links, frame.shape.inner},
                       own_box(frame)) {}

  Walker cursor(int slice, int, int column) const {
    return {this->placement().origin + slice * this->placement().slice_pitch + column, 0};
  }

 private:
  // The links lie in the order of their steps in memory. An empty tile has no totals.
  static Box own_box(const Frame& frame) {
    Box box = frame.box;
    box.steps = frame.link < frame.links;
    box.step = box.steps * (Config::kReverse ? frame.links - 1 - frame.link : frame.link);
    return box;
  }
};

template <class Config, int kNumber, class T, int kOuterGroups, bool kHasSteps, int kInnerGroups,
          int kExcess>
class Operand<Config, Array<kNumber, Direct<T, kOuterGroups, kHasSteps, kInnerGroups, kExcess>>> {
 public:
  struct Argument {
    const T* array;
    // The stride of a step. Then for each group, how to find its index in a slice or column number
    // (a divisor and a modulus), and its stride.
    i64 map[1 + 3 * (kOuterGroups + kInnerGroups)];
  };
  struct Storage {};
  using Walker = Cursor<const T, i64, kExcess>;

  Operand(Storage&, const Argument& argument, const Frame& frame)
      : argument_(argument), box_(frame.box) {}

  void load() const {}
  void prefetch_into_l2() const {}
  void store() const {}

  Walker cursor(int slice, int step, int column) const {
    const i64 stride = kHasSteps ? argument_.map[0] : 0;
    i64 offset = stride * (box_.step + step);
#pragma unroll
    for (int group = 0; group < kOuterGroups + kInnerGroups; ++group) {
      u64 index = group < kOuterGroups ? box_.slice + slice : box_.column + column;
      const i64* map = argument_.map + 1 + 3 * group;
      // A group that is all of its side's axes needs neither of these slow divisions.
      if (map[0] > 1 || index >= u64(map[1])) index = index / map[0] % map[1];
      offset += index * map[2];
    }
    return {argument_.array + offset, stride};
  }

 private:
  const Argument& argument_;
  const Box box_;
};

}  // namespace jax_scan
