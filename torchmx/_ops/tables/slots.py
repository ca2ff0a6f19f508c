"""The ops of static tables. `slots` is the memory that csrc/tables/slots.h describes.

A key is an integer; or a string, which comes as `keys` and `offsets` in Arrow's layout; or with
`tuples`, a row of integers along the last dimension. pyx/bindings/tables.pxi has the bodies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_same_device
from torchmx._backend import kernels
from torchmx._data import Text
from torchmx._native.constants import BUCKET_WORDS
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route
from torchmx._torch.exporters import refuse_tracing_for_onnx

ops: Any = torch.ops.torchmx


def batch_shape(keys: Tensor, offsets: Tensor | None, tuples: bool) -> tuple[int, ...]:
    """Strings are flat."""
    if offsets is not None:
        return (offsets.shape[0] - 1,)
    return tuple(keys.shape[:-1] if tuples else keys.shape)


def _fake_build(keys: Tensor, values: Tensor | None = None, seed: int | None = None) -> Tensor:
    if values is not None:
        check_same_device("hash_table_build", "values", values, "keys", keys)
    return keys.new_empty((keys.numel() * 5 // 8 + 2, BUCKET_WORDS), dtype=torch.int64)


def _fake_contains(
    slots: Tensor, keys: Tensor, offsets: Any = None, stored: Any = None, stored_offsets: Any = None
) -> Tensor:
    # One meta argument sends a call here.
    check_same_device("hash table", "keys", keys, "the table", slots)
    return slots.new_empty(batch_shape(keys, offsets, stored is not None), dtype=torch.bool)


def _fake_lookup(
    slots: Tensor, keys: Tensor, default: Tensor, rows: Tensor | None = None, *hashed: Any
) -> Tensor:
    shape = _fake_contains(slots, keys, *hashed).shape
    return slots.new_empty((*shape, *default.shape), dtype=default.dtype)


def _fake_identify(slots: Tensor, keys: Tensor, offsets: Tensor | None, *stored: Any) -> Tensor:
    return _fake_contains(slots, keys, offsets, keys).long()


def _vmap_over_keys(name: str, offsets_at: int | None) -> Callable[..., tuple[Tensor, int]]:
    """The op takes `slots`, `keys` and the rest, which may go on to `offsets` and `stored`."""

    def rule(
        info: Any, dims: Sequence[int | None], slots: Tensor, keys: Tensor, *rest: Any
    ) -> tuple[Tensor, int]:
        hashed = (None, keys) if offsets_at is None else rest[offsets_at:]
        offsets, stored = (*hashed, None, None)[:2]
        if dims[1] is None or any(x is not None for x in (dims[0], *dims[2:], offsets)):
            raise ValueError(f"{name}: vmap can map over integer keys, but not over the table.")
        if stored is not None and keys.dim() < 2:
            raise ValueError(f"{name}: vmap can map over whole keys, but not over their integers.")
        return getattr(ops, name)(slots, keys.movedim(dims[1], 0), *rest), 0

    return rule


def _dispatch_lookup(
    slots: Tensor, keys: Any, default: Any, rows: Any = None, offsets: Any = None, *stored: Any
) -> Any:
    """The body also takes an int for an int64 default, and strings as `pack` gives them."""
    refuse_tracing_for_onnx("lookup")
    if isinstance(default, int):
        default = slots.new_full((), default)
    if isinstance(keys, bytearray):
        keys, offsets = Text.of_buffers(keys, offsets, slots.device)
    return ops.hash_table_lookup(slots, keys, default, rows, offsets, *stored)


_HASHED = "Tensor? offsets=None, Tensor? stored=None, Tensor? stored_offsets=None"
define_kernel(
    "hash_table_build(Tensor keys, Tensor? values=None, int? seed=None) -> Tensor",
    kernels.hash_table_build,
    _fake_build,
    None,
)
define_kernel(
    "hash_table_lookup(Tensor slots, Tensor keys, Tensor default, Tensor? rows=None, "
    f"{_HASHED}) -> Tensor",
    kernels.hash_table_lookup,
    _fake_lookup,
    _vmap_over_keys("hash_table_lookup", 2),
)
define_kernel(
    f"hash_table_contains(Tensor slots, Tensor keys, {_HASHED}) -> Tensor",
    kernels.hash_table_contains,
    _fake_contains,
    _vmap_over_keys("hash_table_contains", 0),
)
define_kernel(
    "hash_table_identify(Tensor slots, Tensor data, Tensor offsets, Tensor? stored_data=None, "
    "Tensor? stored_offsets=None) -> Tensor",
    kernels.hash_table_identify,
    _fake_identify,
    None,
)
define_kernel(
    "hash_table_identify_tuples(Tensor slots, Tensor keys, Tensor? stored=None) -> Tensor",
    kernels.hash_table_identify_tuples,
    lambda slots, keys, stored=None: _fake_identify(slots, keys, None),
    _vmap_over_keys("hash_table_identify_tuples", None),
)
look_up = route(kernels.hash_table_lookup, _dispatch_lookup)
contains = route(kernels.hash_table_contains, ops.hash_table_contains)
