// The definition of log-probabilities under the kept set, of the entropy, and of their gradients.
// Results are promised only to rounding, so unlike a draw they may use the float32 approximations.
//
// A *gap* is (logit - largest) / temperature, which is never positive, and a weight is exp(gap).
// `T` is double for float64 logits and else float, and a Real is a T or a vector of them.
#pragma once

#include "logits/batch.h"
#include "math/approximate.h"
#include "math/exp_log.h"
#include "math/format.h"

namespace tmx {

// The sample that stands for none, as in torch's cross_entropy.
constexpr int64_t PADDING = -100;

// All that a row's results and gradient need beside its logits. A bad row's is NaN.
template <class Real>
struct SummaryIn {
  Real largest, log_total, inverse_total;
  Real mean, variance;  // Of the gaps, under the row's probabilities.

  TMX_INLINE auto is_good() const { return largest == largest; }
  TMX_INLINE Real entropy() const { return log_total - mean; }
};

using Summary = SummaryIn<double>;

struct ScoredBatch : LogitBatch {
  const int64_t* samples;  // `draws` for each row.
  int64_t draws;
  bool every_category;  // Whether each category has a log-probability. Then there are no samples.
  Summary* summaries;   // On the CPU it may be null, if no gradient will follow.

  // NaN if the temperature is bad. At 0 the cut keeps one category, so any divisor will do.
  TMX_INLINE double divisor(int64_t row) const {
    const double t = setting(TEMPERATURE, row);
    return t == 0 ? 1 : t > 0 && t <= DBL_MAX ? t : double(NAN);
  }

  TMX_INLINE bool is_category(int64_t sample) const {
    return uint64_t(sample) < uint64_t(categories);
  }
};

// It writes the summaries, and reports the first row that is bad or has a sample out of range.
struct SoftmaxJob : ScoredBatch {
  bool pads;        // Whether PADDING is a valid sample.
  void* log_probs;  // A T for each sample or category.
  void* entropy;    // A T for each row. On the CPU it may be null, and means and variances are 0.
};

struct GradientJob : ScoredBatch {
  // The loss's gradients, as T. `by_log_probs` may be `out` itself, and `by_entropy` null.
  const void *by_log_probs, *by_entropy;
  Samples out;  // The gradient of the logits, in their dtype.
};

// Divides by a temperature. It takes two factors, since its inverse may be past the range of T.
template <class T>
struct Cooling {
  T first, second;
  double last_opened = 0;  // Most rows share their temperature, and dividing is slow.
  bool is_neutral = false;

  // `second` is NaN if the temperature is.
  TMX_INLINE void open(double temperature) {
    if (temperature == last_opened) return;
    last_opened = temperature, is_neutral = temperature == 1;
    const double inverse = least(DBL_MAX, 1 / temperature);
    if (!(IS_FLOAT32<T> && (inverse < 0x1p-100 || inverse > 0x1p100))) {
      first = 1, second = T(inverse);
    } else {  // Beyond these limits, every weight of a float32 logit is 0 or 1 anyway.
      const double part = inverse > 1 ? 0x1p100 : 0x1p-100;
      first = T(part), second = T(greatest(least(inverse / part, 0x1p100), 0x1p-100));
    }
  }

  template <class Real>
  TMX_INLINE Real operator()(Real x) const {
    if (sizeof(Real) > sizeof(double) && is_neutral) return x;  // Only vectors repay the branch.
    return IS_FLOAT32<T> ? x * first * second : x * second;
  }
};

// A gap down here has weight 0. Lower ones would give subnormal weights, which are slow.
template <class Real>
constexpr Lane<Real> FAR_GAP = IS_FLOAT32<Real> ? -69 : -690;

template <class Real>
TMX_INLINE Real limited_gap(Real gap) {
  return greatest(gap, splat<Real>(FAR_GAP<Real>));
}

// (e^r - 1) / r for |r| <= log(2) / 2, such that e^r is right to 2e-7 in float32. It is from
// scripts/coefficients.py.
template <class Real>
TMX_INLINE Real exp_slope(Real r) {
  if constexpr (IS_FLOAT32<Real>) {
    return horner(r, 1.0f, 0.499993721f, 0.16666577f, 0.0418756445f, 0.00836317307f);
  } else {
    return horner(r, 1.0, 0.50000000000000056, 0.16666666666666671, 0.041666666666573143,
                  0.0083333333333261409, 0.0013888888932488598, 0.00019841269874800492,
                  0.000024801504346997687, 0.0000027557255425746434, 2.7626357241447223e-7,
                  2.5105206373957011e-8);
  }
}

// exp(gap) = e^r 2^n, for a limited gap. It is exactly 1 at 0, so that a certain category has
// log-probability 0. `natural_exp` fuses no operations, and so takes twice as long.
template <class Real>
struct GapExp {
  Real power, scale;

  TMX_INLINE explicit GapExp(Real gap) {
    // This sum has no bits left for a fraction, so its low bits are n as a biased exponent.
    constexpr Lane<Real> LARGE = (IS_FLOAT32<Real> ? 0x1.8p23 : 0x1.8p52) + Layout<Real>::BIAS;
    const Real shifted = mul_add(gap, splat<Real>(1.4426950408889634), splat<Real>(LARGE));
    const Real r = mul_add(shifted - LARGE, splat<Real>(-0.6931471805599453), gap);
    power = mul_add(r, exp_slope(r), splat<Real>(1));
    scale = bit_cast<Real>(raw_bits(shifted) << Layout<Real>::FRACTION_BITS);
  }
};

template <class Real>
TMX_INLINE Real weight_at_gap(Real gap) {
  const GapExp<Real> parts(gap);
  return parts.power * (gap > FAR_GAP<Real> ? parts.scale : Real{});
}

// Sums of weight, weight * gap and weight * gap^2.
template <class Real>
struct Moments {
  Real total, first, second;

