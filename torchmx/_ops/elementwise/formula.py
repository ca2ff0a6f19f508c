"""The kernel op of a formula: an elementwise function of csrc/elementwise/formulas.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._native.constants import FORMULAS, SKIPS_FIRST
from torchmx._ops.autograd import Gradient
from torchmx._ops.elementwise.parameters import mapped_first
from torchmx._ops.registration import KernelOp


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


def _refuse(ctx: Any, *pulls: Tensor) -> None:
    raise NotImplementedError(
        "torchmx: gamma, beta and Dirichlet draws have no second derivative in their shapes, and "
        "truncated normal draws have none at all."
    )


def skipping(wanted: Sequence[bool]) -> int:
    """The options with which a formula leaves out the outputs that are not wanted."""
    return sum(SKIPS_FIRST << i for i, is_wanted in enumerate(wanted) if not is_wanted)


class Formula:
    """Defines the op `_name(*inputs, options)`. Calling this gives its outputs, as a tuple.

    Inputs broadcast. Outputs are float64 if `is_wide` or if any input is, and else float32. With
    the option `SKIPS_FIRST << i`, output i of several is empty. Differentiating them is an error
    unless there is a `gradient`, which is that of `define_kernel`.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: int = 1,
        *,
        is_wide: bool = False,
        gradient: Gradient = (_save_nothing, _refuse),
    ) -> None:
        self.call, self.names, self.outputs, self.is_wide = name, inputs, outputs, is_wide
        self.place = FORMULAS[name]
        tensors = ", ".join(f"Tensor {x}" for x in inputs)
        results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
        schema = f"_{name}({tensors}, int options) -> {results}"
        self.kernel = KernelOp(schema, kernels.formula, self, self._fake, self._vmap, gradient)

    def __call__(self, *inputs: Tensor, options: int = 0) -> tuple[Tensor, ...]:
        results = self.kernel.call(*inputs, options)
        return (results,) if self.outputs == 1 else results

    def _skipped(self, options: int) -> list[bool]:
        return [bool(options & SKIPS_FIRST << i) for i in range(self.outputs)]

    def _fake(self, *arguments: Any) -> Any:
        *inputs, options = arguments
        size = torch.broadcast_shapes(*(x.shape for x in inputs))
        is_wide = self.is_wide or any(x.dtype is torch.float64 for x in inputs)
        dtype = torch.float64 if is_wide else torch.float32
        if self.outputs == 1:
            return inputs[0].new_empty(size, dtype=dtype)
        sizes = [(0,) if is_skipped else size for is_skipped in self._skipped(options)]
        return tuple(inputs[0].new_empty(own, dtype=dtype) for own in sizes)

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        *inputs, options = arguments
        results = self.kernel.op(*mapped_first(inputs, dims, info.batch_size), options)
        mapped = tuple(None if is_skipped else 0 for is_skipped in self._skipped(options))
        return results, 0 if self.outputs == 1 else mapped
