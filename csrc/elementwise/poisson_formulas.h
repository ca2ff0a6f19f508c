// Poisson's log-probability, and what is built of it, in forms whose large terms do not cancel.
//
// With z = k + 1, Stirling's formula for k! = Gamma(z) gives
//
//   log P(k) = k log(rate / z) - (rate - z) - log(2 pi z) / 2 - stirling_error(z).
//
// The first two terms nearly cancel if the rate is near z, so they are then one series, as in
// Loader (2000).
#pragma once

#include "elementwise/formula.h"
#include "math/gamma_function.h"

namespace tmx {

// Float32 holds every count under this.
constexpr float NARROW_COUNT = 0x1p24f;
// The rounding of a mean that was worked out in float32 moves a log-probability by about 1e-7 times
// the standard deviation. So float32 serves up to this variance.
constexpr float NARROW_VARIANCE = 256;
// The exponential of a lower logit could underflow. The rest is added to the result as a logarithm.
constexpr double LOWEST_LOGIT = -600;

template <class Real>
TMX_INLINE Mask<Real> is_moderate(Real x) {
  return (x > Lane<Real>(1e-20)) & (x < Lane<Real>(1e15));
}

// 0 where the count is 0, even if the other factor is infinite.
template <class Real>
TMX_INLINE Real counted(Real count, Real factor) {
  return count == 0 ? Real{} : count * factor;
}

// log(mean / z), given gap = mean - z and w = 1 / z. Float32 needs a moderate mean and z.
template <class Real>
struct LogRatio {
  Real value;
  Real bend;  // value - gap / z, if `is_near`.
  Mask<Real> is_near;

  TMX_INLINE LogRatio(Real mean, Real z, Real w, Real gap) {
    const Real ratio = mean * w;
    Scaled<Real> parts = scaled(ratio);
    is_near = parts.exponent == 0;
    parts.excess = is_near ? gap * w : parts.excess;
    value = natural_log(parts);
    const Real s = parts.excess / (parts.excess + 2);
    bend = s * (s * s * atanh_rest(s * s) - parts.excess);
    if constexpr (!IS_FLOAT32<Real>) {
      const Mask<Real> is_usual = (ratio > 1e-300) & (ratio < 1e300);
      if (in_any_lane(!is_usual)) value = is_usual ? value : log_of_any(mean) - log_of_any(z);
    }
  }

  // k log(mean / z) - gap, where z = k + 1.
  TMX_INLINE Real kernel(Real k, Real z, Real gap) const {
    return is_near ? z * bend - value : k * value - gap;
  }
};

template <class Real>
TMX_INLINE Outputs<Real> poisson_log_prob(Real rate, Real k) {
  using T = Lane<Real>;
  const Real z = k + 1, w = 1 / z, gap = (rate - k) - 1;
  const Real rest = T(0.5) * natural_log(z) + T(0.9189385332046728) + stirling_error(w);
  const Real general = LogRatio<Real>(rate, z, w, gap).kernel(k, z, gap) - rest;
  const Real value = k < 0 ? splat<Real>(-INFINITY) : k == 0 ? 0 - rate : general;
  return {{rate >= 0 ? value : splat<Real>(NAN)},
          Mask<Real>((k == 0) | (is_moderate(rate) & (k < NARROW_COUNT)))};
}

// Of a rate and a count.
struct PoissonLogProb {
  static constexpr const char* NAME = "poisson_log_prob";
  static constexpr int INPUTS = 2, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    return poisson_log_prob(x[0], x[1]);
  }
};

// Each gradient takes its formula's inputs and then the gradient of its result.
struct PoissonLogProbGradient {
  static constexpr const char* NAME = "poisson_log_prob_gradient";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Real rate = x[0], k = x[1], one = splat<Real>(1);
    const Real top = k == 0 ? -one : k - rate, bottom = k == 0 ? one : rate;
    return {{pulled_quotient(top, bottom, x[2], form.largest[0])},
            Mask<Real>((k == 0) | (is_moderate(rate) & (k < NARROW_COUNT)))};
  }
};

// The KL divergence of the rate b from the rate a: a log(a / b) - (a - b).
struct PoissonDivergence {
  static constexpr const char* NAME = "poisson_divergence";
  static constexpr int INPUTS = 2, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const Real a = x[0], b = x[1];
    const LogRatio<Real> log(b, a, 1 / a, b - a);
    return {{log.is_near ? 0 - a * log.bend : (b - a) - counted(a, log.value)},
            Mask<Real>(is_moderate(a) & is_moderate(b))};
  }
};

struct PoissonDivergenceGradient {
  static constexpr const char* NAME = "poisson_divergence_gradient";
  static constexpr int INPUTS = 3, OUTPUTS = 2;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Real a = x[0], b = x[1], one = splat<Real>(1);
    const Real by_a = a == 0 ? -one : -LogRatio<Real>(b, a, 1 / a, b - a).value;
    const Real top = a == 0 ? one : b - a, bottom = a == 0 ? one : b;
    const Real pull = (b == 0) & (a > 0) ? Real{} : x[2];  // The divergence is infinite.
    return {
        {pulled(by_a, pull, form.largest[0]), pulled_quotient(top, bottom, pull, form.largest[1])},
        Mask<Real>(is_moderate(a) & is_moderate(b))};
  }
};

// Of a category's probability or normalized logit, a total and a count: the Poisson log-probability
// at the category's mean. A multinomial's is the sum of these, less that of the total at itself.
struct CategoryLogProb {
  static constexpr const char* NAME = "category_log_prob";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Real total = x[1], k = x[2];
    Real p = x[0], rest = Real{};
    if (form.options & FROM_LOGITS) {
      const Real logit = k == 0 ? x[0] : greatest(splat<Real>(LOWEST_LOGIT), x[0]);
      p = logit == logit ? natural_exp(logit) : logit, rest = counted(k, x[0] - logit);
    }
    const Outputs<Real> own = poisson_log_prob(total * p, k);
    return {{own.at[0] + rest}, Mask<Real>(own.sure & (total * p <= NARROW_VARIANCE))};
  }
};

struct CategoryLogProbGradient {
  static constexpr const char* NAME = "category_log_prob_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Real total = x[1], k = x[2];
    const bool from_logits = form.options & FROM_LOGITS;
    const Real p = from_logits ? natural_exp(x[0]) : x[0], gap = k - total * p;
    const Mask<Real> is_linear = (k == 0) | (p == 0);
    const Real top = from_logits ? gap : is_linear ? -total : gap, one = splat<Real>(1);
    const Real bottom = from_logits ? one : is_linear ? one : p;
    const Mask<Real> sure = ((k == 0) | is_moderate(p)) & (total * p <= NARROW_VARIANCE);
    return {{pulled_quotient(top, bottom, x[3], form.largest[0])}, sure};
  }
};

}  // namespace tmx
