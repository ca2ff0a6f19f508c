"""Joins a sampler's `Derivative` to autograd, to forward mode and to torch.func."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmx._core.modes import needs_derivative
from torchmx._ops.draws import may_mark
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.elementwise.derivatives import Derivative, Point


class Drawing(Protocol):
    """What this needs of a `Sampler`."""

    row_dims: int
    kernel: Callable[..., Tensor]


def _work_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Many draws add into one gradient, and in half precision that sum would stop growing."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


class _Recorded(torch.autograd.Function):
    """For calls that run directly. A separate `setup_context` would cost more than a small one."""

    @staticmethod
    def forward(ctx: Any, owner: "Gradients", *inputs: Any) -> Tensor:
        draws = owner.sampler.kernel(inputs[:-4], *inputs[-4:])
        ctx.owner = owner
        owner.save(ctx, inputs, draws)
        return draws

    @staticmethod
    def backward(ctx: Any, by_draws: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.owner.backward(ctx, by_draws)


class Gradients:
    """Its methods' `inputs` are the kernel op's: the parameters, key, shape, dtype and check."""

    def __init__(self, sampler: Drawing, derivative: Derivative) -> None:
        self.sampler, self._derivative = sampler, derivative

    def record(self, *inputs: Any) -> Tensor:
        draws: Tensor = _Recorded.apply(self, *inputs)
        return draws

    def _aligned(self, size: Sequence[int], draw_dims: int) -> tuple[int, ...]:
        """A parameter's shape, with a 1 for each dimension of its draws."""
        batch = len(size) - self.sampler.row_dims
        return (*size[:batch], *[1] * draw_dims, *size[batch:])

    def _point(
        self,
        parameters: Sequence[Tensor],
        wanted: Sequence[bool],
        key: Tensor,
        draws: Tensor,
        shape: Sequence[int],
        work: torch.dtype,
        marks: bool,
    ) -> Point:
        """Only the shape and dtype of `draws` count."""
        own, fixed, size = self.sampler, [x.detach() for x in parameters], draws.shape
        batch = len(size) - len(shape) - own.row_dims

        def redraw(
            sampler: Drawing = own, dtype: torch.dtype = work, numbers: Sequence[float | None] = ()
        ) -> Tensor:
            first, *others = (x if y is None else y for x, y in zip_longest(fixed, numbers))
            if not isinstance(first, Tensor):
                first = key.new_full((), first, dtype=work)
            spread = first.expand((*size[:batch], *size[batch + len(shape) :]))
            return sampler.kernel((spread, *others), key, shape, dtype, False).to(work)

        aligned = [x.to(work).view(self._aligned(x.shape, len(shape))) for x in parameters]
        row_size = math.prod(size[batch:])
        return Point(aligned, wanted, redraw, marks, key, size, row_size, draws.dtype)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        *parameters, key, shape, _, check = inputs
        ctx.shape, ctx.marks = shape or (), may_mark(output, check)
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in parameters]
        kept = [] if self._derivative.is_linear else given.as_tensors(parameters, key)
        ctx.save_for_backward(key.clone(), *kept)  # A caller may change a key in place.

    def backward(self, ctx: Any, by_draws: Tensor) -> tuple[Tensor | None, ...]:
        key, *parameters = ctx.saved_tensors
        wanted = ctx.needs_input_grad[-4 - len(ctx.kinds) : -4]
        work = _work_dtype(by_draws.dtype, *(kind[1] for kind in ctx.kinds if kind))
        point = self._point(parameters, wanted, key, by_draws, ctx.shape, work, ctx.marks)
        pulls = self._derivative.pull(by_draws.to(work), point)
        gradients: list[Tensor | None] = [None] * (len(pulls) + 4)
        for i, pull in enumerate(pulls):
            if pull is not None and wanted[i]:
                size, dtype = ctx.kinds[i]
                total = pull.sum_to_size(self._aligned(size, len(ctx.shape))).reshape(size)
                gradients[i] = total if dtype is work else total.to(dtype)
        return tuple(gradients)

    def follow(
        self,
        draws: Tensor,
        parameters: Sequence[Tensor],
        key: Tensor,
        shape: Sequence[int],
        check: bool,
    ) -> Tensor:
        work = _work_dtype(draws.dtype, *(x.dtype for x in parameters))
        wanted, marks = [needs_derivative(x) for x in parameters], may_mark(draws, check)
        point = self._point(parameters, wanted, key, draws, shape, work, marks)
        if not marks:
            return self._derivative.follow(draws.to(work), point).to(draws.dtype)
        bad = draws.isnan()
        first, *harmless = (x.where(~bad, 1) for x in (draws.to(work), *point.parameters))
        followed = self._derivative.follow(first, point._replace(parameters=harmless))
        return draws.where(bad, followed.to(draws.dtype))
