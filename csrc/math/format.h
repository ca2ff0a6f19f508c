// The numbers that a float dtype holds, for arithmetic in a type that is at least as wide.
#pragma once

#include <float.h>

#include "base/dtypes.h"
#include "math/arithmetic.h"

namespace tmx {

// `T` is float or double, and a Real below is T or a vector of T.
template <class T>
struct Format {
  T epsilon, smallest_normal, largest;
  bool is_narrower;  // Than T.

  TMX_INLINE T smallest() const { return smallest_normal * epsilon; }

  // Where a draw that must be positive stops. Its reciprocal, the gradient of its logarithm, is
  // finite. But a float16 has too much of its range in the subnormal numbers to leave them out.
  TMX_INLINE T floor() const { return smallest_normal > T(1e-9) ? smallest() : smallest_normal; }

  // The distance between its numbers at x, on the side away from zero.
  template <class Real>
  TMX_INLINE Real step_at(Real x) const {
    const Real power = bit_cast<Real>(raw_bits(x) & raw_bits(T(INFINITY)));  // 2^floor(log2 |x|)
    return greatest(power, splat<Real>(smallest_normal)) * epsilon;
  }

  // To nearest, ties to even. It goes on past `largest`, and gives NaN near the end of T's range.
  template <class Real>
  TMX_INLINE Real round(Real x) const {
    if (!is_narrower) return x;
    const Real large = step_at(x) * T(IS_FLOAT32<T> ? 0x1.8p23 : 0x1.8p52);
    return (x + large) - large;  // The last bit of the sum is worth one step.
  }

  // The next of its numbers under x, which is one of them. Under a power of two, steps are halved.
  template <class Real>
  TMX_INLINE Real below(Real x) const {
    return x - step_at(x > 0 ? bit_cast<Real>(raw_bits(x) - 1) : x);
  }

  template <class Real>
  TMX_INLINE Real above(Real x) const {
    return 0 - below(-x);
  }
};

template <class T>
TMX_INLINE Format<T> format_of(int dtype) {
  if (dtype == F16) return {T(0x1p-10), T(0x1p-14), T(65504), true};
  if (dtype == BF16) return {T(0x1p-7), T(FLT_MIN), T(0x1.fep127), true};
  if constexpr (!IS_FLOAT32<T>) {
    if (dtype == F64) return {DBL_EPSILON, DBL_MIN, DBL_MAX, false};
  }
  return {FLT_EPSILON, FLT_MIN, FLT_MAX, !IS_FLOAT32<T>};
}

// The nearest number of a float type, or infinity past its range.
template <class Real>
TMX_INLINE Real encode_nearest(Real x, Real) {
  return x;
}

TMX_INLINE Half encode_nearest(float x, Half type) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;  // Rounding drops that of a zero.
  const uint16_t finite = uint16_t(encode_exact(format_of<float>(F16).round(x), type).bits | sign);
  return {uint16_t(x >= 65520 ? 0x7c00 : x <= -65520 ? 0xfc00 : finite)};
}

TMX_INLINE BFloat16 encode_nearest(float x, BFloat16) {
  return {uint16_t(x == x ? round_off(bit_cast<uint32_t>(x), 16) : 0x7fc0)};
}

}  // namespace tmx
