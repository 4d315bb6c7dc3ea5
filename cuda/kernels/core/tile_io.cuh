// Moves a box of an [outer, n, inner] array between global and shared memory, whatever the box's
// alignment. The array must start on a 16-byte boundary. scan/tile.py mirrors the sizes here.
#pragma once

#include "core/common.cuh"

namespace jax_scan {

struct Shape {
  i64 outer, n, inner;
};

// A slice is one index of the outer axis. A box of several slices spans all n steps.
struct Box {
  i64 slice, step, column;
  int slices, steps, columns;

  i64 start(const Shape& shape) const { return (slice * shape.n + step) * shape.inner + column; }
};

// Where a box's items lie in shared memory.
template <class T>
struct Placement {
  T* origin;
  int slice_pitch, step_pitch;
};

// A stretch of items that is staged at an address congruent to its global one modulo kPiece items,
// so that all but its two ends move as whole pieces.
template <int kPiece>
struct Stretch {
  int lead, length;  // `lead` items precede the first whole piece

  Stretch(int shift, int items) : lead(lesser(-shift & (kPiece - 1), items)), length(items) {}

  // Numbers the items at the ends from 0 to 2 * kPiece, and gives -1 for a number without one.
  int end_item(int number) const {
    const int at = number < kPiece ? number : length - (length - lead) % kPiece + number - kPiece;
    return at < (number < kPiece ? lead : length) ? at : -1;
  }
};

// A box that spans the inner axis, and so is contiguous in global memory. It holds at most kSlices
// of kSliceItems. kSpaced says that a warp reads several slices at once.
//
// It is staged at an address congruent to its global one modulo a cache line, and warps move whole
// lines, which takes the fewest requests.
template <class T, int kThreads, int kSlices, int kSliceItems, bool kSpaced>
class Slab {
  static constexpr int kVector = 16 / sizeof(T), kLine = kLineBytes / sizeof(T);
  static constexpr int kGap = kSpaced && kSlices > 1 && kSliceItems >= 2 * kVector ? kVector : 0;

 public:
  struct alignas(kLineBytes) Storage {
    T items[kSlices * (kSliceItems + kGap) + kLine];
  };

  Slab(Storage& storage, const Shape& shape, const Box& box)
      : start_(box.start(shape)),
        origin_(storage.items + (start_ & (kLine - 1))),
        slices_(box.slices),
        columns_(shape.inner),
        slice_items_(box.steps * columns_) {}

  Placement<T> placement() const { return {origin_, slice_items_ + gap(), columns_}; }

  // Calls move(global, shared, piece) for each piece, on consecutive threads.
  template <class Pointer, class Move>
  void for_each_piece(Pointer array, Move move) const {
    const int thread = thread_index();
    const Pointer global = array + start_;
    if (gap()) {  // each slice is whole vectors, which a power of two of threads shares
      const int log_team =
          lesser(bit_width(slice_items_ / kVector - 1), floor_log2(kThreads & -kThreads));
#pragma unroll 1
      for (int slice = thread >> log_team; slice < slices_; slice += kThreads >> log_team) {
        const int end = (slice + 1) * slice_items_, member = thread & ((1 << log_team) - 1);
#pragma unroll 1
        for (int at = end - slice_items_ + member * kVector; at < end; at += kVector << log_team) {
          move(global + at, origin_ + at + slice * kGap, Chunk<16>{});
        }
      }
      return;
    }

    // Once the loop is unrolled, a thread's pieces differ only in the instructions' constant
    // offsets.
    constexpr int kStride = kThreads * kVector;
    const Stretch<kVector> stretch = whole_stretch();
    const int first = thread * kVector - int(start_ & (kLine - 1));
#pragma unroll
    for (int step = 0; step < kSlices * kSliceItems + kLine - kVector; step += kStride) {
      if ((step > 0 || first >= 0) && step + kVector <= stretch.length - first) {
        move(global + first + step, origin_ + first + step, Chunk<16>{});
      }
    }
    if (kVector > 1 && thread < 2 * kVector) {
      const int at = stretch.end_item(thread);
      if (at >= 0) move(global + at, origin_ + at, Chunk<sizeof(T)>{});
    }
  }

