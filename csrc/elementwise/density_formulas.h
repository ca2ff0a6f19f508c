// The log-densities of the gamma and the beta, in forms whose large terms do not cancel.
//
// For shapes from 1 they are those of the counts in poisson_formulas.h and trials_formulas.h:
//
//   log gamma(x) = kernel(a - 1, rate x) + log(rate / sqrt(2 pi a)) - stirling_error(a),
//   log beta(x)  = kernel(a - 1, n x) + kernel(b - 1, n (1 - x)) + log(n^3 / (2 pi a b)) / 2
//                  + stirling_error(n) - stirling_error(a) - stirling_error(b),  where n = a + b.
//
// A kernel depends on the gap between its mean and the shape, which is worked out exactly.
#pragma once

#include "elementwise/poisson_formulas.h"

namespace tmx {

// (a - 1) log(mean / z) - gap.
template <class Real>
TMX_INLINE Real shape_kernel(const Shape<Real>& shape, const LogRatio<Real>& log, Real gap) {
  const Real near = shape.z * log.bend - (shape.is_lifted ? 2 * log.value : log.value);
  return log.is_near ? near : counted(shape.a - 1, log.value) - gap;
}

// log(mean) - digamma(a). As in torch's xlogy, a mean of 0 adds nothing at a shape of 1.
template <class Real>
TMX_INLINE Real shape_score(const Shape<Real>& shape, const LogRatio<Real>& log) {
  const Real ratio = (shape.a == 1) & (log.value == -INFINITY) ? Real{} : log.value;
  return ratio + digamma_gap(shape.w) + (shape.is_lifted ? 1 / shape.a : Real{});
}

// Float32 needs a normal product.
template <class Real>
TMX_INLINE Real log_of_product(Real a, Real b) {
  Real value = natural_log(a * b);
  if constexpr (!IS_FLOAT32<Real>) {
    const Mask<Real> is_usual = (a * b > 1e-300) & (a * b < 1e300);
    if (in_any_lane(!is_usual)) value = is_usual ? value : log_of_any(a) + log_of_any(b);
  }
  return value;
}

// The cap on the slope in a value. A variational bound adds the slope of the draw's own density,
// which at a draw's floor is up to a quarter of the largest number, and that sum must be finite
// too.
template <class T>
TMX_INLINE T steepest(const Form<T>& form) {
  return form.largest[2] * T(0.75);
}

// From a shape, a rate and a value.
template <class Real>
struct GammaTerms {
  Shape<Real> shape;
  Rounded<Real> mean;
  Real gap;
  LogRatio<Real> log;
  Mask<Real> is_valid, is_outside, sure;

  TMX_INLINE GammaTerms(const Real* x)
      : shape(x[0]),
        mean(exact_product(x[1], x[2])),
        gap(above(shape.z)),
        log(mean.value, shape.z, shape.w, gap) {
    is_valid = (x[0] > 0) & (x[1] > 0) & (x[2] == x[2]);
    is_outside = (x[2] < 0) | (mean.value == INFINITY);
    sure = is_moderate(x[0]) & is_moderate(x[1]) & is_moderate(x[2]) & is_moderate(mean.value) &
           is_moderate(x[0] * x[1]);
    if constexpr (!IS_FLOAT32<Real>) {
      const Mask<Real> underflows = mean.value < 1e-300;
      if (in_any_lane(underflows)) {
        log.value = underflows ? log_of_product(x[1], x[2]) - natural_log(shape.z) : log.value;
      }
    }
  }

  TMX_INLINE Real above(Real level) const { return (mean.value - level) + mean.error; }
};

struct GammaLogProb {
  static constexpr const char* NAME = "gamma_log_prob";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const GammaTerms<Real> own(x);
    const Shape<Real> shape = own.shape;
    const Real factor = square_root(shape.w * Lane<Real>(ONE_OVER_TWO_PI)) * shape.over_lifted();
    const Real rest = log_of_product(x[1], factor) - stirling_error(shape.w);
    const Real value = shape_kernel(shape, own.log, own.gap) + rest;
    return {{nan_unless(own.is_valid, own.is_outside ? splat<Real>(-INFINITY) : value)}, own.sure};
  }
};

