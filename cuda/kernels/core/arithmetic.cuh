// Scalar operations with XLA's semantics, for the functors that jax_scan/_operators/emit.py writes.
// Unlike C++'s own, each is defined for every input. 16-bit floats are held as floats.
#pragma once

#include "core/operators.cuh"

namespace jax_scan {

// What a value of type T is computed as.
template <class T>
using Held = Either<kSame<T, Half> || kSame<T, BFloat16>, float, T>;

template <class T>
Held<T> hold(T value) {
  return widen(value);
}

// A functor's operands are arrays of words. Each field starts on one.
template <int kCount>
struct Fields {
  u32 words[kCount];
  u32 operator[](int word) const { return words[word]; }
};

// Neither this nor set_field has a loop: NVRTC would have hundreds of them to take apart.
template <class T, class Operand>
T field(const Operand& operand, int word) {
  if constexpr (kIsComplex<T>) {
    using Part = decltype(T::re);
    return {field<Part>(operand, word), field<Part>(operand, word + kWordsOf<Part>)};
  } else if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(u64(operand[word + 1]) << 32 | operand[word]);
  } else {
    return bit_cast<T>(Unsigned<sizeof(T)>(operand[word]));
  }
}

template <class T>
void set_field(u32* words, T value) {
  if constexpr (kIsComplex<T>) {
    set_field(words, value.re);
    set_field(words + sizeof(T) / 8, value.im);
  } else {
    const auto bits = bit_cast<Unsigned<sizeof(T)>>(value);
    words[0] = bits;
    if constexpr (sizeof(T) == 8) words[1] = bits >> 32;
  }
}

// A scan's operator, made of a generated function. That may read `captured[i]`, the address of the
// lane's part of a captured array.
template <class Function, class State = typename Function::Result>
struct GeneratedOperator : ScalarOperator<State> {
  static constexpr bool kIsCheap = Function::kIsCheap, kRoundsAlike = false;

  template <class Operand>
  static State combine(const Operand& earlier, const Operand& later,
                       const void* const* captured = nullptr) {
    return Function::apply(earlier, later, captured);
  }
};

template <class T>
Held<T> load(const void* array, int index) {
  return hold(static_cast<const T*>(array)[index]);
}

namespace lax {

template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBits = 8 * sizeof(T);

template <class T>
T add(T a, T b) {
  return Add<Wide<T>>::combine(a, b);
}
template <class T>
T mul(T a, T b) {
  return Mul<Wide<T>>::combine(a, b);
}
template <class T>
T product(T a, T b) {
  return rounded_product(a, b);
}
template <class T>
T sum(T a, T b) {
  return rounded_sum(a, b);
}
template <class T>
T sub(T a, T b) {
  return Wrapping<Wide<T>>(a) - Wrapping<Wide<T>>(b);
}
template <class T>
T neg(T a) {
  return -Wrapping<Wide<T>>(a);
}
template <class T>
T min(T a, T b) {
  return Min<T>::combine(a, b);
}
template <class T>
T max(T a, T b) {
  return Max<T>::combine(a, b);
}

// An integer over zero is all ones, and leaves itself as the remainder.
template <class T>
T div(T a, T b) {
  if constexpr (kSame<T, float>) {
    return divide(a, b);
  } else if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? neg(a) : T(a / b);
  }
}
template <class T>
T rem(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
  }
}

template <class T>
T abs(T a) {
  if constexpr (kIsFloat<T>) {
    return fabs(a);
  } else {
    return a < T(1) ? neg(a) : a;
  }
}
// A zero or a NaN is its own sign.
template <class T>
T sign(T a) {
  return T(0) < a ? T(1) : a < T(0) ? T(-1) : a;
}

template <class T>
T and_(T a, T b) {
  return a & b;
}
template <class T>
T or_(T a, T b) {
  return a | b;
}
template <class T>
T xor_(T a, T b) {
  return a ^ b;
}
template <class T>
T not_(T a) {
  return ~a;
}
inline bool not_(bool a) { return !a; }

// A count reads as unsigned, and one past the width shifts every bit out.
template <class T, class Bits = Unsigned<sizeof(T)>>
T shift_left(T a, T count) {
  return Bits(count) < kBits<T> ? T(Wrapping<Wide<T>>(a) << count) : T(0);
}
template <class T, class Bits = Unsigned<sizeof(T)>>
T shift_right_logical(T a, T count) {
  return Bits(count) < kBits<T> ? T(Bits(a) >> count) : T(0);
}
template <class T, class Bits = Unsigned<sizeof(T)>>
T shift_right_arithmetic(T a, T count) {
  using Signed =
      Either<sizeof(T) == 1, i8, Either<sizeof(T) == 2, i16, Either<sizeof(T) == 4, i32, i64>>>;
  return Signed(a) >> lesser<Bits>(count, kBits<T> - 1);
}
template <class T>
T population_count(T a) {
  const u64 bits = Unsigned<sizeof(T)>(a);
  return count_ones(u32(bits)) + count_ones(u32(bits >> 32));
}
template <class T>
T clz(T a) {
  const u64 bits = Unsigned<sizeof(T)>(a);
  return kBits<T> - (bits >> 32 ? 32 + bit_width(bits >> 32) : bit_width(u32(bits)));
}

