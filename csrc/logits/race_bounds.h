// Crude float32 bounds on a score of race_rule.h, in base 2 and less a constant of the row, from a
// category's value and the top byte of its uniform number. docs/internals/error-bounds.md derives
// them.
#pragma once

#include "logits/race_rule.h"

namespace tmx {

// A float's bits, read as an integer, are a line through its base-2 logarithm at each power of two.
// That is never above the logarithm of a normal number, and at most this far below that of any.
constexpr float CRUDE_LOG2_ERROR = 0.0863f;

TMX_INLINE float crude_log2(float x) {
  return mul_add(to_float(bit_cast<int32_t>(x)), 0x1p-23f, -127);
}

TMX_INLINE float crude_log2(double x) {
  return mul_add(to_float(int32_t(bit_cast<int64_t>(x) >> 32)), 0x1p-20f, -1023);
}

// The base-2 logarithm of a logit's weight, to a few roundings.
template <class Real>
struct RoughLogits {
  Real largest, factor;

  TMX_INLINE RoughLogits(double origin, double temperature)
      : largest(Real(origin)), factor(Real(1.4426950408889634 / temperature)) {}

  TMX_INLINE float size(Real logit) const { return float((logit - largest) * factor); }
};

// Luck is -log(E), where u <= E = -log(1 - u), and E <= u (1 + u) up to this many 256ths.
constexpr uint32_t LUCKY_LEADS = 128;

// With lead / 256 <= u < (lead + 1) / 256, these bound luck - 8 but for CRUDE_LOG2_ERROR. The
// second gives 127 for a lead of 0, which is more than 96 bits can earn.
TMX_INLINE float least_luck(uint32_t lead) {
  // (lead + 1) (1 + (lead + 1) / 256), which float32 holds exactly.
  return -crude_log2(horner(to_float(int32_t(lead)), 257 / 256.f, 258 / 256.f, 1 / 256.f));
}

TMX_INLINE float most_luck(uint32_t lead) { return -crude_log2(to_float(int32_t(lead))); }

// What no category with that lead can precede, since each step of the rule keeps order.
TMX_INLINE Ranked best_case(const Race& race, int64_t index, double value, double log_weight,
                            uint32_t lead) {
  const double luck = (most_luck(lead) + 8.001f) * 0.693147181f;
  return {score_of(log_weight, luck, race.origin, race.temperature), value, luck, index};
}

// If some categories have size + least_luck of `sure` or more, then one whose size + most_luck is
// under this bar loses to them all. At extremes float32 may have overflowed, and there is no bar.
TMX_INLINE float bar_for(float sure, double temperature) {
  if (!(temperature > 1e-20 && temperature < 1e20 && sure > -1e18f)) return -INFINITY;
  return sure - (2 * CRUDE_LOG2_ERROR + 0.01f + fabsf(sure) * 0x1p-19f);
}

}  // namespace tmx
