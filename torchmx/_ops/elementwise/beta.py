"""The ops of `sample_beta`."""

import torch
from torch import Tensor

from torchmx._native.constants import FROM_LOGITS
from torchmx._ops.elementwise.derivatives import BySlopes, Point, Slopes
from torchmx._ops.elementwise.formula import Formula
from torchmx._ops.elementwise.sampler import Sampler

CONCENTRATIONS = "from 1e-300 to 1e290"
_REQUIREMENT = f"{{0}} and {{1}} must be positive, {CONCENTRATIONS}"

_beta_slopes = Formula("beta_slopes", ("a", "b", "draw"), outputs=2)


def slopes_of_logit(a: Tensor, b: Tensor, logit: Tensor, options: int = 0) -> tuple[Tensor, ...]:
    return _beta_slopes(a, b, logit, options=options | FROM_LOGITS)


def floor_of(dtype: torch.dtype) -> float:
    """Where a positive draw stops, as in csrc/math/format.h."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype is torch.float16 else info.tiny


def _rest(point: Point, logit: Tensor) -> Tensor:
    """The distance of a draw from 1, with which its speed falls.

    For log(1 - x) to have its gradient, that must be the distance as stored, which stops at one
    step. But a draw that was stopped then moves too fast, by about step / b^2 on average. So
    where that is over a hundredth of the mean's own slope, the true distance counts.
    """
    (a, b), step = point.parameters, torch.finfo(point.dtype).eps / 2
    rest = (-logit).sigmoid()
    stored = 1 - (1 - rest).to(point.dtype).clamp(max=1 - step).to(rest.dtype)
    mean = a / (a + b)
    return stored.where((1 + 1 / b) * step < 0.01 * mean * (1 - mean), rest)


def _slopes(point: Point) -> Slopes:
    (a, b), logit = point.parameters, point.redraw(_LOGIT)
    slopes = slopes_of_logit(a, b, logit)
    share = logit.sigmoid().to(point.dtype).clamp(min=floor_of(point.dtype)).to(logit.dtype)
    each = [x if own else None for x, own in zip(slopes, point.wanted, strict=True)]
    return Slopes(each, share * _rest(point, logit))


_LOGIT = Sampler("beta_logit", ("a", "b"), requirement=_REQUIREMENT, call="sample_beta")
BETA = Sampler("beta", ("a", "b"), requirement=_REQUIREMENT, derivative=BySlopes(_slopes))
