// Four consecutive elements at a time: one vector access where the layout allows it.
#pragma once

#include "base/tensors.h"
#include "cuda/base/launch.cuh"

namespace tmx {

template <class T>
struct alignas(sizeof(T) >= 4 ? 16 : 4 * sizeof(T)) Quad {
  T at[4];
};

template <class T>
TMX_INLINE bool holds_quad(const T* data) {
  return reinterpret_cast<uintptr_t>(data) % alignof(Quad<T>) == 0;
}

// Out of line, since it is large and most inputs never need it.
static __device__ __noinline__ double element_of(const Strided* tensor, int64_t index) {
  return tensor->real_at(index);
}

// `length` elements of a tensor from row-major index `start`, followed by zeros.
template <class Real>
struct Run {
  const Strided* tensor;
  int64_t start, length;
  int64_t offset;  // Of the first element if they all lie side by side, else -1.

  __device__ __forceinline__ Run(const Strided& source, int64_t first, int64_t count)
      : tensor(&source), start(first), length(count), offset(-1) {
    if (source.strides[0] != 1) return;
    if (source.dims == 1) {
      offset = first;
    } else if (first % source.sizes[0] + count <= source.sizes[0]) {
      offset = source.offset(first);
    }
  }

  __device__ __forceinline__ Run part(int64_t first, int64_t count) const {
    return Run(*tensor, start + first, count);
  }

  __device__ __forceinline__ Quad<Real> quad(int64_t i) const {
    if (offset >= 0) {
      if (tensor->dtype == F32) return adjacent<float>(i);
      if (tensor->dtype == BF16) return adjacent<BFloat16>(i);
      if (tensor->dtype == F16) return adjacent<Half>(i);
      if (tensor->dtype == F64) return adjacent<double>(i);
    }
    Quad<Real> result;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      result.at[j] = i + j < length ? to_real<Real>(element_of(tensor, start + i + j)) : Real(0);
    }
    return result;
  }

 private:
  template <class T>
  __device__ __forceinline__ Quad<Real> adjacent(int64_t i) const {
    const T* data = static_cast<const T*>(tensor->data) + offset + i;
    Quad<T> raw;
    if (i + 4 <= length && holds_quad(data)) {
      raw = *reinterpret_cast<const Quad<T>*>(data);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) raw.at[j] = i + j < length ? data[j] : T{};
    }
    return {{to_real<Real>(raw.at[0]), to_real<Real>(raw.at[1]), to_real<Real>(raw.at[2]),
             to_real<Real>(raw.at[3])}};
  }
};

static __device__ __noinline__ void store_sample(const Samples* out, int64_t index,
                                                 int64_t sample) {
  out->store(index, sample);
}

// Stores the first `count` of four elements.
template <class T>
TMX_INLINE void store_first(T* data, int count, Quad<T> elements) {
  if (count == 4 && holds_quad(data)) {
    *reinterpret_cast<Quad<T>*>(data) = elements;
  } else {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count) data[j] = elements.at[j];
    }
  }
}

template <class Integer>
TMX_INLINE void store_quad(const Samples& out, int64_t index, int count, Quad<Integer> samples) {
  with_type(out.dtype, [&](auto type) {
    store_first(static_cast<decltype(type)*>(out.data) + index, count,
                {{encode(samples.at[0], type), encode(samples.at[1], type),
                  encode(samples.at[2], type), encode(samples.at[3], type)}});
  });
}

// For integers of either sign, which the output's dtype holds exactly.
TMX_INLINE void store_exact(const Samples& out, int64_t index, int count, Quad<int64_t> x) {
  with_type(out.dtype, [&](auto type) {
    store_first(static_cast<decltype(type)*>(out.data) + index, count,
                {{encode_exact(x.at[0], type), encode_exact(x.at[1], type),
                  encode_exact(x.at[2], type), encode_exact(x.at[3], type)}});
  });
}

}  // namespace tmx
