// A vector of logits at a time, in float32 or float64, for the loops of pyx/logits/ that serve
// both.
#pragma once

#include <type_traits>

#include "cpu/convert.h"
#include "logits/softmax_rule.h"

namespace tmx {

template <class T>
using Vector = std::conditional_t<IS_FLOAT32<T>, vfloat, vdouble>;

template <class T>
constexpr int LANES_OF = sizeof(Vector<T>) / sizeof(T);

// These two take a pointer for its type, which Cython cannot name.
template <class T>
TMX_INLINE CutIn<T> cut_for(const T*, Cut cut) {
  return cut_in<T>(cut);
}

template <class T>
TMX_INLINE int lanes_of(const T*) {
  return LANES_OF<T>;
}

template <class T>
TMX_INLINE Vector<T> load_vector(const T* from) {
  return load_as<Vector<T>>(from);
}

// Those whose lane has its bit set, and -inf in place of the others.
template <class T>
TMX_INLINE Vector<T> load_chosen(const T* from, uint32_t bits) {
  typename Layout<Vector<T>>::Bits own = {};
  for (int lane = 0; lane < LANES_OF<T>; ++lane) own[lane] = 1 << lane;
  return (own & bits) != 0 ? load_vector(from) : splat<Vector<T>>(-T(INFINITY));
}

// The first `n`, fewer than a vector, and then -inf. It reads a whole vector.
template <class T>
TMX_INLINE Vector<T> load_first(const T* from, int n) {
  return load_chosen(from, (1u << n) - 1);
}

// Those above `edge`, or with `ties` at it too, and -inf in place of the others.
template <class T>
TMX_INLINE Vector<T> load_above(const T* from, T edge, bool ties) {
  const Vector<T> x = load_vector(from);
  return (ties ? x >= edge : x > edge) ? x : splat<Vector<T>>(-T(INFINITY));
}

// A bit for each lane that is above -inf.
template <class T>
TMX_INLINE uint32_t kept_lanes(const T* from) {
  if constexpr (IS_FLOAT32<T>) return bits_at_least(load(from), floats(-FLT_MAX));
  uint32_t bits = 0;
  for (int lane = 0; lane < LANES_OF<T>; ++lane) bits |= (from[lane] >= -DBL_MAX) << lane;
  return bits;
}

// The first lane that holds `value`, or else the number of lanes.
template <class T>
TMX_INLINE int first_lane_at(const T* from, T value) {
  // A float64 has two of these bits.
  const uint64_t bits = signs(vint(load_vector(from) == value));
  return lowest_bit(bits | uint64_t(1) << LANES) / (LANES / LANES_OF<T>);
}

TMX_INLINE double lane_sum(vfloat x) { return sum_of_lanes(widened_sum(x)); }
TMX_INLINE double lane_sum(vdouble x) { return sum_of_lanes(x); }

// The sum of the pulls whose logits are above -inf. Both may be read to the end of a vector.
template <class T>
TMX_INLINE double kept_sum(const T* logits, const T* pulls, int64_t n) {
  const auto kept = [&](Vector<T> x, int64_t i) {
    return x > -T(INFINITY) ? load_vector(pulls + i) : Vector<T>{};
  };
  Vector<T> even = {}, odd = {};
  int64_t i = 0;
  for (; i + LANES_OF<T> <= n; i += LANES_OF<T>) {
    const Vector<T> sum = even + kept(load_vector(logits + i), i);
    even = odd, odd = sum;
  }
  if (i < n) even += kept(load_first(logits + i, int(n - i)), i);
  return lane_sum(even + odd);
}

// Writes `op(i)`, the results for the vector from `i`, for a row of `n`. The last vector overlaps
// the one before, so only a row that is shorter than a vector is read and written past its end.
// `op` may read the places that it writes.
template <class T, class Op>
TMX_INLINE void write_row(T* out, int64_t n, Op op) {
  const int64_t last = greatest<int64_t>(n - LANES_OF<T>, 0);
  const Vector<T> end = op(last);
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += LANES_OF<T>) store(out + i, op(i));
  store(out + last, end);
}

template <class T>
TMX_INLINE void write_log_probs(const LogSoftmax<T> log_softmax, const T* logits, T* out,
                                int64_t n) {
  write_row(out, n, [&](int64_t i) { return log_softmax(load_vector(logits + i)); });
}

template <class T>
TMX_INLINE void write_slopes(const Slope<T> slope, const T* logits, const T* pulls, T* out,
                             int64_t n) {
  write_row(out, n, [&](int64_t i) {
    prefetch(logits + i + 1024);
    return slope(load_vector(logits + i), load_vector(pulls + i));
  });
}

// Finds the largest of some logits.
template <class T>
struct PeakLanes {
  // Two, so that one maximum need not wait for the last.
  Vector<T> even, odd;
  Mask<Vector<T>> good;

