// Adding rows of values to the totals of their keys, for `MutableHashTable.add` and for gradients.
#pragma once

#include "base/tensors.h"
#include "math/format.h"

namespace tmx {

// As `total += value` does in torch: a float is rounded each time, and an integer wraps.
template <class T>
TMX_INLINE T plus(T total, T value) {
  return T(uint64_t(total) + uint64_t(value));
}
TMX_INLINE float plus(float total, float value) { return total + value; }
TMX_INLINE double plus(double total, double value) { return total + value; }
TMX_INLINE Half plus(Half total, Half value) {
  return encode_nearest(value_of(total) + value_of(value), total);
}
TMX_INLINE BFloat16 plus(BFloat16 total, BFloat16 value) {
  return encode_nearest(value_of(total) + value_of(value), total);
}

// Row i of `values` is added to row numbers[i] of `totals`, for each i in turn.
struct SumJob {
  Samples totals;
  const void* values;
  int64_t count, width;
  const int64_t* numbers;
  // For a GPU: the values' rows, sorted stably by number, and where those of each number end.
  const int64_t *order, *ends;

  // For the `n` rows of `values` at these places, and columns `begin` to `end`.
  TMX_INLINE void add_in_turn(const int64_t* places, int64_t n, int64_t begin, int64_t end) const {
    with_type(totals.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t i = 0; i < n; ++i) {
        T* total = static_cast<T*>(totals.data) + numbers[places[i]] * width;
        const T* value = static_cast<const T*>(values) + places[i] * width;
        for (int64_t j = begin; j < end; ++j) total[j] = plus(total[j], value[j]);
      }
    });
  }
};

}  // namespace tmx
