// The scan operators. Each has a `State`, which a load makes of each step, and joins two
// with `combine(earlier, later)`. None needs an identity.
//
// An operator with kIsChecked also says when a total is doubtful (doubt.cuh). Its `Screen` sees the
// items of one thread. Its `Audit` sees a series of folds, as (earlier, later, result, is_state),
// and judges the last result. `is_state` says that the earlier operand reaches back to the start of
// its segment, and so may be as large as it likes.
#pragma once

#include "core/doubt.cuh"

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
  using Audit = NoAudit;
  // False if `combine` has multiplies and adds that the compiler may fuse as it likes.
  static constexpr bool kRoundsAlike = true;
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
};

template <class T>
struct Mul : ScalarOperator<T> {
  static constexpr bool kIsChecked = kIsInexact<T>;
  static T combine(T a, T b) { return Wrapping<T>(a) * Wrapping<T>(b); }

  struct Screen : Growth<T> {
    bool doubts() const { return this->is_steep(); }
  };
  struct FloatAudit : FoldPeaks<T> {
    void see(T earlier, T, T product, bool is_state) {
      this->see_value(earlier);
      if (!is_state) this->see_gates(product);
    }
    bool doubts(T product) const { return this->is_steep() | this->may_have_erased(product); }
  };
  using Audit = Either<kIsChecked, FloatAudit, NoAudit>;
};

// A NaN wins, and +0 is greater than -0. Complex numbers order by real part, then imaginary.
template <class T, bool kGreatest>
struct Extreme : ScalarOperator<T> {
  static T combine(T a, T b) {
    if constexpr (kSame<T, float>) {
      return extreme<kGreatest>(a, b);
    } else {
      if constexpr (kIsFloat<T>) {
        const u64 x = bit_cast<u64>(a), y = bit_cast<u64>(b);
        if (a == b) return bit_cast<T>(kGreatest ? x & y : x | y);
      }
      if (a != a) return a;
      return b != b || (kGreatest ? a < b : b < a) ? b : a;
    }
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

// Composes the maps h -> gate * h + offset, which solves a linear recurrence. With kKeepsZero, as
// for derivatives, a zero stays zero whatever gate it meets, and a zero gate stops even an
// infinity.
template <class T, bool kKeepsZero = false>
struct Affine {
  struct State {
    T offset, gate;
  };
  using Result = T;
  using Part = Real<T>;
  static constexpr bool kIsFloatSum = false, kIsCheap = true, kRoundsAlike = true;
  static constexpr bool kIsChecked = kIsInexact<T>;
  static T result(State state) { return state.offset; }
  static State resume(T result) { return {result, {}}; }
  static State combine(State a, State b) {
    const T offset = multiply_add(b.gate, a.offset, b.offset);
    const bool is_cut = (a.offset == T{}) | ((b.gate == T{}) & (a.offset == a.offset));
    return {kKeepsZero && is_cut ? b.offset : offset, Mul<T>::combine(b.gate, a.gate)};
  }

  struct Screen {
    FoldPeaks<T> offsets;
    Growth<T> gates;

    void see(State item) { offsets.see_value(item.offset), gates.see(item.gate); }
    bool doubts() const { return offsets.is_huge() | gates.is_steep(); }
  };
  struct FloatAudit {
    FoldPeaks<T> peaks;
    bool has_overshot = false;

    void see(State earlier, State later, State both, bool is_state) {
      peaks.see_value(earlier.offset);
      if (is_state) {
        has_overshot |= overshoots(earlier.offset, later.gate, both.offset);
      } else {
        peaks.see_gates(both.gate);
      }
    }
    bool doubts(State last) const {
      return has_overshot | peaks.is_steep() | peaks.is_huge() | peaks.may_have_erased(last.offset);
    }
  };
  using Audit = Either<kIsChecked, FloatAudit, NoAudit>;
};

template <class T>
using Adjoint = Affine<T, true>;

}  // namespace jax_scan
