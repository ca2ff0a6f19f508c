"""`Normal`, and its KL divergence."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions

from torchmx._arguments.dtypes import WIDER_THAN_FLOAT32, widened
from torchmx._ops.elementwise import NORMAL, cdfs, densities
from torchmx.distributions._arguments import as_real, result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import blank
from torchmx.distributions._reparametrized import Reparametrized
from torchmx.distributions._validation import set_up

LOG_ROOT_OF_TWO_PI = math.log(2 * math.pi) / 2


def _difference(x: Tensor, y: Tensor) -> Tensor:
    """In float64 if either is wider than float32, to which torch might first round both."""
    if x.dtype in WIDER_THAN_FLOAT32 or y.dtype in WIDER_THAN_FLOAT32:
        return x.double() - y.double()
    return x.float() - y.float()


def _unrounded(x: Tensor) -> Tensor:
    """A kernel would round wide integers to float32."""
    return x.double() if x.dtype in WIDER_THAN_FLOAT32 else x


class Normal(Reparametrized, distributions.Normal):
    """:class:`torch.distributions.Normal`, accurate in the far tails and at any scale.

    Example:
        >>> import torch
        >>> Normal(0.0, 1.0).cdf(torch.tensor(-7.0))
        tensor(1.2798e-12)
    """

    _SAMPLER = NORMAL.called("Normal", "loc", "scale")

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        if type(self) is Normal and set_up(self, validate_args, loc=loc, scale=scale):
            return
        if (
            isinstance(loc, (int, float))
            and isinstance(scale, (int, float))
            and abs(loc) > 2**20 * scale > 0
        ):
            loc = torch.tensor(loc, dtype=torch.float64)  # Float32 would move it by many scales.
        loc, scale = self._as_parameters("Normal", loc=loc, scale=scale)
        super().__init__(loc, scale, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Normal":
        new: Normal = super().expand(batch_shape, blank(self, Normal, _instance))
        return new

    def _parameters(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _variance(self) -> Tensor:
        return self.scale.square() if self.scale.is_floating_point() else self.scale.double() ** 2

    def _entropy(self) -> Tensor:
        return widened(self.scale).log() + (0.5 + LOG_ROOT_OF_TWO_PI)

    def log_prob(self, value: Tensor) -> Tensor:
        value, scale = self._as_value(value), widened(self.scale)
        # torch squares the scale, which underflows long before the result is extreme.
        z = _difference(value, self.loc) / scale
        scores = torch.addcmul(-LOG_ROOT_OF_TWO_PI - scale.log(), z, z, value=-0.5)
        return self._rounded_for(scores, value)

    def cdf(self, value: Tensor) -> Tensor:
        value = self._as_value(value)
        return self._rounded_for(
            cdfs.normal(*map(_unrounded, (self.loc, self.scale, value)), 0), value
        )

    def icdf(self, value: Tensor) -> Tensor:
        """A quantile is no coarser than a float64 mean, even one with no dimension."""
        level = as_real("Normal", "value", value, self.loc)
        quantile = cdfs.normal_quantile(*map(_unrounded, (self.loc, self.scale, level)), 0)
        return quantile if self._dtype() is torch.float64 else self._rounded_for(quantile, level)


@divergence_of(Normal, Normal)
def _kl_normal(p: distributions.Normal, q: distributions.Normal) -> Tensor:
    divergence = densities.normal_divergence(p.scale, q.scale, _difference(p.loc, q.loc), 0)
    return divergence.to(result_dtype(p.loc, p.scale, q.loc, q.scale))


def divergence_from_normal(
    entropy: Tensor, mean: Tensor, deviation: Tensor, q: distributions.Normal
) -> Tensor:
    """That of any distribution with this entropy, mean and standard deviation, in float64."""
    loc, scale = q.loc.double(), q.scale.double()
    spread = (deviation / scale).square() + ((mean - loc) / scale).square()
    return spread / 2 + (scale.log() + LOG_ROOT_OF_TWO_PI - entropy)
