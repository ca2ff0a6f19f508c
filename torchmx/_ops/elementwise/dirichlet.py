"""The ops of `sample_dirichlet`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.checks import subscript
from torchmx._native.constants import GAMMA_TO_DIRICHLET, SKIPS_FIRST
from torchmx._ops.categories import row_name
from torchmx._ops.elementwise.beta import CONCENTRATIONS, floor_of, slopes_of_logit
from torchmx._ops.elementwise.derivatives import (
    Derivative,
    Point,
    change_of,
    first_order_only,
)
from torchmx._ops.elementwise.gamma import LOG_GAMMA
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.elementwise.rows import RowSampler
from torchmx._torch.modes import is_cheap_to_read


class _Motion(NamedTuple):
    """A category has the beta distribution of its concentration and the sum of the others. As it
    moves, the rest of its row keep their proportions (Jankowiak and Obermeyer, 2018)."""

    shares: Tensor  # As they were stored.
    speeds: Tensor  # Of each one's logit, in its own concentration.
    top: Tensor  # The place of each row's largest share.
    is_absent: Tensor | None  # Where a concentration is 0, if any may be.

    def centered(self, x: Tensor) -> Tensor:
        """`x` less its mean over the shares. That of a share near 1 is a sum over the others."""
        x = x - x.gather(-1, self.top)
        return x - (x * self.shares).sum(-1, keepdim=True)


def _masked(x: Tensor, mask: Tensor | None, value: float) -> Tensor:
    return x if mask is None else x.masked_fill(mask, value)


def _log_gammas(point: Point, alpha: Tensor) -> Tensor:
    """The logarithms of the gamma draws that the kernel normalized, none of which is clamped."""
    keys = point.key_of(GAMMA_TO_DIRICHLET)
    logs: Tensor = LOG_GAMMA.kernel(alpha.expand(point.size), 1.0, keys, (), alpha.dtype, False)
    return logs


def _motion(point: Point, alpha: Tensor) -> _Motion:
    info = torch.finfo(alpha.dtype)
    is_absent = None if is_cheap_to_read(alpha) and alpha.detach().amin() > 0 else alpha == 0
    # In float64, since one concentration may be nearly all of the sum.
    others = (alpha.sum(-1, keepdim=True, dtype=torch.float64) - alpha).to(alpha.dtype)
    alpha = _masked(alpha, is_absent, 1)
    logs = _masked(
        _log_gammas(point, alpha.detach()).nan_to_num(info.min / 2), is_absent, -math.inf
    )
    largest, top = logs.max(-1, keepdim=True)
    logs = logs - largest
    log_rest = logs.scatter(-1, top, -math.inf).logsumexp(-1, keepdim=True)
    logs = logs - log_rest.exp().log1p()
    shares = logs.exp()
    logits = (logs - (-shares).log1p()).scatter(-1, top, -log_rest)
    speeds = slopes_of_logit(alpha, others.clamp(min=info.tiny), logits, SKIPS_FIRST << 1)[0]
    stored = shares.to(point.dtype).clamp(min=floor_of(point.dtype)).to(alpha.dtype)
    stored, speeds = (_masked(point.finite(x), is_absent, 0) for x in (stored, speeds))
    return _Motion(stored, speeds, top, is_absent)


class _OnTheSimplex(Derivative):
    def pull(self, by_draws: Tensor, point: Point) -> Sequence[Tensor | None]:
        motion = _motion(point, point.parameters[0])
        # The gradient of log(0) is not finite, and an absent category has none.
        by_draws = _masked(by_draws, motion.is_absent, 0)
        return [motion.centered(by_draws) * motion.shares * motion.speeds]

    def follow(self, draws: Tensor, point: Point) -> Tensor:
        (alpha,) = point.parameters
        motion = _motion(point, alpha.detach())
        moves = motion.shares * motion.centered(motion.speeds * change_of(alpha))
        return draws + moves + first_order_only(alpha)


class _Dirichlet(RowSampler):
    def describe(
        self, parameters: Parameters, place: Sequence[int], dtype: torch.dtype | None
    ) -> str:
        (row, own), (name,) = self.row_at(parameters, place), self.names
        value = row[place[-1]].item()
        if not row.any():
            return f"{row_name(name, own)} has no positive concentration: all {len(row)} are 0."
        found = f"{subscript(name, (*own, place[-1]))} is {value:.7g}"
        if dtype is None and 1 < value <= 1e290:
            return f"{found}, and {self.too_coarse()}"
        return f"a concentration must be 0, or {CONCENTRATIONS}, but {found}."


DIRICHLET = _Dirichlet("dirichlet", ("alpha",), derivative=_OnTheSimplex())
