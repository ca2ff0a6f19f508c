"""The op that finds the identities of keys of several integers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import check_dense, check_same_device
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import check_probe
from torchmx._ops.tables.strings import checked_batch

CALL = "hash_table_identify_tuples"


def _allocate(slots: Tensor, keys: Tensor, stored: Tensor | None = None) -> Tensor:
    shape = checked_batch(CALL, keys, None, True)
    check_probe(CALL, slots, keys)
    if stored is not None:
        check_dense(CALL, "stored", stored)
        check_same_device(CALL, "stored", stored, "the table", slots)
        if stored.dtype is not torch.int64 or stored.shape[1:] != keys.shape[-1:]:
            raise ValueError(
                f"{CALL}: stored must be int64 in shape (n, {keys.shape[-1]}), but is "
                f"{stored.dtype} in shape {tuple(stored.shape)}."
            )
    return slots.new_empty(shape)


def _identify(slots: Tensor, keys: Tensor, stored: Tensor | None = None) -> Tensor:
    """The integer under which the table has each key, or would have it."""
    out = _allocate(slots, keys, stored)
    if out.numel() and (at := kernels.identify(slots, keys, None, stored, None, out)) is not None:
        raise ValueError(f"{CALL}: the probe for key {at} shows that the table is damaged.")
    return out


def _vmap(
    info: Any, dims: Sequence[int | None], slots: Tensor, keys: Tensor, stored: Tensor | None = None
) -> tuple[Tensor, int]:
    if dims[1] is None or any(dim is not None for dim in (dims[0], *dims[2:])) or keys.dim() < 2:
        raise ValueError(f"{CALL}: vmap can map over whole keys, but not over the table.")
    return torch.ops.torchmx.hash_table_identify_tuples(slots, keys.movedim(dims[1], 0), stored), 0


define_kernel(
    f"{CALL}(Tensor slots, Tensor keys, Tensor? stored=None) -> Tensor", _identify, _allocate, _vmap
)
identify = route(_identify, torch.ops.torchmx.hash_table_identify_tuples)
