// A sum to nearly float64's precision in float32 operations, which most GPUs run 64 times faster.
#pragma once

#include "base/common.h"

namespace tmx {

constexpr int COMPENSATED_TERMS = 32;
// The relative error, which docs/internals/error-bounds.md derives, and the largest weight that it
// holds for.
constexpr double COMPENSATED_ERROR = 1056 * 0x1p-48;
constexpr float COMPENSATED_MAX_WEIGHT = 1e36f;

// Dekker's Fast2Sum (1971) finds what an addition loses, if its first term is the larger.
struct CompensatedSum {
  float sum, lost;

  TMX_INLINE void set_to_sum(float larger, float smaller) {
    sum = larger + smaller;
    lost += smaller - (sum - larger);
  }

  TMX_INLINE void add(float weight) { set_to_sum(fmaxf(sum, weight), fminf(sum, weight)); }
};

// The sum of `weight(i)`, none of which is negative or above `largest`. Starting from `largest`
// spares the comparisons of `add`.
template <class Weight>
TMX_INLINE double compensated_sum(Weight weight, float largest) {
  CompensatedSum total = {largest, 0};
  for (int i = 0; i < COMPENSATED_TERMS; ++i) total.set_to_sum(total.sum, weight(i));
  return (double(total.sum) - largest) + total.lost;
}

}  // namespace tmx
