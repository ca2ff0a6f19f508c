// What lets a formula be written once, for one number (CUDA) and for a vector of them (the CPU).
//
// A type named F is float or a vector of floats, D is double or a vector of doubles, and Real is
// any of the four. Formulas use `?:`, `&` and `|` in place of branches, since those work on all.
#pragma once

#include "base/common.h"
#ifndef __CUDACC__
#include "cpu/lanes.h"
#endif

namespace tmx {

// The scalar forms of the operations in cpu/lanes.h.
TMX_INLINE float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
TMX_INLINE double mul_add(double a, double b, double c) { return fma(a, b, c); }
TMX_INLINE float square_root(float x) { return sqrtf(x); }
TMX_INLINE double square_root(double x) { return sqrt(x); }
TMX_INLINE float round_down(float x) { return floorf(x); }
TMX_INLINE double round_down(double x) { return floor(x); }
TMX_INLINE float to_float(int32_t x) { return float(x); }
TMX_INLINE int32_t to_int(float x) { return int32_t(x); }
TMX_INLINE uint32_t as_unsigned(int32_t x) { return x; }
TMX_INLINE uint64_t bits_of(double x) { return bit_cast<uint64_t>(x); }
TMX_INLINE bool in_any_lane(bool holds) { return holds; }
TMX_INLINE bool in_all_lanes(bool holds) { return holds; }

// How IEEE 754 lays out one lane of a Real. `Bits` is as many unsigned integers as it has lanes.
template <class Real>
struct Layout;

template <>
struct Layout<float> {
  using Lane = float;
  using Word = uint32_t;
  using Bits = Word;
  static constexpr int FRACTION_BITS = 23, BIAS = 127;
};

template <>
struct Layout<double> {
  using Lane = double;
  using Word = uint64_t;
  using Bits = Word;
  static constexpr int FRACTION_BITS = 52, BIAS = 1023;
};

#ifndef __CUDACC__
template <>
struct Layout<vfloat> : Layout<float> {
  using Bits = vuint;
};

template <>
struct Layout<vdouble> : Layout<double> {
  using Bits = vword;
};
#endif

template <class Real>
using Lane = typename Layout<Real>::Lane;

template <class Real>
constexpr bool IS_FLOAT32 = sizeof(Lane<Real>) == 4;

// The result of comparing two Reals.
template <class Real>
using Mask = decltype(Real{} < Real{});

// `x` in every lane. Subtracting zero is free, where adding it is not.
template <class Real>
TMX_INLINE Real splat(Lane<Real> x) {
  return x - Real{};
}

template <class Real>
TMX_INLINE auto raw_bits(Real x) {
  return bit_cast<typename Layout<Real>::Bits>(x);
}

template <class Real>
TMX_INLINE Real magnitude(Real x) {
  return bit_cast<Real>(raw_bits(x) & ~typename Layout<Real>::Word{} >> 1);
}

// -x where `sign` is negative, else x.
template <class Real>
TMX_INLINE Real times_sign(Real x, Real sign) {
  return bit_cast<Real>(raw_bits(x) ^ (raw_bits(sign) & raw_bits(Lane<Real>(-0.0))));
}

// A result as its rounded value, and what the rounding left out.
template <class Real>
struct Rounded {
  Real value, error;
};

// Dekker's product (1971): halves of the digits multiply exactly. Not every path can fuse.
template <class Real>
TMX_INLINE Rounded<Real> exact_product(Real a, Real b) {
  constexpr auto UPPER = ~typename Layout<Real>::Word{} << (Layout<Real>::FRACTION_BITS + 2) / 2;
  const Real a1 = bit_cast<Real>(raw_bits(a) & UPPER), a2 = a - a1;
  const Real b1 = bit_cast<Real>(raw_bits(b) & UPPER), b2 = b - b1, product = a * b;
  const Real error = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2;
  return {product, magnitude(product) < INFINITY ? error : Real{}};
}

// Knuth's sum, for numbers of any size and sign.
template <class Real>
TMX_INLINE Rounded<Real> exact_sum(Real a, Real b) {
  const Real sum = a + b, of_b = sum - a;
  return {sum, (a - (sum - of_b)) + (b - of_b)};
}

// c0 + c1 x + c2 x^2 + ..., with every product rounded, so that it has the same bits everywhere.
// The build forbids the compiler to fuse them.
template <class Real, class First, class... Rest>
TMX_INLINE Real polynomial(Real x, First c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0 - Real{};
  } else {
    return c0 + x * polynomial(x, rest...);
  }
}

}  // namespace tmx
