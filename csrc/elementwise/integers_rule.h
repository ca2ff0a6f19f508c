// The definition of a draw from the integers in [low, high): low plus one of
// base/uniform_integer.h.
#pragma once

#include "base/uniform_integer.h"
#include "elementwise/rule.h"

namespace tmx {

// The ranges that a job may draw from: the result must hold all of their integers.
struct IntegerLimits {
  int64_t lowest, highest;
  int64_t least_high;  // A uint64 past the range of int64 reads as negative.

  TMX_INLINE bool allow(int64_t low, int64_t high) const {
    const int64_t last = int64_t(uint64_t(high) - 1);
    return (lowest <= low) & (low < high) & (least_high <= high) & (last <= highest);
  }
};

inline IntegerLimits limits_of(const ElementwiseJob* job) {
  const auto least_of = [&](int i) {
    const Strided& tensor = job->inputs[i].tensor;
    return tensor.data && tensor.dtype == U64 ? 0 : INT64_MIN;
  };
  const int dtype = job->out.dtype;
  const int64_t highest = largest_exact(dtype);
  const int64_t lowest = dtype >= U8 ? 0 : dtype >= I8 ? -highest - 1 : -highest;
  return {greatest<int64_t>(lowest, least_of(0)), highest, least_of(1)};
}

}  // namespace tmx