  TMX_INLINE void add_gap(Real gap) {
    gap = limited_gap(gap);
    const Real weight = weight_at_gap(gap), product = weight * gap;
    total += weight, first += product, second = mul_add(product, gap, second);
  }

  // To `total` alone. That comes to 1 or more, so the weight of a far gap is lost in it.
  TMX_INLINE void add_weight(Real gap) {
    const GapExp<Real> parts(limited_gap(gap));
    total = mul_add(parts.power, parts.scale, total);
  }

  TMX_INLINE Moments operator+(const Moments& other) const {
    return {total + other.total, first + other.first, second + other.second};
  }
};

template <class Real, class Holds>
TMX_INLINE SummaryIn<Real> summary_of(Real largest, Moments<Real> sums, Holds is_good) {
  const Real zero = is_good ? Real{} : splat<Real>(NAN);  // Adding it marks a bad row.
  const Real inverse = 1 / sums.total + zero, mean = sums.first * inverse;
  return {largest + zero, natural_log(sums.total) + zero, inverse, mean,
          sums.second * inverse - mean * mean};
}

// The moments of some of a row's categories, whose gaps are measured from `largest`.
struct RowPart {
  double largest;  // -inf if none is kept, and +inf if any is bad.
  Moments<double> moments;

  TMX_INLINE void open() { *this = {-double(INFINITY), {}}; }

  // Measures from a logit that is no smaller, which adds `shift` to each gap.
  TMX_INLINE void raise_to(double logit, double temperature) {
    const double former = largest, total = moments.total, first = moments.first;
    largest = logit;
    if (logit == former || total == 0) return;
    const double shift = (former - logit) / temperature, second = moments.second;
    moments = {};
    if (!(shift > FAR_GAP<double>)) return;
    const double factor = natural_exp(shift);
    moments = {factor * total, factor * (first + shift * total),
               factor * (second + shift * (2 * first + shift * total))};
  }

  TMX_INLINE Summary summary(double temperature) const {
    return summary_of(largest, moments, fabs(largest) <= DBL_MAX && temperature > 0);
  }
};

// A row's log-probabilities. That of a kept category is finite, however low.
template <class T>
struct LogSoftmax {
  Cooling<T> cool;
  T largest, log_total;

  TMX_INLINE void open(const Summary& row, double temperature) {
    cool.open(temperature);
    largest = T(row.largest), log_total = T(row.log_total);
  }

  // `logit` is -inf outside the kept set. In a bad row, every result is NaN.
  template <class Real>
  TMX_INLINE Real operator()(Real logit) const {
    constexpr T LOWEST = T(IS_FLOAT32<T> ? -FLT_MAX : -DBL_MAX);
    return greatest(least(logit, splat<Real>(LOWEST)), cool(logit - largest) - log_total);
  }
};

// Writes one sample's log-probability. False if the sample is out of range. `kept` is the row's
// logits with -inf outside the kept set, if they are at hand, and else null.
template <class T>
TMX_INLINE bool score_sample(const SoftmaxJob& job, const LogSoftmax<T>& log_softmax, int64_t row,
                             int64_t draw, const T* kept = nullptr) {
  const int64_t sample = job.samples[draw];
  const bool is_padding = job.pads && sample == PADDING;
  T& out = static_cast<T*>(job.log_probs)[draw];
  if (job.is_category(sample)) {
    out = log_softmax(kept ? kept[sample] : T(kept_logit(job, row, sample)));
    return true;
  }
  out = is_padding ? 0 : T(NAN);
  return is_padding;
}

// Whether a sample's log-probability has a gradient. Only that of a kept category does.
template <class T>
TMX_INLINE bool is_pulled(const GradientJob& job, int64_t row, int64_t draw,
                          const T* kept = nullptr) {
  const int64_t sample = job.samples[draw];
  return job.is_category(sample) &&
         (kept ? kept[sample] : T(kept_logit(job, row, sample))) > -T(INFINITY);
}

// A row's gradient. With p the probabilities, g the pulls on its log-probabilities and h that on
// its entropy, the gradient of gap i is g[i] - p[i] (sum(g) + h (gap[i] - mean)).
template <class T>
struct Slope {
  Cooling<T> cool;
  T largest, mean, all_pulls, by_entropy;  // The last two are over the total weight.
  bool is_good;                            // A bad row's gradient is 0, and this does not give it.

  TMX_INLINE void open(const GradientJob& job, int64_t row, double pulls) {
    const Summary& summary = job.summaries[row];
    cool.open(job.divisor(row));
    is_good = summary.is_good();
    largest = T(summary.largest), mean = T(summary.mean);
    all_pulls = T(pulls * summary.inverse_total);
    by_entropy = job.by_entropy ? static_cast<const T*>(job.by_entropy)[row] : 0;
    by_entropy *= T(summary.inverse_total);
  }

  // `logit` is -inf outside the kept set.
  template <class Real>
  TMX_INLINE Real operator()(Real logit, Real pull) const {
    const Real gap = limited_gap(cool(logit - largest));
    const Real share =
        weight_at_gap(gap) * mul_add(splat<Real>(by_entropy), gap - mean, splat<Real>(all_pulls));
    return cool((logit > -T(INFINITY) ? pull : Real{}) - share);
  }
};

}  // namespace tmx
