"""The ops of mutable tables. A handle is a tensor that holds the number of a `Store`.

Every op declares that it mutates the handle, lookups too: compilers would otherwise move a lookup
past an insert. Keys and values come as a tensor, or as strings' data and offsets.
"""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.checks import check_dense, check_same_device
from torchmx._ops.library import define_kernel
from torchmx._ops.text import unknown_strings
from torchmx.tables import _columns as columns
from torchmx.tables._columns import Column
from torchmx.tables._convert import as_queries, check_storable, never_stored
from torchmx.tables._store import Store

_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()


def new_handle(store: Store) -> Tensor:
    """On the CPU, so that reading it never waits. No other process knows the number."""
    number = secrets.randbits(62)
    _stores[number] = store
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


@contextlib.contextmanager
def _opened(call: str, handle: Tensor) -> Iterator[Store]:
    well_formed = handle.dtype is torch.int64 and handle.dim() == 0
    store = _stores.get(int(handle)) if well_formed else None
    if store is None:
        raise ValueError(f"{call}: handle is not that of a live table in this process.")
    with store.lock:
        if store.entries.slots.is_cuda:
            # Another stream's insert may free these while this one's kernels still read them.
            for tensor in store.entries.tensors():
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        yield store


def _keys(call: str, store: Store, keys: Tensor, offsets: Tensor | None) -> Column:
    slots = store.entries.slots
    check_dense(call, "keys", keys)
    check_same_device(call, "keys", keys, "the table", slots)
    column = columns.from_parts(call, keys, offsets)
    return as_queries(call, column, store.entries.schema.key_dtype, slots.device)


def _flat_shape(keys: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    return tuple(keys.shape) if offsets is None else (offsets.shape[0] - 1,)


def _insert(
    handle: Tensor,
    keys: Tensor,
    offsets: Tensor | None,
    values: Tensor,
    value_offsets: Tensor | None,
) -> None:
    call = "hash_table_insert"
    with _opened(call, handle) as store:
        schema = store.entries.schema
        check_dense(call, "values", values)
        check_same_device(call, "values", values, "keys", keys)
        new_keys = _keys(call, store, keys, offsets)
        new_values = columns.from_parts(call, values.detach(), value_offsets)
        if columns.schema_of(call, new_keys, new_values)[1:] != schema[1:]:
            raise TypeError(
                f"{call}: the table maps {schema}, but these map "
                f"{columns.schema_of(call, new_keys, new_values)}."
            )
        check_storable(call, new_keys, schema.key_dtype)
        rank = len(new_keys.shape)
        store.insert(columns.flatten(new_keys, rank), columns.flatten(new_values, rank))


def _remove(handle: Tensor, keys: Tensor, offsets: Tensor | None) -> None:
    with _opened("hash_table_remove", handle) as store:
        queries = _keys("hash_table_remove", store, keys, offsets)
        negative = never_stored(queries, store.entries.schema.key_dtype)
        store.remove(queries if negative is None else keys[~negative])


def _look_up(
    call: str, handle: Tensor, keys: Tensor, offsets: Tensor | None, default: Tensor, strings: bool
) -> Any:
    with _opened(call, handle) as store:
        schema = store.entries.schema
        wanted = (str, ()) if strings else (default.dtype, tuple(default.shape))
        if schema[1:] != wanted:
            raise TypeError(f"{call}: the table maps {schema}, which this default does not suit.")
        return store.entries.look_up(_keys(call, store, keys, offsets), default)


def _find(handle: Tensor, keys: Tensor, offsets: Tensor | None, default: Tensor) -> Any:
    return _look_up("hash_table_find", handle, keys, offsets, default, False)


def _find_strings(handle: Tensor, keys: Tensor, offsets: Tensor | None, default: Tensor) -> Any:
    return columns.parts_of(
        _look_up("hash_table_find_strings", handle, keys, offsets, default, True)
    )


def _has(handle: Tensor, keys: Tensor, offsets: Tensor | None) -> Tensor:
    with _opened("hash_table_has", handle) as store:
        return store.entries.contains(_keys("hash_table_has", store, keys, offsets))


def _size(handle: Tensor, beside: Tensor) -> Tensor:
    with _opened("hash_table_size", handle) as store:
        return store.entries.size().to(beside.device)


def _reserve(handle: Tensor, n: int) -> None:
    if not 0 <= n <= 2**40:
        raise ValueError(f"hash_table_reserve: n must be from 0 to 2^40, but is {n}.")
    with _opened("hash_table_reserve", handle) as store:
        store.reserve(n)


def _clear(handle: Tensor) -> None:
    with _opened("hash_table_clear", handle) as store:
        store.clear()


def _admit(handle: Tensor, keys: Tensor, limit: int) -> None:
    call = "hash_table_admit"
    with _opened(call, handle) as store:
        if store.entries.schema != (torch.int64, torch.int64, ()):
            raise TypeError(f"{call}: the table must map int64 to int64: {store.entries.schema}.")
        _keys(call, store, keys, None)
        store.admit(keys.flatten().long(), limit)


def _refuse_vmap(*arguments: Any) -> None:
    raise ValueError("vmap cannot take a MutableHashTable. Use its freeze().")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None) -> None:
    schema = "hash_table_" + schema.replace("(", "(Tensor(a!) handle", 1)
    # These run Python and wait for the device, which a CUDA graph could not replay.
    tags = (torch.Tag.cudagraph_unsafe,)
    define_kernel(schema, run, fake or (lambda *arguments: None), _refuse_vmap, tags)


KEYS = ", Tensor keys, Tensor? offsets"
_define(f"insert({KEYS}, Tensor values, Tensor? value_offsets) -> ()", _insert)
_define(f"remove({KEYS}) -> ()", _remove)
_define("reserve(, SymInt n) -> ()", _reserve)
_define("clear() -> ()", _clear)
_define("admit(, Tensor keys, SymInt limit) -> ()", _admit)
_define(
    "size(, Tensor beside) -> Tensor",
    _size,
    lambda handle, beside: beside.new_empty((), dtype=torch.int64),
)
_define(
    f"has({KEYS}) -> Tensor",
    _has,
    lambda handle, keys, offsets: keys.new_empty(_flat_shape(keys, offsets), dtype=torch.bool),
)
_define(
    f"find({KEYS}, Tensor default) -> Tensor",
    _find,
    lambda handle, keys, offsets, default: default.new_empty(
        (*_flat_shape(keys, offsets), *default.shape)
    ),
)
_define(
    f"find_strings({KEYS}, Tensor default) -> (Tensor, Tensor)",
    _find_strings,
    lambda handle, keys, offsets, default: unknown_strings(
        keys.numel() if offsets is None else offsets.shape[0] - 1, keys
    ),
)
