// A float32 shortcut to the order of race_rule.h. A category finishes at E / weight, and its head
// bounds that time from both sides. Only those whose bounds overlap need the rule.
#pragma once

#include "math/approximate.h"

namespace tmx {

// A smaller weight may have underflowed, so it gives only an upper bound on itself.
constexpr float RELIABLE_WEIGHT = 0x1p-90f;

// Relative errors: what a caller's weight may have, and the bound on a time with such a weight.
// docs/internals/error-bounds.md derives them.
constexpr float RACE_WEIGHT_ERROR = 4e-7f, FINISH_ERROR = 2e-6f;

template <class F>
struct Finish {
  F earliest, latest;
};

// `weight` is at most 1, and right to a relative RACE_WEIGHT_ERROR. In plain code:
//
//   time = -log(1 - u);
//   return {(time - error) / weight, (time + error) / weight};
template <class F, class I>
TMX_INLINE Finish<F> finish_of(I head, F weight) {
  // The middle of the 2^-31 that the head's top bits leave open, measured from both ends: `rest` is
  // 1 - u, since the xor is 2^31 - 1 - top. A subtraction of floats would lose a small `rest`.
  const I top = shift_right(head, 1);
  const F u = mul_add(to_float(top), splat<F>(0x1p-31f), splat<F>(0x1p-32f));
  const F rest = mul_add(to_float(top ^ INT32_MAX), splat<F>(0x1p-31f), splat<F>(0x1p-32f));
  // -log(1 - u) = 2 atanh(s). The logarithm would lose the relative precision of a small u.
  const F s = u / (2.0f - u);
  const F time = u < 0.25f ? s * horner(s * s, 2.0f, 2.f / 3, 2.f / 5, 2.f / 7)
                           : approximate_log2(rest) * -0.693147181f;
  const F error = mul_add(time, splat<F>(FINISH_ERROR), 0x1p-31f / rest);
  const F slowness = 1.0f / greatest(weight, splat<F>(RELIABLE_WEIGHT));
  const auto bounded = (weight > RELIABLE_WEIGHT) & (rest > 0x1p-31f);
  return {greatest(time - error, F{}) * slowness,
          bounded ? (time + error) * slowness : splat<F>(INFINITY)};
}

}  // namespace tmx
