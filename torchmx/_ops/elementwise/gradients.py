"""Joins a sampler's `Derivative` to autograd, to forward mode and to torch.func."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmx._arguments.dtypes import in_dtype
from torchmx._ops.categories import may_mark
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.elementwise.derivatives import Derivative, Linear, Point, change_of
from torchmx._torch.modes import needs_derivative


class Drawing(Protocol):
    """What this needs of a `Sampler`."""

    row_dims: int
    kernel: Callable[..., Tensor]


def _work_dtype(draws: Tensor, parameters: Sequence[Any]) -> torch.dtype:
    """Many draws add into one gradient, and in half precision that sum would stop growing."""
    for x in (draws, *parameters):
        if type(x) is not float and type(x) is not int and x.dtype is torch.float64:
            return torch.float64
    return torch.float32


def _gradients(pulls: list[Any], shape: Sequence[int], row_dims: int) -> tuple[Tensor | None, ...]:
    """Sums over the draws. Autograd sums over the batch to a parameter's shape, and then rounds."""
    if shape:
        dims = [*range(-row_dims - len(shape), -row_dims)]
        pulls = [None if x is None else x.sum(dims) for x in pulls]
    return *pulls, None, None, None, None


class Gradients:
    """Its methods' `inputs` are the kernel op's: the parameters, key, shape, dtype and check."""

    def __init__(self, sampler: Drawing, derivative: Derivative) -> None:
        self.sampler, self._derivative = sampler, derivative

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
            if first.shape != (whole := (*size[:batch], *size[batch + len(shape) :])):
                first = first.expand(whole)
            return in_dtype(sampler.kernel(first, *others, key, shape, dtype, False), work)

        aligned = [in_dtype(x, work) for x in parameters]
        for _ in shape:
            aligned = [x.unsqueeze(-1 - own.row_dims) for x in aligned]
        row_size = math.prod(size[batch:])
        return Point(aligned, wanted, redraw, marks, key, size, row_size, draws.dtype)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        *parameters, key, shape, _, check = inputs
        ctx.drawn = shape or (), _work_dtype(output, parameters), may_mark(output, check)
        # A caller may change a key in place.
        ctx.save_for_backward(key.clone(), *given.as_tensors(parameters, key))

    def backward(self, ctx: Any, by_draws: Tensor) -> tuple[Tensor | None, ...]:
        key, *parameters = ctx.saved_tensors
        shape, work, marks = ctx.drawn
        wanted = ctx.needs_input_grad[: len(parameters)]
        point = self._point(parameters, wanted, key, by_draws, shape, work, marks)
        pulls = self._derivative.pull(in_dtype(by_draws, work), point)
        wanted_pulls = [x if own else None for x, own in zip(pulls, wanted, strict=True)]
        return _gradients(wanted_pulls, shape, self.sampler.row_dims)

    def follow(
        self,
        draws: Tensor,
        parameters: Sequence[Tensor],
        key: Tensor,
        shape: Sequence[int],
        check: bool,
    ) -> Tensor:
        work = _work_dtype(draws, parameters)
        wanted, marks = [needs_derivative(x) for x in parameters], may_mark(draws, check)
        point = self._point(parameters, wanted, key, draws, shape, work, marks)
        if not marks:
            return self._derivative.follow(draws.to(work), point).to(draws.dtype)
        bad = draws.isnan()
        first, *harmless = (x.where(~bad, 1) for x in (draws.to(work), *point.parameters))
        followed = self._derivative.follow(first, point._replace(parameters=harmless))
        return draws.where(bad, followed.to(draws.dtype))


class LinearGradients:
    """As `Gradients`, for a `Linear` derivative."""

    def __init__(self, sampler: Drawing, derivative: Linear) -> None:
        self.sampler, self._first = sampler, derivative.first

    def _standard(
        self, key: Tensor, size: Sequence[int], shape: Sequence[int], work: torch.dtype
    ) -> Tensor:
        if key.shape[-1] == 2:  # The keys may give the batch, so that no tensor is made.
            return self.sampler.kernel(0.0, 1.0, key, size[key.dim() - 1 :], work, False)
        zeros = key.new_zeros((), dtype=work).expand(size[: len(size) - len(shape)])
        return self.sampler.kernel(zeros, 1.0, key, shape, work, False)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.drawn = inputs[3] or (), _work_dtype(output, inputs[:2])
        ctx.save_for_backward(inputs[2].clone())

    def backward(self, ctx: Any, by_draws: Tensor) -> tuple[Tensor | None, ...]:
        (key,), (shape, work), wanted = ctx.saved_tensors, ctx.drawn, ctx.needs_input_grad
        by_first = by_draws = in_dtype(by_draws, work)
        by_second = None
        if wanted[1] or self._first:
            standard = self._standard(key, by_draws.shape, shape, work)
            by_first = by_draws * self._first(standard) if self._first and wanted[0] else by_draws
            by_second = by_draws * standard if wanted[1] else None
        return _gradients([by_first if wanted[0] else None, by_second], shape, 0)

    def follow(
        self,
        draws: Tensor,
        parameters: Sequence[Tensor],
        key: Tensor,
        shape: Sequence[int],
        check: bool,
    ) -> Tensor:
        work = _work_dtype(draws, parameters)
        standard = self._standard(key, draws.shape, shape, work)
        first, second = (change_of(x.to(work))[(..., *[None] * len(shape))] for x in parameters)
        change = (first * self._first(standard) if self._first else first) + second * standard
        return (draws + change.where(~draws.isnan(), 0)).to(draws.dtype)
