// The gamma distribution with shape alpha and scale beta, by Marsaglia and Tsang's method (2000).
//
// With d = alpha - 1/3 and a standard normal w, let t = w / (3 sqrt(d)). Then d (1 + t)^3 is a draw
// if an exponential variate exceeds -3d (log(1 + t) - t + t^2 / 2 - t^3 / 3).
//
// A shape under 1 takes a draw for alpha + 1, times exp(-e / alpha) for an exponential e. What an
// accepted variate has to spare over its bound is such an e, since an exponential has no memory.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

// e^x, skipped where no shape is under 1.
template <class Real>
TMX_INLINE Real exp_of_depth(Real x) {
  return in_any_lane(x != 0) ? natural_exp(x) : splat<Real>(1);
}

// A draw of scale 1 is d (1 + t)^3 exp(-depth). In this form it cannot underflow.
template <class Real>
struct GammaParts {
  Real d, t, log1p_t, depth;
  Mask<Real> sure, accepted;

  // d (1 + t)^3. Where t is small, 1 + t would lose most of its bits.
  TMX_INLINE Real cubed() const {
    const Real root = 1 + t;
    return t > Lane<Real>(-0.25) ? d + d * (t * (3 + t * (3 + t))) : d * (root * root * root);
  }

  // The draw times `scale`. With half of the depth on each, neither factor underflows before it.
  TMX_INLINE Real times(Real scale) const {
    const Real half = exp_of_depth(depth * Lane<Real>(-0.5));
    return (cubed() * half) * (scale * half);
  }
};

// The same in both precisions, even if alpha rounds to 1 in float32.
template <class Real>
TMX_INLINE Mask<Real> is_under_one(Parameter<Real> alpha) {
  return (alpha.value - 1) + alpha.residue < 0;
}

template <class Real>
TMX_INLINE Real gamma_offset(Parameter<Real> alpha) {
  const Real shift = is_under_one(alpha) ? splat<Real>(2. / 3) : splat<Real>(-1. / 3);
  return alpha.value + (shift + alpha.residue);
}

// All that the normal variate w settles.
template <class Real>
TMX_INLINE GammaParts<Real> gamma_proposal(Parameter<Real> alpha, Real w) {
  const Real d = gamma_offset(alpha), t = w / (3 * square_root(d));
  return {d, t, natural_log1p(t), Real{}, Real{} == Real{}, Real{} == Real{}};
}

// `x` is a normal variate and an exponential one.
template <class Real>
TMX_INLINE GammaParts<Real> gamma_parts(Parameter<Real> alpha, const Real* x) {
  using T = Lane<Real>;
  GammaParts<Real> parts = gamma_proposal(alpha, x[0]);
  const Real d = parts.d, t = parts.t, log1p_t = parts.log1p_t, square = t * t;
  // Near 0 the four terms cancel, and d multiplies their rounding. So there the series takes over.
  const Real direct = (t - log1p_t) - square * (T(0.5) - t * T(1. / 3));
  const Real series = polynomial(t, T(1. / 4), T(-1. / 5), T(1. / 6), T(-1. / 7), T(1. / 8));
  const Mask<Real> is_near = magnitude(t) < T(IS_FLOAT32<Real> ? 0x1p-3 : 0x1p-8);
  const Real spare = x[1] - 3 * (is_near ? d * square * (square * series) : d * direct);
  parts.depth = is_under_one(alpha) ? spare / alpha.value : Real{};
  parts.accepted = (t > -1) & (spare > 0);
  if constexpr (IS_FLOAT32<Real>) {
    parts.sure = (magnitude(spare) > 0x1p-14f) & (alpha.value >= 1e-30f);
  }
  return parts;
}

// It covers the rounding of `spare`, and the 2^-14 that float32 asks of that.
constexpr float SQUEEZE_MARGIN = 0x1p-12f;

// The bound is 3d times the integral of s^3 / (1 + s) up to t: at most (w t)^2 / (12 min(1, 1 +
// t)). A shape under 1 needs the true variate, for its depth.
template <class Real>
TMX_INLINE GammaParts<Real> gamma_parts(Parameter<Real> alpha, const Squeezed<Real>* x) {
  GammaParts<Real> parts = gamma_proposal(alpha, x[0].value);
  const Real root = x[0].value * parts.t, share = least(12 + 12 * parts.t, splat<Real>(12));
  const Real room = (x[1].value - Lane<Real>(SQUEEZE_MARGIN)) * share;
  parts.sure = (root * root < room) & !is_under_one(alpha);
  return parts;
}

// A rule whose attempt is one or two of `gamma_parts`.
struct FromGammas {
  TMX_INLINE static Variate variate(int number) { return number % 2 ? AS_EXPONENTIAL : AS_NORMAL; }

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>*) {
    return Real{};
  }
};

// A larger shape has so narrow a distribution that the rounding of float32 would shift it by 1e-6.
constexpr float NARROW_SHAPE = 256;

struct GammaRule : FromGammas {
  static constexpr const char* NAME = "gamma";
  static constexpr int STREAM = GAMMA, PARAMETERS = 2, NUMBERS = 2;
  static constexpr Result RESULT = DRAW;

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return (p[0].value > 0) & (p[0].value < INFINITY) & (p[1].value > 0) & (p[1].value < INFINITY);
  }

  // A shape under 1 puts draws at the floor in any dtype, which is what `log` is for.
  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    const D shape = greatest(p[0], splat<D>(1));
    return is_under_resolution(square_root(shape) * p[1], shape * p[1]);
  }

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return p[0].value * Lane<Real>(1 / NARROW_SHAPE);
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>& format) {
    const GammaParts<Real> parts = gamma_parts(p[0], x);
    const Real draw = greatest(splat<Real>(format.floor()), format.round(parts.times(p[1].value)));
    Outcome<Real> outcome = {draw, parts.sure, parts.accepted};
    if constexpr (IS_FLOAT32<Real>) outcome.sure = outcome.sure & (p[1].value < 1e30f);
    return outcome;
  }
};

// The logarithm of the same draw.
struct LogGammaRule : GammaRule {
  static constexpr const char* NAME = "log_gamma";

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    const Mask<D> is_narrow = p[0] > 1e5;  // No mean is large enough to swamp a smaller shape.
    if (!in_any_lane(is_narrow)) return is_narrow;
    const D mean = log_of_any(p[0]) + log_of_any(p[1]);
    return is_narrow & is_under_resolution(1 / square_root(p[0]), mean);
  }

  // The error of a logarithm grows with its size, which makes the limit on the shape lower.
  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return p[0].value / 16;
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>& format) {
    const GammaParts<Real> parts = gamma_parts(p[0], x);
    Outcome<Real> outcome = {Real{}, parts.sure, parts.accepted};
    if constexpr (IS_FLOAT32<Real>) {
      outcome.value = natural_log(parts.cubed() * p[1].value);
      outcome.sure = outcome.sure & (p[1].value > 1e-20f) & (p[1].value < 1e30f);
    } else {
      outcome.value = natural_log(parts.cubed()) + log_of_any(p[1].value);
    }
    outcome.value = format.round(outcome.value - parts.depth);
    return outcome;
  }
};

// For beta and Dirichlet draws. Within these limits, depths and sums of draws are finite.
template <class Real>
TMX_INLINE Mask<Real> is_concentration(Real alpha) {
  if constexpr (IS_FLOAT32<Real>) {
    return (alpha > 0) & (alpha < INFINITY);
  } else {
    return (alpha >= 1e-300) & (alpha <= 1e290);
  }
}

}  // namespace tmx
