// Finds where grouping a float scan's items could give another answer than a serial loop, beyond
// rounding. A total that covers only some items can overflow or underflow although no state does.
//
// Such a total is doubtful, and so is every fold that holds it. A sequence with a doubtful total is
// scanned again in order (device_scan.cuh). The tests here pass ordinary data, and pass a NaN,
// which spreads through any grouping as it does through a loop. xla_scan.py makes the same tests.
#pragma once

#include "numerics.cuh"

namespace jax_scan {

template <class Real>
struct Range;

template <>
struct Range<float> {
  // Below this, the 2^24 items that a group of tiles may hold have a finite sum.
  static constexpr float kHugeSum = 0x1p103f;
  // Within this growth, items below kHugeOffset keep a thread's offset finite.
  static constexpr float kGrowth = 0x1p32f, kHugeOffset = 0x1p87f;
  // A product of gates below kFaint may have lost digits to underflow, and have grown since. That
  // matters only if it meets a state that it could leave above kNegligible.
  static constexpr float kFaint = 0x1p-94f, kNegligible = 0x1p-70f;
};

template <>
struct Range<double> {
  static constexpr double kHugeSum = 0x1p970;
  static constexpr double kGrowth = 0x1p256, kHugeOffset = 0x1p750;
  static constexpr double kFaint = 0x1p-766, kNegligible = 0x1p-713;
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

// Bounds how much any stretch of the gates that it sees can grow a state.
template <class T>
class Growth {
 public:
  void see(T gate) {
    if constexpr (kIsComplex<T>) {
      bound_ *= fmax(gate.re * gate.re + gate.im * gate.im, Real<T>(1));
    } else {
      bound_ *= fmax(fabs(gate), T(1));
    }
  }
  bool is_steep() const {
    constexpr Real<T> kMost = Range<Real<T>>::kGrowth;
    return bound_ > (kIsComplex<T> ? kMost * kMost : kMost);
  }

 private:
  Real<T> bound_ = 1;  // squared, for complex gates
};

template <class T>
bool is_steep(T gates) {
  return magnitude(gates) > Range<Real<T>>::kGrowth;
}

// Whether a product of gates that underflowed may have erased a state that still counts in
// `result`.
template <class T>
bool may_be_erased(T state, T result) {
  using Limits = Range<Real<T>>;
  return magnitude(state) * Limits::kFaint > fmax(magnitude(result), Limits::kNegligible);
}

// Whether `gates * state` is near overflow, or dwarfs both the state and the `result` that it went
// into. An offset has then cancelled it, and left its rounding error for later gates to grow.
template <class T>
bool overshoots(T state, T gates, T result) {
  const Real<T> usual = 256 * fmax(magnitude(state), magnitude(result));
  return magnitude(gates) * magnitude(state) > fmin(usual, Range<Real<T>>::kHugeSum);
}

}  // namespace jax_scan
