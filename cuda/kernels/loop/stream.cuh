// Moves a box of one array between global and shared memory, whatever the order of its axes.
//
// A box covers a block's lanes, a chunk of steps and all fields. Its axes lie in shared memory in
// the order that they have in the array, so adjacent threads always touch adjacent elements.
#pragma once

#include "loop/team.cuh"

namespace jax_scan {

// What an axis of a box counts, if it is not one of the lanes' axes, which are numbered from 0.
// A span is the steps between two saved states.
enum Role { kStepAxis = -1, kSpanAxis = -2, kFieldAxis = -3 };

// The part of the loop that a block has in hand.
template <int kRank>
struct Window {
  i64 tile[kRank], first_lane[kRank];
  int lanes[kRank];
  i64 first_step, first_span;
  int steps, spans;
};

// kInner counts the box's elements on the faster axes. kPitch is the axis's stride in shared
// memory. On an axis of fields, the field's number grows by kUnit.
template <int kItsRole, int kItsExtent, int kInner, int kItsPitch, int kUnit = 1>
struct Axis {
  static constexpr int kRole = kItsRole, kExtent = kItsExtent, kPitch = kItsPitch;

  static int of_element(u32 element) { return element / kInner % kExtent; }
  // Adds this axis's part of a field's offset, for a box with so many fields.
  template <int kFields>
  static int of_field(u32 field) {
    if constexpr (kRole != kFieldAxis) return 0;
    return (kUnit * kExtent == kFields ? field / kUnit : field / kUnit % kExtent) * kPitch;
  }
  static int of_lane(const int* lane) { return kRole >= 0 ? lane[greater(kRole, 0)] * kPitch : 0; }

  template <int kRank>
  static i64 first(const Window<kRank>& window) {
    if constexpr (kRole >= 0) return window.first_lane[kRole];
    return kRole == kStepAxis ? window.first_step : kRole == kSpanAxis ? window.first_span : 0;
  }
  template <int kRank>
  static int limit(const Window<kRank>& window) {
    if constexpr (kRole >= 0) return window.lanes[kRole];
    return kRole == kStepAxis ? window.steps : kRole == kSpanAxis ? window.spans : kExtent;
  }
};

template <class... Each>
struct Axes {};

// Its strides count elements: first along the summed axes, from tile to tile, then along the
// others.
template <int kAxes>
struct StreamArray {
  char* data;
  i64 strides[kAxes];
};

// kOffset is the box's place in bytes among the others. It moves in vectors of kVector elements.
// kIsSeparable says that a thread's vectors all lie at the same distances from those of thread 0.
// A result that is a share (jax_scan/_operators/shares.py) is summed over the Summed axes.
template <class T, int kOffset, int kVector, bool kIsSeparable, class Copied, class Summed = Axes<>>
struct Stream;

template <class T, int kOffset, int kVector, bool kIsSeparable, class... Copied, class... Summed>
struct Stream<T, kOffset, kVector, kIsSeparable, Axes<Copied...>, Axes<Summed...>> {
  using Element = T;
  using Vector = Chunk<kVector * sizeof(T)>;
  static constexpr int kElements = (1 * ... * Copied::kExtent);
  static constexpr int kFields = (1 * ... * (Copied::kRole == kFieldAxis ? Copied::kExtent : 1));
  static constexpr int kShares = (1 * ... * Summed::kExtent);
  static constexpr bool kIsSummed = sizeof...(Summed) > 0;

  static constexpr bool has(int role) {
    return ((Copied::kRole == role) || ...) || ((Summed::kRole == role) || ...);
  }
  static constexpr int pitch(int role) {
    return (0 + ... + (Copied::kRole == role ? Copied::kPitch : 0));
  }

  static T& at(char* boxes, const int* lane, int step, int span, int field) {
    const int of_lane = (0 + ... + Copied::of_lane(lane)) + (0 + ... + Summed::of_lane(lane));
    const int of_field = (0 + ... + Copied::template of_field<kFields>(field));
    T* box = reinterpret_cast<T*>(boxes + kOffset);
    return box[of_lane + step * pitch(kStepAxis) + span * pitch(kSpanAxis) + of_field];
  }

  template <int kThreads, int kAxes, int kRank>
  static void fetch(char* boxes, const StreamArray<kAxes>& array, const Window<kRank>& window) {
    each_vector<kThreads>(
        boxes, array, window, thread_index(), [](T* shared, T* global, bool is_inside) {
          if (is_inside)
            copy_async(reinterpret_cast<Vector*>(shared), reinterpret_cast<const Vector*>(global));
        });
  }

