"""Cumulative probabilities and quantiles.

Each function here is the `smooth` of a `Fused`, as in log_probs.py.
"""

import math

import torch
from torch import Tensor

from torchmx._ops.elementwise.derivatives import change_of, first_order_only
from torchmx._ops.elementwise.fused import Fused
from torchmx._ops.elementwise.gamma import slope_of_log
from torchmx._torch.modes import needs_derivative


def _normal(loc: Tensor, scale: Tensor, x: Tensor, options: int) -> Tensor:
    return ((loc - x) / (scale * math.sqrt(2))).erfc() / 2


def _normal_quantile(loc: Tensor, scale: Tensor, level: Tensor, options: int) -> Tensor:
    is_infinite = (level == 0) | (level == 1)
    standard: Tensor = torch.special.ndtri(level.masked_fill(is_infinite, 0.5))
    return loc + scale * standard


def _gamma(rate: Tensor, x: Tensor, a: Tensor, options: int) -> Tensor:
    """torch's `gammainc` has no forward mode, and no slope in the shape. Simpson's rule for the
    density over a step of zero has the first four derivatives in the rate and the value."""
    u = rate * x
    is_at_an_end = (u == 0) | u.isinf()
    u = rate * x.masked_fill(is_at_an_end, 1)
    start, step = u.detach(), change_of(u)
    first, middle, last = (
        ((a - 1) * y.log() - y - a.lgamma()).exp() for y in (start, start + step / 2, u)
    )
    share = step * (first + 4 * middle + last) / 6
    if needs_derivative(a):
        slope = slope_of_log(a.detach(), start.log())[0] * start * first.detach()
        share = share - slope * change_of(a) + first_order_only(a)
    return share.masked_fill(is_at_an_end, 0)


normal = Fused("normal_cdf", ("loc", "scale", "value"), 3, _normal)
normal_quantile = Fused("normal_quantile", ("loc", "scale", "level"), 3, _normal_quantile)
gamma = Fused("gamma_cdf", ("rate", "value", "concentration"), 2, _gamma)
