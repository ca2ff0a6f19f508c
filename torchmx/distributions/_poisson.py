"""`Poisson`, and its KL divergence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions

from torchmx._arguments.convert import require_tensors
from torchmx._arguments.errors import as_torchs, require_parameter
from torchmx._ops.elementwise import POISSON, log_probs
from torchmx.distributions._arguments import as_real, as_value, float_dtype, result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import Drawn, as_sample_shape, blank, flat, samples_first
from torchmx.distributions._validation import set_up

_SAMPLER = POISSON.called("Poisson", "rate")


class Poisson(Drawn, distributions.Poisson):
    """:class:`torch.distributions.Poisson`, with a log-probability that is accurate at any rate.

    Example:
        >>> import torch
        >>> Poisson(torch.tensor(1e7)).log_prob(torch.tensor(1e7))
        tensor(-8.9780)
    """

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._must_resolve = not isinstance(rate, Tensor)
        if not (type(self) is Poisson and set_up(self, validate_args, rate=rate)):
            super().__init__(rate, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Poisson":
        new: Poisson = super().expand(batch_shape, blank(self, Poisson, _instance))
        return new

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        rate = self._rate_of_batch()
        try:
            require_tensors("Poisson", "rate", rate, key)
            shape = as_sample_shape("Poisson", sample_shape)
            rates, dtype = self._for_sampler((rate,), rate.dtype)
            counts = _SAMPLER.sample(rates, flat(shape), dtype, key, generator, check)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        return samples_first(counts, shape)

    def _rate_of_batch(self) -> Tensor:
        """An assigned rate may have fewer elements than the batch, and each needs its own draw."""
        rate, batch = self.rate, self._batch_shape
        require_parameter("Poisson", "rate", rate)
        if rate.shape == batch or rate.dim() > len(batch):
            return rate
        pairs = zip(reversed(rate.shape), reversed(batch), strict=False)
        return rate.expand(batch) if all(own in (1, size) for own, size in pairs) else rate

    def log_prob(self, value: Tensor) -> Tensor:
        rate = as_real("Poisson", "rate", self.rate, value)
        count = as_value("Poisson", self, value, rate)
        return log_probs.poisson(rate, count, 0).to(
            torch.promote_types(rate.dtype, float_dtype(count))
        )


@divergence_of(Poisson, Poisson)
def _kl_poisson(p: distributions.Poisson, q: distributions.Poisson) -> Tensor:
    """torch's log(a) - log(b) loses every digit if the rates are close."""
    a, b = as_real("Poisson", "rate", p.rate, q.rate), as_real("Poisson", "rate", q.rate, p.rate)
    return log_probs.poisson_divergence(a, b, 0).to(result_dtype(a, b))
