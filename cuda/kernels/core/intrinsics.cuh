// Everything that only a GPU can do. The other headers are plain C++ on top of this one, which the
// tests' emulator replaces by defining the include guard first. NVRTC compiles with
// -default-device, so no function needs a __device__ annotation.
#ifndef JAX_SCAN_INTRINSICS_CUH
#define JAX_SCAN_INTRINSICS_CUH

#define JAX_SCAN_KERNEL(name, Arguments, threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Arguments arguments)
#define JAX_SCAN_CLUSTER_KERNEL(name, Arguments, threads, blocks, cluster)                      \
  extern "C" __global__ void __launch_bounds__(threads, blocks) __cluster_dims__(cluster, 1, 1) \
      name(const Arguments arguments)

#define JAX_SCAN_NOINLINE __noinline__
#define JAX_SCAN_RARELY(condition) __builtin_expect(condition, false)

namespace jax_scan {

inline int thread_index() {
  const int index = threadIdx.x;
  __builtin_assume(index >= 0 && index < 1024);  // so that dividing it takes one shift
  return index;
}
inline int block_size() { return blockDim.x; }
inline unsigned block_index() { return blockIdx.x; }

inline void* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// All 32 threads must reach each warp-wide call.
inline void sync_block() { __syncthreads(); }
inline bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
inline void sync_warp() { __syncwarp(); }
// Whole warps, of so many threads together, meet at one of the barriers 1 to 15.
inline void sync_warps(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
inline unsigned shuffle_word(unsigned word, int warp_lane) {
  return __shfl_sync(~0u, word, warp_lane);
}
// A team is `members` adjacent threads, a power of two of them.
inline unsigned shuffle_in_team(unsigned word, int member, int members) {
  return __shfl_sync(~0u, word, member, members);
}
inline unsigned shuffle_across(unsigned word, int bits) { return __shfl_xor_sync(~0u, word, bits); }
inline unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }
// Its time grows with the number of different words.
inline unsigned warp_lanes_with(unsigned word) { return __match_any_sync(~0u, word); }
inline unsigned sum_in_warp(unsigned word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, word);
#else
  for (int gap = 1; gap < 32; gap *= 2) word += __shfl_xor_sync(~0u, word, gap);
  return word;
#endif
}
inline unsigned least_in_warp(unsigned word) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, word);
#else
  for (int gap = 1; gap < 32; gap *= 2) word = min(word, __shfl_xor_sync(~0u, word, gap));
  return word;
#endif
}
// Each thread increments a counter in shared memory, and gets its old value.
inline unsigned take_turn(unsigned* counter) { return atomicAdd(counter, 1u); }

// The cluster's barrier, from sm_90. Only sync_cluster() orders memory.
inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  wait_for_cluster();
}
// Returns the same place in the shared memory of another block of the cluster.
template <class T>
T* in_block(unsigned rank, T* shared) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
// A thread that acquires a released flag sees what its writer wrote before, within the cluster.
inline void store_release(unsigned* flag, unsigned word) {
  asm volatile("st.release.cluster.u32 [%0], %1;" ::"l"(flag), "r"(word) : "memory");
}
inline unsigned load_acquire(const unsigned* flag) {
  unsigned word;
  asm volatile("ld.acquire.cluster.u32 %0, [%1];" : "=r"(word) : "l"(flag) : "memory");
  return word;
}

inline unsigned byte_of(unsigned word, int byte) { return __byte_perm(word, 0, 0x4440 + byte); }
// Replaces that byte of `word` by the lowest of `other`.
inline unsigned with_byte(unsigned word, int byte, unsigned other) {
  return __byte_perm(word, other, 0x3210 + ((4 - byte) << 4 * byte));
}
inline int count_ones(unsigned word) { return __popc(word); }
inline int bit_width(unsigned word) { return 32 - __clz(word); }

// Whole-word accesses that other blocks see, in no order relative to other addresses.
inline unsigned long long load_relaxed(const unsigned long long* address) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}
inline void store_relaxed(unsigned long long* address, unsigned long long word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}
inline unsigned load_relaxed(const unsigned* address) {
  unsigned word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}
inline void store_relaxed(unsigned* address, unsigned word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}
template <class Word>
Word atomic_add(Word* address, Word addend) {
  return atomicAdd(address, addend);
}
inline void atomic_or(unsigned* address, unsigned bits) { atomicOr(address, bits); }
template <bool kGreatest, class Integer>
void atomic_extreme(Integer* address, Integer value) {
  kGreatest ? atomicMax(address, value) : atomicMin(address, value);
}
// Says whether the word was zero, and so has been replaced.
inline bool replace_zero(unsigned* address, unsigned word) { return !atomicCAS(address, 0u, word); }
// Adds to 16 aligned bytes. Like atomic_add on a float, it takes a subnormal number for zero.
inline void atomic_add_four(float* global, const float (&addends)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(addends[0]),
               "f"(addends[1]), "f"(addends[2]), "f"(addends[3]));
#else
  for (int i = 0; i < 4; ++i) atomicAdd(global + i, addends[i]);
#endif
}

// One of these is called between polls for another block's work. Where few threads poll, a pause
// would only delay them.
inline void keep_polling() {}
inline void back_off() { __nanosleep(32); }

// Starts a copy from global to shared memory. It has landed once this thread has called
// wait_for_copies(), and other threads may read it after a barrier that follows.
template <class T>
void copy_async(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned target = __cvta_generic_to_shared(shared);
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(global));
  } else if constexpr (sizeof(T) >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(global),
                 "n"(sizeof(T)));
  } else {
    *shared = *global;
  }
#else
  *shared = *global;
#endif
}

inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Closes a batch of this thread's copies, which may be empty.
inline void end_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Waits for all batches but the last kLater.
template <int kLater>
void wait_for_batches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
#endif
}

// These return their argument. The compiler then neither computes that again at each use, nor moves
// what depends on it out of a loop.
inline int pin(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
T* pin_global(T* global) {
  size_t address = __cvta_generic_to_global(global);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}
template <class T>
T* pin_shared(T* shared) {
  unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Hints to bring memory into L2. A range's address and size are multiples of 16.
inline void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}
inline void prefetch_range(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// These move 16 aligned bytes that L2 should evict first.
inline void load_streaming(const void* global, unsigned* words) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
}
inline void store_streaming(void* global, const unsigned (&words)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Divides as XLA does on a GPU, within two roundings. Unlike the exact one it has no branch.
inline float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within a rounding, as XLA's is on a GPU, and with no branch.
inline float square_root(float a) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

// Within a rounding, if `a` and the result are both normal numbers.
inline float reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// The compiler never fuses a product with a sum if either is one of these.
inline float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
inline double rounded_sum(double a, double b) { return __dadd_rn(a, b); }
inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

inline double inverse_erf(double a) { return erfinv(a); }

// A NaN wins, and +0 is greater than -0.
template <bool kGreatest>
float extreme(float a, float b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kGreatest) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  } else {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  }
  return a;
#else
  return a != a || b != b ? a + b : kGreatest ? fmaxf(a, b) : fminf(a, b);
#endif
}

// Narrowing rounds to nearest, ties to even.
inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
inline unsigned short float_to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

}  // namespace jax_scan

#endif  // JAX_SCAN_INTRINSICS_CUH
