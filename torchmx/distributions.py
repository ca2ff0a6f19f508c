"""Subclasses of torch's distributions, with our samplers and accurate log-probabilities."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions.utils import broadcast_all, lazy_property

from torchmx._arguments import as_int, require_tensor, require_tensors
from torchmx._dtypes import widened
from torchmx._ops import categorical, multinomial, poisson

__all__ = ["Categorical", "Poisson"]


def _flat(sample_shape: Sequence[int]) -> list[int]:
    return (
        [as_int("sample", "the size of sample_shape", math.prod(sample_shape))]
        if len(sample_shape)
        else []
    )


def _samples_first(samples: Tensor, sample_shape: Sequence[int]) -> Tensor:
    """From batch_shape + _flat(sample_shape) to sample_shape + batch_shape."""
    if not len(sample_shape):
        return samples
    return samples.movedim(-1, 0).contiguous().view((*sample_shape, *samples.shape[:-1]))


def _masked_log(x: Tensor) -> Tensor:
    """At 0 it is -inf, with gradient 0 and not NaN."""
    return x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -math.inf)


class Categorical(distributions.Categorical):
    """:class:`torch.distributions.Categorical`, with no clamping and no limit on categories.

    A category of probability 0 has log-probability ``-inf``. Entropy and KL divergence have finite
    gradients under masks. Half precision is worked in float32, and results are rounded once.

    Example:
        >>> Categorical(torch.tensor([1, 1e-10, 0])).log_prob(torch.tensor([1, 2]))
        tensor([-23.0259,     -inf])
    """

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = ("logits", logits) if probs is None else ("probs", probs)
        if given is None or (probs is not None and logits is not None):
            raise ValueError("Categorical: pass either probs or logits, but not both.")
        require_tensor("Categorical", name, given)
        if given.dim() == 0:
            raise ValueError(f"Categorical: {name} must have a dimension of categories.")
        given = given if given.is_floating_point() else given.to(torch.get_default_dtype())
        self._from_logits = probs is None
        # Draws use the values as given, since normalizing rounds differently on each device.
        self._given = given.detach().clone()
        wide = widened(given)
        self._wide = (
            wide.log_softmax(-1) if self._from_logits else wide / wide.sum(-1, keepdim=True)
        )
        self._param = self._wide.to(given.dtype)
        self._num_events = given.shape[-1]
        # Validation reads the parameter, and probabilities rounded to half precision would fail it.
        setattr(self, name, self._wide)
        distributions.Distribution.__init__(self, given.shape[:-1], validate_args=validate_args)
        setattr(self, name, self._param)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Categorical":
        new: Categorical = self._get_checked_instance(Categorical, _instance)
        super().expand(batch_shape, new)
        new._from_logits = self._from_logits
        new._given = self._given.expand(new.param_shape)
        new._wide = self._wide.expand(new.param_shape)
        return new

    def _wide_logits(self) -> Tensor:
        return self._wide if self._from_logits else _masked_log(self._wide)

    @lazy_property
    def logits(self) -> Tensor:
        return self._wide_logits().to(self._given.dtype)

    @lazy_property
    def probs(self) -> Tensor:
        return self._wide.exp().to(self._given.dtype)

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        require_tensors("Categorical", "its parameter", self._given, key)
        sampler = categorical.sample if self._from_logits else multinomial.sample
        shape = _flat(sample_shape)
        drawn = sampler(self._given, shape, False, torch.int64, key, generator, check)
        return _samples_first(drawn[0], sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        indices, table = torch.broadcast_tensors(value.long().unsqueeze(-1), self._wide)
        chosen = table.gather(-1, indices[..., :1]).squeeze(-1)
        log_probs: Tensor = chosen if self._from_logits else _masked_log(chosen)
        return log_probs.to(self._given.dtype)

    def entropy(self) -> Tensor:
        logits = self._wide_logits()
        probs = logits.exp()
        return -(probs * logits.masked_fill(probs == 0, 0)).sum(-1).to(self._given.dtype)


@distributions.register_kl(Categorical, Categorical)
@distributions.register_kl(Categorical, distributions.Categorical)
@distributions.register_kl(distributions.Categorical, Categorical)
def _kl_categorical(p: distributions.Categorical, q: distributions.Categorical) -> Tensor:
    """torch's formula would give NaN gradients, as our logits are not clamped."""
    first, second = (
        x._wide_logits() if isinstance(x, Categorical) else widened(x.logits) for x in (p, q)
    )
    probs = first.exp()
    impossible = second.isneginf() & (probs > 0)
    terms = probs * (first - second).masked_fill((probs == 0) | impossible, 0)
    dtype = torch.promote_types(p._param.dtype, q._param.dtype)
    return terms.masked_fill(impossible, math.inf).sum(-1).to(dtype)


def _log_mass_near_the_mean(count: Tensor, rate: Tensor) -> Tensor:
    """Loader's saddle-point form (2000), in which no large terms cancel. For counts from 50."""
    gap, square = count - rate, count**-2
    stirling = (1 / 12 - square * (1 / 360 - square / 1260)) / count
    return gap - count * (gap / rate).log1p() - 0.5 * (2 * math.pi * count).log() - stirling


class Poisson(distributions.Poisson):
    """:class:`torch.distributions.Poisson`, with a log-probability that is accurate at any rate.

    Example:
        >>> Poisson(torch.tensor(1e7)).log_prob(torch.tensor(1e7))
        tensor(-8.9780)
    """

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        require_tensors("Poisson", "rate", self.rate, key)
        shape = _flat(sample_shape)
        counts = poisson.sample(self.rate, shape, self.rate.dtype, key, generator, check)
        return _samples_first(counts, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        rate, count = broadcast_all(self.rate, value)
        own = count.dtype if count.is_floating_point() else torch.get_default_dtype()
        dtype = torch.promote_types(rate.dtype, own)
        rate, count = rate.double(), count.double()
        near = (count >= 50) & (count < 2 * rate) & (rate < 2 * count)
        # Each form is given harmless values where the other is used, or its gradient could be NaN.
        saddle = _log_mass_near_the_mean(count.where(near, 50), rate.where(near, 50))
        plain = count * rate.masked_fill((count == 0) & (rate == 0), 1).log()
        return saddle.where(near, plain - rate - (count + 1).lgamma()).to(dtype)
