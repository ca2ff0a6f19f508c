"""The ops of `sample_truncated_normal`."""

import torch
from torch import Tensor

from torchmx._native.constants import UNIFORM_TO_TRUNCATED
from torchmx._ops.elementwise.derivatives import BySlopes, Point, Slopes
from torchmx._ops.elementwise.formula import Formula, skipping
from torchmx._ops.elementwise.sampler import Sampler
from torchmx._ops.elementwise.uniform import UNIFORM

_formula = Formula("truncated_normal_slopes", ("a", "b", "width", "u"), outputs=4)


def _slopes(point: Point) -> Slopes:
    mu, sigma, low, high = point.parameters
    unit = sigma.clamp(min=torch.finfo(mu.dtype).tiny)
    zeros = mu.new_zeros(()).expand(point.size)
    u = UNIFORM.kernel(zeros, 1.0, point.key_of(UNIFORM_TO_TRUNCATED), (), mu.dtype, False)
    skipped = skipping(point.wanted)
    each = _formula((low - mu) / unit, (high - mu) / unit, (high - low) / unit, u, options=skipped)
    return Slopes([x if own else None for x, own in zip(each, point.wanted, strict=True)])


class _WithInfiniteEnds(BySlopes):
    def follow(self, draws: Tensor, point: Point) -> Tensor:
        """An infinite end has no change, but NaN for one."""
        mu, sigma, *ends = point.parameters
        largest = torch.finfo(mu.dtype).max
        finite = [mu, sigma, *(x.clamp(-largest, largest) for x in ends)]
        return super().follow(draws, point._replace(parameters=finite))


TRUNCATED_NORMAL = Sampler(
    "truncated_normal",
    ("mu", "sigma", "low", "high"),
    requirement=(
        "mu must be within 1e290 of 0, sigma must be finite and not negative, and there must be a "
        "finite number from low to high"
    ),
    unfit="{dtype} has no number in that range, or the draw is past them all.",
    derivative=_WithInfiniteEnds(_slopes),
)
