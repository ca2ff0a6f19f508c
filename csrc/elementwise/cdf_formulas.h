// Cumulative probabilities and quantiles, with a small relative error in the lower tail too.
// scripts/coefficients.py computes the tables.
#pragma once

#include "elementwise/density_formulas.h"
#include "math/normal_quantile.h"
#include "math/normal_tail.h"

namespace tmx {

constexpr double ROOT_OF_TWO_PI = 2.5066282746310002;

// From a mean, a scale and a value: the standard score, and e^(-z^2 / 2). That would multiply the
// rounding of z by z^2, so each rounding is carried along.
template <class Real>
struct StandardScore {
  Real z, bell;
  Mask<Real> sure;

  TMX_INLINE StandardScore(const Real* x) {
    using T = Lane<Real>;
    const Rounded<Real> gap = exact_sum(x[2], -x[0]);
    const Real score = gap.value / x[1], last = splat<Real>(LAST_DEVIATION);
    const Mask<Real> is_far = magnitude(score) >= last;
    z = is_far ? times_sign(last, score) : score;
    const Rounded<Real> back = exact_product(z, x[1]), square = exact_product(z, z);
    const Real rest = (((gap.value - back.value) - back.error) + gap.error) / x[1];
    const Real lost = magnitude(rest) < T(1e-4) ? T(0.5) * square.error + z * rest : Real{};
    bell = nan_unless(z == z, natural_exp(T(-0.5) * square.value) * (1 - lost));
    sure = is_moderate(x[1]) & (magnitude(gap.value) < T(1e30));
  }
};

struct NormalCdf {
  static constexpr const char* NAME = "normal_cdf";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const StandardScore<Real> own(x);
    const Real tail = own.bell * scaled_normal_tail(magnitude(own.z));
    return {{own.z < 0 ? tail : own.z == 0 ? splat<Real>(0.5) : 1 - tail}, own.sure};
  }
};

struct NormalCdfGradient {
  static constexpr const char* NAME = "normal_cdf_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    const StandardScore<Real> own(x);
    const Real slope = own.bell * Lane<Real>(1 / ROOT_OF_TWO_PI) / x[1];
    return {{pulled(-slope, x[3], form.largest[0]), pulled(-own.z * slope, x[3], form.largest[1]),
             pulled(slope, x[3], form.largest[2])},
            Mask<Real>(own.sure & (magnitude(own.z) < 9))};
  }
};

// The standard normal's quantile.
template <class Real>
TMX_INLINE Outputs<Real> standard_quantile(Real level) {
  const Real tail = least(level, 1 - level);
  Real w = normal_tail_quantile(tail);
  if constexpr (!IS_FLOAT32<Real>) {
    const Mask<Real> is_usual = tail > 1e-300;
    if (in_any_lane(!is_usual)) {
      const Real far = far_tail_quantile(square_root(-log_of_any(tail)));
      w = is_usual ? w : tail == 0 ? splat<Real>(INFINITY) : far;
    }
  }
  return {{nan_unless(level == level, level < Lane<Real>(0.5) ? -w : w)},
          tail >= Lane<Real>(0x1p-16)};
}

// Of a mean, a scale and a level.
struct NormalQuantile {
  static constexpr const char* NAME = "normal_quantile";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    const Outputs<Real> standard = standard_quantile(x[2]);
    const Real step = x[1] * standard.at[0], value = x[0] + step;
    // The mean must not cancel much of the step, whose rounding would then count for more.
    return {
        {value},
        Mask<Real>(standard.sure & is_moderate(x[1]) & (magnitude(step) <= 2 * magnitude(value)))};
  }
};

struct NormalQuantileGradient {
  static constexpr const char* NAME = "normal_quantile_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 3;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>& form) {
    using T = Lane<Real>;
    const Outputs<Real> standard = standard_quantile(x[2]);
    const Real w = standard.at[0], bell = nan_unless(w == w, natural_exp(T(-0.5) * w * w));
    return {{x[3], pulled(w, x[3], form.largest[1]),
             pulled_quotient(x[1] * T(ROOT_OF_TWO_PI), bell, x[3], form.largest[2])},
            Mask<Real>(standard.sure & is_moderate(x[1]))};
  }
};

// Temme's expansion of the gamma's tails, summed as by Gil, Segura and Temme (2012): in powers of
// eta, with coefficients b(m - 1) = f(m) + (m + 1) b(m + 1) / a, from the last f back to f(M).
template <class D>
struct TemmeSum {
  D sum = D{}, b_0 = D{}, b_1 = D{};

