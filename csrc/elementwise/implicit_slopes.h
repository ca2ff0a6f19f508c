// How a beta or gamma draw moves with its shapes if its cumulative probability F is held fixed
// (Figurnov, Mohamed and Mnih, 2018).
//
// The slope of logit(x) in a is -(dF / da) / g, where g = x^a (1 - x)^b / B(a, b). A gamma draw is
// the limit of u = (a + b) x as b grows, and that slope becomes the one of log(u). So all is
// written in u and c = 1 / (a + b), and a gamma distribution is the case c = 0.
#pragma once

#include "elementwise/formula.h"
#include "math/gamma_function.h"

namespace tmx {

template <class D>
struct Slopes {
  D by_a, by_b;
  Mask<D> sure = {};  // In float32.
};

// Whether float32 serves for a shape. The rounding of a larger one's logarithm would count.
template <class D>
TMX_INLINE Mask<D> is_ordinary(D shape) {
  return (shape > Lane<D>(1e-6)) & (shape < Lane<D>(1e5));
}

// For x <= 1/2.
template <class D>
struct BetaPoint {
  using T = Lane<D>;
  // Beyond it, the terms of `from_below` cancel by more than float32 can spare.
  static constexpr T NARROW_OUTSIDE = 2;

  D a, c, u;
  D other;    // b / (a + b).
  D lead_a;   // The derivative of log(g / a) in a.
  D lead_b;   // That of log(g) in b.
  D outside;  // The log of g's largest value over its value here.
  T tolerance;

  // F = g / a times a sum, in which term n + 1 is term n times x (a + b + n) / (a + 1 + n).
  TMX_INLINE Slopes<D> from_below(Mask<D> used) const {
    D term = used ? splat<D>(1) : D{}, sum = D{}, sum_by_a = D{}, sum_by_b = D{};
    D rises = D{}, falls = D{};  // The derivatives of the logs of a term's factors and divisors.
    for (int n = 0; n < 2000 && in_any_lane(term * (1 + rises) > tolerance); ++n) {
      sum += term, sum_by_a += term * (rises - falls), sum_by_b += term * rises;
      const D up = 1 + T(n) * c, down = a + T(n + 1), inverse = 1 / (up * down);
      const D by_down = inverse * up;
      term *= u * up * by_down, rises += c * inverse * down, falls += by_down;
    }
    return {(sum * lead_a + sum_by_a) / -a, (sum * lead_b + sum_by_b) / -a};
  }

  // Far above the mean those terms cancel. There 1 - F = g / (b x) times a sum, with the factors
  // (a - 1 - n) (1 - x) / ((b + 1 + n) x). It is cut at its smallest term.
  TMX_INLINE Slopes<D> from_above(Mask<D> used) const {
    D term = used ? splat<D>(1) : D{}, term_by_a = D{}, falls = D{};
    D sum = D{}, sum_by_a = D{}, sum_by_b = D{};
    for (int n = 0; n < 200 && in_any_lane(magnitude(term) + magnitude(term_by_a) > tolerance);
         ++n) {
      sum += term, sum_by_a += term_by_a, sum_by_b -= term * falls;
      const D inverse = 1 / (other + T(n + 1) * c), up = a - T(n + 1);
      D factor = (1 - u * c) * inverse / u;
      factor = magnitude(up * factor) < 1 ? factor : D{};
      term_by_a = (term_by_a * up + term) * factor, term *= up * factor, falls += c * inverse;
    }
    return {(sum * (lead_a + 1 / a) + sum_by_a) / (u * other),
            (sum * (lead_b - c / other) + sum_by_b) / (u * other)};
  }

  // Near the mean of a narrow distribution, both sums are long. With t = u / a - 1, a slope y obeys
  //
  //   a t y = log(1 - scale t) + a constant + (1 + t) (other - a c t) dy/dt,
  //
  // where the scale is -1 for a, and a / b for b. Equating powers of t gives each coefficient of y
  // from the next two.
  TMX_INLINE D near_the_mean(D t, D scale) const {
    const D two_ahead = other * scale * scale / a, one_ahead = (2 * other - 1) * scale / a;
    D next = D{}, after = D{}, sum = D{};
    for (int k = tolerance > T(1e-12) ? 18 : 34; k >= 0; --k) {
      const D own = (two_ahead * T(k + 2) * after - T(1) / T(k + 1) + one_ahead * T(k + 1) * next) *
                    (1 / (1 + T(k) * c));
      after = next, next = own, sum = sum * (scale * t) + own;
    }
    return sum * scale / a;
  }

