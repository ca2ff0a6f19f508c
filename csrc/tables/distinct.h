// Numbering the distinct keys of a batch, for `unique` and for sending each key to its rank once.
#pragma once

#include "tables/keys.h"

namespace tmx {

// Kernels hold positions in 32 bits.
constexpr int64_t MOST_NUMBERED = UINT32_MAX - 1;

// With one rank, keys are numbered in order of first appearance. With more, those that rank 0 owns
// come first, and so on, in any order within a rank. The seed affects only that order.
//
// The CPU's kernel reports if two keys share an identity under the seed. Its results are then void.
struct DistinctJob {
  KeyBatch keys;
  uint64_t seed;
  int64_t ranks;
  bool wants_inverse;  // If not, a kernel may use `inverse` as scratch alone.
  int64_t* sizes;      // For each rank, how many distinct keys it owns.
  int64_t* inverse;    // For each key, its number.
  // For each number, the first position and how many there are. They have room for every key.
  int64_t* index;
  int64_t* counts;  // It may be null.

  // All ranks must agree on it, so it has no seed. No stored state depends on it.
  TMX_INLINE int64_t owner(uint64_t unseeded_identity) const {
    return place_among(scrambled(unseeded_identity ^ 0x2545F4914F6CDD1Du), ranks);
  }
};

}  // namespace tmx
