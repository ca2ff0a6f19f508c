// The definition of a binomial draw: the smallest k whose cumulative probability exceeds the draw's
// uniform number, worked out in float64. Every faster path returns this count or defers to it.
#pragma once

#include "base/philox.h"
#include "base/tensors.h"
#include "elementwise/count_sum.h"
#include "math/normal_quantile.h"

namespace tmx {

constexpr double MAX_TRIALS = 0x1p53;

// From here up the expansion is within 1e-8 of the distribution in total variation, and takes over
// from the sum, whose cost grows as the standard deviation.
constexpr double EXPANSION_RULE_VARIANCE = 256;

// For an x that is not negative. Adding 2^52 leaves no bits for a fraction.
TMX_INLINE bool is_whole(double x) { return (x >= 0x1p52) | ((x + 0x1p52) - 0x1p52 == x); }

TMX_INLINE bool is_valid_binomial(double trials, double p) {
  return (trials >= 0) & (trials <= MAX_TRIALS) & is_whole(trials) & (p >= 0) & (p <= 1);
}

// As `Input::at`, but NaN for the integer 2^53 + 1, which would round to a valid number.
TMX_INLINE double trials_at(const Input& input, int64_t element) {
  const double trials = input.at(element);
  const bool may_round = trials == MAX_TRIALS && input.tensor.data && input.tensor.dtype > F64;
  return may_round && input.tensor.integer_at(element) & 1 ? double(NAN) : trials;
}

// Rounding could carry a count past its trials, unless they came in the result's own dtype.
TMX_INLINE int64_t largest_binomial(const Input& trials, const Samples& out) {
  const bool holds_trials = trials.tensor.data && trials.tensor.dtype == out.dtype;
  return holds_trials ? out.largest() : largest_exact(out.dtype);
}

// All the arithmetic counts the rarer outcome, whose probability is `chance`. If that is failure,
// the draw is *flipped*: it takes 1 - u, and gives the trials less the count.
struct BinomialLaw {
  double trials, chance;
  bool is_flipped;

  TMX_INLINE double mean() const { return trials * chance; }
  TMX_INLINE double variance() const { return mean() * (1 - chance); }
  TMX_INLINE double successes(double count) const { return is_flipped ? trials - count : count; }

  TMX_INLINE int64_t mode() const { return int64_t(mean()); }
  TMX_INLINE double up(int64_t k) const { return (trials - k) * chance / ((k + 1) * (1 - chance)); }
  TMX_INLINE double down(int64_t k) const { return k * (1 - chance) / ((trials - k + 1) * chance); }
};

TMX_INLINE BinomialLaw binomial_law(double trials, double p) {
  return {trials, least(p, 1 - p), p > 0.5};
}

// The count is floor(x), where x is Cornish and Fisher's expansion of the quantile at Phi(w), in
// powers of 1 / sigma. scripts/coefficients.py derives these terms. This is the count less the
// whole part of the mean, whose other part is `fraction`.
template <class D>
TMX_INLINE D binomial_excess(D variance, D chance, D fraction, D w) {
  const D sigma = square_root(variance), v = w * w, d = 1 - 2 * chance, c = d * d;
  const D correction = polynomial(
      1 / sigma, 0.5 + d * (v - 1) * (1. / 6),
      w * polynomial(v, polynomial(c, 1. / 48, -7. / 144), polynomial(c, -1. / 48, 1. / 144)),
      d * polynomial(v, polynomial(c, -1. / 45, 1. / 405), polynomial(c, 7. / 720, -7. / 6480),
                     polynomial(c, 1. / 240, -1. / 2160)),
      w * polynomial(v, polynomial(c, 181. / 23040, 349. / 34560, -433. / 622080),
                     polynomial(c, -1. / 1920, -59. / 17280, 1. / 2430),
                     polynomial(c, -13. / 23040, -1. / 1280, 1. / 69120)),
      d * polynomial(v, polynomial(c, 1. / 756, -37. / 17010, 23. / 102060),
                     polynomial(c, -493. / 48384, -2591. / 1088640, -923. / 6531840),
                     polynomial(c, 43. / 48384, 97. / 120960, -1. / 26880),
                     polynomial(c, 5. / 12096, 13. / 90720, 1. / 544320)));
  return round_down(sigma * w + (correction + fraction));
}

// The successes, or -1 if the parameters are bad.
TMX_RARE double binomial_count(double trials, double p, Uniform u) {
  if (!is_valid_binomial(trials, p)) return -1;
  const BinomialLaw law = binomial_law(trials, p);
  const bool upper = u.is_upper() != law.is_flipped;
  const double q = u.from_nearer_end();
  if (law.variance() < EXPANSION_RULE_VARIANCE) return law.successes(count_by_sum(law, q, upper));
  // A uniform number reaches 12 deviations at most, and both ends are 16 or more away.
  const double w = (upper ? 1 : -1) * normal_tail_quantile(q), whole = law.mode();
  return law.successes(whole + binomial_excess(law.variance(), law.chance, law.mean() - whole, w));
}

}  // namespace tmx
