"""The ops of `sample_gamma`."""

import torch
from torch import Tensor

from torchmx._ops.elementwise.derivatives import (
    BySlopes,
    Point,
    Slopes,
    change_of,
    first_order_only,
)
from torchmx._ops.elementwise.formula import Formula
from torchmx._ops.elementwise.sampler import Sampler

slope_of_log = Formula("gamma_slope", ("alpha", "log_draw"))


def _by_alpha(point: Point, alpha: Tensor) -> Tensor:
    """The slope of the logarithm, which is the same at any scale."""
    return slope_of_log(alpha, point.redraw(LOG_GAMMA, numbers=[None, 1.0]))[0]


def _log_slopes(point: Point) -> Slopes:
    (alpha, beta), wanted = point.parameters, point.wanted
    return Slopes(
        [_by_alpha(point, alpha) if wanted[0] else None, beta.reciprocal() if wanted[1] else None]
    )


def _change_of_log(point: Point) -> Tensor:
    """Zero, with the derivatives of a draw's logarithm."""
    alpha, beta = point.parameters
    by_beta = (beta / beta.detach()).log()
    if not point.wanted[0]:
        return by_beta
    slope = point.finite(_by_alpha(point, alpha.detach()))
    return by_beta + slope * change_of(alpha) + first_order_only(alpha)


def _slopes(point: Point) -> Slopes:
    """A draw moves from where it was clamped, so that its logarithm has the exact gradient."""
    draws = point.redraw(dtype=point.dtype)
    if torch.is_grad_enabled():  # For a second derivative.
        draws = draws * _change_of_log(point).exp()
    return Slopes(_log_slopes(point).each, draws)


class _OfTheLog(BySlopes):
    def follow(self, draws: Tensor, point: Point) -> Tensor:
        return draws + _change_of_log(point)


class _OfTheDraw(BySlopes):
    def follow(self, draws: Tensor, point: Point) -> Tensor:
        return draws * _change_of_log(point).exp()


_REQUIREMENT = "{0} and {1} must be positive and finite"
LOG_GAMMA = Sampler(
    "log_gamma",
    ("alpha", "beta"),
    requirement=_REQUIREMENT,
    unfit="the logarithm of a draw is past the range of {dtype}.",
    derivative=_OfTheLog(_log_slopes),
    call="sample_gamma",
)
GAMMA = Sampler(
    "gamma",
    ("alpha", "beta"),
    requirement=_REQUIREMENT,
    unfit="a draw is past the range of {dtype}.",
    advice="Use a wider dtype, or log=True.",
    derivative=_OfTheDraw(_slopes),
    with_log=LOG_GAMMA,
)
