// Integer types and small helpers. NVRTC has no standard library.
#pragma once

#include "core/intrinsics.cuh"

namespace jax_scan {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kWarp = 32;
constexpr int kLineBytes = 128;  // of the caches

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choose<kFirst, A, B>::Type;

template <int kBytes>
using Unsigned = Either<kBytes == 1, u8, Either<kBytes == 2, u16, Either<kBytes == 4, u32, u64>>>;

// Carries a constant into a generic lambda.
template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
constexpr int floor_log2(int value) { return value <= 1 ? 0 : 1 + floor_log2(value / 2); }

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Uninterpreted data that moves in one instruction.
template <int kBytes>
struct alignas(kBytes) Chunk {
  using Unit = Either<kBytes == 1, u8, Either<kBytes == 2, u16, u32>>;
  Unit units[kBytes / sizeof(Unit)];
};

template <class T>
constexpr int kWordsOf = (sizeof(T) + 3) / 4;

template <class T>
struct WordsOf {
  static constexpr int kCount = sizeof(T) / 4;
  u32 words[kCount];
};

template <class T>
T shuffle(const T& value, int warp_lane) {
  auto pieces = bit_cast<WordsOf<T>>(value);
#pragma unroll
  for (u32& word : pieces.words) word = shuffle_word(word, warp_lane);
  return bit_cast<T>(pieces);
}

inline u64 least_in_warp(u64 value) {
  const u32 high = least_in_warp(u32(value >> 32));
  return u64(high) << 32 | least_in_warp(value >> 32 == high ? u32(value) : ~0u);
}

// The sum over this thread and the lower ones.
template <class Count>
Count sum_through_warp_lane(Count count) {
  const int warp_lane = thread_index() % kWarp;
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const Count lower = shuffle(count, warp_lane - gap);
    if (warp_lane >= gap) count += lower;
  }
  return count;
}

// The shuffle shows the compiler that a warp takes branches on this value together.
inline int warp_index() { return shuffle_word(thread_index() / kWarp, 0); }

// Numbers a thread's item k, where each warp holds a stretch of 32 * kItems and its threads take
// turns.
template <int kItems>
int warp_item(int k) {
  return thread_index() / kWarp * (kWarp * kItems) + k * kWarp + thread_index() % kWarp;
}

template <class Storage>
Storage& shared_storage() {
  return *static_cast<Storage*>(shared_memory());
}

}  // namespace jax_scan
