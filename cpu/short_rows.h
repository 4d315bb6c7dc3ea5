// Sorts many short rows by one key, with a row in each lane of a vector.
//
// An item's place is the number of items that precede it, which takes no branch to count. If
// only a few places are kept, each item is instead inserted among the best so far.
#pragma once

#include "sort_keys.h"

namespace jax_scan {

constexpr i64 kLongestShortRow = 64;

// Whether inserting takes fewer steps than the other ways. A position must fit a byte.
inline bool keeps_few(i64 n, i64 kept) { return n <= 256 && kept <= 16 && 4 * kept <= n; }

template <class Word>
class ShortRows {
 public:
  static constexpr int kRows = 64;

  // Takes up to kRows from row `first` on.
  ShortRows(const SortCall& call, i64 first, int rows)
      : call_(call),
        n_(call.keys[0].array.n),
        inner_(call.keys[0].array.inner),
        kept_(call.result().n),
        rows_(rows) {
    for (i64 r = 0, slice = first / inner_, column = first % inner_; r < kRows; ++r) {
      sources_[r] = slice * n_ * inner_ + column, targets_[r] = slice * kept_ * inner_ + column;
      if (r + 1 < rows && ++column == inner_) column = 0, ++slice;  // spare lanes repeat the last
    }
  }

  void sort() {
    with_bits(call_.keys[0].array.item_bytes(), [&](auto bits) {
      if constexpr (sizeof(bits) <= sizeof(Word)) {
        using Bits = decltype(bits);
        vectorised([&] { keeps_few(n_, kept_) ? insert_all<Bits>() : read<Bits>(0, n_, ranks_); });
      }
    });
    if (!keeps_few(n_, kept_)) vectorised([&] { find_positions(); });
    for (const SortCall::Move& move : call_.moves) {
      with_item(move.from.item_bytes(), [&](auto item) {
        const auto* items = static_cast<const decltype(item)*>(move.from.data);
        put(move.to,
            [=, inner = inner_](i64 row, i64 position) { return items[row + position * inner]; });
      });
    }
    if (!call_.indices.data) return;
    with_bits(call_.indices.item_bytes(), [&](auto bits) {
      put(call_.indices, [](i64, i64 position) { return decltype(bits)(position); });
    });
  }

 private:
  template <class Bits>
  void read(i64 first, i64 n, Word (*ranks)[kRows]) const {
    const Order<Bits> order(call_.keys[0]);
    const Bits* keys = static_cast<const Bits*>(call_.keys[0].array.data) + first * inner_;
    const i64 inner = inner_;
    for (i64 i = 0; i < n; ++i, keys += inner) {
      for (int r = 0; r < kRows; ++r) ranks[i][r] = keys[sources_[r]];
    }
    for (i64 i = 0; i < n; ++i) {
      for (Word& rank : ranks[i]) rank = order.rank(Bits(rank));
    }
  }

  // From the first kept item that a new one precedes, each moves down a place, so ties keep order.
  template <class Bits>
  void insert_all() {
    constexpr i64 kSteps = 16;
    const i64 kept = kept_;
    Word steps[kSteps][kRows], best[kSteps][kRows], places[kSteps][kRows];
    for (i64 i = 0; i < n_; ++i) {
      if (i % kSteps == 0) read<Bits>(i, std::min(kSteps, n_ - i), steps);
      Word rank[kRows], position[kRows], moves[kRows] = {}, enters = i < kept;
      std::copy_n(steps[i % kSteps], kRows, rank);
      for (int r = 0; i >= kept && r < kRows; ++r) enters |= rank[r] < best[kept - 1][r];
      if (!enters) continue;
      std::fill_n(position, kRows, Word(i));
      for (i64 j = 0; j < std::min(i, kept); ++j) {
        for (int r = 0; r < kRows; ++r) {
          moves[r] |= -Word(rank[r] < best[j][r]);
          const Word ranks = (rank[r] ^ best[j][r]) & moves[r];
          const Word positions = (position[r] ^ places[j][r]) & moves[r];
          rank[r] ^= ranks, best[j][r] ^= ranks, position[r] ^= positions,
              places[j][r] ^= positions;
        }
      }
      if (i < kept) std::copy_n(rank, kRows, best[i]), std::copy_n(position, kRows, places[i]);
    }
    for (i64 j = 0; j < kept; ++j) std::copy_n(places[j], kRows, positions_[j]);
  }

  // Each item starts at its own position, and each pair that is out of order trades one place.
  void find_positions() {
    const i64 n = n_;
    Word descents = 0, places[kLongestShortRow][kRows];
    for (i64 i = 0; i < n; ++i) {
      for (int r = 0; r < kRows; ++r) places[i][r] = Word(i), positions_[i][r] = u8(i);
      for (int r = 0; i > 0 && r < kRows; ++r) descents += ranks_[i][r] < ranks_[i - 1][r];
    }
    if (!descents) return;
    for (i64 i = 1; i < n; ++i) {
      Word passed[kRows] = {};
      for (i64 j = 0; j < i; ++j) {
        for (int r = 0; r < kRows; ++r) {
          const Word is_passed = ranks_[i][r] < ranks_[j][r];
          passed[r] += is_passed, places[j][r] += is_passed;
        }
      }
      for (int r = 0; r < kRows; ++r) places[i][r] -= passed[r];
    }
    for (i64 i = 0; i < n; ++i) {
      for (int r = 0; r < kRows; ++r) positions_[places[i][r]][r] = u8(i);
    }
  }

  // Writes value_of(where the row starts in an operand, the item's position) at each kept place.
  template <class ValueOf>
  void put(const Array& result, ValueOf value_of) const {
    auto* out = static_cast<decltype(value_of(0, 0))*>(result.data);
    const int rows = rows_;
    for (i64 place = 0; place < kept_; ++place, out += inner_) {
      const u8* positions = positions_[call_.flipped ? n_ - 1 - place : place];
      for (int r = 0; r < rows; ++r) out[targets_[r]] = value_of(sources_[r], positions[r]);
    }
  }

  const SortCall& call_;
  const i64 n_, inner_, kept_;
  const int rows_;
  i64 sources_[kRows], targets_[kRows];  // where each row starts, in an operand and in a result
  Word ranks_[kLongestShortRow][kRows];
  u8 positions_[kLongestShortRow][kRows];  // of the item that belongs at each place
};

}  // namespace jax_scan
