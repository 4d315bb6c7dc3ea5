// What a mergesort moves: the keys' digits, above their position in the row. No two records of a
// row are equal, so any correct sort of them is stable.
#pragma once

#include "sort/sort_keys.cuh"

namespace jax_scan {

// The position takes all the bytes that the digits leave.
template <class Keys, int kWords>
class Record {
  static constexpr int kPositionBytes = 4 * kWords - Keys::kDigits;
  static_assert(kPositionBytes > 0);

 public:
  using Position = Either<(kPositionBytes > 4), u64, u32>;

  // key_of(key, index) gives the value of each key.
  template <class KeyOf>
  static Record of(KeyOf key_of, Position position) {
    Record record;
#pragma unroll
    for (int i = 0; i < kWords; ++i) record.words_[i] = i < 2 ? u64(position) >> 32 * i : 0;
    Keys::for_each([&](auto key, int index, int lowest) {
      const auto value = key_of(key, index);
      constexpr int kStep = lesser(key.kPartBytes, 4);
#pragma unroll
      for (int digit = 0; digit < key.kBytes; digit += kStep) {
        const int byte = kPositionBytes + lowest + digit;
        const u64 bits = u64(key.digits(value, digit)) << 8 * (byte % 4);
        record.words_[byte / 4] |= bits;
        if (byte % 4 + kStep > 4) record.words_[byte / 4 + 1] |= bits >> 32;
      }
    });
    return record;
  }

  // Padding sorts last, so no real record follows it.
  static Record padding() {
    Record record;
#pragma unroll
    for (u32& word : record.words_) word = ~0u;
    return record;
  }

  Position position() const {
    constexpr u64 kMask = ~0ull >> 8 * greater(8 - kPositionBytes, 0);
    if constexpr (kPositionBytes > 4) {
      return pair(0) & kMask;
    } else {
      return words_[0] & kMask;
    }
  }

  // Returns the digits of a record that has one real key.
  auto order() const {
    using Order = Unsigned<Keys::kDigits>;
    if constexpr (sizeof(Order) == 8) {
      return pair(kWords - 2);
    } else {
      return Order(words_[kWords - 1] >> (32 - 8 * sizeof(Order)));
    }
  }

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

  alignas(kWords % 2 == 0 ? 8 : 4) u32 words_[kWords];  // the least significant first
};

}  // namespace jax_scan
