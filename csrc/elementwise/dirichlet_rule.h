// The Dirichlet distribution: a row of gamma draws, divided by their sum.
//
// The rule gives each draw as a *share*, log(draw / d), where d is its `gamma_offset`. That neither
// underflows for a tiny concentration nor loses the bits that vary for a huge one. The rest is in
// float64: each element's mass is d exp(share - the row's largest share), and the result is the
// mass times the reciprocal of `dirichlet_total`.
//
// A concentration of 0 has the lowest share and the mass -0.0, whose sign keeps its result at 0.
#pragma once

#include "elementwise/gamma.h"

namespace tmx {

struct DirichletRule : FromGammas {
  static constexpr int STREAM = DIRICHLET, PARAMETERS = 1, NUMBERS = 2;
  static constexpr Result RESULT = SHARE;

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return is_concentration(p[0].value) | (p[0].value == 0);
  }

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return p[0] > 1 / (FINEST_SPREAD * FINEST_SPREAD);
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>&) {
    const GammaParts<Real> parts = gamma_parts(p[0], x);
    const Real share = 3 * parts.log1p_t - parts.depth;
    if constexpr (IS_FLOAT32<Real>) {  // Which is never sure of a concentration of 0.
      return {share, parts.sure, parts.accepted};
    } else {
      const Mask<Real> is_absent = p[0].value == 0;
      return {is_absent ? splat<Real>(-DBL_MAX) : share, parts.sure,
              Mask<Real>(parts.accepted | is_absent)};
    }
  }
};

// `under` is the share less the row's largest. A bad element's NaN spreads to its row's total.
template <class D>
TMX_INLINE D dirichlet_mass(D alpha, D under) {
  const D mass = gamma_offset(Parameter<D>{alpha, D{}}) * natural_exp(under);
  return under == under ? (alpha == 0 ? -D{} : mass) : under;
}

// A row's total is the sum, in order, of this many partial sums. Mass i goes to number i % 32.
constexpr int PARTIAL_SUMS = 32;

TMX_INLINE double dirichlet_total(const double* masses, int64_t n) {
  double total = 0;
  if (n <= PARTIAL_SUMS) {
    for (int64_t i = 0; i < n; ++i) total += masses[i];
    return total;
  }
  double partial[PARTIAL_SUMS] = {};
  for (int64_t first = 0; first < n; first += PARTIAL_SUMS) {
    const int64_t count = least<int64_t>(PARTIAL_SUMS, n - first);
    for (int64_t i = 0; i < count; ++i) partial[i] += masses[first + i];
  }
  for (double sum : partial) total += sum;
  return total;
}

// From a mass times the reciprocal of the total. That is NaN if all the row's masses are zero.
template <class D>
TMX_INLINE D dirichlet_draw(D part, const Format<double>& format) {
  const D draw = greatest(splat<D>(format.floor()), format.round(part));
  return raw_bits(part) == raw_bits(-D{}) ? D{} : draw;
}

}  // namespace tmx
