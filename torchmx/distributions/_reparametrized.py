"""What the distributions whose draws are differentiable have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._arguments.dtypes import in_dtype
from torchmx._ops.elementwise.sampler import Sampler
from torchmx.distributions._arguments import as_count, result_dtype
from torchmx.distributions._drawing import Drawn, given_options
from torchmx.distributions._members import WideMembers


class Reparametrized(Drawn, WideMembers):
    _SAMPLER: Sampler

    def _parameters(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _samplers_parameters(self) -> tuple[Tensor, ...]:
        return self._parameters()

    def _dtype(self) -> torch.dtype:
        first, *others = self._parameters()
        dtype = torch.promote_types(first.dtype, others[0].dtype) if others else first.dtype
        return dtype if dtype.is_floating_point else torch.get_default_dtype()

    def _dtype_of_draws(self) -> torch.dtype:
        return self._dtype()

    def _as_value(self, value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):  # A large number, such as a timestamp, keeps its digits.
            value = as_count(self._SAMPLER.call, "value", value, self._parameters()[0])
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _rounded_for(self, result: Tensor, value: Tensor) -> Tensor:
        return in_dtype(result, result_dtype(*self._parameters(), value))

    def rsample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        source = self._SAMPLER, self._samplers_parameters(), self._dtype_of_draws()
        return self._draw(*source, sample_shape, key, generator, check)

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """The draws of ``rsample``, with no gradient."""
        with torch.no_grad():
            return self.rsample(sample_shape, **given_options(key, generator, check)).detach()
