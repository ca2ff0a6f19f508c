// The definition of `sample_counts`: a total is split between the halves of a row by a binomial
// draw, and each half's count between its halves, down to the categories.
//
// A row is padded with zeros to a power of two. Level 0 of its tree is the weights, and each node
// above is the float64 sum of two below. A node's uniform number is that of the first category of
// its right half, which is no other node's:
//
//   level 2        [ 0  1 | 2  3 ]   [ 4  5 | 6  7 ]      numbers 2 and 6
//   level 1        [0|1]   [2|3]     [4|5]   [6|7]        numbers 1, 3, 5 and 7
//
// The binomial draw is the count of the lighter half, or of the right one if they are equal. So a
// light category keeps all the precision of its probability.
//
// A row must sum to its total, so a count that the result's dtype could round is bad.
#pragma once

#include "elementwise/binomial_rule.h"

namespace tmx {

constexpr int MAX_COUNTED_LOG2 = 30;

// The levels above the weights.
TMX_INLINE int levels_for(int64_t categories) {
  int levels = 0;
  while (int64_t(1) << levels < categories) ++levels;
  return levels;
}

// NaN rises to the root, where it shows that the row is bad. So does infinity.
TMX_INLINE double leaf_of(double weight) { return weight >= 0 ? weight : double(NAN); }

// What the root must split, or -1 if the row is bad or `dtype` cannot hold its total.
TMX_INLINE double total_at_root(double total, double sum, int dtype) {
  const bool fits = is_valid_binomial(total, 0) && total <= double(largest_sample(dtype));
  return fits && sum > 0 && sum < INFINITY ? total : -1;
}

// Within its row, for the node at `place` in a level. The rows of a level lie end to end. A node
// whose right half is padding has a chance of 0, so any number will do for it.
TMX_INLINE int64_t number_of_node(int64_t place, int level, int levels, int64_t categories) {
  return least(((2 * place + 1) << (level - 1)) & ((int64_t(1) << levels) - 1), categories - 1);
}

TMX_INLINE double lighter_chance(double left, double right) {
  return least(left, right) / (left + right);
}

// From the sums of the halves, their count together, and that of the lighter.
TMX_INLINE double left_count(double left, double right, double total, double lighter) {
  return left < right ? lighter : total - lighter;
}

}  // namespace tmx
