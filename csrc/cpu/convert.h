// Moving a tile of elements between a tensor of any dtype and strides and a kernel's buffer.
#pragma once

#include <type_traits>

#include "base/tensors.h"
#include "cpu/lanes.h"
#include "cpu/runtime.h"
#include "math/format.h"

namespace tmx {

// Enough for a tile and its padding.
constexpr int ZERO_COUNT = 1088;
alignas(64) inline const float ZEROS[ZERO_COUNT] = {};

template <class To, class T>
TMX_INLINE To convert(T x) {
  if constexpr (std::is_floating_point_v<To>) {
    return to_real<To>(x);
  } else {
    return To(value_of(x));
  }
}

template <class To, class T>
TMX_INLINE void convert_run(const T* __restrict from, int64_t stride, int64_t n,
                            To* __restrict to) {
  int64_t i = 0;
  if (stride == 1) {
    for (; i < n; ++i) to[i] = convert<To>(from[i]);
  } else if (stride == 0) {
    for (const To value = convert<To>(from[0]); i < n; ++i) to[i] = value;
  } else {
    for (; i < n; ++i) to[i] = convert<To>(from[i * stride]);
  }
}

template <class T, class To>
TMX_INLINE void read_as(const Strided* tensor, int64_t start, int64_t n, To* to) {
  const int64_t length = tensor->sizes[0], stride = tensor->strides[0];
  const T* data = static_cast<const T*>(tensor->data);
  if (tensor->dims == 1) return convert_run(data + start * stride, stride, n, to);
  while (n > 0) {
    // Dividing is slow, so do it once for all the runs along the next dimension.
    int64_t column = start % length, at = tensor->offset(start - column);
    int64_t runs = tensor->sizes[1] - start / length % tensor->sizes[1];
    for (; runs > 0 && n > 0; --runs, at += tensor->strides[1], column = 0) {
      const int64_t count = least(n, length - column);
      convert_run(data + at + column * stride, stride, count, to);
      start += count, to += count, n -= count;
    }
  }
}

// Float16 is slow to convert one number at a time, so scattered ones are first put side by side.
inline void read_halves(const Strided* tensor, int64_t start, int64_t n, float* to) {
  constexpr int64_t MOST = 1024;
  uint16_t gathered[MOST];
  for (int64_t done = 0; done < n; done += MOST) {
    const int64_t count = least(MOST, n - done);
    const uint16_t* bits = gathered;
    if (tensor->dims == 1 && tensor->strides[0] == 1) {
      bits = static_cast<const uint16_t*>(tensor->data) + start + done;
    } else {
      read_as<uint16_t>(tensor, start + done, count, gathered);
    }
    for (int64_t i = widen_halves(bits, count, to + done); i < count; ++i) {
      to[done + i] = convert<float>(Half{bits[i]});
    }
  }
}

// Copies the `n` elements from row-major index `start`.
template <class To>
inline void read_into(const Strided* tensor, int64_t start, int64_t n, To* to) {
  if (n <= 0) return;
  with_type(tensor->dtype, [&](auto type) {
    // Two conditions, since clang checks the call as soon as it knows `To`.
    if constexpr (std::is_same_v<To, float>) {
      if constexpr (std::is_same_v<decltype(type), Half>) return read_halves(tensor, start, n, to);
    }
    read_as<decltype(type)>(tensor, start, n, to);
  });
}

// Copies the `n` elements at `places` in the row that begins at row-major index `start`.
template <class To>
inline void gather_into(const Strided* tensor, int64_t start, const int64_t* places, int64_t n,
                        To* to) {
  with_float_type(tensor->dtype, [&](auto type) {
    const auto* row = static_cast<const decltype(type)*>(tensor->data) + tensor->offset(start);
    const int64_t stride = tensor->strides[0];
    for (int64_t i = 0; i < n; ++i) to[i] = to_real<To>(row[places[i] * stride]);
  });
}

// The elements of `read_into` and then zeros up to `padded`: in place if they lie so, else copied.
template <class To>
TMX_INLINE const To* read_tile(const Strided* tensor, int64_t start, int64_t n, int64_t padded,
                               To* buffer) {
  constexpr int dtype = std::is_same_v<To, float> ? F32 : std::is_same_v<To, double> ? F64 : I64;
  if (tensor->dtype == dtype && tensor->strides[0] == 1 && n == padded) {
    const To* data = static_cast<const To*>(tensor->data);
    if (tensor->dims == 1) return data + start;
    if (start % tensor->sizes[0] + n <= tensor->sizes[0]) return data + tensor->offset(start);
  }
  read_into(tensor, start, n, buffer);
  for (int64_t i = n; i < padded; ++i) buffer[i] = 0;
  return buffer;
}

// A tile of weights in the narrowest type that holds them exactly, read as float64.
struct Weights {
  const float* narrow;
  const double* wide;

