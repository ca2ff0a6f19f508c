// Entropies and KL divergences, in forms whose large terms do not cancel.
#pragma once

#include "elementwise/poisson_formulas.h"

namespace tmx {

// Of a shape a: the entropy of the gamma distribution with rate 1. A Dirichlet's is a sum of these.
struct GammaEntropy {
  static constexpr const char* NAME = "gamma_entropy";
  static constexpr int INPUTS = 1, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = false;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>&) {
    const Remainders<D> a(x[0]);
    return {
        {0.5 * log_of_any(x[0] / ONE_OVER_TWO_PI) + a.of_log_gamma + (x[0] - 1) * a.of_digamma}};
  }
};

struct GammaEntropyGradient {
  static constexpr const char* NAME = "gamma_entropy_gradient";
  static constexpr int INPUTS = 2, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = false;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>& form) {
    const D slope = (1 - (x[0] - 1) * scaled_trigamma_gap(x[0])) / x[0];
    return {{pulled(slope, x[1], form.largest[0])}};
  }
};

// Of the shapes a and c of two gamma distributions, and the second's rate over the first's: the
// divergence of the second from the first. It is Poisson's from c to a times that ratio, plus terms
// in the remainders of the two shapes. A Dirichlet's is a sum of these.
struct GammaDivergence {
  static constexpr const char* NAME = "gamma_divergence";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = false;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>& form) {
    const D a = x[0], c = x[1], rates[] = {c, a * x[2]};
    const Remainders<D> first(a), second(c);
    const D shapes = (c - a) * first.of_digamma + (second.of_log_gamma - first.of_log_gamma) +
                     0.5 * LogRatio<D>(a, c, 1 / c, a - c).value;
    return {{shapes + PoissonDivergence::apply(rates, form).at[0]}};
  }
};

struct GammaDivergenceGradient {
  static constexpr const char* NAME = "gamma_divergence_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = false;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>& form) {
    const D a = x[0], c = x[1], mean = a * x[2], gap = mean - c;
    const D by_c = (Remainders<D>(a).of_digamma - Remainders<D>(c).of_digamma) -
                   LogRatio<D>(mean, c, 1 / c, gap).value;
    return {{pulled(((a - c) * scaled_trigamma_gap(a) + gap) / a, x[3], form.largest[0]),
             pulled(by_c, x[3], form.largest[1]), pulled(gap / x[2], x[3], form.largest[2])}};
  }
};

// Of the scales of two normal distributions, and the distance between their means.
struct NormalDivergence {
  static constexpr const char* NAME = "normal_divergence";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const Real half = splat<Real>(0.5), excess = (x[0] - x[1]) / x[1], apart = x[2] / x[1];
    const LogRatio<Real> log(x[0], x[1], 1 / x[1], x[0] - x[1]);
    const Real squares = half * excess * excess + half * apart * apart;
    return {{squares - (log.is_near ? log.bend : log.value - excess)},
            Mask<Real>(is_moderate(x[0]) & is_moderate(x[1]))};
  }
};

struct NormalDivergenceGradient {
  static constexpr const char* NAME = "normal_divergence_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Real excess = (x[0] - x[1]) / x[1], apart = x[2] / x[1];
    const Real wider = excess * (excess + 2), spread = wider + apart * apart;
    return {{pulled_quotient(wider, x[0], x[3], form.largest[0]),
             pulled_quotient(-spread, x[1], x[3], form.largest[1]),
             pulled_quotient(apart, x[1], x[3], form.largest[2])},
            Mask<Real>(is_moderate(x[0]) & is_moderate(x[1]) & (spread < Lane<Real>(1e15)))};
  }
};

// From the logarithms of a category's probabilities p and q. One that is 0 stays out of products.
template <class Real>
struct CategoryPair {
  Real p, apart, gain, bend;  // `apart` is log(q / p), `gain` is q - p, and `bend` is their term.

  TMX_INLINE CategoryPair(const Real* x) : p(natural_exp(x[0])), apart(x[1] - x[0]) {
    const Mask<Real> is_near = magnitude(apart) < Lane<Real>(0.34);
    const Real curve = p * apart * apart * exp_curve(apart);
    gain = is_near ? p * apart + curve : natural_exp(x[1]) - p;
    bend = is_near ? curve : gain - counted(p, apart);
    if (in_any_lane((x[0] != x[0]) | (x[1] != x[1]))) {
      const Real mark = (x[0] == x[0]) & (x[1] == x[1]) ? Real{} : splat<Real>(NAN);
      p += mark, gain += mark, bend += mark;
    }
  }
};

// p log(p / q) + q - p. The last two add up to 0 over a row, and keep each term from being
// negative. So the rounding of the rows' totals does not swamp a small divergence.
struct CategoryDivergence {
  static constexpr const char* NAME = "category_divergence";
  static constexpr int INPUTS = 2, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    return {{CategoryPair<Real>(x).bend}};
  }
};

struct CategoryDivergenceGradient {
  static constexpr const char* NAME = "category_divergence_gradient";
  static constexpr int INPUTS = 3, OUTPUTS = 2;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const CategoryPair<Real> pair(x);
    const Real pull = pair.bend == INFINITY ? Real{} : x[2];
    return {{pulled(-counted(pair.p, pair.apart), pull, form.largest[0]),
             pulled(pair.gain, pull, form.largest[1])}};
  }
};

}  // namespace tmx
