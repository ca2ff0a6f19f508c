// Reductions and scans over a team: a thread alone, a warp or a block. Every thread of the team
// must make each call, and all get the same total.
#pragma once

#include <type_traits>

#include "cuda/base/launch.cuh"

namespace tmx {

constexpr unsigned ALL_LANES = 0xffffffffu;

// The `value` of another lane of the warp.
template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  using Word = std::conditional_t<sizeof(T) < 4, uint16_t, uint32_t>;
  struct Words {
    Word word[sizeof(T) / sizeof(Word)];
  };
  Words words = bit_cast<Words>(value);
#pragma unroll
  for (Word& word : words.word) word = Word(__shfl_sync(ALL_LANES, uint32_t(word), lane));
  return bit_cast<T>(words);
}

struct Add {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return greatest(a, b);
  }
};

template <class T>
struct Scan {
  T before;  // Over the threads of lower rank; zero for the first.
  T total;
};

// Combines the values of each `width` neighbouring lanes, where that is a power of two.
template <class T, class Combine>
__device__ __forceinline__ T across_lanes(T value, Combine combine, int width = WARP) {
  for (int step = 1; step < width; step *= 2) {
    value = combine(value, from_lane(value, threadIdx.x % WARP ^ step));
  }
  return value;
}

// For a thread that has a short row to itself.
struct Alone {
  __device__ __forceinline__ static int size() { return 1; }
  __device__ __forceinline__ static int rank() { return 0; }
  __device__ __forceinline__ static void wait() {}

  template <class T, class Combine>
  __device__ __forceinline__ static Scan<T> scan(T value, Combine) {
    return {T(0), value};
  }
};

struct Warp {
  __device__ __forceinline__ static int size() { return WARP; }
  __device__ __forceinline__ static int rank() { return threadIdx.x % WARP; }

  // Zero must be the identity of `combine`.
  template <class T, class Combine>
  __device__ __forceinline__ static Scan<T> scan(T value, Combine combine) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
      const T lower = from_lane(value, (rank() - step) & (WARP - 1));
      if (rank() >= step) value = combine(lower, value);
    }
    const T before = from_lane(value, (rank() - 1) & (WARP - 1));
    return {rank() ? before : T(0), from_lane(value, WARP - 1)};
  }
};

// Of any number of warps.
struct WholeBlock {
  __device__ __forceinline__ static int size() { return blockDim.x; }
  __device__ __forceinline__ static int rank() { return threadIdx.x; }
  __device__ __forceinline__ static void wait() { __syncthreads(); }

  template <class T, class Combine>
  __device__ __forceinline__ static Scan<T> scan(T value, Combine combine) {
    __shared__ T totals[MOST_THREADS / WARP];
    const Scan<T> own = Warp::scan(value, combine);
    const int warp = rank() / WARP;
    if (Warp::rank() == 0) totals[warp] = own.total;
    __syncthreads();
    Scan<T> all = {T(0), T(0)};
#pragma unroll 1
    for (int other = 0; other < size() / WARP; ++other) {
      if (other == warp) all.before = combine(all.total, own.before);
      all.total = combine(all.total, totals[other]);
    }
    __syncthreads();  // The next call writes `totals` again.
    return all;
  }
};

template <class Team>
__device__ __forceinline__ int64_t team_index() {
  return std::is_same_v<Team, WholeBlock> ? blockIdx.x : thread_index() / Team::size();
}

template <class Team>
__device__ __forceinline__ int64_t team_total() {
  return std::is_same_v<Team, WholeBlock> ? gridDim.x : thread_total() / Team::size();
}

}  // namespace tmx
