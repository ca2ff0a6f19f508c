"""Checks that several ops share. They read no values, so fake tensors pass through them too.

A limit on a size is checked only if `type(size) is int`. Comparing a symbolic size would tie the
graph to the outcome, and the kernel checks again when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.convert import is_tensor
from torchmx._arguments.dtypes import CODES, INTEGERS, LARGEST_EXACT, UNSIGNED


def check_dense(call: str, name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{call}: {name} must be a dense tensor, not sparse, nested or quantized.")


def check_numeric(call: str, name: str, tensor: Tensor) -> None:
    check_dense(call, name, tensor)
    if tensor.dtype not in CODES:
        raise TypeError(
            f"{call}: {name} must hold integers or floats of 16 bits or more, not {tensor.dtype}."
        )


def check_integers(call: str, name: str, tensor: Tensor) -> None:
    check_dense(call, name, tensor)
    if tensor.dtype not in INTEGERS:
        raise TypeError(f"{call}: {name} must hold integers, not {tensor.dtype}.")


def check_same_device(call: str, name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{call}: {name} is on {tensor.device}, but {other_name} is on {other.device}."
        )


def on_one_device(parameters: Sequence[Any]) -> tuple[Any, ...]:
    """As in torch's own ops, a 0-dim tensor on the CPU may go with tensors elsewhere."""
    for other in parameters:
        if not isinstance(other, (float, int)) and not other.is_cpu:
            return tuple(
                x.to(other.device) if is_tensor(x) and x.is_cpu and not x.dim() else x
                for x in parameters
            )
    return tuple(parameters)


def check_sample_dtype(call: str, dtype: torch.dtype, check: bool) -> None:
    if dtype not in CODES:
        raise TypeError(f"{call}: dtype must be an integer or a float of 16 bits or more: {dtype}.")
    if not check and dtype in UNSIGNED:
        raise ValueError(
            f"{call}: check=False marks bad input with -1, which {dtype} cannot hold. "
            "Use a signed dtype."
        )


def check_index_dtype(call: str, name: str, categories: int, dtype: torch.dtype) -> None:
    if type(categories) is int and categories - 1 > LARGEST_EXACT[dtype]:
        raise ValueError(
            f"{call}: dtype {dtype} holds indices up to {LARGEST_EXACT[dtype]}, but {name} has "
            f"{categories} categories. Use a wider dtype, such as torch.int64."
        )


def place_of(flat_index: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The indices of an element, from its row-major position."""
    place: list[int] = []
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        place.insert(0, index)
    return tuple(place)


def own_place(shape: Sequence[int], place: Sequence[int]) -> tuple[int, ...]:
    """A place in the batch, as one in a tensor of this shape that broadcasts to it."""
    indices = place[len(place) - len(shape) :]
    return tuple(i % size for i, size in zip(indices, shape, strict=True))


def subscript(name: str, place: Sequence[int | str]) -> str:
    return f"{name}[{', '.join(map(str, place))}]" if place else name
