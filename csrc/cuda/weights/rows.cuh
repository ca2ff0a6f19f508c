// Passes that a team of threads makes over a row of weights, each thread holding a quad.
#pragma once

#include "cuda/base/quads.cuh"
#include "cuda/base/teams.cuh"
#include "weights/multinomial_rule.h"

namespace tmx {

// A long row is cut into segments, which different warps sum, so that one row fills the card.
constexpr int SEGMENT = 1024;

// The blocks of a pass over segments are small, so that those of one row spread over the card.
constexpr int PASS_THREADS = 64;

template <class Job>
TMX_INLINE int64_t segments_of(const Job& job) {
  return ceil_div(job.categories, SEGMENT);
}

// Weights come from a *source*, which has a `length`, and gives a `quad` or a `part` of itself.
__device__ __forceinline__ Run<double> whole_row(const MultinomialJob& job, int64_t row) {
  return Run<double>(job.weights, row * job.categories, job.categories);
}

template <class Source>
__device__ __forceinline__ Source segment_of(const Source& row, int64_t segment) {
  return row.part(segment * SEGMENT, least(row.length - segment * SEGMENT, int64_t(SEGMENT)));
}

// Weights as the integers of the rule.
template <class Source>
struct FixedRun {
  Source weights;
  FixedScale scale;
  int64_t length;

  __device__ __forceinline__ FixedRun(const Source& source, FixedScale by)
      : weights(source), scale(by), length(source.length) {}

  __device__ __forceinline__ Quad<uint128> quad(int64_t i) const {
    const Quad<double> w = weights.quad(i);
    return {
        {scale.apply(w.at[0]), scale.apply(w.at[1]), scale.apply(w.at[2]), scale.apply(w.at[3])}};
  }
};

// Sums that an earlier kernel stored.
template <class T>
struct Stored {
  const T* data;
  int64_t length;

  __device__ __forceinline__ Quad<T> quad(int64_t i) const {
    Quad<T> result;
#pragma unroll
    for (int j = 0; j < 4; ++j) result.at[j] = i + j < length ? data[i + j] : T(0);
    return result;
  }
};

template <class T>
__device__ __forceinline__ T sum_of(const Quad<T>& quad) {
  return (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
}

// Combines `of_quad` over all the quads of `source`.
template <class Team, class Source, class OfQuad, class Combine>
__device__ __forceinline__ auto reduce(const Source& source, OfQuad of_quad, Combine combine) {
  decltype(of_quad(source.quad(0))) value = 0;
  for (int64_t i = 4 * Team::rank(); i < source.length; i += 8 * Team::size()) {
    // Two loads in flight. Past the end a quad is zeros.
    const auto first = source.quad(i), second = source.quad(i + 4 * Team::size());
    value = combine(value, combine(of_quad(first), of_quad(second)));
  }
  return Team::scan(value, combine).total;
}

// NaN if any weight is negative.
template <class Team, class Source>
__device__ __forceinline__ double checked_sum(const Source& source) {
  const auto of_quad = [](const Quad<double>& w) {
    const bool negative = (w.at[0] < 0) | (w.at[1] < 0) | (w.at[2] < 0) | (w.at[3] < 0);
    return negative ? double(NAN) : sum_of(w);
  };
  return reduce<Team>(source, of_quad, Add());
}

// The highest `weight_rank` in a run.
template <class Team, class Source>
__device__ __forceinline__ uint64_t highest_rank(const Source& weights) {
  const auto of_quad = [](const Quad<double>& w) {
    return greatest(greatest(weight_rank(w.at[0]), weight_rank(w.at[1])),
                    greatest(weight_rank(w.at[2]), weight_rank(w.at[3])));
  };
  return reduce<Team>(weights, of_quad, Max());
}

template <class T>
struct Crossing {
  int64_t index;  // How many running sums are at most `low`; -1 if any is between it and `high`.
  T passed;       // The last of them.
};

// Where the running sum of `source`, starting from `carry`, passes from `low` to beyond `high`.
template <class Team, class Source, class T>
__device__ __forceinline__ Crossing<T> find_crossing(const Source& source, T carry, T low, T high) {
  constexpr int64_t IN_DOUBT = int64_t(1) << 48;
  int64_t count = 0;
  bool doubt = false;
  T passed = carry;
  for (int64_t tile = 0; tile < source.length && carry <= high; tile += 4 * Team::size()) {
    const int64_t i = tile + 4 * Team::rank();
    const Quad<T> values = source.quad(i);
    const Scan<T> scan = Team::scan(sum_of(values), Add());
    T sum = carry + scan.before;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      sum += values.at[j];
      if (sum <= low && i + j < source.length) {
        ++count;
        passed = sum;
      } else if (sum <= high) {
        doubt = true;
      }
    }
    carry += scan.total;
  }
  count = Team::scan(count + (doubt ? IN_DOUBT : 0), Add()).total;
  return {count < source.length ? count : -1, Team::scan(passed, Max()).total};
}

// The rule itself, in three passes over the row. Returns -1 if the row is bad.
template <class Team, class Source>
__device__ __noinline__ int64_t draw_exactly(Source weights, bool normalized, Uniform u) {
  const double largest = bit_cast<double>(highest_rank<Team>(weights));
  if (!is_usable_largest(largest)) return -1;
  const FixedRun fixed(weights, fixed_scale(largest));
  const uint128 total =
      reduce<Team>(fixed, [](const Quad<uint128>& q) { return sum_of(q); }, Add());
  if (normalized && !fixed.scale.sums_to_one(total)) return -1;
  const uint128 target = fixed_target(u, total);
  return find_crossing<Team>(fixed, uint128(0), target, target).index;
}

}  // namespace tmx
