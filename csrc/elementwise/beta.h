// The beta distribution: x / (x + y), for gamma draws with shapes a and b.
#pragma once

#include "elementwise/gamma.h"

namespace tmx {

struct BetaRule : FromGammas {
  static constexpr const char* NAME = "beta";
  static constexpr int STREAM = BETA, PARAMETERS = 2, NUMBERS = 4;
  static constexpr Result RESULT = DRAW;

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return is_concentration(p[0].value) & is_concentration(p[1].value);
  }

  // Concentrations under 1 put draws at the ends in any dtype.
  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    const D a = greatest(p[0], splat<D>(1)), b = greatest(p[1], splat<D>(1)), total = a + b;
    return is_under_resolution(square_root(b / total / a) * (a / total), a / total);
  }

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return least(p[0].value, p[1].value) * Lane<Real>(1 / NARROW_SHAPE);
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* variates,
                                          const Format<Lane<Real>>& format) {
    const GammaParts<Real> a = gamma_parts(p[0], variates), b = gamma_parts(p[1], variates + 2);
    // Only the difference of the depths counts, so tiny shapes do not give 0 / 0.
    const Real deeper = a.depth - b.depth, factor = exp_of_depth(-magnitude(deeper));
    const Real x = deeper > 0 ? a.cubed() * factor : a.cubed();
    const Real y = deeper > 0 ? b.cubed() : b.cubed() * factor;
    const Real from_end = least(x, y) / (x + y);  // So that a draw near 1 is rounded only once.
    const Real draw = format.round(x < y ? from_end : 1 - from_end);
    const Real inside =
        least(splat<Real>(1 - format.epsilon / 2), greatest(splat<Real>(format.floor()), draw));
    return {inside, Mask<Real>(a.sure & b.sure), Mask<Real>(a.accepted & b.accepted)};
  }
};

// log(x / y) for the same draw. Gradients are taken there, since it is never clamped.
struct BetaLogitRule : BetaRule {
  static constexpr const char* NAME = "beta_logit";

  template <class Real>
  TMX_INLINE static Real sharpness(const Parameter<Real>* p) {
    return FromGammas::sharpness(p);
  }

  template <class Real, class X>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const X* variates,
                                          const Format<Lane<Real>>& format) {
    const GammaParts<Real> a = gamma_parts(p[0], variates), b = gamma_parts(p[1], variates + 2);
    Outcome<Real> outcome = {Real{}, Mask<Real>(a.sure & b.sure),
                             Mask<Real>(a.accepted & b.accepted)};
    if constexpr (IS_FLOAT32<Real>) {
      outcome.value = natural_log(a.cubed() / b.cubed());
      outcome.sure = outcome.sure & (greatest(p[0].value, p[1].value) < 1e12f);
    } else {
      outcome.value = natural_log(a.cubed()) - natural_log(b.cubed());
    }
    const Real limit = splat<Real>(format.largest / 2), logit = outcome.value + (b.depth - a.depth);
    outcome.value = format.round(least(limit, greatest(-limit, logit)));
    return outcome;
  }
};

}  // namespace tmx
