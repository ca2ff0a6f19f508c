"""Checks and errors for rows of categories, whether they hold weights or logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmx._core.checks import subscript
from torchmx._core.dtypes import LARGEST_EXACT
from torchmx._core.errors import BadValueError


class Names(NamedTuple):
    """What errors call a sampler and its weights."""

    call: str
    data: str


def check_categories(call: str, name: str, data: Tensor, dtype: torch.dtype, log2: int) -> None:
    shape = data.shape
    categories = shape[-1] if shape else 0
    if type(categories) is not int:
        return
    if not 0 < categories <= 2**log2:
        raise BadValueError(
            f"{call}: the last dimension of {name} must hold from 1 to 2^{log2} categories, "
            f"but its shape is {tuple(shape)}."
        )
    if categories - 1 > LARGEST_EXACT[dtype]:
        raise ValueError(
            f"{call}: dtype {dtype} holds indices up to {LARGEST_EXACT[dtype]}, but {name} has "
            f"{categories} categories. Use a wider dtype, such as torch.int64."
        )


def exceeds_categories(data: Tensor, shape: Sequence[int]) -> bool:
    """Whether no row can give so many draws, which is to be said before their memory is sought."""
    return (
        data.dim() > 0 and data.numel() > 0 and data.shape[-1] < math.prod(shape) and min(shape) > 0
    )


def by_row(samples: Tensor, batch_dims: int) -> Tensor:
    """With each row's draws along one last dimension."""
    return samples.flatten(batch_dims) if samples.dim() > batch_dims else samples.unsqueeze(-1)


def sum_of_others(x: Tensor) -> Tensor:
    """Each row's sum less each element. For the largest that cancels, so the rest are added."""
    top = x.argmax(-1, keepdim=True)
    rest = x.scatter(-1, top, 0).sum(-1, keepdim=True)
    return (rest + x.gather(-1, top) - x).scatter(-1, top, rest)


def row_name(name: str, place: tuple[int, ...]) -> str:
    return f"row {subscript(name, place)}" if place else name


def fault_of_weights(name: str, data: Tensor, place: tuple[int, ...]) -> str | None:
    """What is wrong with a row, if nothing can be drawn from it."""
    weights = data[place].detach().double()
    invalid = ~(weights.isfinite() & (weights >= 0))
    if invalid.any():
        column = int(invalid.byte().argmax())
        found = f"{subscript(name, (*place, column))} is {weights[column].item():.7g}"
        return f"weights must be finite and not negative, but {found}."
    if weights.any():
        return None
    return f"{row_name(name, place)} has no positive weight: all {len(weights)} are 0."


def bad_weights(call: str, name: str, data: Tensor, place: tuple[int, ...]) -> ValueError | None:
    fault = fault_of_weights(name, data, place)
    return None if fault is None else BadValueError(f"{call}: {fault}")


def too_few(call: str, draws: int, row: str, available: str) -> ValueError:
    return BadValueError(
        f"{call}: cannot draw {draws} samples without replacement from {row}, which has "
        f"{available}. Draw fewer, or pass replacement=True."
    )
