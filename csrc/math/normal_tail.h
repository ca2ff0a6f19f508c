// The normal distribution's upper tail, with the same bits everywhere.
#pragma once

#include "math/arithmetic.h"

namespace tmx {

// Beyond so many deviations, the normal's tail and density underflow.
constexpr double LAST_DEVIATION = 40;

// The normal's upper tail at w, times e^(w^2 / 2), for w from 0 to LAST_DEVIATION.
template <class Real>
TMX_INLINE Real scaled_normal_tail(Real w) {
  const Real inverse = 1 / (w + 5), y = (w - 5) * inverse;
  if constexpr (IS_FLOAT32<Real>) {
    return inverse * polynomial(y, 0.769193054f, -0.665382638f, 0.495305708f, -0.313529909f,
                                0.165016122f, -0.0691406384f, 0.0208230665f, -0.00292959548f,
                                -0.000863432289f, 0.000457342896f);
  } else {
    return inverse *
           polynomial(y, 0.76919304975006297, -0.66538250289005675, 0.49530561596997377,
                      -0.31353315667130073, 0.16502036617051561, -0.069118638706367633,
                      0.020795066797353652, -0.0029933767706693953, -0.00079786937359221251,
                      0.00054489907458008936, -0.000059375868097527749, -0.000049762905148479796,
                      0.000016681688748433527, 0.0000039813169480970977, -0.0000027702364412420916,
                      -3.3769238749740317e-7, 4.3425185464189425e-7, 4.3893051669842331e-8,
                      -6.6477449569956171e-8, -1.062525930467961e-8, 7.5480219704815185e-9,
                      2.1975604279788066e-9);
  }
}

}  // namespace tmx
