// The definition of draws from segments. Each segment has a key, and gives places from its start:
//
// - Unweighted, without replacement: the first of the key's permutation of its length.
// - Unweighted, with replacement: uniform integers under its length, as `sample_integers` draws.
// - Weighted, with replacement: such integers under the sum of its `fine_share`s, each of which
//   picks the first place whose running sum exceeds it.
// - Weighted, without replacement: its places by rising `arrival`, and then by place. This is the
//   race of Efraimidis and Spirakis (2006).
#pragma once

#include "elementwise/rule.h"
#include "shuffles/permutation_rule.h"

namespace tmx {

// The first kernel checks each segment and writes its number of draws to `ends`. The second finds
// their running sums there.
struct SegmentsJob {
  Strided offsets, weights;  // The weights may have no data.
  const uint64_t* keys;
  int64_t segments, k;
  int64_t limit;  // Of the offsets.
  bool is_weighted, replacement;
  int64_t* ends;  // With a 0 in front.
  int64_t* work;  // On a GPU, a number for each weight. csrc/cuda/shuffles/segments.cu says which.
  int64_t *places, total;

  TMX_INLINE int64_t offset(int64_t i) const { return offsets.plain_integer_at(i); }

  TMX_INLINE bool is_valid(int64_t start, int64_t end) const {
    return (0 <= start) & (start <= end) & (end <= limit);
  }

  // From the places that can be drawn.
  TMX_INLINE int64_t draws_from(int64_t available) const {
    return replacement && available ? k : least(k, available);
  }
};

TMX_INLINE bool is_weight(double weight) { return (weight >= 0) & (weight < INFINITY); }

// Sums of integers are the same in any order. The coarse sum scales the fine one to about 2^62, so
// that rounding loses under 1e-6 of it in a segment of up to 2^32 weights.
TMX_INLINE int64_t coarse_share(double weight, double largest) {
  return int32_t(weight / largest * 0x1p24) + (weight > 0);
}

TMX_INLINE int64_t fine_share(double weight, double largest, int64_t coarse_sum) {
  return int64_t(weight / largest * (0x1p86 / double(coarse_sum)));
}

// How many of `n` > 0 rising numbers are at most `target`. No branch depends on them.
template <class At>
TMX_INLINE int64_t count_up_to(int64_t target, int64_t n, At at) {
  int64_t count = 0;
  for (; n > 1; n -= n / 2) count += n / 2 & -int64_t(at(count + n / 2 - 1) <= target);
  return count + (at(count) <= target);
}

TMX_INLINE int64_t count_up_to(int64_t target, int64_t n, int64_t* numbers) {
  return count_up_to(target, n, [&](int64_t i) { return numbers[i]; });
}

// An integer that sorts as wait / weight does, for any positive weight: the quotient's bits, with a
// wider range of exponents.
TMX_INLINE int64_t quotient_ordinal(double wait, double weight) {
  constexpr uint64_t UNIT = uint64_t(1) << 52, ONE = 1023 * UNIT;
  const bool is_tiny = weight < DBL_MIN;
  const uint64_t bits = bits_of(is_tiny ? weight * 0x1p64 : weight);
  const double fraction = bit_cast<double>(bits % UNIT | ONE);
  return int64_t(bits_of(wait / fraction) - bits / UNIT * UNIT + (is_tiny ? 64 * UNIT : 0));
}

// Place j has words 2j and 2j + 1 of the stream SEGMENT_RACE, for an exponential variate.
TMX_INLINE double race_uniform(uint32_t first, uint32_t second) {
  return uniform_in_float64(int32_t(first), second);
}

template <class D>
TMX_INLINE D wait_at(D u) {
  return variate_of(AS_EXPONENTIAL, u);
}

TMX_INLINE int64_t arrival(double weight, uint32_t first, uint32_t second) {
  return quotient_ordinal(wait_at(race_uniform(first, second)), weight);
}

// No later than `arrival`, since the variate exceeds its uniform number.
TMX_INLINE int64_t earliest_arrival(double weight, uint32_t first) {
  return quotient_ordinal(first * 0x1p-32, weight);
}

}  // namespace tmx
