// Tells each tile of a radix pass where its items of a digit go, by decoupled look-back. As in
// look_back.cuh, a tile waits only for blocks of a lower index.
#pragma once

#include "sort/digit_sort.cuh"

namespace jax_scan {

// One digit's slot in one tile, kRadix after that of the tile before. It is zero until it holds the
// tile's own count (open), or where the next tile's items start (closed).
template <class Count, int kWindow>
class DigitChain {
  static constexpr Count kClosed = Count(1) << (8 * sizeof(Count) - 1), kOpen = kClosed >> 1;

 public:
  DigitChain(Count* slot, u32 earlier_tiles) : slot_(slot), earlier_tiles_(earlier_tiles) {}

  // A row's first tile never opens its slot, so no look-back passes it.
  void open(Count count) const { store_relaxed(slot_, kOpen | count); }
  void close(Count end) const { store_relaxed(slot_, kClosed | end); }

  // Sums the earlier tiles' slots back to the nearest closed one, reading kWindow at a time.
  Count look_back() const {
    Count sum = 0;
    for (u32 next = 1;;) {
      const Count* nearest = slot_ - i64(next) * kRadix;
      Count seen[kWindow];
#pragma unroll
      for (u32 i = 0; i < kWindow; ++i) {
        seen[i] = next + i <= earlier_tiles_ ? load_relaxed(nearest - int(i) * kRadix) : 0;
      }
      bool going = true, closed = false;
#pragma unroll
      for (const Count word : seen) {
        going &= word != 0 && !closed;
        if (going) sum += word & (kOpen - 1), closed = word & kClosed, ++next;
      }
      if (closed) return sum;
      if (!going) back_off();
    }
  }

 private:
  Count* slot_;
  u32 earlier_tiles_;
};

}  // namespace jax_scan
