// A bitonic network on vectors, for a few hundred words.
//
// Word i is lane i / count of vector i % count, so all but the six widest steps compare whole
// vectors. Each merge first compares a run with the mirror image of the next, and then halves.
#pragma once

#include "array.h"

namespace jax_scan {

constexpr int kLanes = 8;
using Words = u32 __attribute__((vector_size(4 * kLanes)));

inline void put_in_order(Words& low, Words& high) {
  const Words a = low, b = high;
  low = a < b ? a : b;
  high = a < b ? b : a;
}

// Lane l of `a` meets lane l ^ kMask of `b`, which may be `a`. The lower lane gets the lesser word.
template <int kMask>
void put_lanes_in_order(Words& a, Words& b) {
  const auto swap_lanes = [](Words& v) {
    v = Words{v[kMask],     v[1 ^ kMask], v[2 ^ kMask], v[3 ^ kMask],
              v[4 ^ kMask], v[5 ^ kMask], v[6 ^ kMask], v[7 ^ kMask]};
  };
  constexpr Words kLane{0, 1, 2, 3, 4, 5, 6, 7};
  Words low = a, high = b;
  swap_lanes(high);
  put_in_order(low, high);
  b = (kLane ^ kMask) < kLane ? low : high;
  swap_lanes(b);
  a = (kLane ^ kMask) < kLane ? high : low;
}

// `count` is a power of two, at least 2.
inline void network_sort(Words* vectors, int count) {
  const auto halve_from = [=](int widest) {
    for (int gap = widest; gap > 0; gap /= 2) {
      for (int v = 0; v < count; v = (v + gap + 1) & ~gap)
        put_in_order(vectors[v], vectors[v + gap]);
    }
  };
  for (int run = 1; run < count; run *= 2) {
    for (int v = 0; v < count; v = (v + run + 1) & ~run)
      put_in_order(vectors[v], vectors[v ^ (2 * run - 1)]);
    halve_from(run / 2);
  }
  const auto merge_lanes = [&](auto lanes) {
    for (int v = 0; v < count / 2; ++v)
      put_lanes_in_order<2 * lanes - 1>(vectors[v], vectors[count - 1 - v]);
    for (Words* v = vectors; v < vectors + count; ++v) {
      if constexpr (lanes > 2) put_lanes_in_order<2>(*v, *v);
      if constexpr (lanes > 1) put_lanes_in_order<1>(*v, *v);
    }
    halve_from(count / 2);
  };
  merge_lanes(std::integral_constant<int, 1>{});
  merge_lanes(std::integral_constant<int, 2>{});
  merge_lanes(std::integral_constant<int, 4>{});
}

}  // namespace jax_scan
