// The definition of a multinomial draw. A row's weights are scaled by the power of two that puts
// the largest in [2^62, 2^63) and truncated to integers; the draw is the first category whose
// running sum exceeds floor(u * total). Integer sums are the same in any order, so any split over
// lanes, threads or warps gives this result. Every faster path returns it or defers to it.
#pragma once

#include "base/philox.h"
#include "base/tensors.h"
#include "math/exp_log.h"

namespace tmx {

struct MultinomialJob {
  Strided weights;
  Keys keys;
  Samples out;
  int64_t rows, categories;
  int64_t draws;    // For each row.
  bool normalized;  // Whether a row must sum to one, for log-probabilities.
};

// The job of `rows` rows from `first` alone, whose weights lie end to end at `weights`.
TMX_INLINE MultinomialJob job_of_copy(MultinomialJob job, int64_t first, int64_t rows,
                                      const void* weights, int dtype) {
  const int64_t width = with_type(job.out.dtype, [](auto type) { return sizeof type; });
  job.weights = {weights, dtype, 1, rows * job.categories, {rows * job.categories}, {1}};
  job.out.data = static_cast<char*>(job.out.data) + first * job.draws * width;
  job.out.count = rows * job.draws;
  job.keys.skipped += first * job.draws;
  job.rows = rows;
  return job;
}

constexpr double SUM_TOLERANCE = 1e-2;

// Orders good weights as their values do, and puts every bad one above them. As unsigned integers,
// the bits of infinity, NaN and negative numbers exceed those of any good weight. Adding 0 turns -0
// to 0.
TMX_INLINE uint64_t weight_rank(double weight) { return bit_cast<uint64_t>(weight + 0.0); }

// For the weight of the highest rank: whether the row has a positive weight and no bad one.
TMX_INLINE bool is_usable_largest(double weight) { return weight > 0 && weight < double(INFINITY); }

// How many of `n` ascending sums are at most `target`, but at most n - 1. This is a binary search
// with no branch to mispredict. In plain code:
//
//   for (at = 0; at < n - 1 && sums[at] <= target;) ++at;
template <class T, class Index>
TMX_INLINE Index count_up_to(const T* sums, Index n, T target) {
  Index at = 0;
  for (Index half; n > 1; n -= half) {
    half = n >> 1;
    at += half * (sums[at + half - 1] <= target);
  }
  return at;
}

// A row's power of two, as two factors because it can be past the range of float64.
struct FixedScale {
  double first, second;

  // weight * first * second, for a good weight.
  template <class D>
  TMX_INLINE D scaled(D weight) const {
    if (first == 1) return weight * second;
    const auto subnormal = weight < 0x1p-1022;
    const D normal = subnormal ? D{} : weight;
    return (subnormal ? subnormal_times<900>(magnitude(weight)) : normal * first) * second;
  }

  TMX_INLINE uint64_t apply(double weight) const { return uint64_t(int64_t(scaled(weight))); }

  TMX_INLINE bool sums_to_one(uint128 total) const {
    const double sum = (double(uint64_t(total >> 64)) * 0x1p64 + double(uint64_t(total))) / second;
    return fabs(sum / first - 1) <= SUM_TOLERANCE;
  }
};

TMX_INLINE FixedScale fixed_scale(double largest_weight) {
  // In plain code the scale is 2^(62 - ilogb(largest_weight)). A float64's exponent, plus 1023,
  // starts at bit 52, and `first` makes a subnormal weight normal so that it has one.
  const double first = largest_weight < 0x1p-900 ? 0x1p900 : 1;
  const int64_t exponent = (bit_cast<int64_t>(largest_weight * first) >> 52) - 1023;
  return {first, bit_cast<double>((62 - exponent + 1023) << 52)};
}

// floor(u * total), which is below `total`. With u as a 128-bit fraction this is the top half of
// a 256-bit product, by long multiplication of the 64-bit digits (u1, u0) and (t1, t0).
TMX_INLINE uint128 fixed_target(Uniform u, uint128 total) {
  const uint64_t u1 = uint64_t(u.head) << 32 | u.extension >> 32, u0 = u.extension << 32;
  const uint64_t t1 = uint64_t(total >> 64), t0 = uint64_t(total);
  const uint128 a = uint128(u1) * t0 + (uint128(u0) * t0 >> 64);
  const uint128 b = uint128(u0) * t1 + uint64_t(a);
  return uint128(u1) * t1 + (a >> 64) + (b >> 64);
}

// What follows lets floating-point sums stand in for the integers. They settle a draw that is
// clear of the running sums on both sides by a margin, given here as a share of the total.
// docs/internals/error-bounds.md derives the margins.

// For float32 sums in any order, and a head in place of the whole uniform number.
TMX_INLINE float float_margin(int64_t categories) { return float(categories + 4) * 0x1p-23f; }

// For float64 sums in which a weight passes through at most categories / 64 + 120 additions.
TMX_INLINE double double_margin(int64_t categories) {
  return double(categories / 32 + 128) * 0x1p-52;
}

TMX_INLINE double to_double(Uniform u) {
  return (double(u.head) + double(int64_t(u.extension >> 1)) * 0x1p-63) * 0x1p-32;
}

// Whether the sum of non-negative weights is far enough from overflow and underflow for the
// margins to hold, and the row surely good. `Real` may be a vector.
template <class Real>
TMX_INLINE auto is_ordinary_total(Real total, bool normalized) {
  constexpr float SURE = float(SUM_TOLERANCE) - 1e-4f;
  if constexpr (sizeof(Real) == sizeof(double)) {
    return normalized ? fabs(total - 1) < SURE : total > 1e-250 && total < 1e300;
  } else {
    return (total > (normalized ? 1 - SURE : 1e-25f)) & (total < (normalized ? 1 + SURE : 1e37f));
  }
}

}  // namespace tmx