  TMX_INLINE void read(const Strided* tensor, int64_t start, int64_t n, int64_t padded,
                       double* buffer) {
    narrow = nullptr, wide = nullptr;
    if (fits_float(tensor->dtype)) {
      narrow = read_tile(tensor, start, n, padded, reinterpret_cast<float*>(buffer));
    } else {
      wide = read_tile(tensor, start, n, padded, buffer);
    }
  }

  TMX_INLINE double at(int64_t i) const { return narrow ? narrow[i] : wide[i]; }
  TMX_INLINE vdouble lanes(int64_t i) const {
    return narrow ? load_wide(narrow + i) : load_wide(wide + i);
  }

  // Asks for the 16 weights that lie a tile further on, as the hardware stops at a page's end.
  TMX_INLINE void prefetch_beyond(int64_t i) const {
    if (narrow) {
      prefetch(narrow + i + 1024);
    } else {
      prefetch(wide + i + 512), prefetch(wide + i + 520);
    }
  }
};

inline void prepare_output(const Samples* out) {
  const int64_t width = with_type(out->dtype, [](auto type) { return sizeof type; });
  prefer_huge_pages(out->data, out->count * width);
}

template <class Int>
inline void write_tile(const Samples* out, int64_t start, int64_t n,
                       const Int* __restrict samples) {
  with_type(out->dtype, [&](auto type) {
    auto* __restrict to = static_cast<decltype(type)*>(out->data) + start;
    for (int64_t i = 0; i < n; ++i) to[i] = encode(samples[i], type);
  });
}

// For whole numbers up to 2^53. Those that are negative or past `limit` are marked, and it returns
// the index of the first such.
inline int64_t write_counts(const Samples* out, int64_t start, int64_t n, const double* counts,
                            int64_t limit) {
  constexpr int64_t MOST = 256;
  const double largest = least(limit, int64_t(1) << 53);
  const double usual = least(largest, double(INT32_MAX));
  int64_t first_bad = ALL_GOOD;
  for (int64_t done = 0; done < n; done += MOST, counts += MOST) {
    const int64_t count = least(MOST, n - done);
    int32_t narrow[MOST], signs = 0;  // Vectors convert to 32 bits, but most not to 64.
    for (int64_t i = 0; i < count; ++i) {
      signs |= narrow[i] = int32_t(counts[i] <= usual ? counts[i] : -1);
    }
    if (signs >= 0) {
      write_tile(out, start + done, count, narrow);
      continue;
    }
    int64_t wide[MOST];
    for (int64_t i = 0; i < count; ++i) {
      wide[i] = counts[i] <= largest ? int64_t(counts[i]) : -1;
      if (wide[i] < 0) first_bad = least(first_bad, start + done + i);
    }
    write_tile(out, start + done, count, wide);
  }
  return first_bad;
}

// For values that the output's dtype holds exactly. For floats, that is a float too.
template <class T>
inline void write_exact(const Samples* out, int64_t start, int64_t n, const T* __restrict values) {
  const auto write = [&](auto type) {
    auto* __restrict to = static_cast<decltype(type)*>(out->data) + start;
    for (int64_t i = 0; i < n; ++i) to[i] = encode_exact(values[i], type);
  };
  if constexpr (std::is_integral_v<T>) {
    with_type(out->dtype, write);
  } else {
    with_float_type(out->dtype, write);
  }
}

// `out` has the dtype of the values that were read as T.
template <class T>
inline void write_nearest(const Samples* out, int64_t start, int64_t n,
                          const T* __restrict values) {
  with_float_type(out->dtype, [&](auto type) {
    if constexpr (IS_FLOAT32<T> == (sizeof type < 8)) {
      auto* __restrict to = static_cast<decltype(type)*>(out->data) + start;
      for (int64_t i = 0; i < n; ++i) to[i] = encode_nearest(values[i], type);
    }
  });
}

inline void write_at(const Samples* out, int64_t start, const int32_t* places, int64_t n,
                     const int64_t* samples) {
  with_type(out->dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(out->data) + start;
    for (int64_t i = 0; i < n; ++i) to[places[i]] = encode(samples[i], type);
  });
}

}  // namespace tmx
