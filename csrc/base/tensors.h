// Views of torch's memory, as kernels on either device see it.
#pragma once

#include "base/dtypes.h"

namespace tmx {

constexpr int MAX_DIMS = 16;

// An input with any strides, addressed by its row-major index. Dimension 0 is the innermost.
struct Strided {
  const void* data;
  int dtype;
  int dims;
  int64_t count;
  int64_t sizes[MAX_DIMS];
  int64_t strides[MAX_DIMS];

  TMX_INLINE int64_t offset(int64_t index) const {
    int64_t result = 0;
    for (int d = 0; d < dims - 1; ++d) {
      result += index % sizes[d] * strides[d];
      index /= sizes[d];
    }
    return result + index * strides[dims - 1];
  }

  TMX_INLINE double real_at(int64_t index) const {
    const int64_t at = offset(index);
    return with_type(dtype, [&](auto type) {
      return to_real<double>(static_cast<const decltype(type)*>(data)[at]);
    });
  }

  // For integer dtypes. A uint64 keeps its bits.
  TMX_INLINE int64_t integer_at(int64_t index) const {
    const int64_t at = offset(index);
    return with_type(dtype, [&](auto type) {
      return int64_t(value_of(static_cast<const decltype(type)*>(data)[at]));
    });
  }

  // The same, and quicker for the usual vector of int64.
  TMX_INLINE int64_t plain_integer_at(int64_t index) const {
    const bool is_plain = dtype == I64 && dims == 1;
    return is_plain ? static_cast<const int64_t*>(data)[index * strides[0]] : integer_at(index);
  }
};

// A number for every element: a tensor broadcast to the result, or if that has no data a constant.
struct Input {
  Strided tensor;
  double constant;
  int64_t integer;  // The constant exactly, if it is one.

  TMX_INLINE double at(int64_t element) const {
    return tensor.data ? tensor.real_at(element) : constant;
  }
};

// A contiguous tensor of samples.
struct Samples {
  void* data;
  int dtype;
  // Whether the caller left the dtype to us. A draw that it is too coarse for is then bad.
  bool must_resolve;
  int64_t count;

  // The largest count that may be stored.
  TMX_INLINE int64_t largest() const {
    return must_resolve ? largest_exact(dtype) : largest_sample(dtype);
  }

  // The `n` of them from `start`.
  TMX_INLINE Samples part(int64_t start, int64_t n) const {
    const int64_t width = with_type(dtype, [](auto type) { return int64_t(sizeof type); });
    return {static_cast<char*>(data) + start * width, dtype, must_resolve, n};
  }

  TMX_INLINE void store(int64_t index, int64_t sample) const {
    with_type(dtype,
              [&](auto type) { static_cast<decltype(type)*>(data)[index] = encode(sample, type); });
  }
};

}  // namespace tmx