  // At least the last thread calls it.
  void prefetch_into_l2(const T* array) const {
    const Stretch<kVector> stretch = whole_stretch();
    const int vectors = (stretch.length - stretch.lead) / kVector;
    if (thread_index() == kThreads - 1 && vectors > 0) {
      prefetch_range(array + start_ + stretch.lead, 16 * vectors);
    }
  }

 private:
  // Slices an even number of vectors apart would start in the same few banks.
  int gap() const { return slice_items_ % (2 * kVector) == 0 ? kGap : 0; }
  Stretch<kVector> whole_stretch() const { return {int(start_), slices_ * slice_items_}; }

  i64 start_;
  T* origin_;
  int slices_, columns_, slice_items_;
};

// A box of at most kRows steps in all, by kColumns, whose rows lie apart in global memory.
//
// L2 serves a limited number of requests, each one warp's access to one line. Rows that start
// anywhere in a line are therefore kRagged: a warp moves each, a word per thread and a line at a
// time, which takes more instructions than vectors do, but no extra requests for the ends. If
// rows are kRegular, each is whole vectors and starts on one, so its place is a constant. So is
// the pitch of ragged rows if kStride is not 0: it is then their stride, modulo a word's items.
template <class T, int kThreads, int kRows, int kColumns, bool kRagged, bool kRegular,
          int kStride = 0>
class Panel {
  static constexpr int kPiece = greater<int>((kRagged ? 4 : 16) / sizeof(T), 1);
  static constexpr int kLine = kLineBytes / sizeof(T), kBoundary = kRagged ? kLine : kPiece;
  static constexpr int kPieces = (kColumns + kPiece - 1) / kPiece;
  static constexpr int kTeam =  // the threads that share a row
      kRagged ? kWarp : lesser(1 << floor_log2(2 * kPieces - 1), kThreads & -kThreads);
  static constexpr int kRowStep = kThreads / kTeam, kMostShift = kRegular ? 0 : kPiece - 1;
  static_assert(!kRegular || (!kRagged && kColumns % kPiece == 0));

 public:
  struct alignas(16) Storage {
    T items[kRows * (kColumns + kMostShift) + kPiece];
  };

  Panel(Storage& storage, const Shape& shape, const Box& box)
      : start_(box.start(shape)),
        stride_(shape.inner),
        origin_(storage.items + (start_ & kMostShift)),
        steps_(box.steps),
        rows_(box.slices * box.steps),
        columns_(box.columns) {}

  Placement<T> placement() const { return {origin_, steps_ * pitch(), pitch()}; }

  // Calls move(global, shared, piece) for each piece.
  template <class Pointer, class Move>
  void for_each_piece(Pointer array, Move move) const {
    if constexpr (kRegular) {
      for_each_vector(array, move);
    } else {
      for_each_inner_piece(array, move);
      if ((start_ | stride_ | columns_) & kMostShift) for_each_end_item(array, move);
    }
  }

  // Every thread calls it.
  void prefetch_into_l2(const T* array) const {
    constexpr int kLines = (kColumns + kLine - 1) / kLine;
#pragma unroll 1
    for (int line = thread_index(); line < rows_ * kLines; line += kThreads) {
      const int at = line % kLines * kLine;
      if (at < columns_) prefetch_line(array + start_ + line / kLines * stride_ + at);
    }
  }

 private:
  int pitch() const {
    return kColumns + int(((kStride ? kStride : stride_) - kColumns) & kMostShift);
  }