  template <int M = 1, class... Rest>
  TMX_INLINE void add(D eta, D inverse_shape, double f, Rest... rest) {
    if constexpr (sizeof...(rest) > 0) add<M + 1>(eta, inverse_shape, rest...);
    const D own = f + double(M + 1) * inverse_shape * b_1;
    b_1 = b_0, b_0 = own, sum = sum * eta + own;
  }
};

// Of a rate, a value and a shape. The shape is last since its slope is GammaSlope's.
struct GammaCdf {
  static constexpr const char* NAME = "gamma_cdf";
  static constexpr int INPUTS = 3, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = false;

  // For a shape from 12, and a depth of at most half of it. Then eta is from -1 to 1.
  template <class D>
  TMX_INLINE static D near_the_mean(D a, D u, D depth) {
    const D w = square_root(2 * depth), inverse = 1 / a, root = square_root(inverse);
    const D eta = times_sign(w * root, u - a);
    TemmeSum<D> series;
    series.add(eta, inverse, -0.33333333333333331, 0.083333333333333329, -0.014814814814814815,
               0.0011574074074074073, 0.00035273368606701942, -0.00017875514403292180,
               0.000039192631785224377, -0.0000021854485106799920, -0.0000018540622107151600,
               8.2967113409530865e-7, -1.7665952736826078e-7, 6.7078535434014984e-9,
               1.0261809784240309e-8, -4.3820360184533529e-9, 9.1476995822367902e-10,
               -2.5514193994946248e-11, -5.8307721325504256e-11, 2.4361948020667415e-11,
               -5.0276692801141755e-12, 1.1004392031956135e-13, 3.3717632624009851e-13,
               -1.3923887224181621e-13, 2.8534893807047445e-14, -5.1391118342425723e-16,
               -1.9752288294349442e-15, 8.0995211567045613e-16);
    const D skew = series.sum * root / (ROOT_OF_TWO_PI * (1 + series.b_1 * inverse));
    const D normal = scaled_normal_tail(least(w, splat<D>(LAST_DEVIATION)));
    const D tail = natural_exp(-depth) * (normal + times_sign(skew, u - a));
    return u < a ? tail : 1 - tail;
  }

  // Poisson's probabilities of a, a + 1 and so on, at the rate u.
  template <class D>
  TMX_INLINE static D from_below(D a, D u, Mask<D> used, double tolerance) {
    D term = used ? splat<D>(1) : D{}, sum = D{};
    for (double n = 1; in_any_lane(term > tolerance * sum); ++n) sum += term, term *= u / (a + n);
    return least(sum * natural_exp(poisson_log_prob(u, a).at[0]), splat<D>(1));
  }

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>& form) {
    const D a = x[2], u = x[0] * x[1], rates[] = {a, u};
    const D depth = PoissonDivergence::apply(rates, form).at[0];
    const double tolerance = form.format.epsilon / 16;
    const Mask<D> is_valid = (a > 0) & (a < INFINITY) & (u >= 0);
    // The upper tail is under e^-depth.
    const Mask<D> is_one = (u > a) & !(depth < (tolerance > 1e-12 ? 19. : 39.));
    const Mask<D> is_near = (a >= 12) & (2 * depth <= a) & !is_one;
    const Mask<D> is_summed = is_valid & !(is_one | is_near);
    D value = splat<D>(1);
    if (in_any_lane(is_near)) value = is_near ? near_the_mean(a, u, depth) : value;
    if (in_any_lane(is_summed)) value = is_summed ? from_below(a, u, is_summed, tolerance) : value;
    return {{nan_unless(is_valid, value)}};
  }
};

struct GammaCdfGradient {
  static constexpr const char* NAME = "gamma_cdf_gradient";
  static constexpr int INPUTS = 4, OUTPUTS = 2;
  static constexpr bool HAS_FLOAT32 = false;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<double>& form) {
    const D point[] = {x[2], x[0], x[1]}, log = GammaLogProb::apply(point, form).at[0];
    const D density = nan_unless(log == log, natural_exp(log));
    const D by_rate = (x[1] == 0) | (density == 0) ? D{} : density * x[1] / x[0];
    return {{pulled(by_rate, x[3], form.largest[0]), pulled(density, x[3], form.largest[1])}};
  }
};

}  // namespace tmx
