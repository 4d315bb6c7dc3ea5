// The order of a sort's keys. Together they read as one unsigned integer, whose bytes are its
// digits. The order is derived where it is needed, so the keys themselves keep their bits.
#pragma once

#include "core/numerics.cuh"

namespace jax_scan {

template <class T>
constexpr Unsigned<sizeof(T)> kInfinityBits = sizeof(T) == 8 ? 0x7ffull << 52 : 0xffull << 23;

// Zeros tie. NaNs tie, above everything else.
template <class Bits>
Bits float_order(Bits bits, Bits infinity) {
  constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
  const Bits magnitude = bits & ~kSign;
  if (magnitude > infinity) return ~Bits(0);
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

// Returns an unsigned integer of the key's size that orders as a real key does.
template <class T, class Bits = Unsigned<sizeof(T)>>
Bits key_order(T key) {
  if constexpr (kSame<T, Half>) {
    return float_order<u16>(key.bits, 0x7c00);
  } else if constexpr (kSame<T, BFloat16>) {
    return float_order<u16>(key.bits, 0x7f80);
  } else if constexpr (kIsFloat<T>) {
    return float_order(bit_cast<Bits>(key), kInfinityBits<T>);
  } else if constexpr (T(-1) < T(0)) {
    return Bits(key) ^ Bits(1) << (8 * sizeof(Bits) - 1);
  } else {
    return key;
  }
}

// Of two keys that tie but differ in their bits, at least one is such a twin: -0 or a NaN.
template <class T, class Bits = Unsigned<sizeof(T)>>
bool is_twin(T key) {
  if constexpr (kIsFloat<T> || kSame<T, Half> || kSame<T, BFloat16>) {
    return bit_cast<Bits>(key) == Bits(1) << (8 * sizeof(T) - 1) || key_order(key) == Bits(~0ull);
  } else {
    return false;
  }
}

// Turns the bits of a T into a rank, which is least for the greatest value, and a rank back into
// bits. The order is IEEE's total one: zeros differ, and a NaN lies beyond its sign's infinity.
template <class T, class Bits = Unsigned<sizeof(T)>>
Bits swap_rank(Bits bits) {
  constexpr Bits kMagnitude = Bits(~Bits(0)) >> 1;
  if constexpr (kIsFloat<Wide<T>>) {
    return bits > kMagnitude ? bits : bits ^ kMagnitude;
  } else {
    return T(-1) < T(0) ? bits ^ kMagnitude : ~bits;
  }
}

// A key in that order.
template <class T>
struct TotallyOrdered {
  Unsigned<sizeof(T)> bits;
};
template <class T>
Unsigned<sizeof(T)> key_order(TotallyOrdered<T> key) {
  return ~swap_rank<T>(key.bits);
}

template <class T, bool kDescending>
struct Key {
  using Type = T;
  static constexpr int kBytes = sizeof(T);
  static constexpr int kPartBytes = kIsComplex<T> ? kBytes / 2 : kBytes;

  // Returns up to four digits from `digit` up, all from one part if the key is complex.
  static u32 digits(T key, int digit) {
    Unsigned<kPartBytes> order;
    if constexpr (kIsComplex<T>) {
      order = key_order(digit < kPartBytes ? key.im : key.re);
    } else {
      order = key_order(key);
    }
    if constexpr (kDescending) order = ~order;
    return order >> (8 * (digit & (kPartBytes - 1)));
  }
};

// The first key is the most significant.
template <class Leading, class... Each>
struct KeyList {
  using First = Leading;
  static constexpr int kCount = 1 + sizeof...(Each), kDigits = (First::kBytes + ... + Each::kBytes);

  // Calls visit(key, its index, the number of its lowest digit) for each.
  template <class Visit>
  static void for_each(Visit visit) {
    int index = 0, lowest = kDigits;
    visit(First{}, index++, lowest -= First::kBytes);
    (visit(Each{}, index++, lowest -= Each::kBytes), ...);
  }

  // Calls visit(key, its index, the digit's number within it) for the key that has `digit`.
  template <class Visit>
  static void with_digit(int digit, Visit visit) {
    for_each([&](auto key, int index, int lowest) {
      if (kCount == 1 || u32(digit - lowest) < key.kBytes) visit(key, index, digit - lowest);
    });
  }
};

// Arrays that move as uninterpreted elements of these sizes.
template <int... kSizes>
struct SizeList {
  static constexpr int kCount = sizeof...(kSizes);

  // Counts the words of the first `count` elements, each of which starts on one.
  static constexpr int words_before(int count) {
    int words = 0;
    ((words += count-- > 0 ? (kSizes + 3) / 4 : 0), ...);
    return words;
  }

  // Calls visit(an element, its index) for each.
  template <class Visit>
  static void for_each([[maybe_unused]] Visit visit) {
    [[maybe_unused]] int index = 0;
    (visit(Chunk<kSizes>{}, index++), ...);
  }
};

}  // namespace jax_scan
