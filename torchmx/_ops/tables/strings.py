"""The ops on packed strings, which come as `data` and `offsets` in Arrow's layout.

An op for keys of any kind takes `keys, offsets, tuples`. With `tuples`, each row of integers along
the last dimension is one key.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import check_dense, check_integers, check_same_device
from torchmx._native.constants import IMPOSTOR, SIZE
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import check_probe
from torchmx._ops.tables.string_batches import allow_small_batches

Indexed = tuple[Tensor, Tensor] | None


def check_bytes(call: str, name: str, data: Tensor, beside: Tensor) -> None:
    check_dense(call, name, data)
    check_same_device(call, name, data, "the rest", beside)
    if data.dtype is not torch.uint8 or data.dim() != 1:
        raise TypeError(
            f"{call}: {name} must be a vector of uint8, not {data.dtype} of shape "
            f"{tuple(data.shape)}."
        )


def check_text(call: str, data: Tensor, offsets: Tensor) -> None:
    check_dense(call, "offsets", offsets)
    check_bytes(call, "the strings' data", data, offsets)
    if offsets.dtype not in (torch.int32, torch.int64) or offsets.dim() != 1 or not offsets.numel():
        raise TypeError(
            f"{call}: offsets must be a vector of int32 or int64 with an entry more than there are "
            f"strings, not {offsets.dtype} of shape {tuple(offsets.shape)}."
        )
    allow_small_batches(offsets)


def checked_batch(call: str, keys: Tensor, offsets: Tensor | None, tuples: bool) -> tuple[int, ...]:
    """The shape of a batch of keys of any kind. Strings are flat."""
    if offsets is not None and not tuples:
        check_text(call, keys, offsets)
        return (offsets.shape[0] - 1,)
    check_integers(call, "keys", keys)
    if tuples and (offsets is not None or not keys.dim() or keys.shape[-1] == 0):
        raise ValueError(
            f"{call}: keys of several integers have no offsets, and lie along a last dimension "
            f"that is not empty, but the shape is {tuple(keys.shape)}."
        )
    return tuple(keys.shape[:-1] if tuples else keys.shape)


def _damaged(call: str, index: int, data: Tensor, offsets: Tensor) -> ValueError:
    begin, end = offsets[index : index + 2].tolist()
    if 0 <= begin <= end <= len(data):
        return ValueError(f"{call}: the probe for string {index} shows that the table is damaged.")
    return ValueError(
        f"{call}: the offsets are damaged: string {index} runs from {begin} to {end}, "
        f"in {len(data)} bytes."
    )


def check_offsets(call: str, data: Tensor, offsets: Tensor) -> None:
    """It waits for the device."""
    bad = (offsets[:-1] < 0) | (offsets[:-1] > offsets[1:]) | (offsets[1:] > len(data))
    if bad.any():
        raise _damaged(call, int(bad.byte().argmax()), data, offsets)


def _allocate_identities(
    slots: Tensor,
    data: Tensor,
    offsets: Tensor,
    stored_data: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor:
    call = "hash_table_identify"
    check_text(call, data, offsets)
    check_probe(call, slots, offsets)
    if stored_data is not None and stored_offsets is not None:
        check_text(call, stored_data, stored_offsets)
        check_same_device(call, "stored_data", stored_data, "the table", slots)
    elif stored_data is not None or stored_offsets is not None:
        raise ValueError(f"{call}: pass both stored_data and stored_offsets, or neither.")
    return slots.new_empty(offsets.shape[0] - 1)


def _identify(
    slots: Tensor,
    data: Tensor,
    offsets: Tensor,
    stored_data: Tensor | None = None,
    stored_offsets: Tensor | None = None,
) -> Tensor:
    """The integer key under which the table has each string, or would have it."""
    out = _allocate_identities(slots, data, offsets, stored_data, stored_offsets)
    if not len(out):
        return out
    damaged = kernels.identify(slots, data, offsets, stored_data, stored_offsets, out)
    if damaged is not None:
        raise _damaged("hash_table_identify", damaged, data, offsets)
    return out


def indexed(identities: Callable[..., Tensor], beside: Tensor, seed: int) -> Indexed:
    """The identities of some flat keys, and new slots that map each to its first position.

    `identities(slots, confirms)` finds them. It is None if the seed gives two keys one identity.
    """
    build = torch.ops.torchmx.hash_table_build
    ids = identities(build(beside.new_empty(0, dtype=torch.int64), None, seed), False)
    slots = build(ids, None, seed)
    repeats = not slots.is_meta and int(slots[0, SIZE]) < len(ids)
    return None if repeats and (identities(slots, True) == IMPOSTOR).any() else (ids, slots)


def index_strings(data: Tensor, offsets: Tensor, seed: int) -> Indexed:
    def identities(slots: Tensor, confirms: bool) -> Tensor:
        return identify(slots, data, offsets, *((data, offsets) if confirms else (None, None)))

    if not data.is_meta:  # On a GPU, damaged strings would share an identity under every seed.
        check_offsets("hash_table_identify", data, offsets)
    return indexed(identities, data, seed)


def _allocate_buckets(
    keys: Tensor, offsets: Tensor | None, needed: Tensor, buckets: int, tuples: bool = False
) -> Tensor:
    call = "fingerprint_buckets"
    count = math.prod(checked_batch(call, keys, offsets, tuples))
    check_dense(call, "needed", needed)
    check_same_device(call, "needed", needed, "keys", keys)
    if needed.dtype is not torch.bool or needed.numel() != count or buckets < 1:
        raise ValueError(
            f"{call}: needed must have a bool for each of the {count} keys, and buckets be "
            f"positive, but it has {needed.numel()} of {needed.dtype}, and buckets is {buckets}."
        )
    return needed.new_empty(needed.shape, dtype=torch.int64)


def _assign_buckets(
    keys: Tensor, offsets: Tensor | None, needed: Tensor, buckets: int, tuples: bool = False
) -> Tensor:
    """Fingerprint64 modulo `buckets`: of a string, an integer's decimal text or a tuple's bytes."""
    out = _allocate_buckets(keys, offsets, needed, buckets, tuples)
    if out.numel():
        damaged = kernels.assign_buckets(keys, offsets, tuples, needed, buckets, out)
        if damaged is not None and offsets is not None:
            raise _damaged("fingerprint_buckets", damaged, keys, offsets)
    return out


def buckets_of(
    keys: Tensor, offsets: Tensor | None, tuples: bool, needed: Tensor, buckets: int
) -> Tensor:
    """TensorFlow's bucket for each needed key, and 0 for the others."""
    if buckets == 1:
        return torch.zeros_like(needed, dtype=torch.int64)
    found: Tensor = torch.ops.torchmx.fingerprint_buckets(keys, offsets, needed, buckets, tuples)
    return found


