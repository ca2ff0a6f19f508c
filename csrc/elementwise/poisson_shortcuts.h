// Float32 shortcuts to the count of poisson_rule.h, from a draw's head alone. Each carries a
// bound on its own error, and answers UNDECIDED unless the draw is clear of the nearest boundary
// between counts by that bound. A rate out of its range, a bad one included, is UNDECIDED too.
// docs/internals/error-bounds.md derives the bounds.
#pragma once

#include "math/approximate.h"

namespace tmx {

constexpr int32_t UNDECIDED = -1;

// The ranges overlap, so that one can settle most of what another leaves.
constexpr float SHORT_SUM_MAX_RATE = 0.5f;
constexpr float SUM_MAX_RATE = 12;
constexpr float EXPANSION_MIN_RATE = 4;
constexpr float EXPANSION_MAX_RATE = 0x1p30f;

// How far rounding can move u e^rate relative to a partial sum of the series.
constexpr float SHORT_SUM_SLACK = 2e-6f;

// For rates so small that counts past 3 are rare, `PoissonSum` below with no loop. In plain code:
//
//   sums = {1, one, two, three};  // The series of e^rate, up to each power of the rate.
//   for (k = 0; k < 4; ++k) {
//     if (low < sums[k]) return high < sums[k] ? k : UNDECIDED;
//   }
//   return UNDECIDED;
template <class F, class I>
TMX_INLINE I poisson_short_sum(F given, I head) {
  const F rate = greatest(given, splat<F>(4e-9f));  // Powers of less are subnormal, which is slow.
  const F square = rate * rate, one = rate + 1.0f;
  const F two = mul_add(square, splat<F>(1.f / 2), one);
  const F three = mul_add(square, rate * (1.f / 6), two);
  // The last coefficient stands for all the later terms too.
  const F rest = horner(rate, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 4725);
  const F target = approximate_uniform(head) * mul_add(square * square, rest, three);
  const F low = target - SHORT_SUM_SLACK, high = target + SHORT_SUM_SLACK;
  const F next = low < one ? (low < 1.0f ? splat<F>(1) : one) : (low < two ? two : three);
  const I count = low < one ? (low < 1.0f ? I{} : I{} + 1) : (low < two ? I{} + 2 : I{} + 3);
  return (high < next) & (given >= 0.0f) & (given < SHORT_SUM_MAX_RATE) ? count : I{} + UNDECIDED;
}

// After this many terms, the sum at SUM_MAX_RATE is within rounding of e^rate.
constexpr int SUM_TERMS = 36;

// Rounding moves a cumulative probability by less than SUM_ERROR + SUM_ERROR_PER_RATE * rate.
constexpr float SUM_ERROR = 8e-7f, SUM_ERROR_PER_RATE = 2.5e-7f;

// e^rate, or 0 for a rate out of the sum's range.
template <class F>
TMX_INLINE F poisson_sum_total(F rate) {
  return (rate >= 0.0f) & (rate < SUM_MAX_RATE) ? approximate_exp2(rate * 1.44269504f) : F{};
}

struct SumFactors {
  float of_step[SUM_TERMS] = {};

  constexpr SumFactors() {
    double factor = -1;
    int k = 0;
    for (float& entry : of_step) entry = float(factor *= 16.0 / ++k);
  }
};

// -16^k / k! for k = step + 1.
TMX_INLINE float sum_factor(int step) {
  // Without the braces, nvcc 13.0 fills the table with zeros and nvcc 12.8 refuses it.
  static constexpr SumFactors factors{};
  return factors.of_step[step];
}

// Subtracts rate^k / k! from u e^rate until nothing is left. In plain code:
//
//   rest = (u + error) * exp(rate);
//   closest = INFINITY;
//   for (k = 0; (rest -= pow(rate, k) / factorial(k)) >= 0; ++k) closest = rest;
//   return closest > slack ? k : UNDECIDED;
//
// Lanes cannot leave a loop one at a time, so all go on subtracting, and the count is worked out
// afterwards. It is the number of k at which `rest` was not negative. To save instructions, only
// the even k are counted, and the parity comes from whether `closest` was set at an odd k:
//
//   k       0    1    2    3    4
//   rest  5.0  3.0  1.0 -0.3 -1.0    closest_even = 1.0, closest_odd = 3.0, overshoots = -1
//
// Two even k were not negative, so the count is 3 or 4. The closest is at an even k, so it is 3.
template <class F, class I, class U>
struct PoissonSum {
  // `power` is (rate / 16)^k, and `sum_factor` has the 16^k, so that neither overflows.
  F ratio, power, rest, slack;
  // The bits of the smallest non-negative `rest` at even and at odd k. As unsigned integers,
  // non-negative floats keep their order and negative ones are larger, so `least` skips those.
  U closest_even, closest_odd;
  I overshoots;  // Minus the number of even k at which `rest` was negative.

  // `u` is raised by the bound on the error, so that only a `rest` just above zero is in doubt.
  TMX_INLINE void start(F rate, F total, I head) {
    rate = total > 0.0f ? rate : F{};
    start(rate, total, horner(rate, SUM_ERROR, SUM_ERROR_PER_RATE), head);
  }

