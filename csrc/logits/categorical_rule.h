// The definition of a draw from logits. The filters reduce to a cut, each logit inside it becomes a
// float32 weight, and multinomial_rule.h draws from those. Weights have the same bits everywhere,
// since every step here is one IEEE 754 operation. race_rule.h draws without replacement.
#pragma once

#include "logits/batch.h"
#include "math/approximate.h"
#include "math/exp_log.h"
#include "weights/multinomial_rule.h"

namespace tmx {

// With no draws, it only checks the rows and finds their cuts.
struct CategoricalJob : LogitBatch {
  Keys keys;
  Samples out;       // Always int64.
  float* log_probs;  // One for each sample, or null. With replacement only.
  int64_t draws;     // For each row.
  bool replacement;
};

// A level is the base-2 logarithm of a weight, in fixed point. The lowest stands for weight zero.
constexpr int LEVEL_BITS = 24;
constexpr int32_t LOWEST_LEVEL = -(100 << LEVEL_BITS);

struct Settings {
  double temperature, top_p, min_p;
  int64_t top_k;
  double scale;  // From logits to levels.
  bool valid;

  TMX_INLINE bool is_greedy() const { return top_p == 0; }
};

TMX_INLINE Settings settings_of(const LogitBatch& job, int64_t row) {
  const double t = job.setting(TEMPERATURE, row), k = job.setting(TOP_K, row);
  const double p = job.setting(TOP_P, row), m = job.setting(MIN_P, row);
  const bool valid = t >= 0 && t <= DBL_MAX && k >= -1 && p >= 0 && p <= 1 && m >= 0 && m <= 1;
  constexpr double LEVELS = 1.4426950408889634 * (1 << LEVEL_BITS);
  // These keep the first of the largest alone.
  if (t == 0 || !valid) return {1, 0, 0, 1, LEVELS, valid};
  const int64_t top_k = k >= 1 && k < double(job.categories) ? int64_t(k) : job.categories;
  return {t, p, m, top_k, least(LEVELS / t, DBL_MAX), valid};
}

// A float64 whose low 32 bits are the level of a logit. `D` may be a vector. In plain code the
// level is rint(max((logit - largest) * scale, LOWEST_LEVEL)): adding 1.5 * 2^52 leaves no bits for
// a fraction, which rounds it.
template <class D>
TMX_INLINE D rounded_level(D logit, D largest, D scale) {
  return greatest((logit - largest) * scale, double(LOWEST_LEVEL) - D{}) + 0x1.8p52;
}

// docs/internals/error-bounds.md says how this and the bounds of `rough_error` are known.
constexpr float LEVEL_WEIGHT_ERROR = 1.5e-7f;

// 2^(level / 2^LEVEL_BITS), to a relative LEVEL_WEIGHT_ERROR, and exactly 1 at level 0. `I` may be
// a vector.
template <class I>
TMX_INLINE auto power_at_level(I level) {
  using F = decltype(to_float(level));
  // In plain code: x = level / 2^24; n = floor(x + 0.5); f = x - n; return ldexp(2^f, n).
  // `whole` is n in the fixed point of a level, and is shifted onto the float's exponent below.
  const I whole = (level + (1 << (LEVEL_BITS - 1))) & -(1 << LEVEL_BITS);
  const F f = to_float(level - whole) * (1.0f / (1 << LEVEL_BITS)), square = f * f;
  // (2^f - 1) / f, interpolated at Chebyshev points by scripts/coefficients.py.
  constexpr float C[] = {0.693147188f,   0.240226508f,   0.0555035711f,
                         0.00961808256f, 0.00133908634f, 0.000154531629f};
  const F slope = (C[0] + C[1] * f) + square * ((C[2] + C[3] * f) + square * (C[4] + C[5] * f));
  return bit_cast<F>(bit_cast<I>(1.0f + f * slope) + (whole >> (LEVEL_BITS - 23)));
}

template <class I>
TMX_INLINE auto weight_at_level(I level) {
  const auto power = power_at_level(level);
  return level > LOWEST_LEVEL ? power : decltype(power){};
}

TMX_INLINE int32_t level_of(double logit, double largest, double scale) {
  return int32_t(bits_of(rounded_level(logit, largest, scale)));
}

TMX_INLINE float weight_of(double logit, double largest, double scale) {
  return weight_at_level(level_of(logit, largest, scale));
}

// A float32 shortcut to `weight_of`, where `factor` is the scale in whole levels, from 1e-30 to
// 1e30.
template <class F>
TMX_INLINE F rough_weight(F logit, F largest, F factor) {
  return approximate_exp2(greatest((logit - largest) * factor, splat<F>(-100)));
}

// A rough weight w, with its part in the rounding of a block's sum, is within a relative
// ROUGH_ERROR + ROUGH_ERROR_PER_LOG |log w| of the rule's. ROUGH_FLOOR covers weights under 2^-100.
constexpr double ROUGH_ERROR = 1.5e-6, ROUGH_ERROR_PER_LOG = 1.9e-7, ROUGH_FLOOR = 1e-20;

// How far `sum`, of up to `n` rough weights added in float32 by the block, may be from the rule's.
// For a given sum, that of w |log w| is largest when the n weights are equal.
TMX_INLINE double rough_error(double sum, int64_t n) {
  const double mean_log = greatest(log(double(n) / (sum + 1e-30)), 1.0);
  return sum * (ROUGH_ERROR + ROUGH_ERROR_PER_LOG * mean_log) + ROUGH_FLOOR;
}

// For any positive finite number. A subnormal one is scaled up, and 64 log(2) is taken off.
template <class D>
TMX_INLINE D positive_log(D x) {
  const D log = natural_log(x < DBL_MIN ? subnormal_times<64>(x) : x);
  return x < DBL_MIN ? log - 44.361419555836500 : log;
}

// The lowest logit that min-p keeps.
TMX_INLINE double min_p_floor(const Settings& settings, double largest) {
  if (settings.min_p == 0) return -double(INFINITY);
  return largest + settings.temperature * positive_log(settings.min_p);
}

// Top-p sums weights as these integers, so that the order of the sum does not matter.
constexpr int MASS_BITS = 60;

TMX_INLINE uint64_t mass_of(float weight) {
  return uint64_t(int64_t(weight * float(int64_t(1) << MASS_BITS)));
}

// Top-p takes categories by falling logit, then rising index, until it has its share of the mass.
// It asks a float32 rounding less, so that 0.9 of ten equal categories is nine.
TMX_INLINE double nucleus_share(double top_p) { return top_p * (1 - 0x1p-23); }

// floor(share * total) + 1, exactly. `fixed_target` multiplies, taking the share for a uniform
// number.
TMX_INLINE uint128 nucleus_mass(double top_p, uint128 total) {
  const uint64_t share = uint64_t(nucleus_share(top_p) * 0x1p64);
  return fixed_target({uint32_t(share >> 32), share << 32}, total) + 1;
}

TMX_INLINE float log_probability(double logit, double largest, double temperature,
                                 double log_total) {
  return float((logit - largest) / temperature - log_total);
}

// The job that draws for `rows` rows from `first`, given their weights end to end.
TMX_INLINE MultinomialJob drawing_job(const CategoricalJob& job, int64_t first, int64_t rows,
                                      const float* weights, int64_t categories) {
  return job_of_copy({{}, job.keys, job.out, job.rows, categories, job.draws, false}, first, rows,
                     weights, F32);
}

}  // namespace tmx
