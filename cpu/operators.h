// The scan operators, as in cuda/kernels/core/operators.cuh. Each folds an item, with its gate,
// into a running value. Integer sums and products run unsigned, so that they wrap.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "array.h"

namespace jax_scan {

// Unlike std::complex, it multiplies without a call that looks for infinities.
template <class T>
struct Complex {
  T re, im;

  template <class Other>
  explicit operator Complex<Other>() const {
    return {Other(re), Other(im)};
  }
  Complex operator-() const { return {-re, -im}; }
  Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
  bool is_zero() const { return (re == 0) & (im == 0); }
  bool is_nan() const { return (re != re) | (im != im); }
};

template <class T>
bool is_finite(T x) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::isfinite(x);
  } else {
    return std::isfinite(x.re) && std::isfinite(x.im);
  }
}

// Whether two ways to one state differ by no more than their roundings might. Two NaNs agree, and
// so do numbers so small that they have lost most of their digits.
template <class T>
bool agree(T a, T b) {
  return a == b || (a != a && b != b) ||
         (std::isfinite(a - b) &&
          std::abs(a - b) * 256 <= std::abs(a) + std::numeric_limits<T>::min());
}
template <class T>
bool agree(Complex<T> a, Complex<T> b) {
  if (!is_finite(a) || !is_finite(b)) return is_finite(a) == is_finite(b);
  const T size = std::max(std::abs(a.re), std::abs(a.im)) + std::numeric_limits<T>::min();
  return std::max(std::abs(a.re - b.re), std::abs(a.im - b.im)) * 256 <= size;
}

template <class T, class Accumulator = T>
struct Operator {
  using Item = T;
  using Value = Accumulator;
  static constexpr bool kIsFloatSum = false, kHasGate = false;
  static constexpr bool kIsExact = std::is_integral_v<T>;  // however a row is split
  // Whether a fold of only some items can overflow or underflow where a serial loop does not.
  static constexpr bool kCanMislead = false;
};

// Single precision sums in double, where a running sum neither stalls nor drifts.
template <class T>
using SumOf =
    std::conditional_t<std::is_same_v<T, float>, double,
                       std::conditional_t<std::is_same_v<T, Complex<float>>, Complex<double>, T>>;

template <class T>
struct Add : Operator<T, SumOf<T>> {
  static constexpr bool kIsFloatSum = !std::is_integral_v<T>;
  static constexpr bool kCanMislead = kIsFloatSum && std::is_same_v<T, SumOf<T>>;
  static SumOf<T> fold(SumOf<T> sum, SumOf<T> x, SumOf<T>) { return sum + x; }
};

template <class T>
struct Mul : Operator<T> {
  static constexpr bool kCanMislead = !std::is_integral_v<T>;
  static T fold(T product, T x, T) { return product * x; }
};

// With kKeepsZero, as for derivatives, a zero stays zero whatever gate it meets, and a zero gate
// stops even an infinity.
template <class T, bool kKeepsZero = false>
struct Affine : Operator<T> {
  static constexpr bool kHasGate = true, kCanMislead = !std::is_integral_v<T>;
  static T fold(T state, T x, T gate) {
    if constexpr (kKeepsZero && std::is_arithmetic_v<T>) {
      const bool is_cut = (state == 0) | ((gate == 0) & (state == state));
      state = is_cut ? 0 : state, gate = is_cut ? 0 : gate;
    } else if constexpr (kKeepsZero) {
      if (state.is_zero() || (gate.is_zero() && !state.is_nan())) return x;
    }
    return gate * state + x;
  }
};

// A NaN wins, and +0 is greater than -0.
template <class T, bool kGreatest>
struct Extreme : Operator<T> {
  static constexpr bool kIsExact = true;
  static T fold(T a, T b, T) {
    const T chosen = ((a != a) | (kGreatest ? b < a : a < b)) ? a : b;
    if constexpr (std::is_floating_point_v<T>) {
      using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
      const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
      return a == b ? bit_cast<T>(kGreatest ? x & y : x | y) : chosen;
    }
    return chosen;
  }
};
template <class T>
using Min = Extreme<T, false>;
template <class T>
using Max = Extreme<T, true>;

// log(exp(high) * (1 + rest)). In this form no step waits for the last one's exp or log, and a long
// sum does not stall.
template <class T>
struct LogSum {
  T high = 0;
  double rest = 0;

  LogSum() = default;
  explicit LogSum(T x) : high(x) {}
  explicit operator T() const {
    if constexpr (sizeof(T) == 8) return high + std::log1p(rest);
    return high + (rest < 1e-8 ? rest : std::log(1 + rest));  // as exact, and much faster
  }
};

template <class T>
struct LogAddExp : Operator<T, LogSum<T>> {
  static LogSum<T> fold(LogSum<T> a, LogSum<T> b, LogSum<T>) {
    if (a.high < b.high || b.high != b.high) std::swap(a, b);
    // Equal infinities have no difference.
    a.rest += (a.high == b.high ? 1 : std::exp(double(b.high) - a.high)) * (1 + b.rest);
    return a;
  }
};

template <class T>
struct And : Operator<T> {
  static T fold(T a, T b, T) { return a & b; }
};

template <class T>
struct Or : Operator<T> {
  static T fold(T a, T b, T) { return a | b; }
};

template <class T>
struct Xor : Operator<T> {
  static T fold(T a, T b, T) { return a ^ b; }
};

}  // namespace jax_scan
