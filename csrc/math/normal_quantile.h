// The normal quantile, with the same bits everywhere.
#pragma once

#include "math/approximate.h"
#include "math/exp_log.h"

namespace tmx {

// The three rational approximations of Wichura's algorithm AS 241 (1988), which are accurate to
// about one part in 1e16.
constexpr double CENTRAL_LIMIT = 0.425, NEAR_TAIL_LIMIT = 5;

template <class D>
TMX_INLINE D central_quantile(D centre) {
  const D r = 0.180625 - centre * centre;
  return centre *
         polynomial(r, 3.3871328727963666080e+0, 1.3314166789178437745e+2, 1.9715909503065514427e+3,
                    1.3731693765509461125e+4, 4.5921953931549871457e+4, 6.7265770927008700853e+4,
                    3.3430575583588128105e+4, 2.5090809287301226727e+3) /
         polynomial(r, 1.0, 4.2313330701600911252e+1, 6.8718700749205790830e+2,
                    5.3941960214247511077e+3, 2.1213794301586595867e+4, 3.9307895800092710610e+4,
                    2.8729085735721942674e+4, 5.2264952788528545610e+3);
}

template <class D>
TMX_INLINE D tail_depth(D q) {
  return square_root(-natural_log(q));
}

template <class D>
TMX_INLINE D near_tail_quantile(D r) {
  return polynomial(r - 1.6, 1.42343711074968357734e+0, 4.63033784615654529590e+0,
                    5.76949722146069140550e+0, 3.64784832476320460504e+0, 1.27045825245236838258e+0,
                    2.41780725177450611770e-1, 2.27238449892691845833e-2,
                    7.74545014278341407640e-4) /
         polynomial(r - 1.6, 1.0, 2.05319162663775882187e+0, 1.67638483018380384940e+0,
                    6.89767334985100004550e-1, 1.48103976427480074590e-1, 1.51986665636164571966e-2,
                    5.47593808499534494600e-4, 1.05075007164441684324e-9);
}

template <class D>
TMX_INLINE D far_tail_quantile(D r) {
  return polynomial(r - 5, 6.65790464350110377720e+0, 5.46378491116411436990e+0,
                    1.78482653991729133580e+0, 2.96560571828504891230e-1, 2.65321895265761230930e-2,
                    1.24266094738807843860e-3, 2.71155556874348757815e-5,
                    2.01033439929228813265e-7) /
         polynomial(r - 5, 1.0, 5.99832206555887937690e-1, 1.36929880922735805310e-1,
                    1.48753612908506148525e-2, 7.86869131145613259100e-4, 1.84631831751005468180e-5,
                    1.42151175831644588870e-7, 2.04426310338993978564e-15);
}

template <class D>
TMX_INLINE D outer_quantile(D r) {
  const D w = near_tail_quantile(r);
  return in_any_lane(r > NEAR_TAIL_LIMIT) ? (r > NEAR_TAIL_LIMIT ? far_tail_quantile(r) : w) : w;
}

struct Unfused {
  template <class F, class... Coefficients>
  TMX_INLINE F operator()(F x, Coefficients... c) const {
    return polynomial(x, c...);
  }
};

// The first half of `normal_tail_quantile`. A loop gains by working it for many numbers first.
template <class F>
TMX_INLINE F narrow_depth(F q) {
  const F both = q + q;
  return natural_log(both * (2 - both)) * -1.44269504f - 5;
}

template <class F>
TMX_INLINE F between_tails(F q) {
  return 1 - (q + q);
}

// It has the sign of `between`.
template <class F>
TMX_INLINE F narrow_quantile(F between, F depth) {
  return normal_slope(depth, Unfused()) * between;
}

// The w >= 0 whose upper tail has probability q <= 1/2. In float32, q must be 2^-16 at least.
template <class Real>
TMX_INLINE Real normal_tail_quantile(Real q) {
  if constexpr (IS_FLOAT32<Real>) {
    return narrow_quantile(between_tails(q), narrow_depth(q));
  } else {
    const Mask<Real> is_central = 0.5 - q <= CENTRAL_LIMIT;
    const Real w = in_any_lane(is_central) ? central_quantile(0.5 - q) : Real{};
    if (!in_any_lane(!is_central)) return w;
    return is_central ? w : outer_quantile(tail_depth(q));
  }
}

}  // namespace tmx
