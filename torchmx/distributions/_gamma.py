"""`Gamma`, and its KL divergences."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.compiler import is_compiling

from torchmx._arguments.dtypes import widened
from torchmx._arguments.errors import require_parameter
from torchmx._ops.elementwise import GAMMA, densities, log_probs
from torchmx._torch.modes import is_cheap_to_read
from torchmx.distributions._arguments import result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import blank
from torchmx.distributions._normal import Normal, divergence_from_normal
from torchmx.distributions._reparametrized import Reparametrized

_LARGE_SHAPE = 1e4


def _entropy(p: distributions.Gamma) -> Tensor:
    return densities.gamma_entropy(p.concentration, 0) - p.rate.double().log()


def _lower_share(a: Tensor, x: Tensor) -> Tensor:
    """The regularized incomplete gamma function, in float64.

    torch's cuts its series short in the tails of a large shape. There this takes two terms of
    Temme's uniform expansion (1979), whose closed forms cancel only near the mean.
    """
    usual: Tensor = torch.special.gammainc(a, x).clamp(max=1)
    if is_cheap_to_read(a) and a.amax() <= _LARGE_SHAPE:
        return usual
    is_far = (a > _LARGE_SHAPE) & ((x - a).abs() > a.sqrt()) & (x > a / 2) & (x < a * 2)
    a, x = a.where(is_far, 1), x.where(is_far, 2)
    depth, mu = log_probs.poisson_divergence(a, x, 0), (x - a) / a
    eta = (2 * depth / a).sqrt() * mu.sign()
    terms = (1 / mu - 1 / eta) + (eta**-3 - mu**-3 - mu**-2 - 1 / (12 * mu)) / a
    normal = (-eta * (a / 2).sqrt()).erfc() / 2
    return (normal - (-depth).exp() * terms / (2 * math.pi * a).sqrt()).where(is_far, usual)


class Gamma(Reparametrized, distributions.Gamma):
    """:class:`torch.distributions.Gamma`, accurate at any concentration. It takes a rate.

    Example:
        >>> import torch
        >>> Gamma(1e7, 1e7).log_prob(torch.tensor(1.0))
        tensor(7.1401)
    """

    _SAMPLER = GAMMA.called("Gamma", "concentration", "(1 / rate)")

    def __init__(
        self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None
    ) -> None:
        concentration, rate = self._as_parameters("Gamma", concentration=concentration, rate=rate)
        super().__init__(concentration, rate, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Gamma":
        new: Gamma = super().expand(batch_shape, blank(self, Gamma, _instance))
        return new

    def _parameters(self) -> tuple[Tensor, Tensor]:
        return self.concentration, self.rate

    def _samplers_parameters(self) -> tuple[Tensor, Tensor]:
        require_parameter("Gamma", "rate", self.rate)
        rate = widened(self.rate)
        # Compiled code divides float32 only roughly on a GPU.
        scale = rate.double().reciprocal().to(rate.dtype) if is_compiling() else rate.reciprocal()
        return self.concentration, scale

    @property
    def mode(self) -> Tensor:
        return self._rounded((widened(self.concentration) - 1).clamp(min=0) / widened(self.rate))

    @property
    def stddev(self) -> Tensor:
        return self._rounded(widened(self.concentration).sqrt() / widened(self.rate))

    def _variance(self) -> Tensor:
        rate = widened(self.rate)
        return widened(self.concentration) / rate / rate

    def _entropy(self) -> Tensor:
        return _entropy(self)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._as_value(value)
        return self._rounded_for(densities.gamma(self.concentration, self.rate, value, 0), value)

    def cdf(self, value: Tensor) -> Tensor:
        value = self._as_value(value)
        scaled = self.rate.double() * value.double()
        return self._rounded_for(_lower_share(self.concentration.double(), scaled), value)


@divergence_of(Gamma, Gamma)
def _kl_gamma(p: distributions.Gamma, q: distributions.Gamma) -> Tensor:
    ratio = q.rate.double() / p.rate.double()
    divergence = densities.gamma_divergence(p.concentration, q.concentration, ratio, 0)
    return divergence.to(result_dtype(p.concentration, p.rate, q.concentration, q.rate))


@divergence_of(Gamma, Normal)
def _kl_gamma_normal(p: distributions.Gamma, q: distributions.Normal) -> Tensor:
    shape, rate = p.concentration.double(), p.rate.double()
    divergence = divergence_from_normal(_entropy(p), shape / rate, shape.sqrt() / rate, q)
    return divergence.to(result_dtype(p.concentration, p.rate, q.loc, q.scale))


@divergence_of(Gamma, distributions.Gumbel)
def _kl_gamma_gumbel(p: distributions.Gamma, q: distributions.Gumbel) -> Tensor:
    shape, rate, loc, scale = (x.double() for x in (p.concentration, p.rate, q.loc, q.scale))
    # The mean of exp((loc - x) / scale) is a value of the moment generating function.
    tail = (loc / scale - shape * (1 / (rate * scale)).log1p()).exp()
    divergence = scale.log() + (shape / rate - loc) / scale + tail - _entropy(p)
    return divergence.to(result_dtype(p.concentration, p.rate, q.loc, q.scale))
