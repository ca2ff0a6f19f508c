// The uniform distribution on [low, high): low + (high - low) u, measured from the nearer end.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

template <class D>
TMX_INLINE D uniform_deviation(D low, D high) {
  return (high - low) * 0.28867513459481287;  // Over sqrt(12).
}

struct UniformRule {
  static constexpr const char* NAME = "uniform";
  static constexpr int STREAM = UNIFORM, PARAMETERS = 2, NUMBERS = 1;
  static constexpr Result RESULT = DRAW;

  TMX_INLINE static Variate variate(int) { return AS_UNIFORM; }

  template <class Real>
  TMX_INLINE static Real width_of(const Parameter<Real>* p) {
    return (p[1].value - p[0].value) + (p[1].residue - p[0].residue);
  }

  // Float32 leaves an extreme width to float64.
  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    if constexpr (IS_FLOAT32<Real>)
      return (width_of(p) > 1e-30f) & (width_of(p) < INFINITY) & (p[0].value <= p[1].value);
    return (-INFINITY < p[0].value) & (p[0].value <= p[1].value) & (p[1].value < INFINITY);
  }

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return is_under_resolution(uniform_deviation(p[0], p[1]), p[0]);
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* u,
                                          const Format<Lane<Real>>& format) {
    const Parameter<Real> low = p[0], high = p[1];
    const Real width = width_of(p);
    const Mask<Real> from_low = u[0] > 0;
    Real offset = width * u[0];
    Outcome<Real> outcome;
    if constexpr (IS_FLOAT32<Real>) {
      offset += from_low ? low.residue : high.residue;
    } else {
      offset = width < INFINITY ? offset : high.value * u[0] - low.value * u[0];
    }
    const Real x = outcome.value = format.round((from_low ? low.value : high.value) + offset);

    // Rounding may have reached an end, or passed it. The draw must be under `high` as rounded too,
    // since that is what `x < high` compares with in torch.
    const Real ceiling = format.round(high.value);
    if (__builtin_expect(!in_all_lanes((low.value < x) & (x < ceiling)), false)) {
      Real first = format.round(low.value);
      const Mask<Real> too_low = (first < low.value) | ((first == low.value) & (low.residue > 0));
      first = too_low ? format.above(first) : first;
      const Real last = greatest(format.below(ceiling), first);
      outcome.value = width == 0 ? x : least(last, greatest(first, x));
      outcome.sure = (ceiling == ceiling) & ((first < high.value) | (width == 0));
    }
    return outcome;
  }
};

}  // namespace tmx
