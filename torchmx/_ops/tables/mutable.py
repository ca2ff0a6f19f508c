"""The ops of mutable tables, whose first argument is a table's handle.

Every op declares that it mutates the handle, lookups too: compilers would otherwise move a lookup
past an insert. strings.py says how they take keys of any kind. Export refuses them,
since a handle means nothing in another process.

Their bodies work on a table's storage, so torchmx/tables/_storage/kernels.py supplies them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.registration import define_kernel
from torchmx._ops.tables.handles import store_of
from torchmx._ops.tables.slots import batch_shape
from torchmx._ops.tables.strings import fake_strings
from torchmx._torch.compat import Function, is_exporting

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

    def run_fake(handle: Tensor, *rest: Any) -> Any:
        if is_exporting():
            raise ValueError(
                f"{name}: an exported program cannot hold a mutable table, only its handle. Use "
                "the table's freeze(), or the hash_table_ ops."
            )
        return fake and fake(*rest)

    schema = ", ".join(filter(None, ["Tensor(a!) handle", arguments]))
    define_kernel(f"{name}({schema}) -> {results}", run, run_fake, _refuse_vmap, _TAGS)


def _refuse_vmap(*arguments: Any) -> None:
    raise ValueError("vmap cannot take a MutableHashTable. Use its freeze().")


def _fake_presence(keys: Tensor, offsets: Tensor | None = None, tuples: bool = False) -> Tensor:
    return keys.new_empty(batch_shape(keys, offsets, tuples), dtype=torch.bool)


def _fake_values(keys: Tensor, default: Tensor, *kind: Any) -> Tensor:
    return default.new_empty((*_fake_presence(keys, *kind).shape, *default.shape))


def _fake_both(keys: Tensor, default: Tensor, *kind: Any) -> tuple[Tensor, Tensor]:
    return _fake_values(keys, default, *kind), _fake_presence(keys, *kind)


def _fake_strings(keys: Tensor, default: Tensor, *kind: Any) -> tuple[Tensor, Tensor]:
    return fake_strings(math.prod(_fake_presence(keys, *kind).shape), keys)


def _fake_rows(keys: Tensor, offsets: Tensor | None, tuples: bool, *settings: Any) -> Tensor:
    return keys.new_empty(batch_shape(keys, offsets, tuples), dtype=torch.int64)


_OFFSETS = "Tensor? offsets=None"
_KIND = f"{_OFFSETS}, bool tuples=False"
_LOOKUP = f"Tensor keys, Tensor default, {_KIND}"
_define("mutable_table_lookup", _LOOKUP, "Tensor", _fake_values)
_define("mutable_table_lookup_strings", _LOOKUP, "(Tensor, Tensor)", _fake_strings)
_define("mutable_table_contains", f"Tensor keys, {_KIND}", "Tensor", _fake_presence)
_define("_mutable_table_lookup_and_contains", _LOOKUP, "(Tensor, Tensor)", _fake_both)
_define(
    "mutable_table_size", "", "Tensor", lambda: torch.empty((), dtype=torch.int64, device="cpu")
)
_define(
    "mutable_table_insert", f"Tensor keys, Tensor values, {_OFFSETS}, Tensor? value_offsets=None"
)
_define("mutable_table_add", f"Tensor keys, Tensor values, Tensor default, {_OFFSETS}")
_define("mutable_table_remove", f"Tensor keys, {_OFFSETS}")
_define("mutable_table_reserve", "SymInt n")
_define("mutable_table_clear")
_define(
    "_embedding_rows",
    "Tensor keys, Tensor? offsets, bool tuples, SymInt min_count, "
    "bool training, Tensor? present, bool learns=True",
    "Tensor",
    _fake_rows,
)

# It does nothing, but a compiler keeps it in order among the ops of both its arguments.
define_kernel(
    "_keep_order(Tensor(a!) handle, Tensor(b!) turn) -> ()",
    lambda handle, turn: None,
    lambda handle, turn: None,
    None,
    _TAGS,
)
