// The negative binomial distribution: a Poisson count whose rate is a gamma draw.
#pragma once

#include "elementwise/gamma.h"

namespace tmx {

// A gamma draw with this shape and mean.
template <class Real>
TMX_INLINE Outcome<Real> gamma_rate(Real shape, Real mean, const Real* x) {
  // Past these limits, the shape changes the distribution of the count by less than 1e-12.
  shape = greatest(splat<Real>(IS_FLOAT32<Real> ? 1e-30 : 1e-300), shape);
  shape = least(splat<Real>(IS_FLOAT32<Real> ? 1e14 : 1e40), shape);
  const GammaParts<Real> parts = gamma_parts(Parameter<Real>{shape, Real{}}, x);
  Outcome<Real> outcome = {parts.times(1 / shape) * mean, parts.sure, parts.accepted};
  if constexpr (IS_FLOAT32<Real>) {
    // The first keeps the count's spread far above the rounding of the mean. The second keeps the
    // Poisson distribution's spread far above the gaps between float32 rates.
    outcome.sure = outcome.sure & (least(shape, mean) <= 64) & (outcome.value < 16384);
  }
  return outcome;
}

// The failures before the kth success, where a success has probability p.
struct NegativeBinomialRule {
  static constexpr const char* NAME = "negative_binomial";
  static constexpr int STREAM = NEGATIVE_BINOMIAL, PARAMETERS = 2, NUMBERS = 2;
  static constexpr Result RESULT = RATE;

  TMX_INLINE static Variate variate(int number) { return gamma_variate(number); }

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    const Real failure = (1 - p[1].value) - p[1].residue;
    return (p[0].value >= 0) & (p[0].value < INFINITY) & (p[1].value > 0) & (failure >= 0);
  }

  // Never, since it is the count that the dtype must hold.
  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return p[0] < p[0];
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* x,
                                          const Format<Lane<Real>>&) {
    const Real failure = (1 - p[1].value) - p[1].residue;
    return gamma_rate(p[0].value, p[0].value * failure / p[1].value, x);
  }
};

// With mean mu and variance mu + alpha mu^2.
struct GeneralizedNegativeBinomialRule : NegativeBinomialRule {
  static constexpr const char* NAME = "generalized_negative_binomial";
  static constexpr int STREAM = GENERALIZED_NEGATIVE_BINOMIAL;

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return (p[0].value >= 0) & (p[0].value < INFINITY) & (p[1].value >= 0) &
           (p[1].value < INFINITY);
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* x,
                                          const Format<Lane<Real>>&) {
    return gamma_rate(1 / magnitude(p[1].value), p[0].value, x);  // -0.0 is valid too.
  }
};

}  // namespace tmx