  TMX_INLINE void start(F rate, F total, F error, I head) {
    const auto usable = total > 0.0f;
    slack = (error + error) * total;
    ratio = rate * (1.0f / 16);
    power = splat<F>(1);
    rest = mul_add(approximate_uniform(head) + error, total, splat<F>(-1));
    closest_even = usable ? bit_cast<U>(rest) : U{};  // Zero is under any slack: UNDECIDED.
    closest_odd = ~U{};
    overshoots = bit_cast<I>(rest) >> 31;  // rest < 0 ? -1 : 0
  }

  // The 1e-20 keeps `power` from turning subnormal, which is slow.
  TMX_INLINE U subtract(float factor) {
    power = mul_add(power, ratio, splat<F>(1e-20f));
    rest = mul_add(power, splat<F>(factor), rest);
    return bit_cast<U>(rest);
  }

  TMX_INLINE void odd_step(int steps) {
    closest_odd = least(closest_odd, subtract(sum_factor(steps)));
  }

  TMX_INLINE void even_step(int steps) {
    closest_even = least(closest_even, subtract(sum_factor(steps + 1)));
    overshoots += bit_cast<I>(rest) >> 31;
  }

  // Takes the two steps that follow an even number of them.
  TMX_INLINE void step_twice(int steps) { odd_step(steps), even_step(steps); }

  // A draw still unfinished after SUM_TERMS steps has a `rest` under the slack, so it is in doubt.
  TMX_INLINE I count(int steps) const {
    // Twice the number of even k that were not negative, out of the steps / 2 + 1 so far.
    const I after_odd = overshoots + overshoots + (steps + 2);
    const I count = closest_odd < closest_even ? after_odd : greatest(after_odd - 1, I{});
    return least(closest_even, closest_odd) > bit_cast<U>(slack) ? count : I{} + UNDECIDED;
  }
};

#ifdef __CUDACC__
// Takes a started sum to its count.
template <class Sum>
__device__ __forceinline__ int32_t finish_sum(Sum sum) {
#pragma unroll
  for (int step = 0; step < SUM_TERMS; step += 2) {
    if (step % 4 == 0 && sum.rest < 0) return sum.count(step);
    sum.step_twice(step);
  }
  return sum.count(SUM_TERMS);
}
#else
// Takes two started sums at least `usual` steps, and on until every lane is finished. It returns
// the number of steps.
template <class Sum>
TMX_INLINE int finish_sums(Sum* a, Sum* b, int usual) {
  for (int steps = 0;;) {
    for (int k = 0; k < 4; k += 2) a->step_twice(steps + k), b->step_twice(steps + k);
    steps += 4;
    if (steps < usual) continue;
    if (all_negative(bits_of(a->rest) & bits_of(b->rest)) || steps == SUM_TERMS) return steps;
  }
}
#endif

// Bounds on the expansion's error in counts, as coefficients of powers of v = w^2. The terms that
// it drops are under (DROPPED_0 + DROPPED_1 v + DROPPED_3 v^3) / rate^2, and its rounding is under
// (ROUNDING_0 + ROUNDING_1 v) sqrt(rate).
constexpr float DROPPED_0 = 0.004f, DROPPED_1 = 0.02f, DROPPED_3 = 0.002f;
constexpr float ROUNDING_0 = 3e-7f, ROUNDING_1 = 2e-7f;

// The last step of an expansion, where x is the count's distance from the whole part of the mean:
//
//   return floor(x - error) == floor(x + error) ? whole + floor(x) : UNDECIDED;
template <class F, class Usable>
TMX_INLINE auto clear_count(F mean, F whole, F spread, F x, F error, Usable usable) {
  using I = decltype(to_int(x));
  const F low = round_down(x - error);
  // Near count 0 an expansion converges too slowly for its bound.
  const auto clear = usable & (x + error < low + 1.0f) & (spread + mean > 0.0f);
  return clear ? to_int(whole) + to_int(low) : I{} + UNDECIDED;
}

// The first terms of `poisson_excess`. The true rate is `rate + residue`, and `w` comes from
// `approximate_normal`.
template <class F>
TMX_INLINE auto poisson_expansion(F rate, F residue, F w) {
  const auto usable = (rate >= EXPANSION_MIN_RATE) & (rate < EXPANSION_MAX_RATE);
  rate = usable ? rate : splat<F>(EXPANSION_MIN_RATE);
  const F root = square_root(rate), inverse = 1.0f / rate, v = w * w, whole = round_down(rate);
  const F even = mul_add(inverse, horner(v, -8.f / 405, 7.f / 810, 1.f / 270),
                         horner(v, 1.f / 3, 1.f / 6) + ((rate - whole) + residue));
  const F odd = mul_add(inverse, horner(v, 671.f / 38880, -137.f / 38880, -23.f / 17280),
                        horner(v, -1.f / 36, -1.f / 72));
  const F spread = root * w;
  const F x = mul_add(spread * inverse, odd, even) + spread;
  // The terms left out, then the error of w and of rounding, which both grow with the root.
  const F dropped = mul_add(horner(v * v, DROPPED_1, DROPPED_3), v, splat<F>(DROPPED_0));
  const F error = mul_add(dropped, inverse * inverse,
                          root * horner(v, NORMAL_ERROR + ROUNDING_0, NORMAL_ERROR + ROUNDING_1));
  return clear_count(rate, whole, spread, x, error, usable & (v < NORMAL_LIMIT * NORMAL_LIMIT));
}

}  // namespace tmx
