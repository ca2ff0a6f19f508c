"""Helpers and errors for rows of categories, whether they hold weights or logits."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchmx._arguments.checks import subscript
from torchmx._arguments.errors import BadValueError


class Caller(NamedTuple):
    """What errors call a function and its rows, and what words a kernel's refusal of one."""

    call: str
    data: str
    explain: Callable[..., Exception] | None = None


def may_mark(data: Tensor, check: bool) -> bool:
    """Whether samples may hold marks of bad rows. A CUDA graph marks them even with `check`."""
    return not (check and data.is_cpu)


def by_row(samples: Tensor, batch_dims: int) -> Tensor:
    """With each row's draws along one last dimension."""
    if samples.dim() == batch_dims + 1:
        return samples
    return samples.flatten(batch_dims) if samples.dim() > batch_dims else samples.unsqueeze(-1)


def sum_of_others(x: Tensor) -> Tensor:
    """Each row's sum less each element. If that would cancel, the rest are added instead."""
    total = x.sum(-1, keepdim=True)
    is_most = (x.detach() / total.detach()).round()  # Masks of floats take less time than of bools.
    return (total - x).lerp((x - x * is_most).sum(-1, keepdim=True), is_most)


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
