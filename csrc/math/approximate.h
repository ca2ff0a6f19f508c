// Float32 approximations, written once for a float (CUDA) and for a vector of them (cpu/lanes.h).
// Their last bits vary with the instruction set, so a result may hang only on their error bounds.
// docs/internals/error-bounds.md says how each bound is known.
#pragma once

#include "math/arithmetic.h"

namespace tmx {

// c0 + c1 x + c2 x^2 + ... A coefficient is a float or an F.
template <class F, class First, class... Rest>
TMX_INLINE F horner(F x, First c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0 - F{};
  } else {
    return mul_add(x, horner(x, rest...), c0 - F{});
  }
}

// The polynomials below interpolate their functions at Chebyshev points. scripts/coefficients.py
// computes them.

// log2 of a positive normal number, to LOG2_ERROR + 2^-24 |log2(x)|.
constexpr float LOG2_ERROR = 1.5e-7f;

template <class F>
TMX_INLINE F approximate_log2(F x) {
  using I = decltype(to_int(x));
  // In plain code: m = frexp(x, &exponent); if (m < sqrt(0.5)) m *= 2, --exponent; m -= 1.
  // 0x3F3504F3 is the bits of sqrt(0.5), and a float's exponent starts at bit 23.
  const I exponent = (bit_cast<I>(x) - 0x3F3504F3) >> 23;
  const F m = bit_cast<F>(bit_cast<I>(x) - exponent * (1 << 23)) - 1.0f;
  // log2(1 + m) / m, as its even and odd powers, which a processor can work on at once.
  const F even = horner(m * m, 1.44269499f, 0.480916708f, 0.287288882f, 0.232652579f);
  const F odd = horner(m * m, -0.721352931f, -0.360225182f, -0.249271822f, -0.142759734f);
  return mul_add(m, mul_add(m, odd, even), to_float(exponent));
}

// 2^x for x in [-100, 100], to a relative EXP2_ERROR.
constexpr float EXP2_ERROR = 2.5e-7f;

template <class F>
TMX_INLINE F approximate_exp2(F x) {
  using U = decltype(as_unsigned(to_int(x)));
  // In plain code: n = rint(x); return ldexp(2^(x - n), n). The sum below has no bits left for a
  // fraction, so its low bits are n. Adding those to the exponent of `power` multiplies it by 2^n.
  const F shifted = x + 0x1.8p23f;
  const F power = horner(x - (shifted - 0x1.8p23f), 1.00000008f, 0.693147188f, 0.240221075f,
                         0.0555035711f, 0.00967603192f, 0.00133908634f);
  return bit_cast<F>(bit_cast<U>(power) + (bit_cast<U>(shifted) << 23));
}

// Every uniform number that starts with `head`, to UNIFORM_ERROR.
constexpr float UNIFORM_ERROR = 0x1p-25f + 0x1p-26f + 0x1p-32f;

template <class I>
TMX_INLINE auto approximate_uniform(I head) {
  using F = decltype(to_float(head));
  // uint32_t(head) / 2^32. Vectors convert only signed integers, so this converts head - 2^31.
  return mul_add(to_float(head ^ INT32_MIN), splat<F>(0x1p-32f), splat<F>(0.5f));
}

// The normal quantile w of every uniform number that starts with `head` lies within
// NORMAL_ERROR * (1 + w^2) of `approximate_normal`, as long as |w| < NORMAL_LIMIT.
constexpr float NORMAL_ERROR = 3e-7f;
constexpr float NORMAL_LIMIT = 4.1f;

// Twice the probability of the nearer tail.
template <class I>
TMX_INLINE auto both_tails(I head) {
  using F = decltype(to_float(head));
  // 2 min(u, 1 - u), at the middle of the head's range. The xor is head < 0 ? ~head : head.
  return mul_add(to_float(head ^ (head >> 31)), splat<F>(0x1p-31f), splat<F>(0x1p-32f));
}

// The first half of the quantile: the variable in which w / (2u - 1) is smooth. The halves are
// apart so that a CPU can run each as a loop short enough to overlap its iterations.
template <class I>
TMX_INLINE auto normal_depth(I head) {
  const auto p = both_tails(head);
  return least(-5.0f - approximate_log2(p * (2.0f - p)), splat<decltype(to_float(head))>(9.0f));
}

// w / (2u - 1). `sum` evaluates a polynomial, so that a rule can have one that is not fused.
template <class F, class Sum>
TMX_INLINE F normal_slope(F depth, Sum sum) {
  const F square = depth * depth;
  const F even = sum(square, 2.45331786f, -0.00452959975f, 5.26451947e-05f, -7.38122572e-08f,
                     -2.57045474e-09f, 2.01563958e-11f, 3.2375464e-14f);
  const F odd = sum(square, 0.231161593f, -0.000237037141f, -3.54615913e-06f, 3.54383774e-08f,
                    -4.33088918e-11f, -1.35940608e-12f);
  return sum(depth, even, odd);
}

struct Fused {
  template <class F, class... Coefficients>
  TMX_INLINE F operator()(F x, Coefficients... c) const {
    return horner(x, c...);
  }
};

template <class F, class I>
TMX_INLINE F approximate_normal(I head, F depth) {
  const F size = normal_slope(depth, Fused()) * (1.0f - both_tails(head));
  // u < 0.5 ? -size : size, by flipping the sign bit.
  return bit_cast<F>(bit_cast<I>(size) ^ (~head & INT32_MIN));
}

}  // namespace tmx
