// The states of a tree scan's tile in shared memory, and their way from and to the arrays.
//
// A tile has kSteps steps of kLanes adjacent sequences, and after them kLevels spare steps. Steps
// count in the direction of travel. Each word of the state is an array of its own, so threads that
// work on different states use different banks, whatever the state's size.
//
// Any layout and broadcast is a set of strides: one for each of the kRank axes that count
// sequences, one for a step, and one for a field.
#pragma once

#include "core/arithmetic.cuh"

namespace jax_scan {

// An array of kFields of T per item, which start at word kWord of the state. In the order of its
// memory, the lane, the step and the field each advance once in so many elements of a tile. With a
// Load, which is generated, its elements are computed from the sources, and the array is only
// written.
template <class T, int kFields, int kWord, bool kWritten, int kLaneEvery, int kStepEvery,
          int kFieldEvery, class Load = void>
struct TreeLeaf;

template <class... Leaves>
struct TreeLeaves {
  static constexpr int kCount = sizeof...(Leaves);
};

template <class Config>
struct TreeArrays {
  i64 sequences, n;
  i64 sizes[Config::kRank];  // the last counts fastest
  struct {
    const char* in;
    char* out;
    i64 lanes[Config::kRank], step, field;                                  // in bytes
  } arrays[Config::Leaves::kCount + Config::kSources + Config::kCaptured];  // in that order
};

// Reads source kNumber of a Load, kShift steps further on in memory. It has kExcess more steps than
// the scan, and past its ends it reads as zero.
template <class T, int kNumber, int kShift, int kExcess, class At>
T fetch(const At& at) {
  constexpr int kReach = kShift - kExcess;
  if ((kShift < 0 && !at.has_before(-kShift)) || (kReach > 0 && !at.has_after(kReach))) return {};
  return *reinterpret_cast<const T*>(at.address(kNumber, kShift));
}

template <class Config>
class TreeTile {
  static constexpr int kThreads = Config::kThreads, kLanes = Config::kLanes;
  static constexpr int kSteps = Config::kSteps, kLeaves = Config::Leaves::kCount;
  static constexpr int kStrided = kLeaves + Config::kSources;

 public:
  static constexpr int kWords = sizeof(typename Config::Op::State) / 4;

  struct Storage {
    i64 offsets[kStrided][kLanes];
    const void* captured[kLanes][greater(Config::kCaptured, 1)];
    u32 words[kWords * Config::kPitch];
  };

  // One state.
  struct Reference {
    u32* first;
    u32& operator[](int word) const { return first[word * Config::kPitch]; }
  };

  // The tree's strides are powers of two, which a gap after every 32 states spreads over the banks.
  static Reference at(int step, int lane) {
    static_assert(((kSteps + Config::kLevels) * kLanes - 1) * 33 / 32 < Config::kPitch);
    const u32 slot = step * kLanes + lane;
    return {storage().words + slot + slot / kWarp};
  }
  static const void* const* captured(int lane) { return storage().captured[lane]; }

  TreeTile(const TreeArrays<Config>& arrays, i64 first_sequence, i64 first_step)
      : lanes(kLanes == 1 ? 1 : lesser<i64>(kLanes, arrays.sequences - first_sequence)),
        steps(lesser<i64>(kSteps, arrays.n - first_step)),
        arrays_(arrays),
        start_(Config::kReverse ? arrays.n - 1 - first_step : first_step) {
    for (int lane = thread_index(); lane < lanes; lane += kThreads) {
      locate(lane, first_sequence + lane);
    }
    sync_block();
  }

  // Asynchronous: see copy_async.
  void load() const { move<true>(typename Config::Leaves{}); }
  void store() const { move<false>(typename Config::Leaves{}); }

  const int lanes, steps;

 private:
  static Storage& storage() { return shared_storage<Storage>(); }

  void locate(int lane, u64 sequence) const {
    i64 indices[Config::kRank];
#pragma unroll
    for (int axis = Config::kRank - 1; axis > 0; --axis) {
      indices[axis] = sequence % arrays_.sizes[axis];
      sequence /= arrays_.sizes[axis];
    }
    indices[0] = sequence;
#pragma unroll
    for (int i = 0; i < kStrided + Config::kCaptured; ++i) {
      const auto& array = arrays_.arrays[i];
      i64 offset = start_ * array.step;
#pragma unroll
      for (int axis = 0; axis < Config::kRank; ++axis) offset += indices[axis] * array.lanes[axis];
      if (i < kStrided) {
        storage().offsets[i][lane] = offset;
      } else {
        storage().captured[lane][i - kStrided] = array.in + offset;
      }
    }
  }

