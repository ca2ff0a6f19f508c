// Sorting and searching a list of categories, by their rank in logits/race_rule.h.
#pragma once

#include "cuda/base/teams.cuh"
#include "logits/race_rule.h"

namespace tmx {

// Batcher's bitonic sort, in the form whose every exchange puts the better one first. So places
// from `count` up, as if they held the worst, are never touched.
template <class Team>
__device__ __noinline__ void sort_ranked(Ranked* list, int count) {
  Team::wait();
  for (int run = 2; run / 2 < count; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = Team::rank();; pair += Team::size()) {
        // The lower place of the pair: its number, with a 0 put in at the bit of `gap`.
        const int i = 2 * pair - (pair & (gap - 1)), j = i ^ (2 * gap == run ? run - 1 : gap);
        if (i >= count) break;
        if (j < count && Precedes()(list[j], list[i])) {
          const Ranked better = list[j];
          list[j] = list[i], list[i] = better;
        }
      }
      Team::wait();
    }
  }
}

// How many of a sorted list precede `entry`.
template <class Index>
__device__ __forceinline__ Index count_before(const Ranked* list, Index count,
                                              const Ranked& entry) {
  Index low = 0, high = count;
  while (low < high) {
    const Index middle = (low + high) >> 1;
    Precedes()(list[middle], entry) ? low = middle + 1 : high = middle;
  }
  return low;
}

}  // namespace tmx
