// Moves one box of an array between global and shared memory, whatever the order of its axes.
#pragma once

#include "loop/box.cuh"
#include "loop/team.cuh"

namespace jax_scan {

// The part of the loop that a block has in hand.
template <int kRank>
struct Window {
  i64 tile[kRank], first_lane[kRank];
  int lanes[kRank];
  i64 first_step, first_span;
  int steps, spans;

  template <int kRole>
  i64 first() const {
    if constexpr (kRole >= 0) return first_lane[kRole];
    return kRole == kStepAxis ? first_step : kRole == kSpanAxis ? first_span : 0;
  }
  template <int kRole>
  int count() const {
    if constexpr (kRole >= 0) return lanes[kRole];
    return kRole == kStepAxis ? steps : spans;
  }
};

// Its strides count elements: from tile to tile of each summed class of lanes, and then along each
// axis that is moved.
template <int kAxes>
struct StreamArray {
  char* data;
  i64 strides[kAxes];
};

// The array holds elements of type T. The box moves along the Moved axes, in vectors of kVector.
// The last of them is contiguous, and has taken in the faster axes, which the box covers whole. So
// each of its lanes or steps is kRun elements.
//
// kIsSeparable says that a thread's vectors all lie at the same distances from those of thread 0.
// A result that is made of shares is summed over the Summed axes as it is stored.
template <class Place, class T, int kVector, int kRun, bool kIsSeparable, class Moved, class Summed>
struct Stream;

template <class Place, class T, int kVector, int kRun, bool kIsSeparable, class... Moved,
          class... Summed>
struct Stream<Place, T, kVector, kRun, kIsSeparable, Axes<Moved...>, Axes<Summed...>> : Place {
  using typename Place::Element;
  using Vector = Chunk<kVector * sizeof(T)>;
  static constexpr int kElements = (1 * ... * Moved::kExtent),
                       kShares = (1 * ... * Summed::kExtent);
  static constexpr int kSummedLanes = (0 + ... + int(Summed::kRole >= 0));

  template <int kThreads, class Array, int kRank>
  static void fetch(char* boxes, const Array& array, const Window<kRank>& window) {
    const auto copy = [](Element* shared, T* global, bool is_inside) {
      if (!is_inside) return;
      copy_async(reinterpret_cast<Vector*>(shared), reinterpret_cast<const Vector*>(global));
    };
    each_vector<kThreads>(boxes, array, window, thread_index(), copy);
  }

  // Of a result that all lanes of some axis compute alike, only the first tile there stores it.
  template <int kThreads, class Array, int kRank>
  static void store(char* boxes, const Array& array, const Window<kRank>& window) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      if (!Place::has(axis) && window.tile[axis] != 0) return;
    }
    if constexpr (sizeof...(Summed) > 0) {
      constexpr int kSpare = kThreads * kVector / kElements;
      constexpr int kHelpers = 1 << floor_log2(lesser(lesser(kWarp, kShares), kSpare));
      each_vector<kThreads / kHelpers>(
          boxes, array, window, thread_index() / kHelpers,
          store_sums<kHelpers, kElements % (kThreads / kHelpers * kVector) == 0>);
    } else {
      const auto copy = [](Element* shared, T* global, bool is_inside) {
        if (is_inside) *reinterpret_cast<Vector*>(global) = *reinterpret_cast<Vector*>(shared);
      };
      each_vector<kThreads>(boxes, array, window, thread_index(), copy);
    }
  }

 private:
  template <class U>
  struct alignas(kVector * sizeof(U)) Several {
    U each[kVector];
  };

  // Where sums are fewer than threads, kHelpers adjacent threads add up each, in a fixed order.
  // With no branch around the additions, the compiler overlaps those of several vectors.
  template <int kHelpers, bool kIsInBox>
  static void store_sums(Element* shared, T* global, bool is_inside) {
    const int helper = thread_index() % kHelpers;
    Several<Element> sums;
#pragma unroll
    for (Element& sum : sums.each) sum = negative_zero<Element>();
    if (kIsInBox || is_inside) {
#pragma unroll 16
      for (int turn = 0; turn < (kShares + kHelpers - 1) / kHelpers; ++turn) {
        const int share = turn * kHelpers + helper;
        if (kShares % kHelpers != 0 && share >= kShares) break;
        const int offset = (0 + ... + (Summed::template of<kShares>(share) * Summed::kPitch));
        const auto terms = *reinterpret_cast<const Several<Element>*>(shared + offset);
#pragma unroll
        for (int i = 0; i < kVector; ++i) sums.each[i] = lax::add(sums.each[i], terms.each[i]);
      }
    }
    Several<T> totals;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
#pragma unroll
      for (int gap = 1; gap < kHelpers; gap *= 2) {
        sums.each[i] = lax::add(sums.each[i], exchange(sums.each[i], gap));
      }
      totals.each[i] = convert<T>(sums.each[i]);
    }
    if (is_inside && helper == 0) *reinterpret_cast<Several<T>*>(global) = totals;
  }

  // Every one of the kWorkers visits as many vectors, some of which may lie outside the array.
  template <int kWorkers, class Array, int kRank, class Visit>
  static void each_vector(char* boxes, const Array& array, const Window<kRank>& window, u32 worker,
                          Visit visit) {
    constexpr int kPerPass = kWorkers * kVector, kPasses = (kElements + kPerPass - 1) / kPerPass;
    constexpr int kUnrolled = lesser(kPasses, kIsSeparable ? 32 : 4);
    T* origin = reinterpret_cast<T*>(array.data);
    const i64* stride = array.strides;
    ((origin += Summed::kRole >= 0 ? window.tile[greater(Summed::kRole, 0)] * *stride++ : 0), ...);
    ((origin += window.template first<Moved::kRole>() * *stride++), ...);

#pragma unroll kUnrolled
    for (int pass = 0; pass < kPasses; ++pass) {
      // If it is separable, the compiler finds the first part once, and the second is a constant.
      const u32 element = pass * kPerPass + worker * kVector;
      const u32 own = kIsSeparable ? worker * kVector : element, common = element - own;
      Element* shared = Place::start(boxes);
      T* global = origin;
      i64 shift = 0;
      bool is_inside = kElements % kPerPass == 0 || element < kElements;
      int axis = 0;
      const auto move_along = [&](auto moved) {
        using Own = decltype(moved);
        const int at = Own::template of<kElements>(own), by = Own::template of<kElements>(common);
        const bool is_last = axis + 1 == sizeof...(Moved);
        const i64 stride = is_last ? 1 : array.strides[kSummedLanes + axis];
        global += at * stride, shift += by * stride, shared += (at + by) * Own::kPitch;
        if constexpr (Own::kRole != kFieldAxis) {
          is_inside &= at < window.template count<Own::kRole>() * (is_last ? kRun : 1) - by;
        }
        ++axis;
      };
      (move_along(Moved{}), ...);
      visit(shared, global + shift, is_inside);
    }
  }
};

// The streams that a loop reads, or those that it writes.
template <class... Each>
struct Streams {
  static constexpr int kCount = sizeof...(Each);

  template <int kThreads, class Array, int kRank>
  static void fetch(char* boxes, const Array* arrays, const Window<kRank>& window) {
    (Each::template fetch<kThreads>(boxes, *arrays++, window), ...);
  }
  template <int kThreads, class Array, int kRank>
  static void store(char* boxes, const Array* arrays, const Window<kRank>& window) {
    (Each::template store<kThreads>(boxes, *arrays++, window), ...);
  }
};

}  // namespace jax_scan
