// Finds where grouping a float scan's items could give another answer than a serial loop, beyond
// rounding. A total that covers only some items can overflow or underflow although no state does.
//
// Such a total is doubtful, and so is every fold that holds it. A sequence with a doubtful total is
// scanned again in order (device_scan.cuh). The tests here pass ordinary data, and pass a NaN,
// which spreads through any grouping as it does through a loop. _shared/doubt.py makes the same
// tests.
#pragma once

#include "core/numerics.cuh"

namespace jax_scan {

template <class Real>
struct Range;

template <>
struct Range<float> {
  // Below this, the 2^24 items that a group of tiles may hold have a finite sum.
  static constexpr float kHugeSum = 0x1p103f;
  // Gates that grow a state by at most kGrowth keep one below kHuge from overflowing.
  static constexpr float kGrowth = 0x1p24f, kHuge = 0x1p79f;
  // A product of gates below kFaint may have lost digits to underflow, and have grown since. That
  // matters only if it meets a state that it could leave above kNegligible.
  static constexpr float kFaint = 0x1p-102f, kNegligible = 0x1p-78f;
};

template <>
struct Range<double> {
  static constexpr double kHugeSum = 0x1p970;
  static constexpr double kGrowth = 0x1p53, kHuge = 0x1p917;
  static constexpr double kFaint = 0x1p-969, kNegligible = 0x1p-916;
};

// The absolute value, or for a complex number that of its larger part.
template <class T>
Real<T> magnitude(T x) {
  if constexpr (kIsComplex<T>) {
    return fmax(fabs(x.re), fabs(x.im));
  } else {
    return fabs(x);
  }
}

// Keeps the greatest magnitude among the finite numbers that it sees.
template <class T>
class FinitePeak {
 public:
  void see(T x) {
    if constexpr (kIsComplex<T>) {
      peak_ = greater(peak_, greater(rank(x.re), rank(x.im)));
    } else {
      peak_ = greater(peak_, rank(x));
    }
  }
  bool reaches(Real<T> limit) const { return peak_ >= rank(limit); }

 private:
  // The shift drops the sign. Adding one to the exponent wraps infinities and NaNs to the bottom.
  static u32 rank(float x) { return (bit_cast<u32>(x) << 1) + (1u << 24); }
  static u32 rank(double x) { return (u32(bit_cast<u64>(x) >> 32) << 1) + (1u << 21); }

  u32 peak_ = 0;
};

// Keeps the most that any stretch of the gates that it sees can grow a state.
template <class T>
class Growth {
 public:
  void see(T gate) {
    if constexpr (kIsComplex<T>) {
      ending_here_ = fmax(ending_here_, Real<T>(1)) * (gate.re * gate.re + gate.im * gate.im);
    } else {
      ending_here_ = fmax(ending_here_, T(1)) * fabs(gate);
    }
    most_ = fmax(most_, ending_here_);
  }
  bool is_steep() const {
    constexpr Real<T> kLimit = Range<Real<T>>::kGrowth;
    return most_ > (kIsComplex<T> ? kLimit * kLimit : kLimit);
  }

 private:
  Real<T> ending_here_ = 1, most_ = 1;  // squared, for complex gates
};

// Keeps the greatest operands of a series of folds, in each of which some gates multiply a value.
template <class T>
struct FoldPeaks {
  using Limits = Range<Real<T>>;
  Real<T> value = 0, gates = 0;

  void see_value(T x) { value = fmax(value, magnitude(x)); }
  void see_gates(T product) { gates = fmax(gates, magnitude(product)); }
  bool is_steep() const { return gates > Limits::kGrowth; }
  bool is_huge() const { return value > Limits::kHuge; }
  // Whether gates that underflowed may have erased a value that still counts in the last `result`.
  bool may_have_erased(T result) const {
    return value * Limits::kFaint > fmax(magnitude(result), Limits::kNegligible);
  }
};

// Whether `gates * state` dwarfs both the state and the `result` that it went into. An offset has
// then cancelled it, and left its rounding error for later gates to grow.
template <class T>
bool overshoots(T state, T gates, T result) {
  return magnitude(gates) * magnitude(state) > 256 * fmax(magnitude(state), magnitude(result));
}

// The audit of an operator whose folds cannot mislead; see operators.cuh.
struct NoAudit {
  template <class State>
  void see(const State&, const State&, const State&, bool) {}
  template <class State>
  bool doubts(const State&) const {
    return false;
  }
};

}  // namespace jax_scan