  template <bool kLoads, class... Leaves>
  void move(TreeLeaves<Leaves...>) const {
    int index = 0;
    (move_leaf<kLoads>(static_cast<Leaves*>(nullptr), index++), ...);
  }

  // Adjacent threads move adjacent words, or adjacent elements if those are narrower.
  template <bool kLoads, class T, int kFields, int kWord, bool kWritten, int kLaneEvery,
            int kStepEvery, int kFieldEvery, class Load>
  void move_leaf(TreeLeaf<T, kFields, kWord, kWritten, kLaneEvery, kStepEvery, kFieldEvery, Load>*,
                 int index) const {
    if constexpr (kLoads && !kSame<Load, void>) {
      return compute_leaf<Load, Held<T>, kFields, kWord, kLaneEvery, kStepEvery, kFieldEvery>();
    }
    using Unit = Either<(sizeof(T) < 4), T, u32>;
    constexpr u32 kUnits = kWordsOf<T>, kAll = kLanes * kSteps * kFields * kUnits;
    const auto& array = arrays_.arrays[index];
    const i64 forward = Config::kReverse ? -array.step : array.step;
#pragma unroll 4
    for (u32 i = thread_index(); i < (kLoads || kWritten ? kAll : 0); i += kThreads) {
      const u32 element = i / kUnits, unit = i % kUnits;
      const u32 lane = element / kLaneEvery % kLanes, step = element / kStepEvery % kSteps;
      const u32 own = element / kFieldEvery % kFields;
      if (lane >= u32(lanes) || step >= u32(steps)) continue;
      const i64 offset =
          storage().offsets[index][lane] + step * forward + own * array.field + 4 * unit;
      u32& word = at(step, lane)[kWord + own * kUnits + unit];
      if constexpr (!kLoads) {
        *reinterpret_cast<Unit*>(array.out + offset) = convert<Unit>(field<Held<Unit>>(&word, 0));
      } else if constexpr (sizeof(T) < 4) {
        set_field(&word, hold(*reinterpret_cast<const T*>(array.in + offset)));
      } else {
        copy_async(&word, reinterpret_cast<const u32*>(array.in + offset));
      }
    }
  }

  // One field of one step of the tile, as a Load sees it.
  struct At {
    const TreeTile& tile;
    u32 lane, step, field;

    i64 moved() const { return Config::kReverse ? -i64(step) : i64(step); }
    i64 position() const { return tile.start_ + moved(); }
    bool has_before(int steps) const { return position() >= steps; }
    bool has_after(int steps) const { return position() + steps < tile.arrays_.n; }
    const char* address(int index, int shift) const {
      const auto& array = tile.arrays_.arrays[index];
      return array.in + storage().offsets[index][lane] + (moved() + shift) * array.step +
             field * array.field;
    }
  };

  // A thread computes a batch of elements before it keeps any, so that their reads overlap.
  template <class Load, class T, int kFields, int kWord, int kLaneEvery, int kStepEvery,
            int kFieldEvery>
  void compute_leaf() const {
    constexpr u32 kAll = kLanes * kSteps * kFields, kBatch = 8;
#pragma unroll 1
    for (u32 first = thread_index(); first < kAll; first += kBatch * kThreads) {
      u32 values[kBatch][kWordsOf<T>];
      u32* words[kBatch];
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
        // An element past the tile's end repeats one within it, so that no read needs a branch.
        const u32 i = first + k * kThreads;
        const u32 lane = i / kLaneEvery % kLanes, step = i / kStepEvery % kSteps;
        const At place{*this, lesser<u32>(lane, lanes - 1), lesser<u32>(step, steps - 1),
                       i / kFieldEvery % kFields};
        set_field(values[k], Load::load(place));
        const bool is_inside = i < kAll && lane == place.lane && step == place.step;
        words[k] = is_inside ? &at(step, lane)[kWord + place.field * kWordsOf<T>] : nullptr;
      }
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
#pragma unroll
        for (int word = 0; word < kWordsOf<T>; ++word) {
          if (words[k]) words[k][word * Config::kPitch] = values[k][word];
        }
      }
    }
  }

  const TreeArrays<Config>& arrays_;
  const i64 start_;  // the position in memory of the tile's first step
};

}  // namespace jax_scan