// For an argument that is not negative, as in a softplus. Bounding it removes the library's branch
// for special values, which would keep the compiler from overlapping this with other work.
inline float log1p_of_positive(float a) {
  constexpr u32 kGreatest = 0x7f7fffff;
  const u32 bits = bit_cast<u32>(a);
  const float result = ::log1p(bit_cast<float>(lesser(bits, kGreatest)));
  return bits <= kGreatest ? result : a;
}
inline double log1p_of_positive(double a) { return ::log1p(a); }

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). Each pair of words has its first on top.
inline u64 threefry(u64 key, u64 counter) {
  const u32 keys[] = {u32(key >> 32), u32(key), u32(key >> 32) ^ u32(key) ^ 0x1bd11bdau};
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  u32 first = u32(counter >> 32) + keys[0], second = u32(counter) + keys[1];
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int bits = kRotations[(group - 1) % 2][round];
      first += second;
      second = (second << bits | second >> (32 - bits)) ^ first;
    }
    first += keys[group % 3];
    second += keys[(group + 1) % 3] + group;
  }
  return u64(first) << 32 | second;
}

// The two polynomials of Giles (2010), which XLA uses too, so that normal numbers round as JAX's
// do.
inline float erf_inv(float a) {
  constexpr float kCentre[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                               -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                               -0.00417768164f,  0.246640727f,    1.50140941f};
  constexpr float kTail[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                             -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                             0.00943887047f,   1.00167406f,     2.83297682f};
  const float depth = -::log1p(product(a, -a));
  const auto evaluate = [](const float (&coefficients)[9], float at) {
    float sum = coefficients[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) sum = fma(sum, at, coefficients[i]);
    return sum;
  };
  float ratio = evaluate(kCentre, depth - 2.5f);
  if (JAX_SCAN_RARELY(depth >= 5))
    ratio = isinf(depth) ? depth : evaluate(kTail, ::sqrt(depth) - 3);
  return ratio * a;
}
inline double erf_inv(double a) { return inverse_erf(a); }

inline float root(float a) { return square_root(a); }
inline double root(double a) { return ::sqrt(a); }

// A quarter of the denominator has a normal reciprocal, so that needs no test of its range.
inline float logistic(float a) { return product(reciprocal(fma(::exp(-a), 0.25f, 0.25f)), 0.25f); }
inline double logistic(double a) { return 1 / sum(::exp(-a), 1.0); }

template <class T>
T abs(Complex<T> a) {
  return hypot(a.re, a.im);
}

// Smith's method, which squares neither part. Zeros and infinities follow C's annex G.
template <class T>
Complex<T> div(Complex<T> a, Complex<T> b) {
  const bool turns = fabs(b.re) < fabs(b.im);  // then both are multiplied by -i
  const Complex<T> top = turns ? Complex<T>{a.im, -a.re} : a;
  const T major = turns ? b.im : b.re, minor = turns ? -b.re : b.im;
  const T ratio = minor / major, scale = major + minor * ratio;
  const Complex<T> c{(top.re + top.im * ratio) / scale, (top.im - top.re * ratio) / scale};
  if (c.re == c.re || c.im == c.im) return c;

  const auto is_finite = [](Complex<T> z) { return isfinite(z.re) && isfinite(z.im); };
  const auto direction = [](Complex<T> z) {
    return Complex<T>{copysign(T(isinf(z.re)), z.re), copysign(T(isinf(z.im)), z.im)};
  };
  const auto scaled = [](Complex<T> z, T by) { return Complex<T>{z.re * by, z.im * by}; };
  const T infinity = bit_cast<float>(0x7f800000u);
  if (b == Complex<T>{}) return scaled(a, copysign(infinity, b.re));
  if (is_finite(b) && (isinf(a.re) || isinf(a.im))) {
    return scaled(direction(a) * Complex<T>{b.re, -b.im}, infinity);
  }
  if (is_finite(a) && (isinf(b.re) || isinf(b.im))) {
    return scaled(a * direction({b.re, -b.im}), 0);
  }
  return c;
}

template <class T>
Complex<T> exp(Complex<T> a) {
  const T scale = ::exp(a.re);
  if (a.im == 0) return {scale, 0};
  if (!isinf(scale)) return {scale * cos(a.im), scale * sin(a.im)};
  const T root = ::exp(a.re / 2);  // a part may be finite all the same
  return {root * cos(a.im) * root, root * sin(a.im) * root};
}
template <class T>
Complex<T> log(Complex<T> a) {
  // Near the unit circle the logarithm of a rounded length would have no correct digits.
  const T length = abs(a), major = greater(fabs(a.re), fabs(a.im));
  const T minor = lesser(fabs(a.re), fabs(a.im));
  const bool is_near = fabs(length - 1) < T(0.25);
  return {is_near ? log1p((major - 1) * (major + 1) + minor * minor) / 2 : ::log(length),
          atan2(a.im, a.re)};
}

// A float saturates as it becomes an integer, and a NaN becomes zero.
template <class To, class From>
Held<To> convert(From value) {
  if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return {decltype(To::re)(value.re), decltype(To::re)(value.im)};
  } else if constexpr (kSame<To, bool>) {
    return value != From{};
  } else if constexpr (kIsFloat<From> && !kIsInexact<Held<To>>) {
    constexpr To kMost = ~0ull >> (64 - kBits<To> + kIsSigned<To>), kLeast = ~kMost;
    if (value != value) return 0;
    return value >= From(kMost) ? kMost : value <= From(kLeast) ? kLeast : To(value);
  } else {
    return hold(jax_scan::convert<To>(value));
  }
}

template <class To, class From>
Held<To> bitcast(Held<From> value) {
  return hold(bit_cast<To>(jax_scan::convert<From>(value)));
}

}  // namespace lax
}  // namespace jax_scan
