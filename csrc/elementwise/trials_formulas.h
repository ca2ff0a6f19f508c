// The log-probabilities of the binomial and the negative binomial, as torch parametrizes them.
//
// Both have k successes of probability p and m failures of probability q. For the binomial, m is
// the total less k. With the option NEGATIVE, m is the total, and the probability has a further
// factor m / n, where n = k + m. With Z = n + 2, Stirling's formula gives
//
//   log P = kernel(k, p Z) + kernel(m, q Z) + log(Z^3 / (2 pi (k + 1) (m + 1))) / 2 - log(n + 1)
//           + stirling_error(Z) - stirling_error(k + 1) - stirling_error(m + 1),
//
// where the kernel is Poisson's, of poisson_formulas.h.
#pragma once

#include "elementwise/poisson_formulas.h"

namespace tmx {

template <class Real>
struct Chances {
  Real p, q;
};

// A lane of NaN gives numbers, which the caller must not use.
template <class Real>
TMX_INLINE Chances<Real> chances_of_logit(Real logit) {
  const Real odds = natural_exp(-magnitude(logit)), likelier = 1 / (1 + odds);
  return {logit > 0 ? likelier : odds * likelier, logit > 0 ? odds * likelier : likelier};
}

// From the inputs that both formulas start with: a total, a probability or logit, and a count.
template <class Real>
struct Trials {
  Real k, m, p, q;
  Real beyond = Real{};  // What capping the logit takes from the log-probability.
  Mask<Real> is_valid, sure;

  TMX_INLINE Trials(const Real* x, int options)
      : k(x[2]), m(options & NEGATIVE ? x[0] : x[0] - x[2]), p(x[1]), q(1 - x[1]) {
    if (options & FROM_LOGITS) {
      const Real rarer = x[1] > 0 ? m : k, size = magnitude(x[1]);
      const Real limited = rarer == 0 ? size : least(splat<Real>(-LOWEST_LOGIT), size);
      const Chances<Real> chances = chances_of_logit(x[1] > 0 ? limited : -limited);
      p = chances.p, q = chances.q, beyond = counted(rarer, limited - size);
    }
    is_valid = (x[1] == x[1]) & (x[0] >= 0) & (p >= 0) & (q >= 0);
    sure = is_moderate(least(p, q)) & (k + m < NARROW_COUNT) & is_moderate(m == 0 ? m + 1 : m) &
           (least(p * m, q * k) <= NARROW_VARIANCE);
  }
};

struct TrialsLogProb {
  static constexpr const char* NAME = "trials_log_prob";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Trials<Real> own(x, form.options);
    const Real k = own.k, m = own.m, p = own.p, q = own.q, n = k + m, one = splat<Real>(1);
    // If either count is 0, the result is k log(p) + m log(q). It may be tiny, and so must not be a
    // difference. These choices make the two ratios p and q themselves.
    const Mask<Real> is_edge = (k == 0) | (m == 0);
    const Real zk = is_edge ? one : k + 1, zm = is_edge ? one : m + 1, all = is_edge ? one : n + 2;
    const Real wk = 1 / zk, wm = 1 / zm, gap = p * zm - q * zk;
    const LogRatio<Real> of_k(p * all, zk, wk, is_edge ? -q : gap);
    const LogRatio<Real> of_m(q * all, zm, wm, is_edge ? -p : -gap);

    Real factor = square_root(all * wk * wm * Lane<Real>(ONE_OVER_TWO_PI)) * (all / (n + 1));
    Mask<Real> is_impossible = (k < 0) | (m < 0);
    if (form.options & NEGATIVE) {
      factor *= m / n;
      is_impossible = is_impossible | ((m == 0) & (k > 0));
    }
    const Real errors = stirling_error(1 / all) - stirling_error(wk) - stirling_error(wm);
    const Real rest = (IS_FLOAT32<Real> ? natural_log(factor) : log_of_any(factor)) + errors;
    const Real value = is_edge ? counted(k, of_k.value) + counted(m, of_m.value)
                               : of_k.kernel(k, zk, gap) + of_m.kernel(m, zm, -gap) + rest;
    return {{nan_unless(own.is_valid, is_impossible ? splat<Real>(-INFINITY) : value + own.beyond)},
            own.sure};
  }
};

// For the total, and for the probability or logit.
struct TrialsLogProbGradient {
  static constexpr const char* NAME = "trials_log_prob_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 2;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const Trials<Real> own(x, form.options);
    const Real k = own.k, m = own.m, p = own.p, q = own.q;
    const bool from_logits = form.options & FROM_LOGITS;
    // An impossible count has no gradient, unless it has a finite one in a logit.
    Mask<Real> is_impossible = (k < 0) | (m < 0);
    if (!from_logits) is_impossible = is_impossible | ((p == 0) & (k > 0)) | ((q == 0) & (m > 0));
    const Real pull = is_impossible ? Real{} : x[3];
    // In a probability it is k / p - m / q. A term that is 0 is left out, as its divisor may be
    // too.
    const Real one = splat<Real>(1), by_logit = k * q - m * p;
    const Real top = from_logits ? by_logit : k == 0 ? -m : m == 0 ? k : by_logit;
    const Real bottom = from_logits ? one : (k == 0 ? one : p) * (m == 0 ? one : q);
    const Real by_parameter = pulled_quotient(top, bottom, pull, form.largest[1]);
    Outputs<Real> values = {{Real{}, nan_unless(own.is_valid, by_parameter)}, own.sure};
    if (form.options & SKIPS_FIRST) return values;
    const Real start = form.options & NEGATIVE ? m : m + 1;
    Real log_q = LogRatio<Real>(q, one, one, -p).value;
    if (from_logits) log_q = x[1] > Lane<Real>(-LOWEST_LOGIT) ? -x[1] : log_q;
    const Real by_total = (k == 0 ? Real{} : digamma_rise(start, k)) + log_q;
    values.at[0] = nan_unless(own.is_valid, pulled(by_total, pull, form.largest[0]));
    return values;
  }
};

// Samplers draw from the exponentials of logits, so these have the same bits everywhere.
struct Exp {
  static constexpr const char* NAME = "exp";
  static constexpr int INPUTS = 1, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = false;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    return {{x[0] == x[0] ? natural_exp(x[0]) : x[0]}};
  }
};

}  // namespace tmx
