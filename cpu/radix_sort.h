// Sorts records by rank, stably, on one thread.
#pragma once

#include <algorithm>
#include <utility>

#include "array.h"

namespace jax_scan {

// Word holds both a rank and a position in a row.
template <class Word>
struct Record {
  Word rank, position;
};

inline int bit_width(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

// The least and the greatest of some ranks.
template <class Word>
struct Range {
  Word low = ~Word(0), high = 0;

  void include(const Record<Word>* records, i64 count) {
    Word least = low, greatest = high;
    for (i64 i = 0; i < count; ++i) {
      least = std::min(least, records[i].rank);
      greatest = std::max(greatest, records[i].rank);
    }
    low = least, high = greatest;
  }
  int bits() const { return bit_width(high - low); }
};

// Each record's place is the number that precede it. That has no branch to mispredict.
template <class Word>
void sort_few(const Record<Word>* records, Record<Word>* sorted, int count) {
  for (int i = 0; i < count; ++i) {
    const Word own = records[i].rank;
    int place = 0;
    for (int j = 0; j < i; ++j) place += records[j].rank <= own;
    for (int j = i + 1; j < count; ++j) place += records[j].rank < own;
    sorted[place] = records[i];
  }
}

// Returns where the sorted records are: in `records`, or in `spare`, which has as much room.
//
// It takes up to three passes, from the lowest digit up, over as many of the ranks' leading bits as
// tell most records apart. The few runs that still tie are then sorted in turn.
template <class Word>
Record<Word>* radix_sort(Record<Word>* records, Record<Word>* spare, i64 count) {
  constexpr int kFew = 24, kPasses = 3, kMostDigitBits = 11;
  constexpr int kSlackBits = 12;  // floats use few of the values of their sign and exponent
  if (count <= kFew) return sort_few(records, spare, count), spare;
  Range<Word> range;
  range.include(records, count);
  if (range.bits() == 0) return records;

  const int widest = std::min(bit_width(count) - 1, kMostDigitBits);
  const int wanted = std::min({range.bits(), bit_width(count) + kSlackBits, kPasses * widest});
  const int passes = ceil_div(wanted, widest), digit_bits = ceil_div(wanted, passes);
  const int ignored = std::max(range.bits() - passes * digit_bits, 0);
  const Word low = range.low, mask = (Word(1) << digit_bits) - 1;
  const auto leading = [=](const Record<Word>& record) { return (record.rank - low) >> ignored; };

  // Not on the stack, where the recursion would pile them up.
  static thread_local Word slots_of_thread[kPasses][1 << kMostDigitBits];
  auto* slots = slots_of_thread;
  for (int pass = 0; pass < passes; ++pass) std::fill_n(slots[pass], mask + 1, 0);
  for (i64 i = 0; i < count; ++i) {
    const Word digits = leading(records[i]);
    ++slots[0][digits & mask];
    if (passes > 1) ++slots[1][digits >> digit_bits & mask];
    if (passes > 2) ++slots[2][digits >> 2 * digit_bits];
  }
  for (int pass = 0; pass < passes; ++pass, std::swap(records, spare)) {
    Word *next = slots[pass], sum = 0;
    for (Word digit = 0; digit <= mask; ++digit) sum += std::exchange(next[digit], sum);
    const int shift = ignored + pass * digit_bits;
    for (i64 i = 0; i < count; ++i) {
      const Record<Word> record = records[i];
      spare[next[(record.rank - low) >> shift & mask]++] = record;
    }
  }

  for (i64 i = 1; ignored > 0 && i < count; ++i) {
    if (records[i - 1].rank <= records[i].rank) continue;
    i64 begin = i - 1, end = i + 1;
    while (begin > 0 && leading(records[begin - 1]) == leading(records[i])) --begin;
    while (end < count && leading(records[end]) == leading(records[i])) ++end;
    const Record<Word>* run = radix_sort(records + begin, spare, end - begin);
    if (run == spare) std::copy_n(run, end - begin, records + begin);
    i = end - 1;
  }
  return records;
}

}  // namespace jax_scan
