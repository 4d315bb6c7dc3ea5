// Shuffles of any scalar within a team, the adjacent threads that share one lane of a loop.
#pragma once

#include "core/arithmetic.cuh"

namespace jax_scan {

template <class T, class Move>
T by_words(T value, Move move) {
  Fields<kWordsOf<T>> pieces;
  set_field(pieces.words, value);
#pragma unroll
  for (u32& word : pieces.words) word = move(word);
  return field<T>(pieces, 0);
}

template <int kMembers, class T>
T from_member(T value, int member) {
  return by_words(value, [=](u32 word) { return shuffle_in_team(word, member, kMembers); });
}

// Returns the value of the thread whose index differs from this one's in those bits.
template <class T>
T exchange(T value, int bits) {
  return by_words(value, [=](u32 word) { return shuffle_across(word, bits); });
}

}  // namespace jax_scan
