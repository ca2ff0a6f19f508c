// Reading a row of logits with its bitmask applied, and passes of a warp over one of its segments.
#pragma once

#include "cuda/base/order.cuh"
#include "cuda/weights/rows.cuh"
#include "logits/batch.h"
#include "math/arithmetic.h"

namespace tmx {

// Into how many parts, up to `most`, to cut each row, so that a block for each would fill a card.
inline int64_t parts_for_a_row(int64_t rows, int64_t most) {
  return least(most, ceil_div(256, greatest(rows, int64_t(1))));
}

// `Real` is float only if that holds the dtype. Outside the row, every value is masked.
template <class Real>
struct LogitRow {
  const Strided* tensor;
  int64_t start, length;
  const void* data;      // Null unless the row is of floats that lie side by side.
  uint64_t quad_starts;  // Quads from an index under this lie within `data`.
  const uint32_t* words;
  Real masked;
  int dtype;

  __device__ __forceinline__ LogitRow(const LogitBatch& batch, int64_t row)
      : tensor(&batch.logits),
        start(row * batch.categories),
        length(batch.categories),
        data(nullptr),
        quad_starts(0),
        words(batch.allowed(row)),
        masked(batch.weighted ? Real(0) : -Real(INFINITY)),
        dtype(batch.logits.dtype) {
    const int64_t offset = Run<Real>(*tensor, start, length).offset;
    if (offset >= 0 && dtype <= F64) {
      quad_starts = greatest(length - 3, int64_t(0));
      data =
          static_cast<const char*>(tensor->data) + offset * (dtype < F32 ? 2 : 4 << (dtype - F32));
    }
  }

  __device__ __forceinline__ Real at(int64_t i) const {
    if (!allows(words, i)) return masked;
    if (data && dtype == F32) return static_cast<const float*>(data)[i];
    return Real(element_of(tensor, start + i));
  }

  // Quads that are `step` apart in `data`, without the bitmask.
  template <int COUNT>
  __device__ __forceinline__ void load_aligned(int64_t i, int step, Quad<Real> (&x)[COUNT]) const {
    with_own_type([&](auto type) {
      const auto* from = reinterpret_cast<const Quad<decltype(type)>*>(
          static_cast<const decltype(type)*>(data) + i);
#pragma unroll
      for (int q = 0; q < COUNT; ++q) x[q] = converted(from[q * step / 4]);
    });
  }

  // `i` may be negative.
  __device__ __forceinline__ Quad<Real> quad(int64_t i) const {
    Quad<Real> x;
    if (uint64_t(i) < quad_starts) {
      with_own_type([&](auto type) {
        using Raw = Quad<decltype(type)>;
        const auto* from = static_cast<const decltype(type)*>(data) + i;
        x = converted(holds_quad(from) ? *reinterpret_cast<const Raw*>(from)
                                       : Raw{{from[0], from[1], from[2], from[3]}});
      });
    } else {
      x = scattered(tensor, start, length, masked, i);
    }
    if (!words) return x;
    const auto word = [&](int64_t at) {
      return uint64_t(words[greatest(least(at, length - 1), int64_t(0)) >> 5]);
    };
    const uint32_t bits = (word(i + 3) << WORD_BITS | word(i)) >> (i & (WORD_BITS - 1));
#pragma unroll
    for (int j = 0; j < 4; ++j) x.at[j] = bits >> j & 1 ? x.at[j] : masked;
    return x;
  }

 private:
  template <class Body>
  __device__ __forceinline__ void with_own_type(Body body) const {
    if (dtype == F32) return body(float{});
    if (dtype == BF16) return body(BFloat16{});
    if (IS_FLOAT32<Real> || dtype == F16) return body(Half{});
    body(double{});
  }

  template <class T>
  __device__ __forceinline__ static Quad<Real> converted(Quad<T> raw) {
    return {{Real(value_of(raw.at[0])), Real(value_of(raw.at[1])), Real(value_of(raw.at[2])),
             Real(value_of(raw.at[3]))}};
  }

  static __device__ __noinline__ Quad<Real> scattered(const Strided* tensor, int64_t start,
                                                      int64_t length, Real masked, int64_t i) {
    Quad<Real> x;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      x.at[j] =
          uint64_t(i + j) < uint64_t(length) ? Real(element_of(tensor, start + i + j)) : masked;
    }
    return x;
  }
};

// Calls `visit(index, value)` for the quads from `first`, `step` apart, that start before `end`.
template <class Real, class Visit>
__device__ __forceinline__ void for_each(const LogitRow<Real>& row, int64_t first, int64_t end,
                                         int step, Visit visit) {
#pragma unroll 1
  for (int64_t i = first; i < end; i += step) {
    const Quad<Real> x = row.quad(i);
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(i + j, x.at[j]);
  }
}

// A *group* is the logits that one lane reads of a segment: group g is lane g % 32 of segment g
// / 32.
constexpr int GROUP_SIZE = SEGMENT / WARP;

template <class Real, class Visit>
__device__ __forceinline__ void for_group(const LogitRow<Real>& row, int64_t segment, int lane,
                                          Visit visit) {
  const int64_t first = segment * SEGMENT;
  for_each(row, first + 4 * lane, least(first + SEGMENT, row.length), 4 * WARP, visit);
}

// The same for this lane's group, with a leaner loop for the usual layout.
template <class Real, class Visit>
__device__ __forceinline__ void for_own_group(const LogitRow<Real>& row, int64_t segment,
                                              Visit visit) {
  const bool is_plain = row.data && uintptr_t(row.data) % 16 == 0 && !row.words &&
                        (segment + 1) * SEGMENT <= row.length;
  if (!IS_FLOAT32<Real> || !is_plain) return for_group(row, segment, Warp::rank(), visit);
  const int64_t first = segment * SEGMENT + 4 * Warp::rank();
#pragma unroll 1
  for (int half = 0; half < SEGMENT; half += SEGMENT / 2) {
    Quad<Real> x[4];
    row.load_aligned(first + half, 4 * WARP, x);
#pragma unroll
    for (int j = 0; j < 16; ++j) visit(first + half + j / 4 * 4 * WARP + j % 4, x[j / 4].at[j % 4]);
  }
}

// NaN if either is.
template <class Real>
__device__ __forceinline__ Real strict_max(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (IS_FLOAT32<Real>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

}  // namespace tmx
