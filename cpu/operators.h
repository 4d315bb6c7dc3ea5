// The scan operators, as in cuda/kernels/operators.cuh. Each folds an item, with its gate, into a
// running value. Integer sums and products run unsigned, so that they wrap.
#pragma once

#include <cmath>
#include <type_traits>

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
};

template <class T, class Accumulator = T>
struct Operator {
  using Item = T;
  using Value = Accumulator;
  static constexpr bool kIsFloatSum = false, kHasGate = false;
  static constexpr bool kIsExact = std::is_integral_v<T>;  // however a row is split
};

// Single precision sums in double, where a running sum neither stalls nor drifts.
template <class T>
using SumOf =
    std::conditional_t<std::is_same_v<T, float>, double,
                       std::conditional_t<std::is_same_v<T, Complex<float>>, Complex<double>, T>>;

template <class T>
struct Add : Operator<T, SumOf<T>> {
  static constexpr bool kIsFloatSum = !std::is_integral_v<T>;
  static SumOf<T> fold(SumOf<T> sum, SumOf<T> x, SumOf<T>) { return sum + x; }
};

template <class T>
struct Mul : Operator<T> {
  static T fold(T product, T x, T) { return product * x; }
};

template <class T>
struct Affine : Operator<T> {
  static constexpr bool kHasGate = true;
  static T fold(T state, T x, T gate) {
    // A product of gates can overflow while the state is still zero, and must leave it so.
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isinf(gate) && state == 0) gate = 0;
    }
    return gate * state + x;
  }
};

// A NaN wins, and +0 is greater than -0.
template <class T, bool kGreatest>
struct Extreme : Operator<T> {
  static constexpr bool kIsExact = true;
  static T fold(T a, T b, T) {
    if constexpr (std::is_floating_point_v<T>) {
      using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
      const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
      if (a == b) return bit_cast<T>(kGreatest ? x & y : x | y);
    }
    return a != a || (kGreatest ? b < a : a < b) ? a : b;
  }
};
template <class T>
using Min = Extreme<T, false>;
template <class T>
using Max = Extreme<T, true>;

// Like a sum, it would stall in single precision. What each step adds needs no more than that.
template <class T>
struct LogAddExp : Operator<T, double> {
  static double fold(double a, double b, double) {
    // The gap is NaN for equal infinities, where the sum is the answer, and for a NaN, likewise.
    const T gap = std::abs(a - b);
    return gap != gap ? a + b : (a < b ? b : a) + std::log1p(std::exp(-gap));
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