  // Of a result that all lanes of some axis compute alike, only the first tile there stores it.
  template <int kThreads, int kAxes, int kRank>
  static void store(char* boxes, const StreamArray<kAxes>& array, const Window<kRank>& window) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      if (!has(axis) && window.tile[axis] != 0) return;
    }
    if constexpr (kIsSummed) {
      store_sums<kThreads>(boxes, array, window);
    } else {
      each_vector<kThreads>(
          boxes, array, window, thread_index(), [](T* shared, T* global, bool is_inside) {
            if (is_inside)
              *reinterpret_cast<Vector*>(global) = *reinterpret_cast<const Vector*>(shared);
          });
    }
  }

 private:
  // Where sums are fewer than threads, several adjacent threads add up each, in a fixed order.
  template <int kThreads, int kAxes, int kRank>
  static void store_sums(char* boxes, const StreamArray<kAxes>& array,
                         const Window<kRank>& window) {
    constexpr int kHelpers =
        1 << floor_log2(lesser(lesser(kWarp, kShares), kThreads * kVector / kElements));
    struct alignas(Vector) Sums {
      T each[kVector];
    };
    const int helper = thread_index() % kHelpers;
    each_vector<kThreads / kHelpers>(
        boxes, array, window, thread_index() / kHelpers, [=](T* shared, T* global, bool is_inside) {
          Sums sums = {};
#pragma unroll 8
          for (int share = helper; is_inside && share < kShares; share += kHelpers) {
            const int offset = (0 + ... + (Summed::of_element(share) * Summed::kPitch));
            const Sums terms = *reinterpret_cast<const Sums*>(shared + offset);
#pragma unroll
            for (int i = 0; i < kVector; ++i) sums.each[i] = lax::add(sums.each[i], terms.each[i]);
          }
#pragma unroll
          for (int gap = 1; gap < kHelpers; gap *= 2) {
#pragma unroll
            for (T& sum : sums.each) sum = lax::add(sum, exchange(sum, gap));
          }
          if (is_inside && helper == 0) *reinterpret_cast<Sums*>(global) = sums;
        });
  }

  // Every one of the kWorkers visits as many vectors, some of which may lie outside the array.
  template <int kWorkers, int kAxes, int kRank, class Visit>
  static void each_vector(char* boxes, const StreamArray<kAxes>& array, const Window<kRank>& window,
                          u32 worker, Visit visit) {
    constexpr int kPerPass = kWorkers * kVector, kPasses = (kElements + kPerPass - 1) / kPerPass;
    constexpr int kUnrolled = kIsSeparable ? lesser(kPasses, 16) : lesser(kPasses, 4);
    const i64* strides = array.strides;
    T* origin = reinterpret_cast<T*>(array.data);
    ((origin += window.tile[Summed::kRole] * *strides++), ...);
    int axis = 0;
    ((origin += Copied::first(window) * strides[axis++]), ...);

#pragma unroll kUnrolled
    for (int pass = 0; pass < kPasses; ++pass) {
      // If it is separable, the compiler finds the first part once, and the second is a constant.
      const u32 element = pass * kPerPass + worker * kVector;
      const u32 own = kIsSeparable ? worker * kVector : element, common = element - own;
      T *shared = reinterpret_cast<T*>(boxes + kOffset), *global = origin;
      bool is_inside = kElements % kPerPass == 0 || element < kElements;
      axis = 0;
      ((global += Copied::of_element(own) * strides[axis++]), ...);
      axis = 0;
      ((global += Copied::of_element(common) * strides[axis++]), ...);
      ((shared += (Copied::of_element(own) + Copied::of_element(common)) * Copied::kPitch), ...);
      ((is_inside &= Copied::kRole == kFieldAxis ||
                     Copied::of_element(own) < Copied::limit(window) - Copied::of_element(common)),
       ...);
      visit(shared, global, is_inside);
    }
  }
};

// The streams that a loop reads, or those that it writes.
template <class... Each>
struct Streams {
  static constexpr int kCount = sizeof...(Each);

  template <int kThreads, int kAxes, int kRank>
  static void fetch(char* boxes, const StreamArray<kAxes>* arrays, const Window<kRank>& window) {
    (Each::template fetch<kThreads>(boxes, *arrays++, window), ...);
  }
  template <int kThreads, int kAxes, int kRank>
  static void store(char* boxes, const StreamArray<kAxes>* arrays, const Window<kRank>& window) {
    (Each::template store<kThreads>(boxes, *arrays++, window), ...);
  }
};

}  // namespace jax_scan
