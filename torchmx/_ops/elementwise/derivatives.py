"""How the draws of a continuous sampler depend on its parameters.

Nothing is kept for the backward pass but the key and the parameters. Whatever else it needs is
drawn again from the same random bits, which costs less than keeping it would.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Slopes(NamedTuple):
    """A draw's slope in a parameter is the shared `factor` times that parameter's own."""

    each: Sequence[Tensor | None]  # None for one that is not wanted.
    factor: Tensor | None = None


class Point(NamedTuple):
    """Where a derivative is taken. The parameters are in one dtype, and broadcast to the draws."""

    parameters: Sequence[Tensor]
    wanted: Sequence[bool]  # For each parameter.
    # `redraw(sampler=None, dtype=None, numbers=())` gives the draws in that dtype, after rounding
    # them to `dtype`. Each of the numbers that is not None takes the place of a parameter. Another
    # sampler must use the same stream.
    redraw: Callable[..., Tensor]
    may_mark: bool
    key: Tensor
    size: Sequence[int]  # Of the draws.
    row_size: int  # How many of them each element of the batch has.
    dtype: torch.dtype  # The one in which they were stored.

    def key_of(self, step: int) -> Tensor:
        """The key with which another sampler, given a parameter for each draw, has our numbers.

        `step` leads from its stream to ours. A shard's key counts the rows before its own.
        """
        key = self.key
        return torch.cat([key[..., :1], key[..., 1:2] + step, key[..., 2:] * self.row_size], -1)

    def finite(self, slope: Tensor) -> Tensor:
        """A marked draw must not put NaN into a gradient that it shares with others."""
        return slope.nan_to_num() if self.may_mark else slope


def change_of(x: Tensor) -> Tensor:
    """Zero, with the derivatives of `x`."""
    return x - x.detach()


def first_order_only(x: Tensor) -> Tensor:
    """Zero, with a first derivative of zero and a second of NaN, in place of a wrong one."""
    return change_of(x).abs() ** 1.5


class Derivative(ABC):
    @abstractmethod
    def pull(self, by_draws: Tensor, point: Point) -> Sequence[Tensor | None]:
        """For autograd: each parameter's gradient, before it is summed to the parameter's shape."""

    @abstractmethod
    def follow(self, draws: Tensor, point: Point) -> Tensor:
        """For forward mode and torch.func: the draws, made from the parameters by torch's ops."""


class BySlopes(Derivative):
    def __init__(self, slopes: Callable[[Point], Slopes]) -> None:
        self._slopes = slopes

    def _finite_slopes(self, point: Point) -> Slopes:
        each, factor = slopes = self._slopes(point)
        if not point.may_mark:
            return slopes
        each = [None if x is None else point.finite(x) for x in each]
        return Slopes(each, None if factor is None else point.finite(factor))

    def pull(self, by_draws: Tensor, point: Point) -> Sequence[Tensor | None]:
        each, factor = self._finite_slopes(point)
        # The factor goes first: at a tiny draw it cancels the huge gradient of a logarithm.
        by_draws = by_draws if factor is None else by_draws * factor
        return [None if slope is None else by_draws * slope for slope in each]

    def follow(self, draws: Tensor, point: Point) -> Tensor:
        fixed = point._replace(parameters=[x.detach() for x in point.parameters])
        each, factor = self._finite_slopes(fixed)
        for x, slope in zip(point.parameters, each, strict=True):
            if slope is not None:
                draws = draws + (slope if factor is None else factor * slope) * change_of(x)
                draws = draws + first_order_only(x)
        return draws


class Linear(NamedTuple):
    """For draws that are linear in two parameters, which then need not be kept.

    The slope in the second is the standard draw, which is that at the parameters 0 and 1. `first`
    gives the slope in the first from the standard draw, or is None for a slope of 1.
    """

    first: Callable[[Tensor], Tensor] | None
