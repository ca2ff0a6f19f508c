// The normal distribution restricted to [low, high], by inversion, and the slopes of its draws.
//
// In deviations from the mean the range is [a, b]. It is mirrored if need be, so that a + b >= 0.
// Usually a draw is the normal quantile of its share of the range's probability. That would
// underflow far out, and cancel in a narrow range. There the distance t from a is drawn from the
// density (1 + ct) exp(-(a + c)(t + ct^2 / 2)), whose integral is elementary. With 2c^2 + ac = 1
// its logarithm is the normal's up to c^3 t^3 / 3, which moves no probability by as much as 2e-9.
#pragma once

#include "elementwise/formula.h"
#include "elementwise/normal.h"
#include "elementwise/uniform.h"
#include "math/normal_tail.h"

namespace tmx {

constexpr double FAR_OUT = 32, NARROWEST = 0x1p-11;
// Float32 errs by up to 2.5e-7 in the normal's probability, which is too much for a range with
// less.
constexpr float LEAST_FLOAT32_MASS = 0.3f;
constexpr double ENDLESS = 1e150;  // So many deviations count as infinite, and have a square.

// A range after mirroring, and the shares of it that lie under and over a draw.
template <class Real>
struct Truncation {
  Real a, b, under, over;
  Mask<Real> is_mirrored;

  TMX_INLINE Truncation(Real low, Real high, Real signed_u) : is_mirrored(low + high < 0) {
    const Real u = mirror(signed_u);
    a = is_mirrored ? -high : low, b = is_mirrored ? -low : high;
    under = u > 0 ? u : 1 + u, over = u > 0 ? 1 - u : -u;
  }

  TMX_INLINE Real mirror(Real x) const { return is_mirrored ? -x : x; }

  TMX_INLINE Mask<Real> needs_edge(Real width) const { return (a > FAR_OUT) | (width < NARROWEST); }
};

// The usual way. `level` is the normal's probability under the draw, from the nearer end.
template <class Real>
struct ByQuantile {
  Real mass, level;

  TMX_INLINE static Real beyond(Real w) {
    w = least(w, splat<Real>(IS_FLOAT32<Real> ? 12 : 37));  // No tail is subnormal.
    return natural_exp(w * w * Lane<Real>(-0.5)) * scaled_normal_tail(w);
  }

  TMX_INLINE explicit ByQuantile(const Truncation<Real>& range) {
    const Real near = beyond(magnitude(range.a)), far = beyond(range.b);
    mass = (range.a < 0 ? 1 - near : near) - far;
    const Real lower = (range.a < 0 ? near : 1 - near) + range.under * mass;
    const Real upper = far + range.over * mass;
    level = lower < upper ? lower : -upper;
  }

  TMX_INLINE Real z() const { return variate_of(AS_NORMAL, level); }
};

// The way from the edge. Of that density, `past` lies beyond the range and `tail` beyond the draw.
template <class D>
struct FromEdge {
  D c, t, past, tail;
  Mask<D> is_flat;

  TMX_INLINE FromEdge(const Truncation<D>& range, D width) {
    const D a = least(range.a, splat<D>(ENDLESS));
    c = 2 / (a + square_root(a * a + 8));
    D hazard = (range.a + c) * width * (1 + c * width * 0.5);
    is_flat = !(hazard > 1e-30);
    hazard = is_flat ? D{} : hazard;
    past = natural_exp(-hazard);
    const D mass = hazard < 0.34 ? hazard - hazard * hazard * exp_curve(-hazard) : 1 - past;
    const D below = range.under * mass;
    tail = past + range.over * mass;
    const D s = -(below < 0.5 ? natural_log1p(-below) : natural_log(tail)) / (range.a + c);
    t = is_flat ? width * range.under : 2 * s / (1 + square_root(1 + 2 * c * s));
  }
};

// The parameters are mu, sigma, low and high.
struct TruncatedNormalRule {
  static constexpr const char* NAME = "truncated_normal";
  static constexpr int STREAM = TRUNCATED_NORMAL, PARAMETERS = 4, NUMBERS = 1;
  static constexpr Result RESULT = DRAW;
  static constexpr bool HAS_STEPS = true;

  TMX_INLINE static Variate variate(int) { return AS_UNIFORM; }

  // The limit on mu keeps its distance from an end finite. Float32 leaves extremes to float64.
  template <class Real>
  TMX_INLINE static Mask<Real> is_valid(const Parameter<Real>* p) {
    const Real mu = magnitude(p[0].value), sigma = p[1].value, low = p[2].value, high = p[3].value;
    if constexpr (IS_FLOAT32<Real>) {
      return (mu < 1e30f) & (sigma > 1e-30f) & (sigma < 1e30f) & (low < high);
    } else {
      return (mu <= 1e290) & (sigma >= 0) & (sigma < INFINITY) & (low <= high) & (low < INFINITY) &
             (high > -INFINITY);
    }
  }

  template <class D>
  TMX_INLINE static Mask<D> is_coarse(const D* p) {
    const D mode = least(greatest(p[0], p[2]), p[3]), if_flat = uniform_deviation(p[2], p[3]);
    const D if_wide = p[1] * (p[1] / greatest(p[1], magnitude(mode - p[0])));
    return is_under_resolution(if_flat < if_wide ? if_flat : if_wide, mode);
  }

