// The definition of draws without replacement (Efraimidis and Spirakis, 2006). Each category gets
// an exponential number E from a uniform number of its own, and they are drawn in the order of
// falling log(weight) - log(E). Logarithms keep the order right at any range of weights.
#pragma once

#include "categorical_rule.h"

namespace tmx {

struct Ranked {
  double score;
  double value, luck;  // These settle ties, as among logits so low that a score absorbs the luck.
  int64_t index;
};

struct Precedes {
  TMX_INLINE bool operator()(const Ranked& a, const Ranked& b) const {
    if (a.score != b.score) return a.score > b.score;
    if (a.value != b.value) return a.value > b.value;
    return a.luck != b.luck ? a.luck > b.luck : a.index < b.index;
  }
};

// -log(1 - u), with all 96 bits at both ends. It is at least u.
TMX_INLINE double exponential(Uniform u) {
  const bool upper = u.head >> 31;
  const double head = double(upper ? ~u.head : u.head), tail = double(upper ? ~u.tail : u.tail);
  const double q = (head + (tail + 0.5) * 0x1p-64) * 0x1p-32;
  if (q < 0x1p-14 && !upper) return q * polynomial(q, 1.0, 1.0 / 2, 1.0 / 3, 1.0 / 4);
  return -natural_log(upper ? q : 1 - q);
}

// One row's race. A score is relative to the largest weight.
struct Race {
  const CategoricalJob* job;
  int64_t first_draw;
  double origin, temperature;

  TMX_INLINE void open(const CategoricalJob* of, int64_t row, double largest, double divisor) {
    *this = {of, row * of->categories, of->weighted ? positive_log(largest) : largest, divisor};
  }

  TMX_INLINE Ranked enter(int64_t index, double value, uint32_t head) const {
    const double luck = -natural_log(exponential(job->keys.complete(first_draw + index, head)));
    const double lead = ((job->weighted ? positive_log(value) : value) - origin) / temperature;
    return {lead + luck, value, luck, index};
  }
};

}  // namespace tmx
