// Floats as unsigned integers of the same order, for atomics and for radix selection.
#pragma once

#include "math/arithmetic.h"

namespace tmx {

// An integer in the order of the values, with the same trailing zeros. Both zeros have the same.
template <class Real>
TMX_INLINE auto order_of(Real value) {
  using Word = typename Layout<Real>::Word;
  constexpr Word SIGN = ~(~Word(0) >> 1);
  const Word bits = bit_cast<Word>(value);
  return bits & SIGN ? Word(0) - bits : SIGN + bits;
}

template <class Real>
TMX_INLINE Real value_in_order(typename Layout<Real>::Word order) {
  constexpr auto SIGN = ~(~decltype(order)(0) >> 1);
  return bit_cast<Real>(order < SIGN ? 0 - order : order - SIGN);
}

}  // namespace tmx
