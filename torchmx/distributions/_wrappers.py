"""`Independent` and `TransformedDistribution`, which pass a key on to their base."""

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from torchmx._arguments.convert import require_tensor
from torchmx._arguments.errors import BadTypeError, as_torchs
from torchmx._arguments.keys import check_key_batch
from torchmx.distributions._drawing import blank, given_options

Base = TypeVar("Base", bound=Distribution)


def _refuse_unknown_options(call: str, base: Distribution, method: str, names: list[str]) -> None:
    kind = f"{type(base).__module__}.{type(base).__qualname__}"
    if method == "rsample" and not base.has_rsample:
        raise NotImplementedError(f"{call}: the base, a {kind}, has no rsample. Call sample.")
    parameters = inspect.signature(getattr(base, method)).parameters
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return
    for name in names:
        if name not in parameters:
            raise BadTypeError(
                f"{call}: {name}= was given, but the base is a {kind}, whose {method} does not "
                f"take it. Build the base from torchmx.distributions, or leave {name} out."
            ) from None


class _Wrapper(Distribution):
    base_dist: Any

    def _base_for(self, key: Tensor | None) -> Distribution:
        """The distribution to draw from, whose batch starts with the key's leading dimensions."""
        base: Distribution = self.base_dist
        # TransformedDistribution may add one of these. It changes no draw, and takes no key.
        while type(base) is distributions.Independent:
            base = base.base_dist
        if key is None:
            return base
        # The base's batch goes on into our events, which keys must not index.
        try:
            require_tensor(type(self).__name__, "key", key)
            if self.batch_shape:
                check_key_batch(type(self).__name__, "the distribution", key, self.batch_shape)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        if key.dim() > 1 and not self.batch_shape:
            base = base.expand(key.shape[:-1] + base.batch_shape)
        return base

    def _draw(self, method: str, sample_shape: Sequence[int], options: dict[str, Any]) -> Tensor:
        base = self._base_for(options.get("key"))
        try:
            draws: Tensor = getattr(base, method)(sample_shape, **options)
        except TypeError:  # Reading a signature takes longer than a small draw, so it comes last.
            _refuse_unknown_options(type(self).__name__, base, method, list(options))
            raise
        return draws

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        with torch.no_grad():
            return self._draw("sample", sample_shape, given_options(key, generator, check))

    def rsample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """The draws of ``sample``, with their gradient."""
        return self._draw("rsample", sample_shape, given_options(key, generator, check))


class Independent(_Wrapper, distributions.Independent[Base]):
    """:class:`torch.distributions.Independent`, whose draws take the options of its base.

    Example:
        >>> import torch, torchmx
        >>> policy = Independent(torchmx.distributions.Normal(torch.zeros(3, 4), 1.0), 1)
        >>> policy.log_prob(policy.sample(key=torchmx.random.keys([7, 8, 9]))).shape
        torch.Size([3])
    """

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Independent[Base]":
        new: Independent[Base] = super().expand(batch_shape, blank(self, Independent, _instance))
        return new


class TransformedDistribution(_Wrapper, distributions.TransformedDistribution):
    """:class:`torch.distributions.TransformedDistribution`, whose draws take its base's options.

    Example:
        >>> import torch, torchmx
        >>> normal, key = torchmx.distributions.Normal(0.0, 1.0), torchmx.random.key(0)
        >>> log_normal = TransformedDistribution(normal, torch.distributions.ExpTransform())
        >>> log_normal.sample(key=key) == normal.sample(key=key).exp()
        tensor(True)
    """

    def expand(
        self, batch_shape: Sequence[int], _instance: Any = None
    ) -> "TransformedDistribution":
        empty = blank(self, TransformedDistribution, _instance)
        new: TransformedDistribution = super().expand(batch_shape, empty)
        return new

    def _draw(self, method: str, sample_shape: Sequence[int], options: dict[str, Any]) -> Tensor:
        draws = super()._draw(method, sample_shape, options)
        for transform in self.transforms:
            draws = transform(draws)
        return draws
