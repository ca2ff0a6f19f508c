// Float32 shortcuts to the count of binomial_rule.h. They are those of poisson_shortcuts.h, for the
// same ranges of the mean, with other terms. docs/internals/error-bounds.md says how the bounds are
// known.
#pragma once

#include "elementwise/binomial_rule.h"
#include "elementwise/poisson_shortcuts.h"

namespace tmx {

// The law in float32. Its mean is mean + residue, or -1 to leave the draw to the rule.
struct NarrowBinomial {
  float mean, residue, chance;
};

TMX_INLINE NarrowBinomial narrow_binomial(double trials, double p) {
  const BinomialLaw law = binomial_law(trials, p);
  const double mean = is_valid_binomial(trials, p) & (trials < MAX_TRIALS) ? law.mean() : -1;
  // Powers of a smaller chance would be subnormal, which is slow, and it changes nothing.
  return {float(mean), float(mean - float(mean)), float(greatest(law.chance, 1e-12))};
}

// Rounding moves a cumulative probability by less than this plus so much times the mean.
constexpr float BINOMIAL_SUM_ERROR = 8e-7f, BINOMIAL_SUM_ERROR_PER_MEAN = 8e-7f;

// 1 / P(0), or 0 for a mean out of the sum's range. It is exp(-mean log(1 - p) / p), and
// -log(1 - p) is 2 atanh(p / (2 - p)).
template <class F>
TMX_INLINE F binomial_sum_total(F mean, F chance) {
  const F inverse = 1.0f / (2.0f - chance), s = chance * inverse;
  const F series =
      horner(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13, 2.0f / 15);
  const auto usable = (mean >= 0.0f) & (mean < SUM_MAX_RATE);
  return usable ? approximate_exp2(mean * 1.44269504f * (inverse * series)) : F{};
}

// P(k + 1) / P(k) is (n - k) odds / (k + 1). So this is Poisson's sum, with a rate that starts at
// n odds and falls by the odds at each step.
template <class F, class I, class U>
struct BinomialSum : PoissonSum<F, I, U> {
  F first_ratio, fall;

  TMX_INLINE void start(F mean, F chance, F total, I head) {
    mean = total > 0.0f ? mean : F{};
    const F inverse = total > 0.0f ? 1.0f / (1.0f - chance) : F{};
    const F error = horner(mean, BINOMIAL_SUM_ERROR, BINOMIAL_SUM_ERROR_PER_MEAN);
    PoissonSum<F, I, U>::start(mean * inverse, total, error, head);
    first_ratio = this->ratio;
    // With no trials, the terms must not come back from zero.
    fall = least(chance * inverse * (1.0f / 16), first_ratio);
  }

  TMX_INLINE void step_twice(int steps) {
    this->ratio = mul_add(fall, splat<F>(-steps), first_ratio);
    this->odd_step(steps);
    this->ratio -= fall;
    this->even_step(steps);
  }
};

// As for `poisson_expansion`, with the variance in place of the rate.
constexpr float BINOMIAL_DROPPED_0 = 0.004f, BINOMIAL_DROPPED_1 = 0.025f;
constexpr float BINOMIAL_DROPPED_3 = 0.002f;
constexpr float BINOMIAL_ROUNDING_0 = 4e-7f, BINOMIAL_ROUNDING_1 = 3e-7f;

// The first terms of `binomial_excess`.
template <class F>
TMX_INLINE auto binomial_expansion(F mean, F residue, F chance, F w) {
  const auto usable = (mean >= EXPANSION_MIN_RATE) & (mean < EXPANSION_MAX_RATE);
  mean = usable ? mean : splat<F>(EXPANSION_MIN_RATE);
  chance = usable ? chance : F{};
  const F variance = mul_add(-chance, mean, mean), sigma = square_root(variance);
  const F inverse = 1.0f / variance, v = w * w, whole = round_down(mean);
  const F d = mul_add(chance, splat<F>(-2), splat<F>(1)), c = d * d;
  const F second = horner(v, horner(c, -1.f / 45, 1.f / 405), horner(c, 7.f / 720, -7.f / 6480),
                          horner(c, 1.f / 240, -1.f / 2160));
  const F even = mul_add(d, mul_add(inverse, second, (v - 1.0f) * (1.f / 6)),
                         (mean - whole) + (residue + 0.5f));
  const F first = horner(v, horner(c, 1.f / 48, -7.f / 144), horner(c, -1.f / 48, 1.f / 144));
  const F third = horner(v, horner(c, 181.f / 23040, 349.f / 34560, -433.f / 622080),
                         horner(c, -1.f / 1920, -59.f / 17280, 1.f / 2430),
                         horner(c, -13.f / 23040, -1.f / 1280, 1.f / 69120));
  const F spread = sigma * w;
  const F x = mul_add(spread * inverse, mul_add(inverse, third, first), even) + spread;
  const F dropped = mul_add(horner(v * v, BINOMIAL_DROPPED_1, BINOMIAL_DROPPED_3), v,
                            splat<F>(BINOMIAL_DROPPED_0));
  const F rounding =
      horner(v, NORMAL_ERROR + BINOMIAL_ROUNDING_0, NORMAL_ERROR + BINOMIAL_ROUNDING_1);
  const F error = mul_add(dropped, inverse * inverse, sigma * rounding);
  // The last test keeps as far from the count n, which is mean / chance, as from the count 0.
  const auto within =
      usable & (v < NORMAL_LIMIT * NORMAL_LIMIT) & ((mean + spread) * chance < mean);
  return clear_count(mean, whole, spread, x, error, within);
}

}  // namespace tmx