  TMX_INLINE void open() { even = odd = splat<Vector<T>>(-T(INFINITY)), good = even == odd; }

  // One comparison finds a NaN in either, as `greatest` passes on that of its second argument.
  TMX_INLINE void add(Vector<T> x, Vector<T> y) {
    const Vector<T> larger = greatest(x, y), peak = greatest(even, larger);
    even = odd, odd = peak, good &= x <= larger;
  }

  // +inf if any is NaN.
  TMX_INLINE T close() const {
    const Vector<T> peak = greatest(even, odd);
    if (!all_negative(vint(good))) return T(INFINITY);
    if constexpr (IS_FLOAT32<T>) {
      return greatest_lane(peak);
    } else {
      T largest = peak[0];
      for (int lane = 1; lane < LANES_OF<T>; ++lane) largest = greatest<T>(largest, peak[lane]);
      return largest;
    }
  }
};

// Adds `n` logits to a part of a row, none of them above its `largest`. Without FOR_ENTROPY it adds
// only to the total. The arithmetic hides the wait for later logits, and for the memory at `soon`.
template <bool FOR_ENTROPY, class T>
TMX_INLINE void add_moments(RowPart* part, const Cooling<T> cool, const T* logits, int64_t n,
                            const T* soon) {
  Moments<Vector<T>> sums = {};
  const T largest = T(part->largest);
  const auto add = [&](Vector<T> x) {
    FOR_ENTROPY ? sums.add_gap(cool(x - largest)) : sums.add_weight(cool(x - largest));
  };
  constexpr int LINE = 64 / sizeof(T);
  int64_t i = 0;
  for (; i + LINE <= n; i += LINE) {
    prefetch(logits + i + 2048), prefetch(soon + i);
    for (int j = 0; j < LINE; j += LANES_OF<T>) add(load_vector(logits + i + j));
  }
  for (; i + LANES_OF<T> <= n; i += LANES_OF<T>) add(load_vector(logits + i));
  if (i < n) add(load_first(logits + i, int(n - i)));
  part->moments.total += lane_sum(sums.total);
  if constexpr (FOR_ENTROPY) {
    part->moments.first += lane_sum(sums.first), part->moments.second += lane_sum(sums.second);
  }
}

template <class T>
TMX_INLINE void add_to_part(RowPart* part, const Cooling<T>& cool, const T* logits, int64_t n,
                            const T* soon, bool for_entropy) {
  for_entropy ? add_moments<true>(part, cool, logits, n, soon)
              : add_moments<false>(part, cool, logits, n, soon);
}

// As for float32, in lanes.h.
TMX_INLINE void load_columns(const double* rows, int64_t stride, vdouble* columns) {
  for (int c = 0; c < 4; ++c) {
    vdouble column;
    for (int row = 0; row < WIDE_LANES; ++row) column[row] = rows[row * stride + c];
    columns[c] = column;
  }
}

// The summaries of short rows, a whole row in each lane.
template <class T>
struct RowLanes {
  Cooling<Vector<T>> cool;
  Vector<T> largest;
  Mask<Vector<T>> good;
  Moments<Vector<T>> sums;

  TMX_INLINE void set_temperature(int lane, double temperature) {
    Cooling<T> own;
    own.open(temperature);
    cool.first[lane] = own.first, cool.second[lane] = own.second;
  }

  TMX_INLINE void open() {
    largest = splat<Vector<T>>(-T(INFINITY)), good = largest == largest;
    sums = Moments<Vector<T>>();
  }

  TMX_INLINE void add_to_peaks(Vector<T> x) { largest = greatest(largest, x), good &= x == x; }
  TMX_INLINE void add(Vector<T> logits) { sums.add_gap(cool(logits - largest)); }
  TMX_INLINE void add_weight(Vector<T> logits) { sums.add_weight(cool(logits - largest)); }

  TMX_INLINE void close(Summary* summaries, int count) const {
    const auto usable = good & (magnitude(largest) < T(INFINITY)) & (cool.second > 0);
    const SummaryIn<Vector<T>> all = summary_of(largest, sums, usable);
    for (int i = 0; i < count; ++i) {
      summaries[i] = {all.largest[i], all.log_total[i], all.inverse_total[i], all.mean[i],
                      all.variance[i]};
    }
  }
};

// The reverse of `gather_into`, for a tensor that may be changed.
template <class T>
inline void scatter_nearest(const Strided* tensor, int64_t start, const int64_t* places, int64_t n,
                            const T* values) {
  with_float_type(tensor->dtype, [&](auto type) {
    if constexpr (IS_FLOAT32<T> == (sizeof type < 8)) {
      auto* row = (decltype(type)*)tensor->data + tensor->offset(start);
      const int64_t stride = tensor->strides[0];
      for (int64_t i = 0; i < n; ++i) row[places[i] * stride] = encode_nearest(values[i], type);
    }
  });
}

}  // namespace tmx
