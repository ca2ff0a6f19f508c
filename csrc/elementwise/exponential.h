// The exponential distribution with rate lam: -log(1 - u) / lam.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

struct ExponentialRule {
  static constexpr const char* NAME = "exponential";
  static constexpr int STREAM = EXPONENTIAL, PARAMETERS = 1, NUMBERS = 1;
  static constexpr Result RESULT = DRAW;

  TMX_INLINE static Variate variate(int) { return AS_EXPONENTIAL; }

  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    return (p[0].value > 0) & (p[0].value < INFINITY);
  }

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    return p[0] > 1 / double(FLT_MIN);
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* wait,
                                          const Format<Lane<Real>>& format) {
    const Real x = format.round(wait[0] / p[0].value);
    // Never 0, since users divide by a draw and take its logarithm. NaN stays NaN.
    return {greatest(splat<Real>(format.smallest()), x)};
  }
};

}  // namespace tmx