  template <class Pointer, class Move>
  void for_each_vector(Pointer array, Move move) const {
    const int thread = thread_index(), first_row = thread / kTeam, own = thread % kTeam * kPiece;
    Pointer global = array + start_ + first_row * stride_ + own;
    T* const shared = origin_ + first_row * kColumns + own;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowStep) {
#pragma unroll
      for (int step = 0; step < kColumns; step += kTeam * kPiece) {
        if (row < rows_ - first_row && step < columns_ - own) {
          move(global + step, shared + row * kColumns + step, Chunk<16>{});
        }
      }
      global += kRowStep * stride_;
    }
  }

  template <class Pointer, class Move>
  void for_each_inner_piece(Pointer array, Move move) const {
    const int thread = thread_index(), first_row = thread / kTeam, own = thread % kTeam * kPiece;
    const int room = columns_ - kPiece + 1;  // a whole piece starts below this
    // Ragged rows that lie kPeriod apart start at the same place in a line. A warp takes those
    // together, as working out a row's pieces takes longer than moving them.
    constexpr int kPeriod = kRagged ? (2 * kRowStep + kLine - 1) / kLine * kLine : kRows;
#pragma unroll 1
    for (int row = first_row; row < lesser(rows_, kPeriod); row += kRowStep) {
      const i64 start = start_ + row * stride_;
      const int first = kRagged ? own - int(u32(start) % kLine) : own + int(-u32(start) % kPiece);
      // With the addresses pinned, a thread's pieces of a row differ only in the instructions'
      // constant offsets.
      Pointer from = pin_global(array + start + first);
      T* to = pin_shared(origin_ + row * pitch() + first);
#pragma unroll 2
      for (int later = 0; later < (kRagged ? rows_ - row : 1); later += kPeriod) {
#pragma unroll
        for (int step = 0; step < kColumns + kBoundary - kPiece; step += kTeam * kPiece) {
          if ((!kRagged || step > 0 || first >= 0) && first < room - step) {
            move(from + step, to + step, Chunk<kPiece * sizeof(T)>{});
          }
        }
        from = pin_global(from + kPeriod * stride_);
        to = pin_shared(to + kPeriod * pitch());
      }
    }
  }

  template <class Pointer, class Move>
  void for_each_end_item(Pointer array, Move move) const {
    // Items too small to copy asynchronously are read in batches, so that the reads overlap.
    constexpr int kBatch = sizeof(T) < 4 ? 4 : 1;
#pragma unroll 1
    for (int first = thread_index(); first < rows_ * 2 * kPiece; first += kBatch * kThreads) {
      Pointer globals[kBatch];
      T* staged[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int i = first + k * kThreads, row = i / (2 * kPiece);
        const i64 offset = start_ + row * stride_;
        const int at =
            row < rows_ ? Stretch<kPiece>(offset, columns_).end_item(i % (2 * kPiece)) : -1;
        globals[k] = array + offset + at;
        staged[k] = at < 0 ? nullptr : origin_ + row * pitch() + at;
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (staged[k]) move(globals[k], staged[k], Chunk<sizeof(T)>{});
      }
    }
  }

  i64 start_, stride_;
  T* origin_;
  int steps_, rows_, columns_;
};

// Asynchronous: see copy_async.
template <class Stage, class T>
void load_stage(const Stage& stage, const T* array) {
  stage.for_each_piece(array, [](const T* global, T* shared, auto piece) {
    using Piece = decltype(piece);
    copy_async(reinterpret_cast<Piece*>(shared), reinterpret_cast<const Piece*>(global));
  });
}

// kStreaming is for arrays that could not stay in L2, and would only push prefetched tiles out.
template <bool kStreaming, class Stage, class T>
void store_stage(const Stage& stage, T* array) {
  stage.for_each_piece(array, [](T* global, const T* shared, auto piece) {
    using Piece = decltype(piece);
    piece = *reinterpret_cast<const Piece*>(shared);
    if constexpr (kStreaming && sizeof(Piece) == 16) {
      store_streaming(global, piece.units);
    } else {
      *reinterpret_cast<Piece*>(global) = piece;
    }
  });
}

}  // namespace jax_scan
