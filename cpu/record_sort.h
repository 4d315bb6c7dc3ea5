// Sorts records by rank, stably, on one thread.
//
// It sorts by as many of the ranks' leading bits as tell most records apart, and then does the same
// within each of the few runs that are still out of order.
#pragma once

#include <algorithm>
#include <utility>

#include "machine.h"
#include "network_sort.h"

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

// The bits of a rank that one round sorts by.
template <class Word>
struct Leading {
  Word low;
  int ignored;

  Leading(const Range<Word>& range, int bits)
      : low(range.low), ignored(std::max(range.bits() - bits, 0)) {}
  Word operator()(const Record<Word>& record) const { return (record.rank - low) >> ignored; }
};

constexpr int kMostNetworkBits = 9;

// A record's number goes below its leading bits, which makes the network stable.
template <class Word>
void sort_by_network(const Record<Word>* records, Record<Word>* sorted, int count,
                     Leading<Word> leading, int number_bits) {
  Words vectors[(1 << kMostNetworkBits) / kLanes];
  u32* words = reinterpret_cast<u32*>(vectors);
  for (int i = 0; i < count; ++i) words[i] = u32(leading(records[i])) << number_bits | i;
  std::fill(words + count, words + (1 << number_bits), ~0u);
  const int length = (1 << number_bits) / kLanes;
  network_sort(vectors, length);
  for (int lane = 0; lane * length < count; ++lane) {
    for (int v = 0; v < std::min(length, count - lane * length); ++v) {
      *sorted++ = records[words[v * kLanes + lane] & ((1 << number_bits) - 1)];
    }
  }
}

constexpr int kMostPasses = 3, kMostDigitBits = 11;

// From the lowest digit up. Each pass swaps the two arrays.
template <class Word>
void sort_by_digits(Record<Word>* from, Record<Word>* to, i64 count, Leading<Word> leading,
                    int passes, int digit_bits) {
  const Word mask = (Word(1) << digit_bits) - 1;
  Word slots[kMostPasses][1 << kMostDigitBits];
  for (int pass = 0; pass < passes; ++pass) std::fill_n(slots[pass], mask + 1, 0);
  for (i64 i = 0; i < count; ++i) {
    const Word digits = leading(from[i]);
    ++slots[0][digits & mask];
    if (passes > 1) ++slots[1][digits >> digit_bits & mask];
    if (passes > 2) ++slots[2][digits >> 2 * digit_bits];
  }
  for (int pass = 0; pass < passes; ++pass, leading.ignored += digit_bits, std::swap(from, to)) {
    Word *next = slots[pass], sum = 0;
    for (Word digit = 0; digit <= mask; ++digit) sum += std::exchange(next[digit], sum);
    for (i64 i = 0; i < count; ++i) {
      const Record<Word> record = from[i];
      to[next[leading(record) & mask]++] = record;
    }
  }
}

// It tests a block at a time, which vectorises, and still stops early on most rows.
template <class Word>
bool is_in_order(const Record<Word>* records, i64 count) {
  for (i64 first = 1, end; first < count; first = end) {
    Word descents = 0;
    end = std::min(4 * first + 13, count);
    for (i64 i = first; i < end; ++i) descents += records[i].rank < records[i - 1].rank;
    if (descents) return false;
  }
  return true;
}

// Returns where the sorted records are: in `records`, or in `spare`, which has as much room.
template <class Word>
__attribute__((noinline)) Record<Word>* sort_records(Record<Word>* records, Record<Word>* spare,
                                                     i64 count) {
  if (count <= 4) {
    for (i64 i = 1; i < count; ++i) {
      for (i64 j = i; j > 0 && records[j].rank < records[j - 1].rank; --j)
        std::swap(records[j], records[j - 1]);
    }
    return records;
  }
  Range<Word> range;
  Leading<Word> leading(range, 64);
  vectorised([&] {
    if (is_in_order(records, count)) return;
    range.include(records, count);
    const int number_bits = std::max(bit_width(count - 1), 4);
    if (number_bits <= kMostNetworkBits) {
      leading = {range, 32 - number_bits};
      sort_by_network(records, spare, count, leading, number_bits);
      return std::swap(records, spare);
    }
    // Floats use few of the values of their sign and exponent, hence the 12.
    const int widest = std::min(number_bits - 1, kMostDigitBits);
    const int bits = std::min({range.bits(), number_bits + 12, kMostPasses * widest});
    const int passes = ceil_div(bits, widest), digit_bits = ceil_div(bits, passes);
    leading = {range, passes * digit_bits};
    sort_by_digits(records, spare, count, leading, passes, digit_bits);
    if (passes % 2) std::swap(records, spare);
  });

  for (i64 i = 1; leading.ignored > 0 && i < count; ++i) {
    if (records[i - 1].rank <= records[i].rank) continue;
    i64 begin = i - 1, end = i + 1;
    while (begin > 0 && leading(records[begin - 1]) == leading(records[i])) --begin;
    while (end < count && leading(records[end]) == leading(records[i])) ++end;
    const Record<Word>* run = sort_records(records + begin, spare, end - begin);
    if (run == spare) std::copy_n(run, end - begin, records + begin);
    i = end - 1;
  }
  return records;
}

}  // namespace jax_scan
