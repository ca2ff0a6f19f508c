"""The kernel op of a formula: an elementwise function of csrc/elementwise/formulas.h."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._native.constants import FORMULAS, SKIPS_FIRST
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route

Gradient = tuple[Callable[..., None], Callable[..., Any]]


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


def _refuse(ctx: Any, *pulls: Tensor) -> None:
    raise NotImplementedError(
        "torchmx: gamma, beta and Dirichlet draws have no second derivative in their shapes."
    )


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
        self._name, self._names, self._outputs, self._is_wide = name, inputs, outputs, is_wide
        tensors = ", ".join(f"Tensor {x}" for x in inputs)
        results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
        define_kernel(
            f"_{name}({tensors}, int options) -> {results}",
            self.run,
            self._allocate,
            self._vmap,
            gradient=gradient,
        )
        self.op = getattr(torch.ops.torchmx, f"_{name}").default
        self._routed = route(self._directly, self._through_op)

    def __call__(self, *inputs: Tensor, options: int = 0) -> tuple[Tensor, ...]:
        results = self._routed(*inputs, options)
        return (results,) if self._outputs == 1 else results

    def _through_op(self, *arguments: Any) -> Any:
        return self.op(*arguments)

    def _directly(self, *arguments: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arguments[:-1])
        return (self.op if is_recorded else self.run)(*arguments)

    def _allocate(self, *arguments: Any) -> Any:
        *inputs, options = arguments
        given.check_each(self._name, self._names, inputs)
        named = list(zip(self._names, inputs, strict=True))
        size = given.broadcast(self._name, named, [x.shape for x in inputs])
        is_wide = self._is_wide or any(x.dtype is torch.float64 for x in inputs)
        dtype = torch.float64 if is_wide else torch.float32
        if self._outputs == 1:
            return inputs[0].new_empty(size=size, dtype=dtype)
        sizes = [(0,) if is_skipped else size for is_skipped in self._skipped(options)]
        return tuple(inputs[0].new_empty(size=own, dtype=dtype) for own in sizes)

    def _skipped(self, options: int) -> list[bool]:
        return [bool(options & SKIPS_FIRST << i) for i in range(self._outputs)]

    def run(self, *arguments: Any) -> Any:
        """The kernel itself."""
        results = self._allocate(*arguments)
        outputs = [results] if self._outputs == 1 else results
        wanted = [x if x.numel() else None for x in outputs]
        if any(x is not None for x in wanted):
            kernels.formula(FORMULAS[self._name], arguments[:-1], arguments[-1], wanted)
        return results

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        *inputs, options = arguments
        results = self.op(*given.mapped_first(inputs, dims, info.batch_size), options)
        mapped = tuple(None if is_skipped else 0 for is_skipped in self._skipped(options))
        return results, 0 if self._outputs == 1 else mapped
