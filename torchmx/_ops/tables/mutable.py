"""The ops of mutable tables, whose first argument is a table's handle.

Every op declares that it mutates the handle, lookups too: compilers would otherwise move a lookup
past an insert. Keys and values come as a tensor, or as strings' data and offsets. `tuples` tells
a fake kernel that each key is a row of integers.

The kernels work on a table's storage, so torchmx/tables/_storage/kernels.py supplies them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._core.compat import Function
from torchmx._ops.registration import define_kernel
from torchmx._ops.tables.handles import store_of
from torchmx._ops.tables.strings import unknown_strings

# By the op's name: a function of a name for messages, a store, and the op's other arguments.
KERNELS: dict[str, Callable[..., Any]] = {}
# These ops run Python and wait for the device, which a CUDA graph could not replay.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def kernel_of(op: str) -> Callable[[Function], Function]:
    """A decorator for the function that an op runs."""

    def register(kernel: Function) -> Function:
        KERNELS[op] = kernel
        return kernel

    return register


def _define(name: str, arguments: str = "", results: str = "()", fake: Any = None) -> None:
    """`arguments`, and those of `fake`, follow the handle."""

    def run(handle: Tensor, *rest: Any) -> Any:
        store = store_of(name, handle)
        return store.run(KERNELS[name], name, store, *rest)

    schema = ", ".join(filter(None, ["Tensor(a!) handle", arguments]))
    define_kernel(
        f"{name}({schema}) -> {results}",
        run,
        lambda handle, *rest: fake and fake(*rest),
        _refuse_vmap,
        _TAGS,
    )


def _refuse_vmap(*arguments: Any) -> None:
    raise ValueError("vmap cannot take a MutableHashTable. Use its freeze().")


def _shape(keys: Tensor, offsets: Tensor | None, tuples: bool) -> tuple[int, ...]:
    if offsets is not None:
        return (offsets.shape[0] - 1,)
    return tuple(keys.shape[:-1] if tuples else keys.shape)


def _fake_presence(keys: Tensor, offsets: Tensor | None, tuples: bool = False) -> Tensor:
    return keys.new_empty(_shape(keys, offsets, tuples), dtype=torch.bool)


def _fake_values(
    keys: Tensor, offsets: Tensor | None, default: Tensor, tuples: bool = False
) -> Tensor:
    return default.new_empty((*_shape(keys, offsets, tuples), *default.shape))


def _fake_both(
    keys: Tensor, offsets: Tensor | None, default: Tensor, tuples: bool = False
) -> tuple[Tensor, Tensor]:
    return _fake_values(keys, offsets, default, tuples), _fake_presence(keys, offsets, tuples)


def _fake_strings(
    keys: Tensor, offsets: Tensor | None, default: Tensor, tuples: bool = False
) -> tuple[Tensor, Tensor]:
    return unknown_strings(math.prod(_shape(keys, offsets, tuples)), keys)


def _fake_rows(keys: Tensor, offsets: Tensor | None, tuples: bool, *settings: Any) -> Tensor:
    return keys.new_empty(_shape(keys, offsets, tuples), dtype=torch.int64)


def _fake_size(beside: Tensor) -> Tensor:
    return beside.new_empty((), dtype=torch.int64)


_KEYS = "Tensor keys, Tensor? offsets"
_FINDING = f"{_KEYS}, Tensor default, bool tuples=False"
_define("hash_table_has", f"{_KEYS}, bool tuples=False", "Tensor", _fake_presence)
_define("hash_table_find", _FINDING, "Tensor", _fake_values)
_define("hash_table_find_and_has", _FINDING, "(Tensor, Tensor)", _fake_both)
_define("hash_table_find_strings", _FINDING, "(Tensor, Tensor)", _fake_strings)
_define("hash_table_size", "Tensor beside", "Tensor", _fake_size)
_define("hash_table_insert", f"{_KEYS}, Tensor values, Tensor? value_offsets")
_define("hash_table_add", f"{_KEYS}, Tensor values, Tensor default")
_define("hash_table_remove", _KEYS)
_define("hash_table_reserve", "SymInt n")
_define("hash_table_clear")
_define("hash_table_admit", "Tensor keys, SymInt limit, Tensor? present=None")
_define(
    "hash_table_rows",
    f"{_KEYS}, bool tuples, SymInt own_rows, SymInt buckets, SymInt min_count, bool training, "
    "Tensor? present, bool learns=True",
    "Tensor",
    _fake_rows,
)

# It does nothing, but a compiler keeps it in order among the ops of both its arguments.
define_kernel(
    "hash_table_order(Tensor(a!) handle, Tensor(b!) turn) -> ()",
    lambda handle, turn: None,
    lambda handle, turn: None,
    None,
    _TAGS,
)
