// The scan operators. Each has a `State`, builds one from an element of each of its `kInputs`
// arrays, and joins two with `combine(earlier, later)`. None needs an identity.
#pragma once

#include "numerics.cuh"

namespace jax_scan {

template <class T>
struct ScalarOperator {
  using State = T;
  static constexpr int kInputs = 1;
  // Selects the order of operations that keeps sums monotone and accurate.
  static constexpr bool kIsFloatSum = false;
  static State state(const T* inputs) { return inputs[0]; }
  static T result(State state) { return state; }
};

// Signed overflow is undefined in C++, but wraps in XLA.
template <class T>
using Wrapping = Either<kSame<T, i32>, u32, Either<kSame<T, i64>, u64, T>>;

template <class T>
struct Add : ScalarOperator<T> {
  static constexpr bool kIsFloatSum = kIsInexact<T>;
  static T combine(T a, T b) { return Wrapping<T>(a) + Wrapping<T>(b); }
};

template <class T>
struct Mul : ScalarOperator<T> {
  static T combine(T a, T b) { return Wrapping<T>(a) * Wrapping<T>(b); }
};

// A NaN wins, and +0 is greater than -0. Complex numbers order by real part, then imaginary.
template <class T, bool kGreatest>
struct Extreme : ScalarOperator<T> {
  static T combine(T a, T b) {
    if constexpr (kIsFloat<T>) {
      using Bits = Either<sizeof(T) == 4, u32, u64>;
      const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
      if (a == b) return bit_cast<T>(kGreatest ? x & y : x | y);
    }
    if (a != a) return a;
    return b != b || (kGreatest ? a < b : b < a) ? b : a;
  }
};
template <class T>
using Min = Extreme<T, false>;
template <class T>
using Max = Extreme<T, true>;

template <class T>
struct LogAddExp : ScalarOperator<T> {
  static T combine(T a, T b) {
    // The gap is NaN for equal infinities, where the sum is the answer, and for a NaN, likewise.
    const T gap = fabs(a - b);
    return gap != gap ? a + b : greater(a, b) + log1p(exp(-gap));
  }
};

template <class T>
struct LogAddExp<Complex<T>> : ScalarOperator<Complex<T>> {
  static Complex<T> combine(Complex<T> a, Complex<T> b) {
    const Complex<T> high = a < b ? b : a, gap = (a < b ? a : b) - high;
    if (a.re == b.re && gap.re != gap.re) return high;  // equal infinities
    // log(1 + z) for z = exp(gap), with the angle wrapped into [-pi, pi].
    const T scale = exp(gap.re), turn = T(6.283185307179586);
    const T x = scale == 0 ? 0 : scale * cos(gap.im), y = scale == 0 ? 0 : scale * sin(gap.im);
    const T length = x < T(-0.5) ? log(hypot(1 + x, y)) : log1p(x * (2 + x) + y * y) / 2;
    const T angle = high.im + atan2(y, 1 + x);
    return {high.re + length, angle - turn * rint(angle / turn)};
  }
};

template <class T>
struct And : ScalarOperator<T> {
  static T combine(T a, T b) { return a & b; }
};

template <class T>
struct Or : ScalarOperator<T> {
  static T combine(T a, T b) { return a | b; }
};

template <class T>
struct Xor : ScalarOperator<T> {
  static T combine(T a, T b) { return a ^ b; }
};

// Composes the maps h -> gate * h + offset, which solves a linear recurrence.
template <class T>
struct Affine {
  struct State {
    T offset, gate;
  };
  static constexpr int kInputs = 2;
  static constexpr bool kIsFloatSum = false;
  static State state(const T* inputs) { return {inputs[0], inputs[1]}; }
  static T result(State state) { return state.offset; }
  static State combine(State a, State b) { return {b.gate * a.offset + b.offset, b.gate * a.gate}; }
};

}  // namespace jax_scan
