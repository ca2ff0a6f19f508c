"""The kept set of each row: as a cut, for the other kernels, and as a bitmask, for users.

Cuts come from the kernel that draws, so every op keeps exactly the categories that a draw does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of
from torchmx._backend import kernels
from torchmx._ops.categories import Caller
from torchmx._ops.logits.filters import (
    OWN_DIMS,
    SCHEMA,
    Filters,
    bad_row,
    mapped_first,
    on_device_of,
    words_for,
)
from torchmx._ops.registration import KernelOp, PublicOp, batch_first
from torchmx._ops.shards import on_local_rows

CALL = "categorical_bitmask"


def changed_meanwhile(call: str) -> ValueError:
    """For a row that a kernel refused, and in which nothing wrong is found."""
    return ValueError(f"{call}: another thread changed an argument during the call.")


def _explain(call: str, logits: Tensor, filters: Filters, index: int) -> ValueError:
    place = place_of(index, logits.shape[:-1])
    return bad_row(call, logits, filters, place) or changed_meanwhile(call)


def _vmap_cuts(
    info: Any, dims: Sequence[int | None], logits: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    logits = batch_first(logits, dims[0], info.batch_size)
    filters = mapped_first(rest[:-2], dims[1:], OWN_DIMS, logits)
    return torch.ops.torchmx._cuts(logits, *filters, *rest[-2:]), 0


def _vmap_bitmask(
    info: Any, dims: Sequence[int | None], logits: Tensor, bitmask: Tensor | None, cuts: Tensor
) -> tuple[Tensor, int]:
    logits = batch_first(logits, dims[0], info.batch_size)
    by_row = mapped_first([bitmask, cuts], dims[1:], [1, 1], logits)
    return torch.ops.torchmx._kept_bitmask(logits, *by_row), 0


find_cuts = KernelOp(
    "_cuts(Tensor logits, Tensor? temperature, Tensor? top_k, Tensor? top_p, Tensor? min_p, "
    "Tensor? bitmask, str call, bool check) -> Tensor",
    kernels.find_cuts,
    Caller(CALL, "logits", _explain),
    lambda logits, *rest: logits.new_empty((*logits.shape[:-1], 2), dtype=torch.float64),
    _vmap_cuts,
).call
_write_bitmask = KernelOp(
    "_kept_bitmask(Tensor logits, Tensor? bitmask, Tensor cuts) -> Tensor",
    kernels.kept_bitmask,
    Caller(CALL, "logits"),
    lambda logits, *rest: logits.new_empty(
        (*logits.shape[:-1], words_for(logits)), dtype=torch.int32
    ),
    _vmap_bitmask,
).call


def _bitmask(logits: Tensor, *arguments: Any) -> Tensor:
    filters, check = on_device_of(logits, arguments[:-1]), arguments[-1]
    kept: Tensor = _write_bitmask(logits, filters[-1], find_cuts(logits, *filters, CALL, check))
    return kept


categorical_bitmask: Callable[..., Tensor] = PublicOp(
    f"{CALL}(Tensor logits, *, {SCHEMA}, bool check=True) -> Tensor", _bitmask, on_local_rows
).call
