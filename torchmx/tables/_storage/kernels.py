"""What the ops of mutable tables do to a `Store`. torchmx/_ops/tables/mutable.py defines them.

Anyone can call an op, so each kernel checks its arguments against the table. `kind` is an op's
last two arguments, `offsets` and `tuples`.
"""

from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_dense, check_same_device
from torchmx._ops.tables.mutable import kernel_of
from torchmx._ops.tables.sums import check_addable
from torchmx.tables._keys import columns
from torchmx.tables._storage.store import Store


def _keys(
    call: str, store: Store, keys: Tensor, offsets: Any = None, tuples: bool | None = False
) -> Any:
    """`tuples` is None for an op that has no result, and so need not be told."""
    check_dense(call, "keys", keys)
    check_same_device(call, "keys", keys, "the table", store.entries.slots)
    dtype = store.entries.schema.key_dtype
    if offsets is None and keys.dtype is dtype and not tuples:
        return keys
    kind = columns.kind_for(dtype)
    if tuples not in (None, kind.has_tuples):
        raise ValueError(f"{call}: tuples is {tuples}, but the table maps {store.entries.schema}.")
    return kind.checked_queries(call, columns.from_parts(call, keys, offsets), dtype)


def _check_default(call: str, store: Store, default: Tensor, strings: bool = False) -> None:
    schema = store.entries.schema
    if schema[1:] != ((str, ()) if strings else (default.dtype, default.shape)):
        raise TypeError(
            f"{call}: the table maps {schema}, but default is "
            + ("a string." if strings else f"{default.dtype} of shape {tuple(default.shape)}.")
        )


@kernel_of("mutable_table_contains")
def _contains(call: str, store: Store, keys: Tensor, *kind: Any) -> Tensor:
    return store.contains(_keys(call, store, keys, *kind))


@kernel_of("mutable_table_lookup")
def _lookup(call: str, store: Store, keys: Tensor, default: Tensor, *kind: Any) -> Any:
    _check_default(call, store, default)
    return store.look_up(_keys(call, store, keys, *kind), default)


@kernel_of("_mutable_table_lookup_and_contains")
def _both(call: str, store: Store, keys: Tensor, default: Tensor, *kind: Any) -> Any:
    _check_default(call, store, default)
    return store.look_up_and_contains(_keys(call, store, keys, *kind), default)


@kernel_of("mutable_table_lookup_strings")
def _strings(call: str, store: Store, keys: Tensor, default: Tensor, *kind: Any) -> Any:
    _check_default(call, store, default, strings=True)
    return columns.parts_of(store.look_up(_keys(call, store, keys, *kind), default))


@kernel_of("mutable_table_size")
def _size(call: str, store: Store) -> Tensor:
    return torch.full((), store.size(), dtype=torch.int64, device="cpu")


def _entries(
    call: str,
    store: Store,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor | None = None,
    value_offsets: Tensor | None = None,
) -> tuple[Any, Any]:
    """Flat keys and values that the table can hold."""
    schema = store.entries.schema
    check_dense(call, "values", values)
    check_same_device(call, "values", values, "keys", keys)
    new_keys = _keys(call, store, keys, offsets, None)
    new_values = columns.from_parts(call, values.detach(), value_offsets)
    given = columns.schema_of(call, new_keys, new_values)
    if given[1:] != schema[1:]:
        raise TypeError(f"{call}: the table maps {schema}, but these map {given}.")
    schema.key_kind.check_storable(call, new_keys, schema.key_dtype)
    rank = len(new_keys.shape)
    return columns.flatten(new_keys, rank), columns.flatten(new_values, rank)


@kernel_of("mutable_table_insert")
def _insert(call: str, store: Store, *keys_and_values: Any) -> None:
    store.check_process("insert")
    store.insert(*_entries(call, store, *keys_and_values))


@kernel_of("mutable_table_add")
def _add(
    call: str, store: Store, keys: Tensor, values: Tensor, default: Tensor, offsets: Any = None
) -> None:
    check_addable(call, store.entries.schema.value_dtype)
    _check_default(call, store, default)
    store.check_process("add")
    store.add(*_entries(call, store, keys, values, offsets), default)


@kernel_of("mutable_table_remove")
def _remove(call: str, store: Store, keys: Tensor, offsets: Tensor | None = None) -> None:
    schema, queries = store.entries.schema, _keys(call, store, keys, offsets, None)
    negative = schema.key_kind.never_stored(queries, schema.key_dtype)
    if negative is not None:
        queries = columns.take(columns.flat(queries), (~negative).flatten().nonzero().flatten())
    store.check_process("remove")
    store.remove(queries)


@kernel_of("mutable_table_reserve")
def _reserve(call: str, store: Store, n: int) -> None:
    if not 0 <= n <= 2**40:
        raise ValueError(f"{call}: n must be from 0 to 2^40, but is {n}.")
    store.reserve(n)


@kernel_of("mutable_table_clear")
def _clear(call: str, store: Store) -> None:
    store.check_process("clear")
    store.clear()


@kernel_of("_embedding_rows")
def _rows(
    call: str,
    store: Store,
    keys: Tensor,
    offsets: Tensor | None,
    tuples: bool,
    min_count: int,
    training: bool,
    present: Tensor | None,
    learns: bool = True,
) -> Tensor:
    ids = _keys(call, store, keys, offsets, tuples)
    if not 1 <= min_count <= 2**20:
        raise ValueError(f"{call}: min_count must be from 1 to 2^20, but is {min_count}.")
    if present is not None:
        check_dense(call, "present", present)
        if (present.dtype, present.shape, present.device) != (torch.bool, ids.shape, ids.device):
            raise ValueError(f"{call}: present must have a bool for each key, on their device.")
    return store.rows(ids, min_count, training, present, learns)