struct GammaLogProbGradient {
  static constexpr const char* NAME = "gamma_log_prob_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const GammaTerms<Real> own(x);
    const Real a = x[0], rate = x[1];
    const Real pull = nan_unless(own.is_valid, own.is_outside ? Real{} : x[3]);
    const Real top = a == 1 ? -rate : -own.above(a - 1), bottom = a == 1 ? splat<Real>(1) : x[2];
    return {{pulled(shape_score(own.shape, own.log), pull, form.largest[0]),
             pulled_quotient(-own.above(a), rate, pull, form.largest[1]),
             pulled_quotient(top, bottom, pull, steepest(form))},
            Mask<Real>(own.sure & (a < NARROW_COUNT))};
  }
};

// x (u + v) - u, with one rounding.
template <class Real>
TMX_INLINE Real gap_of_share(Real x, Real u, Real v) {
  const Rounded<Real> first = exact_product(x, u), second = exact_product(x, v);
  const Rounded<Real> sum = exact_sum(first.value, second.value);
  return (sum.value - u) + (sum.error + (first.error + second.error));
}

// From two shapes and a value.
template <class Real>
struct BetaTerms {
  Shape<Real> a, b;
  Real n, lifted_n, gap;
  LogRatio<Real> log_a, log_b;
  Mask<Real> is_valid, is_outside, sure, lifts_one, lifts_both;

  TMX_INLINE BetaTerms(const Real* x)
      : a(x[0]),
        b(x[1]),
        n(x[0] + x[1]),
        lifted_n(a.z + b.z),
        gap(gap_of_share(x[2], a.z, b.z)),
        log_a(x[2] * lifted_n, a.z, a.w, gap),
        log_b((1 - x[2]) * lifted_n, b.z, b.w, -gap) {
    is_valid = (x[0] > 0) & (x[1] > 0) & (x[2] == x[2]);
    is_outside = (x[2] < 0) | (x[2] > 1);
    sure = is_moderate(x[0]) & is_moderate(x[1]) & is_moderate(least(x[2], 1 - x[2]));
    lifts_one = a.is_lifted | b.is_lifted, lifts_both = a.is_lifted & b.is_lifted;
  }
};

struct BetaLogProb {
  static constexpr const char* NAME = "beta_log_prob";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const BetaTerms<Real> own(x);
    const Shape<Real> a = own.a, b = own.b;
    const Real all = own.lifted_n, one = splat<Real>(1);
    // Each lift of a shape lifts their sum too, and Gamma(n + 1) = n Gamma(n).
    const Real lifts = (a.over_lifted() * (own.lifts_one ? all / own.n : one)) *
                       (b.over_lifted() * (own.lifts_both ? all / (own.n + 1) : one));
    const Real factor = square_root(all * a.w * b.w * Lane<Real>(ONE_OVER_TWO_PI)) * all;
    const Real errors = stirling_error(1 / all) - stirling_error(a.w) - stirling_error(b.w);
    const Real value = shape_kernel(a, own.log_a, own.gap) + shape_kernel(b, own.log_b, -own.gap) +
                       (log_of_product(factor, lifts) + errors);
    return {{nan_unless(own.is_valid, own.is_outside ? splat<Real>(-INFINITY) : value)}, own.sure};
  }
};

struct BetaLogProbGradient {
  static constexpr const char* NAME = "beta_log_prob_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const BetaTerms<Real> own(x);
    const Real pull = nan_unless(own.is_valid, own.is_outside ? Real{} : x[3]);
    const Real one = splat<Real>(1);
    // log(lifted_n) - digamma(n).
    const Real of_sum = digamma_gap(1 / own.lifted_n) + (own.lifts_one ? 1 / own.n : Real{}) +
                        (own.lifts_both ? 1 / (own.n + 1) : Real{});
    // u / x - v / (1 - x). A term that is 0 is left out, as its divisor may be 0 too.
    const Real u = x[0] - 1, v = x[1] - 1;
    const Real top = u == 0 ? -v : v == 0 ? u : -gap_of_share(x[2], u, v);
    const Real bottom = (u == 0 ? one : x[2]) * (v == 0 ? one : 1 - x[2]);
    return {{pulled(shape_score(own.a, own.log_a) - of_sum, pull, form.largest[0]),
             pulled(shape_score(own.b, own.log_b) - of_sum, pull, form.largest[1]),
             pulled_quotient(top, bottom, pull, steepest(form))},
            Mask<Real>(own.sure & (own.n < NARROW_COUNT))};
  }
};

}  // namespace tmx
