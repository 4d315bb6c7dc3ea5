// The CPU's version of cuda/kernels/core/intrinsics.cuh, included ahead of a kernel's source.
#define JAX_SCAN_INTRINSICS_CUH

#include <math.h>
#include <string.h>

#include "scheduler.h"

// By reference, so that the emulator can call a kernel without knowing its struct.
#define JAX_SCAN_KERNEL(name, Arguments, threads, blocks) \
  extern "C" __attribute__((visibility("default"))) void name(const Arguments& arguments)
#define JAX_SCAN_CLUSTER_KERNEL(name, Arguments, threads, blocks, cluster)                   \
  extern "C" __attribute__((visibility("default"))) const unsigned name##_cluster = cluster; \
  JAX_SCAN_KERNEL(name, Arguments, threads, blocks)

#define JAX_SCAN_NOINLINE
#define JAX_SCAN_RARELY(condition) (condition)

namespace jax_scan {

using emulator::arrive_in_cluster;
using emulator::block_index;
using emulator::block_size;
using emulator::end_batch;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::sync_block_any;
using emulator::sync_warps;
using emulator::thread_index;
using emulator::wait_for_cluster;
using emulator::wait_for_copies;

inline void sync_warp() { emulator::exchange(0, 0); }
inline unsigned shuffle_word(unsigned word, int warp_lane) {
  return emulator::exchange(1, word)[warp_lane & 31];
}
inline unsigned shuffle_in_team(unsigned word, int member, int members) {
  return shuffle_word(word, thread_index() / members * members + member);
}
inline unsigned shuffle_across(unsigned word, int bits) {
  return shuffle_word(word, thread_index() ^ bits);
}
inline unsigned ballot(bool vote) {
  const unsigned* votes = emulator::exchange(2, vote);
  unsigned mask = 0;
  for (int warp_lane = 0; warp_lane < 32; ++warp_lane) mask |= votes[warp_lane] << warp_lane;
  return mask;
}

inline unsigned warp_lanes_with(unsigned word) {
  const unsigned* all = emulator::exchange(5, word);
  unsigned mask = 0;
  for (int warp_lane = 0; warp_lane < 32; ++warp_lane)
    mask |= unsigned(all[warp_lane] == word) << warp_lane;
  return mask;
}

inline unsigned sum_in_warp(unsigned word) {
  const unsigned* all = emulator::exchange(6, word);
  unsigned sum = 0;
  for (int warp_lane = 0; warp_lane < 32; ++warp_lane) sum += all[warp_lane];
  return sum;
}

inline unsigned least_in_warp(unsigned word) {
  const unsigned* all = emulator::exchange(4, word);
  for (int warp_lane = 0; warp_lane < 32; ++warp_lane)
    word = all[warp_lane] < word ? all[warp_lane] : word;
  return word;
}

// Turns go in the order of the threads, as on a GPU. In every third block they go backwards, which
// CUDA allows.
inline unsigned take_turn(unsigned* counter) {
  const unsigned own = reinterpret_cast<size_t>(counter), old = *counter;
  const unsigned* all = emulator::exchange(3, own);
  unsigned turn = 0;
  for (int warp_lane = 0, self = thread_index() % 32; warp_lane < 32; ++warp_lane) {
    turn += all[warp_lane] == own && (block_index() % 3 == 2 ? warp_lane > self : warp_lane < self);
  }
  ++*counter;
  sync_warp();
  return old + turn;
}

inline void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }
template <class T>
T* in_block(unsigned rank, T* shared) {
  return static_cast<T*>(emulator::in_block(rank, shared));
}

inline void store_release(unsigned* flag, unsigned word) { *flag = word; }
inline unsigned load_acquire(const unsigned* flag) { return *flag; }

