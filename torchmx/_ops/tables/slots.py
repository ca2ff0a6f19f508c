"""The ops of static tables. `slots` is the memory that csrc/tables/slots.h describes.

pyx/bindings/tables.pxi has the body of each kernel op in this folder.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import check_same_device
from torchmx._native.constants import BUCKET_WORDS
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route

ops: Any = torch.ops.torchmx


def fake_result(
    call: str, slots: Tensor, keys: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """One meta argument sends a call to the fake kernel, so that compares the devices."""
    check_same_device(call, "keys", keys, "the table", slots)
    return slots.new_empty(shape, dtype=dtype)


def _fake_build(keys: Tensor, values: Tensor | None = None, seed: int | None = None) -> Tensor:
    if values is not None:
        check_same_device("hash_table_build", "values", values, "keys", keys)
    return keys.new_empty((keys.numel() * 5 // 8 + 2, BUCKET_WORDS), dtype=torch.int64)


def _fake_lookup(
    slots: Tensor, keys: Tensor, default: Tensor, rows: Tensor | None = None
) -> Tensor:
    shape = (*keys.shape, *default.shape)
    return fake_result("hash_table_lookup", slots, keys, shape, default.dtype)


def _fake_contains(slots: Tensor, keys: Tensor) -> Tensor:
    return fake_result("hash_table_contains", slots, keys, keys.shape, torch.bool)


def vmap_over_keys(name: str) -> Callable[..., tuple[Tensor, int]]:
    """The batching rule of an op whose first arguments are `slots` and `keys`."""

    def rule(
        info: Any, dims: Sequence[int | None], slots: Tensor, keys: Tensor, *rest: Any
    ) -> tuple[Tensor, int]:
        if dims[1] is None or any(dim is not None for dim in (dims[0], *dims[2:])):
            raise ValueError(f"{name}: vmap can map over the keys, but not over the table.")
        if name.endswith("tuples") and keys.dim() < 2:
            raise ValueError(f"{name}: vmap can map over whole keys, but not over their integers.")
        return getattr(ops, name)(slots, keys.movedim(dims[1], 0), *rest), 0

    return rule


define_kernel(
    "hash_table_build(Tensor keys, Tensor? values=None, int? seed=None) -> Tensor",
    kernels.hash_table_build,
    _fake_build,
    None,
)
define_kernel(
    "hash_table_lookup(Tensor slots, Tensor keys, Tensor default, Tensor? rows=None) -> Tensor",
    kernels.hash_table_lookup,
    _fake_lookup,
    vmap_over_keys("hash_table_lookup"),
)
define_kernel(
    "hash_table_contains(Tensor slots, Tensor keys) -> Tensor",
    kernels.hash_table_contains,
    _fake_contains,
    vmap_over_keys("hash_table_contains"),
)
look_up = route(kernels.hash_table_lookup, ops.hash_table_lookup)
contains = route(kernels.hash_table_contains, ops.hash_table_contains)
