// The definition of a Bernoulli draw: whether a uniform number u is under p. The two are compared a
// digit at a time until they differ, so the probability is exactly p. The first digit of draw j,
// its *lead*, is byte j of the stream, and decides all but one draw in 256. The others are 32-bit
// words.
//
// Dropout zeroes the elements whose draws succeed.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

enum Trial : uint8_t { FAILURE, SUCCESS, UNSETTLED };

// The inputs of dropout's job. Only the second is a tensor.
enum DropoutInput : int { DROPOUT_P, DROPOUT_VALUES, DROPOUT_SCALE };

template <class Real>
TMX_INLINE bool is_probability(Real p) {
  return (p >= 0) & (p <= 1);
}

// A bad probability is unsettled too. Every step is exact.
template <class Real>
TMX_INLINE uint8_t by_lead(Real p, uint8_t lead) {
  const Real digits = p * 256, start = lead;
  const bool is_inside = (start < digits) & (digits < start + 1);
  return is_probability(p) & !is_inside ? uint8_t(start < digits) : uint8_t(UNSETTLED);
}

// `by_lead` for one valid probability, in bytes alone.
struct Threshold {
  uint8_t digit, at_digit;

  TMX_INLINE void set(double p) {
    digit = uint8_t(least(p * 256, 255.0)), at_digit = by_lead(p, digit);
  }

  TMX_INLINE uint8_t trial(uint8_t lead) const {
    return lead == digit ? at_digit : uint8_t(lead < digit);
  }
};

// For a draw that its lead left unsettled: 0 or 1, or -1 if p is bad.
TMX_RARE int by_later_digits(double p, Ticket own) {
  if (!is_probability(p)) return -1;
  double rest = p * 256 - floor(p * 256);
  for (int place = 1; rest > 0; ++place) {
    const double digit = floor(rest * 0x1p32), word = digit_at(own, BERNOULLI, place);
    if (word != digit) return word < digit;
    rest = rest * 0x1p32 - digit;
  }
  return 0;
}

// A bool, which kernels see as a uint8, has no room for the mark of a bad draw.
TMX_INLINE int stored_trial(int trial, const Samples& out) {
  return out.dtype == U8 ? greatest(trial, 0) : trial;
}

// A product, as in torch, so that GradScaler sees a dropped element that has overflowed.
template <class Real>
TMX_INLINE Real dropped(Real x, uint8_t trial, Real scale) {
  return x * (trial ? Real(0) : scale);
}

}  // namespace tmx
