// What is left of the gamma function and its derivative once their large terms are taken out.
// Callers cancel those on paper. The polynomials interpolate at Chebyshev points, and
// scripts/coefficients.py computes them.
#pragma once

#include "math/exp_log.h"

namespace tmx {

constexpr double ONE_OVER_TWO_PI = 0.15915494309189535;

// log Gamma(z) - ((z - 1/2) log(z) - z + log(2 pi) / 2), from w = 1 / z, for z >= 1.
template <class Real>
TMX_INLINE Real stirling_error(Real w) {
  if constexpr (IS_FLOAT32<Real>) {
    return w * polynomial(w, 0.0833333367f, -3.49734534e-7f, -0.00277068811f, -0.0000609097331f,
                          0.00106353309f, -0.000645669863f, 0.000142218941f);
  } else {
    return w * polynomial(w, 0.083333333333333016, 2.5464767609366803e-13, -0.0027777778121558812,
                          1.8640376562671005e-9, 0.0007935967355686511, 9.6782465451630637e-7,
                          -0.00060687523993772027, 0.000099077961133938276, 0.00022455037063062955,
                          0.0028607936837897043, -0.011783199613150023, 0.024691861209907107,
                          -0.035136079514042558, 0.036753196045746945, -0.028904190938583592,
                          0.017008476030946589, -0.0072922307572983714, 0.0021559398579538094,
                          -0.0003933679707574982, 0.000033393723295681704);
  }
}

// log(z) - digamma(z), from w = 1 / z, for z >= 1.
template <class Real>
TMX_INLINE Real digamma_gap(Real w) {
  if constexpr (IS_FLOAT32<Real>) {
    return w * (0.5f + w * polynomial(w, 0.083333325f, 6.91236176e-7f, -0.00833399653f,
                                      -0.000127361975f, 0.0050515829f, -0.00360144258f,
                                      0.000892912516f));
  } else {
    return w *
           (0.5 +
            w * polynomial(w, 0.0833333333333307, 2.1188969273770051e-12, -0.0083333336232206852,
                           1.6086493289998375e-8, 0.0039677722357206025, 0.0000089764284172195258,
                           -0.0042797652286438184, 0.001014742831315663, 0.00088319216651635727,
                           0.032967664079442845, -0.14231978246719826, 0.32473088217370143,
                           -0.50579403782704714, 0.57954064527831525, -0.49918684931940192,
                           0.32166362004967156, -0.15101279690158492, 0.048895586031779951,
                           -0.0097736342661649231, 0.00090943383797143271));
  }
}

// digamma(x + 1), for x >= 0.
template <class Real>
TMX_INLINE Real digamma_after(Real x) {
  return natural_log(x + 1) - digamma_gap(1 / (x + 1));
}

// digamma(x + step) - digamma(x), for a positive x and step.
template <class Real>
TMX_INLINE Real digamma_rise(Real x, Real step) {
  const Real first = 1 / (x + 1), last = 1 / (x + step + 1);
  // digamma(x) is digamma(x + 1) - 1 / x.
  return natural_log1p(step * first) + (digamma_gap(first) - digamma_gap(last)) +
         step / (x + step) / x;
}

// A positive shape. The polynomials above need z >= 1, so a smaller one is lifted by 1.
template <class Real>
struct Shape {
  Real a;
  Mask<Real> is_lifted;
  Real z, w;

  TMX_INLINE Shape(Real a) : a(a), is_lifted(a < 1), z(is_lifted ? a + 1 : a), w(1 / z) {}

  TMX_INLINE Real over_lifted() const { return is_lifted ? a * w : splat<Real>(1); }
};

// `stirling_error` and `digamma_gap` for any positive number, in float64.
template <class D>
struct Remainders {
  D of_log_gamma, of_digamma;

  TMX_INLINE Remainders(D a) {
    const Shape<D> shape(a);
    const D log = log_of_any(shape.over_lifted());
    of_log_gamma = stirling_error(shape.w) - (shape.is_lifted ? (a + 0.5) * log + 1 : D{});
    of_digamma = digamma_gap(shape.w) + (shape.is_lifted ? log + 1 / a : D{});
  }
};

// a trigamma(a) - 1 for any positive number, in float64.
template <class D>
TMX_INLINE D scaled_trigamma_gap(D a) {
  const Shape<D> shape(a);
  const D w = shape.w;
  const D gap =
      w *
      (0.5 + w * polynomial(w, 0.16666666666665599, 8.7134472815725927e-12, -0.033333334609835384,
                            7.8860342504849093e-8, 0.023806837052727904, 0.000057388189985247461,
                            -0.034160600461114235, 0.0084308383399993552, 0.013210702263598452,
                            0.34294746850195488, -1.6421697225433717, 4.0565502109457748,
                            -6.7664113953911786, 8.2368044336056683, -7.4878023870647956,
                            5.0632059417135359, -2.4819404195234769, 0.83537241384319635,
                            -0.17290264956702744, 0.01660159601689117));
  return shape.is_lifted ? (1 + gap) * a * w + (1 - a) / a : gap;
}

}  // namespace tmx
