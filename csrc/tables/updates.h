// The optimizers' rules, for the rows of a weight that a sparse gradient touches.
#pragma once

#include <type_traits>

#include "math/format.h"

namespace tmx {

enum UpdateRule : int { ADAGRAD, ROWWISE_ADAGRAD, ADAM };

// Row i of `gradients` is for row rows[i] of the weight and of its state. No row comes twice.
//
// The kernel reports the first i whose row does not exist, and then changes nothing.
struct UpdateJob {
  int rule, dtype;
  // Of that dtype. `squares` is Adagrad's sum or Adam's second moment, and `means` Adam's first.
  void *weight, *squares, *means;
  const void* gradients;  // In float64 for such a weight, and otherwise in float32.
  const int64_t* rows;
  int64_t count, width, weight_rows;
  double step_size, eps, beta1, beta2;
  bool maximize;

  TMX_INLINE bool has_row(int64_t i) const { return uint64_t(rows[i]) < uint64_t(weight_rows); }

  TMX_INLINE int64_t item_size() const {
    return with_float_type(dtype, [](auto type) { return int64_t(sizeof type); });
  }
};

// A row's squares are added up in this many interleaved parts, which are then added in pairs. Both
// a vector and a few threads can keep that order, so every device gives the same bits.
constexpr int ROW_PARTS = 8;

// Updates one row, whose columns `TEAM` threads share. Each has a `rank`, and takes every TEAMth.
// Half-precision numbers are worked on in float32, and rounded once.
template <class T, int TEAM>
struct RowUpdate {
  using Real = decltype(value_of(T{}));

  const UpdateJob& job;
  const int64_t row, width;
  const Real* const gradient;
  const Real step_size, eps, sign;

  TMX_INLINE RowUpdate(const UpdateJob& of, int64_t i)
      : job(of),
        row(of.rows[i]),
        width(of.width),
        gradient(static_cast<const Real*>(of.gradients) + i * of.width),
        step_size(Real(of.step_size)),
        eps(Real(of.eps)),
        sign(of.maximize ? -1 : 1) {}

  TMX_INLINE void adagrad(int rank) const {
    T *weight = row_of(job.weight), *sums = row_of(job.squares);
    for (int64_t j = rank; j < width; j += TEAM) {
      const Real g = sign * gradient[j], sum = value_of(sums[j]) + g * g;
      sums[j] = encode_square(sum);
      descend(weight[j], step_size * (g / (square_root(sum) + eps)));
    }
  }

  // As in torch's SparseAdam, the step size includes the corrections for bias.
  TMX_INLINE void adam(int rank) const {
    T *weight = row_of(job.weight), *means = row_of(job.means), *squares = row_of(job.squares);
    const Real share1 = Real(1 - job.beta1), share2 = Real(1 - job.beta2);
    for (int64_t j = rank; j < width; j += TEAM) {
      const Real g = sign * gradient[j];
      Real mean = value_of(means[j]), square = value_of(squares[j]);
      mean += (g - mean) * share1;
      square += (g * g - square) * share2;
      means[j] = encode_nearest(mean, T{});
      squares[j] = encode_square(square);
      descend(weight[j], step_size * (mean / (square_root(square) + eps)));
    }
  }

  // Row-wise Adagrad has three steps. First the parts of the squared gradient are added up.
#ifdef __CUDACC__
  TMX_INLINE Real part_of_squares(int rank) const {
    static_assert(TEAM == ROW_PARTS);
    Real part = 0;
    for (int64_t j = rank; j < width; j += TEAM) part += gradient[j] * gradient[j];
    return part;
  }
#else
  // Left to itself, the compiler keeps the parts out of vectors, which doubles the time of a row.
  TMX_INLINE Real sum_of_squares() const {
    typedef Real Parts __attribute__((vector_size(ROW_PARTS * sizeof(Real))));
    Parts parts = {};
    for (int64_t j = 0; j < width; j += ROW_PARTS) {
      Parts terms = {};
      if (j + ROW_PARTS <= width) {
        memcpy(&terms, gradient + j, sizeof terms);
      } else {
        for (int k = 0; k < ROW_PARTS; ++k) terms[k] = j + k < width ? gradient[j + k] : 0;
      }
      parts += terms * terms;
    }
    return ((parts[0] + parts[1]) + (parts[2] + parts[3])) +
           ((parts[4] + parts[5]) + (parts[6] + parts[7]));
  }
#endif

  // Then one thread adds the row's total to its accumulator, and finds the gradient's factor.
  TMX_INLINE Real accumulate(Real squares) const {
    T& stored = static_cast<T*>(job.squares)[row];
    const Real sum = value_of(stored) + squares / Real(width);
    stored = encode_square(sum);
    return sign * step_size / (square_root(sum) + eps);
  }

  TMX_INLINE void descend_by(Real factor, int rank) const {
    T* weight = row_of(job.weight);
    for (int64_t j = rank; j < width; j += TEAM) descend(weight[j], factor * gradient[j]);
  }

 private:
  TMX_INLINE T* row_of(void* data) const { return static_cast<T*>(data) + row * width; }

  TMX_INLINE static void descend(T& weight, Real step) {
    weight = encode_nearest(value_of(weight) - step, T{});
  }

  // In float16 the square of an ordinary gradient can round to 0 while its mean does not, and a
  // later step would divide that mean by eps alone. So a positive square stays positive.
  TMX_INLINE static T encode_square(Real x) {
    if constexpr (std::is_same_v<T, Half>) x = x > 0 ? greatest(x, 0x1p-24f) : x;
    return encode_nearest(x, T{});
  }
};

#ifndef __CUDACC__
// For a thread that has the row to itself.
TMX_INLINE void update_alone(const UpdateJob& job, int64_t i) {
  with_float_type(job.dtype, [&](auto type) {
    const RowUpdate<decltype(type), 1> update(job, i);
    if (job.rule == ADAGRAD) return update.adagrad(0);
    if (job.rule == ADAM) return update.adam(0);
    update.descend_by(update.accumulate(update.sum_of_squares()), 0);
  });
}
#endif

}  // namespace tmx