def _vmap_buckets(
    info: Any,
    dims: Sequence[int | None],
    keys: Tensor,
    offsets: Tensor | None,
    needed: Tensor,
    buckets: int,
    tuples: bool = False,
) -> tuple[Tensor, int]:
    if offsets is not None:
        raise ValueError("fingerprint_buckets: vmap cannot map over strings.")
    keys = batch_first(keys, dims[0], info.batch_size)
    needed = batch_first(needed, dims[2], info.batch_size)
    return torch.ops.torchmx.fingerprint_buckets(keys, None, needed, buckets, tuples), 0


def _check_take(data: Tensor, offsets: Tensor, rows: Tensor, default: Tensor) -> None:
    call = "take_strings"
    check_text(call, data, offsets)
    check_bytes(call, "default", default, data)
    check_integers(call, "rows", rows)
    check_same_device(call, "rows", rows, "data", data)


def unknown_strings(count: int, beside: Tensor) -> tuple[Tensor, Tensor]:
    """For fake kernels: `count` strings whose lengths depend on data."""
    size = torch.library.get_ctx().new_dynamic_size()
    return beside.new_empty(size, dtype=torch.uint8), beside.new_empty(count + 1, dtype=torch.int64)


def _fake_take(
    data: Tensor, offsets: Tensor, rows: Tensor, default: Tensor
) -> tuple[Tensor, Tensor]:
    _check_take(data, offsets, rows, default)
    return unknown_strings(rows.numel(), data)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def take(data: Tensor, offsets: Tensor, rows: Tensor, default: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the strings that `rows` numbers, or `default` for -1. It waits for the device."""
    call = "take_strings"
    _check_take(data, offsets, rows, default)
    rows, last = rows.flatten().long(), len(offsets) - 1
    present, places = rows >= 0, rows.clamp(0, last)
    starts, ends = (offsets[at].long() for at in (places, (places + 1).clamp(max=last)))
    bad = present & ((rows >= last) | (starts < 0) | (starts > ends) | (ends > len(data)))
    if bad.any():
        row = int(rows[bad][0])
        if row >= last:
            raise ValueError(f"{call}: rows is damaged: it asks for string {row} of {last}.")
        raise _damaged(call, row, data, offsets)
    lengths = torch.where(present, ends - starts, len(default))
    new_offsets = offsets_of(lengths)
    out = data.new_empty(int(new_offsets[-1]))
    if len(out):
        kernels.copy_strings(data, default, starts.where(present, -1), new_offsets, out)
    return out, new_offsets


define_kernel(
    "hash_table_identify(Tensor slots, Tensor data, Tensor offsets, Tensor? stored_data=None, "
    "Tensor? stored_offsets=None) -> Tensor",
    _identify,
    _allocate_identities,
    None,
)
define_kernel(
    "fingerprint_buckets(Tensor keys, Tensor? offsets, Tensor needed, int buckets, "
    "bool tuples=False) -> Tensor",
    _assign_buckets,
    _allocate_buckets,
    _vmap_buckets,
)
define_kernel(
    "take_strings(Tensor data, Tensor offsets, Tensor rows, Tensor default) -> (Tensor, Tensor)",
    take,
    _fake_take,
    None,
)
identify = route(_identify, torch.ops.torchmx.hash_table_identify)