  TMX_INLINE Slopes<D> slopes(Mask<D> fits) const {
    const D t = u / a - 1, odds = a * c / other;
    const Mask<D> is_narrow =
        (a >= 64) & (other >= 64 * c) & (magnitude(t) < T(0.5)) & (magnitude(t * odds) < T(0.5));
    const Mask<D> is_above =
        (!is_narrow) & (t > 0) & (outside > (IS_FLOAT32<D> ? NARROW_OUTSIDE : 17));
    const Mask<D> is_left = IS_FLOAT32<D> ? Mask<D>(is_above | !fits) : is_above;
    Slopes<D> found = from_below(!(is_narrow | is_left));
    if (!IS_FLOAT32<D> && in_any_lane(is_above)) {
      const Slopes<D> own = from_above(is_above);
      found = {is_above ? own.by_a : found.by_a, is_above ? own.by_b : found.by_b};
    }
    if (in_any_lane(is_narrow)) {
      found = {is_narrow ? near_the_mean(t, splat<D>(-1)) : found.by_a,
               is_narrow ? near_the_mean(t, odds) : found.by_b};
    }
    return {found.by_a, found.by_b, !is_left};
  }
};

// Of a shape and the logarithm of a draw of scale 1: the slope of that logarithm.
struct GammaSlope {
  static constexpr const char* NAME = "gamma_slope";
  static constexpr int INPUTS = 2, OUTPUTS = 1;
  static constexpr bool HAS_FLOAT32 = true;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* x, const Form<Lane<D>>& form) {
    const D a = x[0], u = natural_exp(x[1]), outside = (u - a) - a * (x[1] - natural_log(a));
    const BetaPoint<D> point = {
        a, D{}, u, splat<D>(1), x[1] - digamma_after(a), D{}, outside, form.format.epsilon / 4};
    const Slopes<D> own = point.slopes(is_ordinary(a) & (x[1] == x[1]));
    return {{capped(own.by_a, form.format.largest)}, own.sure};
  }
};

// Of a, b and a draw or, with FROM_LOGITS, its logit: the slopes of that logit.
struct BetaSlopes {
  static constexpr const char* NAME = "beta_slopes";
  static constexpr int INPUTS = 3, OUTPUTS = 2;
  static constexpr bool HAS_FLOAT32 = true;

  template <class D>
  TMX_INLINE static Outputs<D> apply(const D* in, const Form<Lane<D>>& form) {
    const D logit = form.options & FROM_LOGITS ? in[2] : log_of_any(in[2] / (1 - in[2]));
    const Mask<D> is_flipped = logit > 0;
    const D a = is_flipped ? in[1] : in[0], b = is_flipped ? in[0] : in[1], total = a + b;
    const D depth = least(magnitude(logit), splat<D>(IS_FLOAT32<D> ? 1e30 : 1e305)),
            odds = natural_exp(-depth);
    const D x = odds / (1 + odds), c = 1 / total;
    const D log_rest = -natural_log1p(odds), log_x = log_rest - depth;
    const D outside = a * (natural_log(a * c) - log_x) - b * (natural_log1p(a / b) + log_rest);
    const BetaPoint<D> point = {a,
                                c,
                                x * total,
                                b * c,
                                log_x + digamma_after(total) - c - digamma_after(a),
                                log_rest + digamma_rise(b, a),
                                outside,
                                form.format.epsilon / 4};
    // The rise of digamma over a small step cancels.
    const Slopes<D> own =
        point.slopes(is_ordinary(a) & is_ordinary(b) & (a > Lane<D>(0.1)) & (logit == logit));
    const D first = is_flipped ? -own.by_b : own.by_a, second = is_flipped ? -own.by_a : own.by_b;
    return {{capped(first, form.format.largest), capped(second, form.format.largest)}, own.sure};
  }
};

}  // namespace tmx
