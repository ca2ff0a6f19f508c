"""Computes each table of coefficients in csrc/, and prints them when run.

A table lists coefficients from the lowest power up. Those of a rule define the random streams, so
they are here to be checked and not to be improved.
"""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from math import factorial
from typing import Any

import mpmath
from sympy import QQ, bernoulli
from sympy.polys.ring_series import rs_exp, rs_mul, rs_series_inversion
from sympy.polys.rings import ring

Real = Any  # A number of mpmath.
Polynomial = Any  # An element of RING.
Table = list[Decimal] | list[Fraction]

RING, E, W = ring("e,w", QQ)


def interpolant(
    function: Callable[[Real], Real], low: Real, high: Real, terms: int, digits: int = 9
) -> Table:
    """The polynomial that equals a function at the Chebyshev points of an interval.

    Nine digits are enough to name a float32.
    """
    angles = [mpmath.pi * (2 * k + 1) / (2 * terms) for k in range(terms)]
    points = [(low + high + (high - low) * mpmath.cos(angle)) / 2 for angle in angles]
    powers = mpmath.matrix([[x**n for n in range(terms)] for x in points])
    solution = mpmath.lu_solve(powers, [function(x) for x in points])
    return [Decimal(mpmath.nstr(c, digits)) for c in solution]


def normal_slope(depth: Real) -> Real:
    """w / (2u - 1) for the normal quantile w of u, where depth = -5 - log2(4u (1 - u))."""
    centred = mpmath.sqrt(1 - 2 ** (-5 - depth))
    return mpmath.sqrt(2) * mpmath.erfinv(centred) / centred


def exp_series(first: int, last: int) -> list[Fraction]:
    return [Fraction(1, factorial(k)) for k in range(first, last + 1)]


def atanh_series(terms: int) -> list[Fraction]:
    """2 atanh(s) / s, in powers of s^2."""
    return [Fraction(2, 2 * k + 1) for k in range(terms)]


def short_sum_series() -> list[Fraction]:
    """The terms of e^rate from rate^4 to rate^7, the last raised to cover all that follow.

    Under a rate of 1/2, each of those is less than 1/16 of the one before.
    """
    *terms, last = exp_series(4, 7)
    return [*terms, last / (1 - Fraction(1, 16))]


def gamma_quantile(order: int) -> Polynomial:
    """The standardized quantile y(w), in powers of e = 1 / sqrt(shape).

    Equating densities gives (1 + e y) (y'' + w y') = (y + e) y'^2.
    """
    y = W
    for n in range(1, order):
        slope = y.diff(W)
        left = rs_mul(1 + E * y, slope.diff(W) + W * slope, E, n + 1)
        residual = left - rs_mul(y + E, rs_mul(slope, slope, E, n + 1), E, n + 1)
        while residual:
            (_, degree), size = max(residual.terms(), key=lambda term: term[0][1])
            term = E**n * W**degree * size / (degree + 1)
            y += term
            residual += term.diff(W).diff(W) - W * term.diff(W) - term
    return y


def terms_in(series: Polynomial, power: int) -> Polynomial:
    return RING({(0, degree): size for (n, degree), size in series.terms() if n == power})


def expansion(order: int = 10) -> list[Polynomial]:
    """x / rate in powers of e = 1 / sqrt(rate), as a list of polynomials in w.

    P(N < x) = Phi(w) for a Poisson count N says that the rate is the quantile at -w of a gamma
    distribution with shape x. So expand that quantile, then solve for x.
    """
    y = gamma_quantile(order).compose(W, -W)
    root = RING(1)  # sqrt(x / rate), which solves root^2 + e root y(e / root) = 1.
    for _ in range(order):
        step, value = E * rs_series_inversion(root, E, order), RING(0)
        for n in reversed(range(order)):
            value = rs_mul(value, step, E, order) + terms_in(y, n)
        root -= (rs_mul(root, root + E * value, E, order) - 1) / 2
    return [terms_in(rs_mul(root, root, E, order), n) for n in range(order)]


def poisson_terms() -> dict[str, Table]:
    """The terms of x after rate + w sqrt(rate), in powers of w^2. Odd ones have a factor w."""
    return {
        f"x at rate^(-{n}/2)": [
            Fraction(int(c.numerator), int(c.denominator)) for _, c in sorted(term.terms())
        ]
        for n, term in enumerate(expansion()[2:])
    }


def binomial_terms(orders: int = 5) -> dict[str, Table]:
    """The terms of x after mean + w sigma, by Cornish and Fisher's expansion in e = 1 / sigma.

    The count is the nearest integer to a smooth variable, whose cumulants are the binomial's less
    Sheppard's corrections. Each table is in powers of d^2, where d = 1 - 2p. Those of the even
    powers of e have a factor d.
    """
    series, e, w, d, by_w = ring("e,w,d,by_w", QQ)
    size, cumulant, exponent = orders + 1, series(1), -(e**2) * by_w**2 / 24
    for r in range(3, size + 2):
        # Each cumulant is p q times the derivative in p of the one before. These are over sigma^2.
        cumulant = d * cumulant - (1 - d**2) * cumulant.diff(d) / 2
        scaled = cumulant * e ** (r - 2) - series(bernoulli(r) / r) * e**r
        exponent += scaled * (-by_w) ** r / factorial(r)
    # The derivatives of the normal CDF, each over the normal density.
    derivatives = [series(0), series(1)]
    while len(derivatives) <= 3 * size:
        derivatives.append(derivatives[-1].diff(w) - w * derivatives[-1])
    shift = series(0)  # Of the quantile. Each round makes one more power of e right.
    for _ in range(orders):
        for (*powers, n), c in rs_exp(exponent + shift * by_w, e, size).terms():
            shift -= series({(*powers, 0): c}) * derivatives[n]
    found: dict[str, list[Fraction]] = {}
    for (n, degree, _, _), c in sorted(shift.terms()):
        name = f"x at sigma^-{n - 1} w^{degree}"
        found.setdefault(name, []).append(Fraction(int(c.numerator), int(c.denominator)))
    return {name: table for name, table in found.items() if len(table) > 1}


