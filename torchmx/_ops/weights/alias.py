"""The op of `AliasSampler`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.keys import key_for
from torchmx._backend import kernels
from torchmx._ops.categories import Caller
from torchmx._ops.keys import keys_first
from torchmx._ops.registration import KernelOp
from torchmx._ops.shards import LocalRows, is_sharded

CALL = "AliasSampler"
MAX_CATEGORIES_LOG2 = 32  # A head must be able to reach every cell.


def _bad_table(table: Tensor) -> ValueError:
    return ValueError(
        f"{CALL}: a table is int64 of shape (categories, 2), but this one is {table.dtype} of "
        f"shape {tuple(table.shape)}."
    )


def _fake(table: Tensor, key: Tensor, shape: Sequence[int] | None) -> Tensor:
    return table.new_empty((*key.shape[:-1], *(shape or ())))


def _vmap(
    info: Any, dims: Sequence[int | None], table: Tensor, key: Tensor, shape: Sequence[int]
) -> tuple[Tensor, int]:
    if dims[0] is not None:
        raise ValueError(f"{CALL}: vmap can map over keys, but not over tables.")
    return _kernel.op(table, keys_first(CALL, key, dims[1], info.batch_size), shape), 0


_kernel = KernelOp(
    "_alias(Tensor table, Tensor key, SymInt[] shape) -> Tensor",
    kernels.alias,
    Caller(CALL, "table", _bad_table),
    _fake,
    _vmap,
)


def draw(
    table: Tensor, shape: Sequence[int], key: Any, generator: torch.Generator | None = None
) -> Tensor:
    """The batch is that of the keys."""
    if is_sharded(key):
        key = key_for(CALL, table.device, key, generator)
        rows = LocalRows(CALL, key, key.dim() - 1)
        return rows.whole(draw(table, shape, rows.of(key, key.dim() - 1)))
    samples: Tensor = _kernel.call(table, (key, generator), shape)
    return samples
