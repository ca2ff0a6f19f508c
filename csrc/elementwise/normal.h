// The normal distribution: mu + sigma w, where w is the standard normal quantile of u.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

struct NormalRule {
  static constexpr const char* NAME = "normal";
  static constexpr int STREAM = NORMAL, PARAMETERS = 2, NUMBERS = 1;
  static constexpr Result RESULT = DRAW;

  TMX_INLINE static Variate variate(int) { return AS_NORMAL; }

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return (magnitude(p[0].value) < INFINITY) & (p[1].value >= 0) & (p[1].value < INFINITY);
  }

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return is_under_resolution(p[1], p[0]);
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* w,
                                          const Format<Lane<Real>>& format) {
    return {format.round(p[0].value + (p[1].value * w[0] + p[0].residue))};
  }
};

}  // namespace tmx
