"""Members that torch derives from others after those were rounded, or had overflowed."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmx._arguments.dtypes import in_dtype


class WideMembers(Distribution):
    """A subclass works them out in a wider dtype, and each is rounded once."""

    def _dtype(self) -> torch.dtype:
        raise NotImplementedError

    def _variance(self) -> Tensor:
        raise NotImplementedError

    def _entropy(self) -> Tensor:
        raise NotImplementedError

    def _rounded(self, x: Tensor) -> Tensor:
        return in_dtype(x, self._dtype())

    @property
    def variance(self) -> Tensor:
        return self._rounded(self._variance())

    @property
    def stddev(self) -> Tensor:
        return self._rounded(self._variance().sqrt())

    def entropy(self) -> Tensor:
        return self._rounded(self._entropy())

    def perplexity(self) -> Tensor:
        return self._rounded(self._entropy().exp())
