// Counting keys by atomics, where many threads may have the same key.
#pragma once

#include "cuda/base/teams.cuh"

namespace tmx {

// The lanes of a warp that have one value. Atomics on one address take turns, so the first of them
// makes one for all.
struct Alike {
  unsigned lanes;

  // Every lane must call it.
  __device__ __forceinline__ explicit Alike(uint64_t value)
      : lanes(__match_any_sync(ALL_LANES, static_cast<unsigned long long>(value))) {}

  __device__ __forceinline__ int size() const { return __popc(lanes); }
  __device__ __forceinline__ int rank() const { return __popc(lanes & ((1u << Warp::rank()) - 1)); }
  __device__ __forceinline__ int first_lane() const { return __ffs(lanes) - 1; }
};

// Calls `visit(i, is_inside)` for each i under `count`, in every lane of a warp together.
template <class Visit>
__device__ __forceinline__ void for_whole_warps(int64_t count, Visit visit) {
  for (int64_t i = thread_index(); i - Warp::rank() < count; i += thread_total()) {
    visit(i, i < count);
  }
}

}  // namespace tmx