  template <class F>
  TMX_INLINE static F distance(Parameter<F> from, Parameter<F> to) {
    const F rounded = to.value - from.value;
    return magnitude(rounded) < INFINITY ? rounded + (to.residue - from.residue) : rounded;
  }

  // NaN if float32 is too coarse for the range.
  template <class F>
  TMX_INLINE static F level(const Parameter<F>* p, F u) {
    const F sigma = p[1].value;
    const Truncation<F> range(distance(p[0], p[2]) / sigma, distance(p[0], p[3]) / sigma, u);
    const ByQuantile<F> own(range);
    return nan_unless(own.mass >= LEAST_FLOAT32_MASS, range.mirror(own.level));
  }

  template <class F>
  TMX_INLINE static Outcome<F> from_normal(const Parameter<F>* p, const F* z,
                                           const Format<float>& format) {
    const F x = NormalRule::attempt(p, z, format).value;
    return {x, Mask<F>((p[2].value < x) & (x < p[3].value))};
  }

  template <class Real>
  TMX_INLINE static Outcome<Real> attempt(const Parameter<Real>* p, const Real* u,
                                          const Format<Lane<Real>>& format) {
    if constexpr (IS_FLOAT32<Real>) {
      const Real z = quick_variate(AS_NORMAL, level(p, u[0]));
      return from_normal(p, &z, format);
    } else {
      const Real mu = p[0].value, sigma = p[1].value, low = p[2].value, high = p[3].value;
      const Real unit = sigma == 0 ? splat<Real>(DBL_MIN) : sigma, width = (high - low) / unit;
      const Truncation<Real> range((low - mu) / unit, (high - mu) / unit, u[0]);
      const Mask<Real> from_edge = range.needs_edge(width);
      Real x = {};
      if (!in_all_lanes(from_edge)) x = mu + sigma * range.mirror(ByQuantile<Real>(range).z());
      if (in_any_lane(from_edge)) {
        const FromEdge<Real> own(range, width);
        const Real offset = own.is_flat ? (high - low) * range.under : sigma * own.t;
        x = from_edge ? (range.is_mirrored ? high - offset : low + offset) : x;
      }
      Outcome<Real> outcome = rounded_within(low, high, x, format);
      outcome.sure = outcome.sure & (u[0] == u[0]);
      return outcome;
    }
  }

  // It is not sure if the format has no number in the range.
  template <class D>
  TMX_INLINE static Outcome<D> rounded_within(D low, D high, D x, const Format<double>& format) {
    x = format.round(x < low ? low : x > high ? high : x);
    if (in_all_lanes((low <= x) & (x <= high))) return {x};
    const D inside = x < low ? format.above(x) : x > high ? format.below(x) : x;
    const Mask<D> is_held = (low == high) | ((low <= inside) & (inside <= high));
    return {low == high ? x : inside, is_held};
  }
};

// From the ends and the width in deviations, and a draw's uniform number: its slopes in mu, sigma,
// low and high, with that number held still.
struct TruncatedNormalSlopes {
  static constexpr const char* NAME = "truncated_normal_slopes";
  static constexpr int INPUTS = 4, OUTPUTS = 4;
  static constexpr bool HAS_FLOAT32 = true;

  template <class Real>
  TMX_INLINE static Outputs<Real> apply(const Real* x, const Form<Lane<Real>>&) {
    using T = Lane<Real>;
    const auto finite = [](Real y) { return capped(y, IS_FLOAT32<Real> ? T(1e15) : T(ENDLESS)); };
    const Truncation<Real> range(finite(x[0]), finite(x[1]), x[3] < T(0.5) ? x[3] : x[3] - 1);
    const ByQuantile<Real> usual(range);
    const Real z = usual.z(), width = finite(x[2]);
    Real by_a = range.over * density_ratio(range.a, z),
         by_b = range.under * density_ratio(range.b, z);
    Real by_mu = 1 - by_a - by_b, by_sigma = z - range.a * by_a - range.b * by_b;
    Mask<Real> sure = Real{} == Real{};
    if constexpr (IS_FLOAT32<Real>) {
      sure = (usual.mass >= LEAST_FLOAT32_MASS) & (magnitude(usual.level) > NEAR_END<Real>);
    } else if (const Mask<Real> from_edge = range.needs_edge(width); in_any_lane(from_edge)) {
      const FromEdge<Real> own(range, width);  // The same, in forms that do not cancel.
      const Real share = range.under * own.past / own.tail, shrink = 1 / (1 + own.c * own.t);
      by_mu = from_edge ? own.c * (own.t - width * share) * shrink : by_mu;
      by_a = from_edge ? range.over / own.tail * shrink : by_a;
      by_b = from_edge ? share * (1 + own.c * width) * shrink : by_b;
      by_sigma = from_edge ? own.t + range.a * by_mu - width * by_b : by_sigma;
    }
    const Real by_low = range.is_mirrored ? by_b : by_a, by_high = range.is_mirrored ? by_a : by_b;
    return {{by_mu, range.mirror(by_sigma), by_low, by_high}, sure};
  }

  // The normal's density at an end, over that at z.
  template <class Real>
  TMX_INLINE static Real density_ratio(Real end, Real z) {
    return natural_exp((z - end) * (z + end) * Lane<Real>(0.5));
  }
};

}  // namespace tmx