inline unsigned byte_of(unsigned word, int byte) { return word >> 8 * byte & 255; }
inline unsigned with_byte(unsigned word, int byte, unsigned other) {
  return word & ~(255u << 8 * byte) | (other & 255) << 8 * byte;
}
inline int count_ones(unsigned word) { return __builtin_popcount(word); }
inline int bit_width(unsigned word) { return word ? 32 - __builtin_clz(word) : 0; }

// Yielding lets a reader see a value that is only partly published.
template <class Word>
Word load_relaxed(const Word* address) {
  return *address;
}
template <class Word>
void store_relaxed(Word* address, Word word) {
  emulator::yield(false);
  *address = word;
}
template <class Word>
Word atomic_add(Word* address, Word addend) {
  return (*address += addend) - addend;
}
inline void atomic_add(float* address, float addend) {
  const auto flushed = [](float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; };
  *address = flushed(flushed(*address) + flushed(addend));
}
inline void atomic_add_four(float* global, const float (&addends)[4]) {
  if (reinterpret_cast<size_t>(global) % 16) __builtin_trap();
  for (int i = 0; i < 4; ++i) atomic_add(global + i, addends[i]);
}
inline void atomic_or(unsigned* address, unsigned bits) { *address |= bits; }
template <bool kGreatest, class Integer>
void atomic_extreme(Integer* address, Integer value) {
  if ((*address < value) == kGreatest) *address = value;
}
inline bool replace_zero(unsigned* address, unsigned word) {
  return !*address && (*address = word, true);
}
inline void keep_polling() { emulator::yield(true); }
inline void back_off() { emulator::yield(true); }

template <class T>
void copy_async(T* shared, const T* global) {
  emulator::copy_async(shared, global, sizeof(T));
}

template <int kLater>
void wait_for_batches() {
  emulator::wait_for_batches(kLater);
}

inline int pin(int value) { return value; }
template <class T>
T* pin_global(T* global) {
  return global;
}
template <class T>
T* pin_shared(T* shared) {
  return shared;
}

inline void prefetch_line(const void*) {}
inline void prefetch_range(const void* global, int bytes) {
  if ((reinterpret_cast<size_t>(global) | bytes) % 16) __builtin_trap();
}
inline void load_streaming(const void* global, unsigned* words) {
  if (reinterpret_cast<size_t>(global) % 16) __builtin_trap();
  memcpy(words, global, 16);
}
inline void store_streaming(void* global, const unsigned (&words)[4]) {
  if (reinterpret_cast<size_t>(global) % 16) __builtin_trap();
  memcpy(global, words, 16);
}

inline float divide(float a, float b) { return a / b; }
inline float square_root(float a) { return sqrtf(a); }
inline float reciprocal(float a) { return 1 / a; }
template <class T>
T rounded_sum(T a, T b) {
  return a + b;
}
template <class T>
T rounded_product(T a, T b) {
  return a * b;
}

// C's library lacks it, so this bisects.
inline double inverse_erf(double a) {
  if (!(fabs(a) < 1)) return fabs(a) == 1 ? a * INFINITY : NAN;
  double low = 0, high = 6 * fabs(a);
  for (int i = 0; i < 64; ++i) {
    const double middle = (low + high) / 2;
    (fabs(a) < 0.5 ? erf(middle) < fabs(a) : erfc(middle) > 1 - fabs(a)) ? low = middle
                                                                         : high = middle;
  }
  return copysign(high, a);
}

template <bool kGreatest>
float extreme(float a, float b) {
  if (a == b) return bool(signbit(a)) == kGreatest ? b : a;
  return a != a || b != b ? a + b : (a < b) == kGreatest ? b : a;
}

inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                          : exponent == 0 ? ldexpf(fraction, -24)
                                          : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

inline unsigned short float_to_half(float value) {
  const int sign = signbit(value) ? 0x8000 : 0;
  if (value != value) return 0x7fff;
  if (fabsf(value) >= 65520.f) return sign | 0x7c00;
  const int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
  return sign | (((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(value), 10 - exponent))));
}

inline unsigned short float_to_bfloat16(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace jax_scan
