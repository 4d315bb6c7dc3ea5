// Moves a box of an [outer, n, inner] array between global and shared memory, 16 bytes at a time
// whatever the box's alignment.
#pragma once

#include "common.cuh"

namespace jax_scan {

struct Shape {
  i64 outer, n, inner;
};

// A slice is one index of the outer axis. A box of several slices spans all n steps.
struct Box {
  i64 slice, step, column;
  int slices, steps, columns;
};

// Walks along one column of a staged box.
template <class T>
struct Cursor {
  T* first;
  int stride;
  T& operator[](int step) const { return first[step * stride]; }
};

// A box in shared memory, at most kSlices by kSteps by kColumns.
//
// In global memory the box is a series of equal, equally spaced runs: one per slice if it spans the
// inner axis, else one per step. Each run is staged at an address congruent to its global one
// modulo 16 bytes, so that all but its two ends move as vectors. The array must start on such a
// boundary.
template <class T, int kThreads, int kSlices, int kSteps, int kColumns>
class Stage {
  using Vector = Chunk<16>;
  static constexpr int kVector = 16 / sizeof(T);
  // Room for the gaps between runs. scan_tuning.py mirrors this to size the launch.
  static constexpr int kSliceGap = kSteps * kColumns >= 2 * kVector ? kVector : 0;
  static constexpr int kStepGaps = kColumns > 1 ? kSteps * (kVector - 1) : 0;
  static constexpr int kSliceItems = kSteps * kColumns + greater(kSliceGap, kStepGaps);

 public:
  struct alignas(16) Storage {
    T items[kSlices * kSliceItems + kVector];
  };

  Stage(Storage& storage, const Shape& shape, const Box& box) {
    start_ = (box.slice * shape.n + box.step) * shape.inner + box.column;
    shift_ = start_ & (kVector - 1);
    origin_ = storage.items + shift_;
    if (shape.inner <= kColumns) {
      step_pitch_ = shape.inner;
      const int slice = box.steps * step_pitch_;
      // Slices an even number of vectors apart would start in the same few banks.
      const bool spaced = kSlices > 1 && slice % (2 * kVector) == 0;
      slice_pitch_ = pitch_ = spaced ? slice + kVector : slice;
      runs_ = spaced ? box.slices : 1;
      stride_ = length_ = spaced ? slice : slice * box.slices;
    } else {
      step_pitch_ = pitch_ = kColumns + ((shape.inner - kColumns) & (kVector - 1));
      slice_pitch_ = box.steps * step_pitch_;
      runs_ = box.slices * box.steps;
      length_ = box.columns;
      stride_ = shape.inner;
    }
  }

  // Coordinates count from the box's corner.
  template <bool kBackwards>
  Cursor<T> cursor(int slice, int step, int column) const {
    return {origin_ + slice * slice_pitch_ + step * step_pitch_ + column,
            kBackwards ? -step_pitch_ : step_pitch_};
  }

  // Asynchronous: see copy_async.
  void load(const T* array) const {
    for_each_piece(array, [](const T* global, T* shared, auto piece) {
      using Piece = decltype(piece);
      copy_async(reinterpret_cast<Piece*>(shared), reinterpret_cast<const Piece*>(global));
    });
  }

  // `kStreaming` is for arrays that could not stay in L2, and would only push prefetched tiles out.
  template <bool kStreaming>
  void store(T* array) const {
    for_each_piece(array, [](T* global, const T* shared, auto piece) {
      using Piece = decltype(piece);
      piece = *reinterpret_cast<const Piece*>(shared);
      if constexpr (kStreaming && sizeof(Piece) == 16) {
        store_streaming(global, piece.units);
      } else {
        *reinterpret_cast<Piece*>(global) = piece;
      }
    });
  }

  // Brings the runs' whole vectors into L2. Called by threads 0 to `threads` - 1.
  void prefetch_into_l2(const T* array, int threads) const {
#pragma unroll 1
    for (int run = thread_index(); run < runs_; run += threads) {
      const int lead = lead_of(run), vectors = (length_ - lead) / kVector;
      if (vectors > 0) prefetch(array + start_ + run * stride_ + lead, 16 * vectors);
    }
  }

 private:
  // The items of a run that precede its first whole vector.
  int lead_of(int run) const { return lesser(-(shift_ + run * pitch_) & (kVector - 1), length_); }

  // Deals out the box's vectors, then the items at the runs' ends, to consecutive threads.
  template <class Pointer, class Move>
  void for_each_piece(Pointer array, Move move) const {
    const auto move_at = [&](int run, int offset, auto piece) {
      move(array + start_ + run * stride_ + offset, origin_ + run * pitch_ + offset, piece);
    };
    const int thread = thread_index();
    if (runs_ == 1) {
#pragma unroll 4
      for (int at = lead_of(0) + thread * kVector; at + kVector <= length_;
           at += kThreads * kVector) {
        move_at(0, at, Vector{});
      }
    } else if (const u32 vectors = length_ / kVector; vectors > 0) {
      // (run, vector) counts up by kThreads without dividing again.
      const u32 run_step = kThreads / vectors, vector_step = kThreads % vectors;
      u32 vector = thread % vectors;
      for (int run = thread / vectors; run < runs_; run += run_step) {
        const int at = lead_of(run) + vector * kVector;
        if (at + kVector <= length_) move_at(run, at, Vector{});
        vector += vector_step;
        if (vector >= vectors) vector -= vectors, ++run;
      }
    }
    if (((shift_ | pitch_ | length_) & (kVector - 1)) == 0) return;
#pragma unroll 1
    for (int i = thread; i < runs_ * 2 * kVector; i += kThreads) {
      const int run = i / (2 * kVector), item = i % kVector, lead = lead_of(run);
      const bool at_front = i / kVector % 2 == 0;
      const int at = at_front ? item : length_ - (length_ - lead) % kVector + item;
      if (at < (at_front ? lead : length_)) move_at(run, at, Chunk<sizeof(T)>{});
    }
  }

  T* origin_;
  i64 start_, stride_;  // in global memory: the first run's offset, and from one run to the next
  int runs_, length_;
  int shift_, pitch_, slice_pitch_, step_pitch_;  // in shared memory
};

}  // namespace jax_scan
