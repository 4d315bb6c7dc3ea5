// The scan operators. Each has a `State`, builds one from an element and its gate, and joins two
// with `combine(earlier, later)`. None needs an identity.
//
// An operator with kIsChecked also says when a total is doubtful (doubt.cuh). Its `Screen` judges
// the items of one thread. Its `misleads` judges one fold, of which `is_state` says that the
// earlier operand reaches back to the start of its segment.
#pragma once

#include "doubt.cuh"

namespace jax_scan {

template <class T>
struct ScalarOperator {
  using State = T;
  using Result = T;
  using Part = Real<T>;  // of a result, if it is inexact
  // Selects the order of operations that keeps sums monotone and accurate.
  static constexpr bool kIsFloatSum = false;
  static constexpr bool kIsCheap = true;  // enough to unroll every fold
  static constexpr bool kIsChecked = false;
  // False if `combine` has multiplies and adds that the compiler may fuse as it likes.
  static constexpr bool kRoundsAlike = true;
  static State state(T x, T /*gate*/) { return x; }
  static T result(State state) { return state; }
  static State resume(T result) { return result; }  // the state that a later tile continues from
};

// Signed overflow is undefined in C++, but wraps in XLA.
template <class T>
using Wrapping = Either<kSame<T, i32>, u32, Either<kSame<T, i64>, u64, T>>;

template <class T>
struct Add : ScalarOperator<T> {
  static constexpr bool kIsFloatSum = kIsInexact<T>, kIsChecked = kIsInexact<T>;
  static T combine(T a, T b) { return Wrapping<T>(a) + Wrapping<T>(b); }

  struct Screen : FinitePeak<T> {
    bool doubts() const { return this->reaches(Range<Real<T>>::kHugeSum); }
  };
  static bool misleads(T, T, bool /*is_state*/) { return false; }
};

template <class T>
struct Mul : ScalarOperator<T> {
  static constexpr bool kIsChecked = kIsInexact<T>;
  static T combine(T a, T b) { return Wrapping<T>(a) * Wrapping<T>(b); }

  struct Screen : Growth<T> {
    bool doubts() const { return this->is_steep(); }
  };
  static bool misleads(T a, T b, bool is_state) {
    const T product = combine(a, b);
    return (!is_state & is_steep(product)) | may_be_erased(a, product);
  }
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

// log(1 + exp(x)), for x <= 0.
inline double log1p_exp(double x) { return log1p(exp(x)); }

// The library's log1pf would make the scan compute-bound. This is a minimax fit of
// (log1p(e) - e) / e^2 on [0, 1], which is off by less than a rounding.
inline float log1p_exp(float x) {
  const float e = exp2f(x * 1.44269504f);
  constexpr float kFit[] = {0.00536481664f, -0.0300657637f, 0.0792044923f, -0.137537986f,
                            0.191536531f,   -0.248571634f,  0.33321324f,   -0.499996483f};
  float sum = kFit[0];
#pragma unroll
  for (int i = 1; i < int(sizeof(kFit) / sizeof(float)); ++i) sum = sum * e + kFit[i];
  return e + e * (e * sum);
}

template <class T>
struct LogAddExp : ScalarOperator<T> {
  static constexpr bool kRoundsAlike = false;
  static T combine(T a, T b) {
    // The gap is NaN for equal infinities, where the sum is the answer, and for a NaN, likewise.
    const T gap = fabs(a - b);
    return gap != gap ? a + b : greater(a, b) + log1p_exp(-gap);
  }
};

template <class T>
struct LogAddExp<Complex<T>> : ScalarOperator<Complex<T>> {
  static constexpr bool kRoundsAlike = false;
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

// a * b + c, with the roundings spelled out.
template <class T>
T multiply_add(T a, T b, T c) {
  if constexpr (kIsComplex<T>) {
    return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
  } else if constexpr (kIsFloat<T>) {
    return fma(a, b, c);
  } else {
    return Add<T>::combine(Mul<T>::combine(a, b), c);
  }
}

// Composes the maps h -> gate * h + offset, which solves a linear recurrence. With kKeepsZero, a
// zero stays zero whatever gate it meets, as a cotangent of zero must.
template <class T, bool kKeepsZero = false>
struct Affine {
  struct State {
    T offset, gate;
  };
  using Result = T;
  using Part = Real<T>;
  static constexpr bool kIsFloatSum = false, kIsCheap = true, kRoundsAlike = true;
  static constexpr bool kIsChecked = kIsInexact<T>;
  static State state(T x, T gate) { return {x, gate}; }
  static T result(State state) { return state.offset; }
  static State resume(T result) { return {result, {}}; }
  static State combine(State a, State b) {
    const T gate = kKeepsZero && a.offset == T{} ? T{} : b.gate;
    return {multiply_add(gate, a.offset, b.offset), Mul<T>::combine(b.gate, a.gate)};
  }

  struct Screen {
    FinitePeak<T> offsets;
    Growth<T> gates;

    void see(State item) { offsets.see(item.offset), gates.see(item.gate); }
    bool doubts() const { return offsets.reaches(Range<Real<T>>::kHugeOffset) | gates.is_steep(); }
  };
  static bool misleads(State a, State b, bool is_state) {
    const State both = combine(a, b);
    return (!is_state & is_steep(both.gate)) | may_be_erased(a.offset, both.offset) |
           overshoots(a.offset, b.gate, both.offset);
  }
};

template <class T>
using Adjoint = Affine<T, true>;

}  // namespace jax_scan
