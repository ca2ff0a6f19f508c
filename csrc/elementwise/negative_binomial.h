// The negative binomial distribution: a Poisson count whose rate is a gamma draw.
#pragma once

#include "elementwise/gamma.h"

namespace tmx {

// A gamma draw with this shape and mean.
template <class Real, class X>
TMX_INLINE Outcome<Real> gamma_rate(Real shape, Real mean, const X* x) {
  // Past these limits, the shape changes the distribution of the count by less than 1e-12.
  shape = greatest(splat<Real>(IS_FLOAT32<Real> ? 1e-30 : 1e-300), shape);
  shape = least(splat<Real>(IS_FLOAT32<Real> ? 1e14 : 1e40), shape);
  const GammaParts<Real> parts = gamma_parts(Parameter<Real>{shape, Real{}}, x);
  Outcome<Real> outcome = {parts.times(1 / shape) * mean, parts.sure, parts.accepted};
  // This keeps the Poisson distribution's spread far above the gaps between float32 rates.
  if constexpr (IS_FLOAT32<Real>) outcome.sure = outcome.sure & (outcome.value < 16384);
  return outcome;
}

// This keeps the count's spread far above the rounding of the mean.
template <class Real>
TMX_INLINE Real sharpness_of_count(Real shape, Real mean) {
  return least(shape, mean) / 64;
}

// The failures before the kth success, where a success has probability p.
struct NegativeBinomialRule : FromGammas {
  static constexpr const char* NAME = "negative_binomial";
  static constexpr int STREAM = NEGATIVE_BINOMIAL, PARAMETERS = 2, NUMBERS = 2;
  static constexpr Result RESULT = RATE;

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    const Real failure = (1 - p[1].value) - p[1].residue;
    return (p[0].value >= 0) & (p[0].value < INFINITY) & (p[1].value > 0) & (failure >= 0);
  }

  template <class Real>
  TMX_INLINE static Real mean(const Parameter<Real>* p) {
    return p[0].value * ((1 - p[1].value) - p[1].residue) / p[1].value;
  }

  // Never, since it is the count that the dtype must hold.
  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return p[0] < p[0];
  }

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return sharpness_of_count(p[0].value, mean(p));
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>&) {
    return gamma_rate(p[0].value, mean(p), x);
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
  TMX_INLINE static Real shape(const Parameter<Real>* p) {
    return 1 / magnitude(p[1].value);  // -0.0 is valid too.
  }

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return sharpness_of_count(shape(p), p[0].value);
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>&) {
    return gamma_rate(shape(p), p[0].value, x);
  }
};

}  // namespace tmx
