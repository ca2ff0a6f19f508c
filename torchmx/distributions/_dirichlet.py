"""`Dirichlet`, its case of two categories, `Beta`, and their KL divergences.

A Dirichlet draw is a row of gamma draws over their sum, and that sum is an independent gamma draw.
So a member is a sum over the categories of the gamma's, less that of the total.
"""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor, distributions

from torchmx._arguments.dtypes import widened
from torchmx._arguments.errors import require_parameter
from torchmx._ops.categories import sum_of_others
from torchmx._ops.elementwise import BETA, DIRICHLET, densities
from torchmx._torch.modes import is_cheap_to_read, is_eager
from torchmx.distributions._arguments import float_dtype, result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import blank
from torchmx.distributions._gamma import Gamma
from torchmx.distributions._normal import Normal, divergence_from_normal
from torchmx.distributions._reparametrized import Reparametrized
from torchmx.distributions._validation import is_within, set_up_dirichlet

_SHARES, _NEAR_ONE = (0, inf, nan, False), (1 - 1e-6, 1 + 1e-6, nan, False)


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, dtype=torch.float64)


def _mean(alpha: Tensor) -> Tensor:
    alpha = widened(alpha)
    return alpha / alpha.sum(-1, keepdim=True)


def _mode(alpha: Tensor) -> Tensor:
    """With no concentration over 1 it is the corner of the largest. A flat one has none: NaN."""
    excess = (widened(alpha) - 1).clamp(min=0)
    largest, top = alpha.max(-1, keepdim=True)
    is_at_a_corner = (largest <= 1) & (alpha.amin(-1, keepdim=True) < 1)
    return _mean(torch.zeros_like(excess).scatter(-1, top, 1).where(is_at_a_corner, excess))


def _for_variance(alpha: Tensor) -> Tensor:
    """In float64, unless it is seen that no variance or slope can leave the range of float32."""
    if is_cheap_to_read(alpha):
        lowest, highest = alpha.detach().aminmax()
        if lowest.item() > 1e-5 and highest.item() < 1e5:
            return widened(alpha)
    return alpha.double()


def _variance(own: Tensor, others: Tensor, total: Tensor) -> Tensor:
    inverse = total.reciprocal()  # The gradient of a product takes less time than a quotient's.
    return (own * inverse) * (others * inverse) * (total + 1).reciprocal()


def _entropy(alpha: Tensor) -> Tensor:
    total = _total(alpha)
    gammas = densities.gamma_entropy(alpha, 0).sum(-1) - densities.gamma_entropy(total, 0)
    return gammas - (alpha.shape[-1] - 1) * total.digamma()


def _divergence(first: Tensor, second: Tensor) -> Tensor:
    """The gammas may have any rates. These give both totals one mean, which keeps terms small."""
    totals = _total(first), _total(second)
    ratio = (totals[1] / totals[0]).detach()
    gammas = densities.gamma_divergence(first, second, ratio.unsqueeze(-1), 0).sum(-1)
    return (gammas - densities.gamma_divergence(*totals, ratio, 0)).to(result_dtype(first, second))


class _OfShares(Reparametrized):
    def _dtype_of_draws(self) -> torch.dtype:
        """Autocast keeps them in float32, as it does a softmax's. In half precision so many would
        stop at 0 or 1 that a policy gradient could have the wrong sign."""
        dtype = self._dtype()
        if dtype.itemsize < 4:
            device = self._parameters()[0].device.type
            if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
                return torch.float32
        return dtype


