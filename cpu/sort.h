// Stable sorts, and top-k, which is the start of one.
#pragma once

#include <vector>

#include "machine.h"

namespace jax_scan {

struct SortKey {
  Array array;
  bool descending;
  bool total;  // IEEE's total order; otherwise zeros tie, and NaNs tie and are greatest
};

// The results may be shorter than the rows, unless there are several keys or they are flipped.
struct SortCall {
  struct Move {
    Array from, to;
  };
  std::vector<SortKey> keys;  // the most significant first
  std::vector<Move> moves;
  Array indices;  // may be absent
  bool flipped;   // the results go backwards

  // The first result, whose shape the others share.
  const Array& result() const { return moves.empty() ? indices : moves[0].to; }
};

void sort(const SortCall& call, const Threads& threads);

}  // namespace jax_scan
