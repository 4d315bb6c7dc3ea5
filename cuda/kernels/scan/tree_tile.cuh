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
// memory, the lane, the step and the field each advance once in so many elements of a tile.
template <class T, int kFields, int kWord, bool kWritten, int kLaneEvery, int kStepEvery,
          int kFieldEvery>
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
    i64 lanes[Config::kRank], step, field;               // in bytes
  } arrays[Config::Leaves::kCount + Config::kCaptured];  // the leaves, then the captured ones
};

template <class Config>
class TreeTile {
  static constexpr int kThreads = Config::kThreads, kLanes = Config::kLanes;
  static constexpr int kSteps = Config::kSteps, kLeaves = Config::Leaves::kCount;

 public:
  static constexpr int kWords = sizeof(typename Config::Op::State) / 4;

  struct Storage {
    i64 offsets[kLeaves][kLanes];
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
        arrays_(arrays) {
    for (int lane = thread_index(); lane < lanes; lane += kThreads) {
      locate(lane, first_sequence + lane,
             Config::kReverse ? arrays.n - 1 - first_step : first_step);
    }
    sync_block();
  }

  // Asynchronous: see copy_async.
  void load() const { move<true>(typename Config::Leaves{}); }
  void store() const { move<false>(typename Config::Leaves{}); }

  const int lanes, steps;

 private:
  static Storage& storage() { return shared_storage<Storage>(); }

  void locate(int lane, u64 sequence, i64 position) const {
    i64 indices[Config::kRank];
#pragma unroll
    for (int axis = Config::kRank - 1; axis > 0; --axis) {
      indices[axis] = sequence % arrays_.sizes[axis];
      sequence /= arrays_.sizes[axis];
    }
    indices[0] = sequence;
#pragma unroll
    for (int i = 0; i < kLeaves + Config::kCaptured; ++i) {
      const auto& array = arrays_.arrays[i];
      i64 offset = position * array.step;
#pragma unroll
      for (int axis = 0; axis < Config::kRank; ++axis) offset += indices[axis] * array.lanes[axis];
      if (i < kLeaves) {
        storage().offsets[i][lane] = offset;
      } else {
        storage().captured[lane][i - kLeaves] = array.in + offset;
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
            int kStepEvery, int kFieldEvery>
  void move_leaf(TreeLeaf<T, kFields, kWord, kWritten, kLaneEvery, kStepEvery, kFieldEvery>*,
                 int index) const {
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

  const TreeArrays<Config>& arrays_;
};

}  // namespace jax_scan