class Dirichlet(_OfShares, distributions.Dirichlet):
    """:class:`torch.distributions.Dirichlet`, accurate at tiny and at huge concentrations.

    Example:
        >>> import torch
        >>> Dirichlet(torch.ones(3)).rsample((2,)).shape
        torch.Size([2, 3])
    """

    _SAMPLER = DIRICHLET.called("Dirichlet", "concentration")

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if type(self) is Dirichlet and set_up_dirichlet(self, validate_args, concentration):
            return
        require_parameter("Dirichlet", "concentration", concentration)
        (concentration,) = self._as_parameters("Dirichlet", concentration=concentration)
        super().__init__(concentration.to(float_dtype(concentration)), validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Dirichlet":
        new: Dirichlet = super().expand(batch_shape, blank(self, Dirichlet, _instance))
        return new

    def _parameters(self) -> tuple[Tensor]:
        return (self.concentration,)

    @property
    def mean(self) -> Tensor:
        return self._rounded(_mean(self.concentration))

    @property
    def mode(self) -> Tensor:
        return self._rounded(_mode(self.concentration))

    def _variance(self) -> Tensor:
        alpha = _for_variance(self.concentration)
        return _variance(alpha, sum_of_others(alpha), alpha.sum(-1, keepdim=True))

    def _entropy(self) -> Tensor:
        return _entropy(self.concentration)

    def _validate_shares(self, value: Tensor, mass: Tensor) -> None:
        """Shares that were rounded to half precision miss the simplex by up to that rounding."""
        is_plain = value.shape[-1:] == self._event_shape and is_eager(value)
        if is_plain and is_within(value, _SHARES) and is_within(mass, _NEAR_ONE):
            return
        miss = (mass - 1).abs()
        is_near = miss < 1e-6
        for dtype in (torch.float16, torch.bfloat16):
            info = torch.finfo(dtype)
            tolerance = info.eps * (1 + info.tiny * self._event_shape[0])
            is_near = is_near | ((value == value.to(dtype)).all(-1) & (miss < tolerance))
        self._validate_sample(value / mass.where(is_near, 1).unsqueeze(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        require_parameter("Dirichlet", "value", value)
        alpha, total, mass = self.concentration, _total(self.concentration), _total(value)
        if self._validate_args:
            self._validate_shares(value.detach(), mass.detach())
        # Any rate would do, and one near the total keeps each term small.
        rate = total.detach().to(torch.promote_types(alpha.dtype, torch.float32))
        gammas = densities.gamma(alpha, rate.unsqueeze(-1), value, 0).sum(-1)
        rest = rate * (mass - 1) - densities.gamma(total, rate, total.new_ones(()), 0)
        return self._rounded_for(gammas + rest, value)


class Beta(_OfShares, distributions.Beta):
    """:class:`torch.distributions.Beta`, accurate at tiny and at huge concentrations.

    Example:
        >>> import torch
        >>> round(Beta(300.0, 1e7).log_prob(torch.tensor(3e-5)).item(), 2)
        12.35
    """

    _SAMPLER = BETA.called("Beta", "concentration1", "concentration0")

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        a, b = self._as_parameters(
            "Beta", concentration1=concentration1, concentration0=concentration0
        )
        if self._must_resolve and not (a.is_floating_point() or b.is_floating_point()):
            a = a.to(torch.get_default_dtype())  # torch stacks the two, in one dtype.
        if (
            type(self) is Beta
            and type(a) is type(b) is Tensor
            and is_eager(a, b)
            and a.shape == b.shape
        ):
            pair = self._dirichlet = object.__new__(distributions.Dirichlet)
            if set_up_dirichlet(pair, validate_args, torch.stack([a, b], -1)):
                vars(self).update({x: y for x, y in vars(pair).items() if x != "concentration"})
                self._event_shape = torch.Size()
                return
        super().__init__(a, b, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Beta":
        new: Beta = super().expand(batch_shape, blank(self, Beta, _instance))
        return new

    def _parameters(self) -> tuple[Tensor, ...]:
        return _pair(self).unbind(-1)

    def _dtype(self) -> torch.dtype:
        return _pair(self).dtype

    @property
    def mean(self) -> Tensor:
        a, b = widened(_pair(self)).unbind(-1)
        return self._rounded(a / (a + b))

    @property
    def mode(self) -> Tensor:
        return self._rounded(_mode(_pair(self))[..., 0])

    def _variance(self) -> Tensor:
        a, b = _for_variance(_pair(self)).unbind(-1)
        return _variance(a, b, a + b)

    def _entropy(self) -> Tensor:
        return _entropy(_pair(self))

    def log_prob(self, value: Tensor) -> Tensor:
        value, (a, b) = self._as_value(value), self._parameters()
        return densities.beta(a, b, value, 0).to(result_dtype(_pair(self), value.unsqueeze(-1)))


def _pair(p: distributions.Beta) -> Tensor:
    return p._dirichlet.concentration


@divergence_of(Dirichlet, Dirichlet)
def _kl_dirichlet(p: distributions.Dirichlet, q: distributions.Dirichlet) -> Tensor:
    return _divergence(p.concentration, q.concentration)


@divergence_of(Beta, Beta)
def _kl_beta(p: distributions.Beta, q: distributions.Beta) -> Tensor:
    return _divergence(_pair(p), _pair(q)).to(result_dtype(p.concentration1, q.concentration1))


@divergence_of(Beta, Normal)
def _kl_beta_normal(p: distributions.Beta, q: distributions.Normal) -> Tensor:
    a, b = _pair(p).double().unbind(-1)
    deviation = _variance(a, b, a + b).sqrt()
    divergence = divergence_from_normal(_entropy(_pair(p)), a / (a + b), deviation, q)
    return divergence.to(result_dtype(p.concentration1, q.loc, q.scale))


@divergence_of(Beta, Gamma)
def _kl_beta_gamma(p: distributions.Beta, q: distributions.Gamma) -> Tensor:
    """The gamma's log-density is linear but for log(x), so its mean is near that at the mean."""
    a, b = _pair(p).double().unbind(-1)
    mean = a / (a + b)
    sag = a.digamma() - (a + b).digamma() - mean.log()
    score = densities.gamma(q.concentration, q.rate, mean, 0) + (q.concentration.double() - 1) * sag
    divergence = -_entropy(_pair(p)) - score
    return divergence.to(result_dtype(p.concentration1, q.concentration, q.rate))
