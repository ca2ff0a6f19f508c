"""`Gamma`, and its KL divergences."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributions
from torch.compiler import is_compiling

from torchmx._arguments.dtypes import widened
from torchmx._arguments.errors import require_parameter
from torchmx._ops.elementwise import GAMMA, cdfs, densities
from torchmx.distributions._arguments import result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import blank
from torchmx.distributions._normal import Normal, divergence_from_normal
from torchmx.distributions._reparametrized import Reparametrized
from torchmx.distributions._validation import set_up


def _entropy(p: distributions.Gamma) -> Tensor:
    return densities.gamma_entropy(p.concentration, 0) - p.rate.double().log()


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
        given = {"concentration": concentration, "rate": rate}
        if not (type(self) is Gamma and set_up(self, validate_args, **given)):
            concentration, rate = self._as_parameters("Gamma", **given)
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
        return self._rounded_for(cdfs.gamma(self.rate, value, self.concentration, 0), value)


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