def stirling_ratio(w: Real) -> Real:
    """z times the error of Stirling's formula for log Gamma(z), where w = 1 / z."""
    z = 1 / w
    return z * (mpmath.loggamma(z) - (z - 0.5) * mpmath.log(z) + z - mpmath.log(2 * mpmath.pi) / 2)


def digamma_ratio(w: Real) -> Real:
    """z^2 (log(z) - 1 / (2z) - digamma(z)), where w = 1 / z."""
    return (-mpmath.log(w) - w / 2 - mpmath.digamma(1 / w)) / w**2


def trigamma_ratio(w: Real) -> Real:
    """(trigamma(z) - w - w^2 / 2) / w^3, where w = 1 / z."""
    return (mpmath.polygamma(1, 1 / w) - w - w**2 / 2) / w**3


def scaled_normal_tail(y: Real) -> Real:
    """(w + 5) e^(w^2 / 2) P(Z > w), where y = (w - 5) / (w + 5)."""
    w = 5 * (1 + y) / (1 - y)
    return (w + 5) * mpmath.exp(w**2 / 2) * mpmath.ncdf(-w)


def temme_series(terms: int) -> Table:
    """eta / mu in powers of eta from the first, where eta^2 / 2 = mu - log(1 + mu).

    Differentiating that gives mu mu' = eta (1 + mu), and so each power of mu from those before.
    """
    mu = [Fraction(0), Fraction(1)]
    for n in range(2, terms + 2):
        inner = sum(j * mu[j] * mu[n + 1 - j] for j in range(2, n))
        mu.append((mu[n - 1] - inner) / (n + 1))
    ratio = [Fraction(1)]
    for n in range(1, terms + 1):
        ratio.append(-sum((mu[j + 1] * ratio[n - j] for j in range(1, n + 1)), Fraction(0)))
    return [Decimal(f"{float(c):.16e}") for c in ratio[1:]]


def tables() -> dict[str, dict[str, Table]]:
    """The tables of each header, by name."""
    with mpmath.workdps(50):
        root = mpmath.sqrt(2)
        log2 = interpolant(lambda m: mpmath.log(1 + m, 2) / m, 1 / root - 1, root - 1, 8)
        exp2 = interpolant(lambda f: 2**f, -0.5, 0.5, 6)
        level = interpolant(lambda f: (2**f - 1) / f, -0.5, 0.5, 6)
        half = mpmath.log(2) / 2
        gaps = {
            f"exp_slope, {dtype}": interpolant(lambda r: mpmath.hyp1f1(1, 2, r), -half, half, *size)
            for dtype, *size in [("float32", 5, 9), ("float64", 11, 17)]
        }
        normal = interpolant(normal_slope, -5, 9, 13)
        gamma_function = {
            f"{function.__name__}, {dtype}": interpolant(function, 0, 1, terms, digits)
            for function in (stirling_ratio, digamma_ratio)
            for dtype, terms, digits in [("float32", 7, 9), ("float64", 20, 17)]
        }
        gamma_function["trigamma_ratio, float64"] = interpolant(trigamma_ratio, 0, 1, 20, 17)
        tail = {
            f"scaled_normal_tail, {dtype}": interpolant(scaled_normal_tail, -1, 0.78, terms, digits)
            for dtype, terms, digits in [("float32", 10, 9), ("float64", 22, 17)]
        }
    poisson, binomial = poisson_terms(), binomial_terms()
    return {
        "math/approximate.h": {
            "approximate_log2, even": log2[::2],
            "approximate_log2, odd": log2[1::2],
            "approximate_exp2": exp2,
            "normal_slope, even": normal[::2],
            "normal_slope, odd": normal[1::2],
        },
        "math/exp_log.h": {
            "atanh_rest, float32": atanh_series(5)[1:],
            "atanh_rest, float64": atanh_series(11)[1:],
            "exp_curve, float32": exp_series(2, 7),
            "exp_curve, float64": exp_series(2, 13),
        },
        "math/gamma_function.h": gamma_function,
        "elementwise/binomial_rule.h": binomial,
        "elementwise/binomial_shortcuts.h": {
            "binomial_sum_total": atanh_series(8),
            **dict(list(binomial.items())[:8]),
        },
        "math/normal_tail.h": tail,
        "elementwise/cdf_formulas.h": {"temme_sum": temme_series(26)},
        "elementwise/poisson_rule.h": poisson,
        "elementwise/poisson_shortcuts.h": {
            "poisson_short_sum": short_sum_series(),
            **dict(list(poisson.items())[:4]),
        },
        "logits/categorical_rule.h": {"power_at_level": level},
        "logits/softmax_rule.h": gaps,
        "logits/race_rule.h": {"exponential": [Fraction(1, k) for k in range(1, 5)]},
        "logits/race_shortcut.h": {"finish_of": atanh_series(4)},
    }


if __name__ == "__main__":
    for header, named in tables().items():
        print(f"csrc/{header}")
        for name, table in named.items():
            print(f"  {name}: {', '.join(map(str, table))}")
