// `exp` and `log` with the same bits on every processor and GPU. libm's and CUDA's differ in the
// last bit, so no rule may call those. Each step here is one operation that IEEE 754 defines.
#pragma once

#include "math/arithmetic.h"

namespace tmx {

// The largest errors, in units in the last place. docs/internals/error-bounds.md says how they are
// known.
constexpr double LOG_ULPS = 3, EXP_ULPS = 2;

// The number 2^exponent (1 + excess), where 1 + excess is from sqrt(1/2) up to sqrt(2).
template <class Real>
struct Scaled {
  Real exponent, excess;
};

// For a positive normal number. In plain code: m = frexp(x, &e); if (m < sqrt(0.5)) m *= 2, --e.
template <class Real>
TMX_INLINE Scaled<Real> scaled(Real x) {
  using Word = typename Layout<Real>::Word;
  constexpr int SHIFT = Layout<Real>::FRACTION_BITS, BIAS = Layout<Real>::BIAS;
  constexpr Word ONE = Word(BIAS) << SHIFT;
  constexpr Word ROOT_OF_HALF = Word(IS_FLOAT32<Real> ? 0x3F3504F3 : 0x3FE6A09E667F3BCD);
  // Adding the gap from sqrt(1/2) to 1 carries into the exponent exactly when m must be doubled.
  const auto raised = raw_bits(x) + (ONE - ROOT_OF_HALF), biased = raised >> SHIFT;
  // The low bits of the number 2^SHIFT count in ones, which converts `biased` with no instruction.
  constexpr Lane<Real> ONES = Lane<Real>(Word(1) << SHIFT);
  return {bit_cast<Real>(biased | raw_bits(ONES)) - (ONES + BIAS),
          bit_cast<Real>((raised & ((Word(1) << SHIFT) - 1)) + ROOT_OF_HALF) - 1};
}

// (2 atanh(s) - 2s) / s^3, from s^2, for |s| < 0.172.
template <class Real>
TMX_INLINE Real atanh_rest(Real square) {
  if constexpr (IS_FLOAT32<Real>) {
    return polynomial(square, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  } else {
    return polynomial(square, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13, 2.0 / 15,
                      2.0 / 17, 2.0 / 19, 2.0 / 21);
  }
}

// log(1 + m) = 2 atanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...), where s = m / (m + 2). The halves are
// apart so that a CPU can run each as a loop short enough to overlap its iterations.
template <class Real>
TMX_INLINE Real atanh_argument(Real m) {
  return m / (m + 2);
}

template <class Real>
TMX_INLINE Real log_by_atanh(Real exponent, Real s) {
  return exponent * Lane<Real>(0.6931471805599453) + s * (2 + s * s * atanh_rest(s * s));
}

template <class Real>
TMX_INLINE Real natural_log(Scaled<Real> x) {
  return log_by_atanh(x.exponent, atanh_argument(x.excess));
}

// For a positive normal number, to LOG_ULPS.
template <class Real>
TMX_INLINE Real natural_log(Real x) {
  return natural_log(scaled(x));
}

// For any number, with the results of `log` at zero, at infinity and below zero.
template <class Real>
TMX_INLINE Real log_of_any(Real x) {
  const Mask<Real> is_tiny = x < Lane<Real>(0x1p-100);
  Scaled<Real> parts = scaled(is_tiny ? x * Lane<Real>(0x1p60) : x);
  parts.exponent = is_tiny ? parts.exponent - 60 : parts.exponent;
  const Real otherwise = x == 0 ? splat<Real>(-INFINITY) : x > 0 ? x : splat<Real>(NAN);
  return (x > 0) & (x < INFINITY) ? natural_log(parts) : otherwise;
}

// log(1 + x), for a finite x above -1.
template <class Real>
TMX_INLINE Real natural_log1p(Real x) {
  Scaled<Real> sum = scaled(1 + x);
  sum.excess = sum.exponent == 0 ? x : sum.excess;  // The addition lost its low bits.
  return natural_log(sum);
}

// 2^n, for a whole n in the range of normal exponents.
template <class Real>
TMX_INLINE Real power_of_two(Real n) {
  constexpr int SHIFT = Layout<Real>::FRACTION_BITS;
  constexpr Lane<Real> ONES = Lane<Real>(typename Layout<Real>::Word(1) << SHIFT);
  return bit_cast<Real>(raw_bits(n + (ONES + Layout<Real>::BIAS)) << SHIFT);
}

// x * 2^BITS for a positive subnormal x or zero. Multiplying one takes Intel's processors a hundred
// cycles. With its exponent set, x becomes the product plus a power of two, which is taken off.
template <int BITS, class D>
TMX_INLINE D subnormal_times(D x) {
  constexpr uint64_t EXPONENT = uint64_t(BITS + 1) << 52;
  return bit_cast<D>(raw_bits(x) | EXPONENT) - bit_cast<double>(EXPONENT);
}

// For |x| < 2^22, ties to even. The sum has no bits left for a fraction.
template <class Real>
TMX_INLINE Real nearest_whole(Real x) {
  constexpr Lane<Real> LARGE = IS_FLOAT32<Real> ? 0x1.8p23 : 0x1.8p52;
  return (x + LARGE) - LARGE;
}

// (e^r - 1 - r) / r^2, by Taylor's series, for |r| <= log(2) / 2.
template <class Real>
TMX_INLINE Real exp_curve(Real r) {
  if constexpr (IS_FLOAT32<Real>) {
    return polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  } else {
    return polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }
}

// For any x but NaN, to EXP_ULPS. It is 2^n e^r, where |r| <= log(2) / 2.
template <class Real>
TMX_INLINE Real natural_exp(Real x) {
  using T = Lane<Real>;
  constexpr T LIMIT = IS_FLOAT32<Real> ? 110 : 750;  // Past it, the result is 0 or infinite.
  // log(2) in two parts (Cody and Waite, 1980). The first is short, so n times it is exact.
  constexpr T LOG_2 = IS_FLOAT32<Real> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr T LOG_2_REST = IS_FLOAT32<Real> ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
  x = least(greatest(x, splat<Real>(-LIMIT)), splat<Real>(LIMIT));
  const Real n = nearest_whole(x * T(1.4426950408889634)), r = (x - n * LOG_2) - n * LOG_2_REST;
  // In two steps, since 2^n itself may be out of range.
  const Real half = nearest_whole(n * T(0.5));
  return (1 + (r + r * r * exp_curve(r))) * power_of_two(half) * power_of_two(n - half);
}

}  // namespace tmx
