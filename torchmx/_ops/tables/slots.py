"""The ops of hash tables. `slots` is the memory that csrc/tables/slots.h describes."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import backend_of, kernels
from torchmx._core.checks import check_dense, check_integers, check_same_device
from torchmx._native.constants import BUCKET_WORDS, BUILD, CROWDED, PAYLOAD_BYTES
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route


def new_seed() -> int:
    """From the system, so that no set of keys is slow every time."""
    return secrets.randbits(64) - 2**63


def _allocate_slots(keys: Tensor, values: Tensor | None, seed: int) -> Tensor:
    call = "hash_table_build"
    check_integers(call, "keys", keys)
    if values is not None:
        check_dense(call, "values", values)
        check_same_device(call, "values", values, "keys", keys)
        if values.shape != keys.shape or values.itemsize > PAYLOAD_BYTES:
            raise ValueError(
                f"{call}: values must be shaped like keys, {tuple(keys.shape)}, with elements of "
                f"at most 8 bytes, but are {values.dtype} of shape {tuple(values.shape)}."
            )
    return empty_slots(keys)


def empty_slots(keys: Tensor) -> Tensor:
    """Two slots in five are used: 40 bytes an entry, and 98 keys in 100 in their home bucket."""
    return keys.new_empty((keys.numel() * 5 // 8 + 2, BUCKET_WORDS), dtype=torch.int64)


def _build(keys: Tensor, values: Tensor | None, seed: int) -> Tensor:
    slots = _allocate_slots(keys, values, seed)
    kernels.change_table(BUILD, slots, keys, values, seed)
    if backend_of(slots).can_wait(slots) and slots[0, CROWDED]:
        raise ValueError(f"hash_table_build: the keys collide under seed {seed}. Use another.")
    return slots


def check_probe(call: str, slots: Tensor, keys: Tensor) -> None:
    check_dense(call, "slots", slots)
    check_integers(call, "keys", keys)
    check_same_device(call, "keys", keys, "the table", slots)
    shape = slots.shape
    if not (
        slots.dtype is torch.int64
        and len(shape) == 2
        and shape[0] > 1
        and shape[1] == BUCKET_WORDS
        and slots.is_contiguous()
    ):
        raise ValueError(
            f"{call}: slots must be contiguous int64 from hash_table_build, but is {slots.dtype} "
            f"of shape {tuple(slots.shape)} and strides {slots.stride()}."
        )


def _allocate_values(
    slots: Tensor, keys: Tensor, default: Tensor, rows: Tensor | None = None
) -> Tensor:
    call = "hash_table_lookup"
    check_probe(call, slots, keys)
    check_dense(call, "default", default)
    check_same_device(call, "default", default, "the table", slots)
    if rows is None:
        if default.dim() or default.itemsize > PAYLOAD_BYTES:
            raise ValueError(
                f"{call}: without rows, default must be a scalar of up to 8 bytes, not "
                f"{default.dtype} of shape {tuple(default.shape)}."
            )
    else:
        check_dense(call, "rows", rows)
        check_same_device(call, "rows", rows, "the table", slots)
        if rows.dim() == 0 or rows.shape[1:] != default.shape or rows.dtype != default.dtype:
            raise ValueError(
                f"{call}: default must be like one of the rows, which are {rows.dtype} of shape "
                f"{tuple(rows.shape)}, but is {default.dtype} of shape {tuple(default.shape)}."
            )
    return default.new_empty(size=(*keys.shape, *default.shape))


def _allocate_presence(slots: Tensor, keys: Tensor) -> Tensor:
    check_probe("hash_table_contains", slots, keys)
    return keys.new_empty(size=keys.shape, dtype=torch.bool)


def _probe(
    slots: Tensor, keys: Tensor, default: Tensor | None, rows: Tensor | None, out: Tensor
) -> Tensor:
    if out.numel():
        damaged = kernels.look_up(slots, keys, default, rows, out)
        if damaged is not None:
            raise ValueError(
                f"hash table: slots is damaged, or not from hash_table_build: the probe for the "
                f"key at position {damaged} found no valid entry or end."
            )
    return out


def _look_up(slots: Tensor, keys: Tensor, default: Tensor, rows: Tensor | None = None) -> Tensor:
    return _probe(slots, keys, default, rows, _allocate_values(slots, keys, default, rows))


def _contains(slots: Tensor, keys: Tensor) -> Tensor:
    return _probe(slots, keys, None, None, _allocate_presence(slots, keys))


def _vmap_over_keys(name: str) -> Callable[..., tuple[Tensor, int | None]]:
    def rule(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int | None]:
        if any(dim is not None for dim in (dims[0], *dims[2:])):
            raise ValueError(f"{name}: vmap can map over the keys, but not over the table.")
        return getattr(torch.ops.torchmx, name)(*args), dims[1]

    return rule


define_kernel(
    "hash_table_build(Tensor keys, Tensor? values, int seed) -> Tensor",
    _build,
    _allocate_slots,
    None,
)
define_kernel(
    "hash_table_lookup(Tensor slots, Tensor keys, Tensor default, Tensor? rows=None) -> Tensor",
    _look_up,
    _allocate_values,
    _vmap_over_keys("hash_table_lookup"),
)
define_kernel(
    "hash_table_contains(Tensor slots, Tensor keys) -> Tensor",
    _contains,
    _allocate_presence,
    _vmap_over_keys("hash_table_contains"),
)
look_up = route(_look_up, torch.ops.torchmx.hash_table_lookup)
contains = route(_contains, torch.ops.torchmx.hash_table_contains)
