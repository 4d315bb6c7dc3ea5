// What the sort moves: a key, recoded to order as an unsigned integer, above its position in the
// row. No two records of a row are equal, so any correct sort of them is stable.
#pragma once

#include "numerics.cuh"

namespace jax_scan {

// Zeros tie. NaNs tie, above everything else.
template <class Bits>
Bits float_order(Bits bits, Bits infinity) {
  constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
  const Bits magnitude = bits & ~kSign;
  if (magnitude > infinity) return ~Bits(0);
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

// An unsigned integer of 32 or 64 bits that orders as a real key does.
template <class T>
auto key_order(T key) {
  using Bits = Either<sizeof(T) == 8, u64, u32>;
  if constexpr (kSame<T, Half>) {
    return Bits(float_order<u16>(key.bits, 0x7c00));
  } else if constexpr (kSame<T, BFloat16>) {
    return Bits(float_order<u16>(key.bits, 0x7f80));
  } else if constexpr (kIsFloat<T>) {
    return float_order(bit_cast<Bits>(key), Bits(sizeof(T) == 8 ? 0x7ffull << 52 : 0xffull << 23));
  } else if constexpr (T(-1) < T(0)) {
    return Bits(key) ^ Bits(1) << (8 * sizeof(Bits) - 1);
  } else {
    return Bits(key);
  }
}

// `Position` is u32 or u64, and its greatest value is no position.
template <class Key, class Position>
class Record {
  static constexpr int kPositionWords = sizeof(Position) / 4;
  static constexpr int kWords = kPositionWords + (sizeof(Key) + 3) / 4;

 public:
  static Record of(Key key, Position position, bool descending) {
    Record record;
    record.put(0, position);
    const auto put_key = [&](int word, auto order) {
      record.put(word, descending ? ~order : order);
    };
    if constexpr (kIsComplex<Key>) {
      put_key(kPositionWords, key_order(key.im));
      put_key(kPositionWords + sizeof(key.im) / 4, key_order(key.re));
    } else {
      put_key(kPositionWords, key_order(key));
    }
    return record;
  }

  // Follows every real record.
  static Record padding() {
    Record record;
#pragma unroll
    for (u32& word : record.words_) word = ~0u;
    return record;
  }

  Position position() const { return kPositionWords == 1 ? words_[0] : pair(0); }

  bool operator<(const Record& other) const {
    bool less = kWords % 2 == 1 && words_[0] < other.words_[0];
#pragma unroll
    for (int word = kWords % 2; word < kWords; word += 2) {
      less = pair(word) < other.pair(word) || (less && pair(word) == other.pair(word));
    }
    return less;
  }

 private:
  u64 pair(int word) const { return u64(words_[word + 1]) << 32 | words_[word]; }

  template <class Bits>
  void put(int word, Bits bits) {
    words_[word] = u32(bits);
    if constexpr (sizeof(Bits) == 8) words_[word + 1] = bits >> 32;
  }

  alignas(kWords % 2 == 0 ? 8 : 4) u32 words_[kWords];  // the least significant first
};

}  // namespace jax_scan
