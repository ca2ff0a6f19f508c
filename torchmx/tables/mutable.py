"""The table that changes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.checks import check_same_device
from torchmx._arguments.convert import as_int
from torchmx._data import first_item
from torchmx._ops.routing import route
from torchmx._ops.tables.handles import new_handle
from torchmx._ops.tables.mutable import KERNELS
from torchmx._ops.tables.slots import ops
from torchmx._ops.tables.sums import check_addable
from torchmx._torch.compat import is_exporting, require_in_trace
from torchmx._torch.exporters import refuse_symbolic_tracing, refuse_tracing_for_onnx
from torchmx._torch.modes import outside_graphs
from torchmx.strings import strings_of
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Schema, as_column_dtype, kind_for, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.queries import keys_to_store, read_queries
from torchmx.tables._keys.tuples import as_key_shape, key_type
from torchmx.tables._saving.stored_table import StoredTable
from torchmx.tables._storage.entries import Entries
from torchmx.tables._storage.store import Store, no_entries
from torchmx.tables.hash_table import HashTable
from torchmx.tables.initializers import TensorInitializer


class MutableHashTable(StoredTable):
    """A map that grows by itself, also inside a compiled function. Threads may share it.

    Args:
        key_dtype: ``torch.int32``, ``torch.int64``, ``torch.uint64`` or ``str``.
        value_dtype: Any ``torch.dtype``, or ``str``.
        default_value: The value of absent keys. Its shape is that of every value.
        device: The default is torch's.
        key_shape: With ``(d,)``, each row of ``d`` integers along the last dimension is one key.

    Example:
        >>> counts = MutableHashTable(torch.int64, torch.float32, default_value=0)
        >>> counts.insert([7, 8, 7], [1, 2, 3])
        >>> counts.remove([8])
        >>> counts([7, 8])
        tensor([3., 0.])
    """

    _TRANSIENT: tuple[str, ...] = (*StoredTable._TRANSIENT, "_store", "_handle")
    _NAME = "MutableHashTable"
    _STORE: type[Store] = Store
    _store: Store

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any,
        default_value: Any,
        *,
        device: torch.device | str | None = None,
        key_shape: Sequence[int] = (),
    ) -> None:
        name = self._NAME
        first_item(name, "default_value", default_value)
        shape = default_value.shape if torch.is_tensor(default_value) else np.shape(default_value)
        key_dtype = as_column_dtype(name, "key_dtype", key_dtype)
        schema = Schema(
            key_type(name, key_dtype, as_key_shape(name, key_shape)),
            as_column_dtype(name, "value_dtype", value_dtype),
            tuple(shape),
        )
        place = torch.empty(0, device=device).device
        super().__init__(schema, default_value, torch.device("cpu"), name)
        self._put(None, self._device, private=True)
        self.to(place)

    @property
    def handle(self) -> Tensor:
        """What the `mutable_table_` ops of ``torch.ops.torchmx`` take, while this table lives."""
        return self._handle

    def insert(self, keys: Any, values: Any) -> None:
        """Store a value for each key, or one value for all. The last of equal keys wins.

        If it fails, for lack of memory too, the table stays as it was.
        """
        self._run("mutable_table_insert", "insert", *self._as_entries("insert", keys, values))

    def add(self, keys: Any, values: Any) -> None:
        """Add a value to that of each key, or one value to all. A new key starts from the default.

        Equal keys all count, in their order, so floats round alike on every device. Integers wrap
        around as in torch. If it fails, the table stays as it was.

        Example:
            >>> seen = MutableHashTable(torch.int64, torch.int64, default_value=0, key_shape=(2,))
            >>> seen.add([[7, 1], [7, 2], [7, 1]], 1)
            >>> seen([[7, 1], [1, 7]])
            tensor([2, 0])
        """
        check_addable(f"{self.name}.add", self.value_dtype)
        keys, values, offsets, _ = self._as_entries("add", keys, values)
        self._run("mutable_table_add", "add", keys, values, self._default, offsets)

    def _as_entries(self, method: str, keys: Any, values: Any) -> tuple[Any, ...]:
        """Convert keys and values to the four arguments of `mutable_table_insert`."""
        call, device = f"{self.name}.{method}", self._default.device
        key_kind, value_kind = kind_for(self._key_type), kind_for(self.value_dtype)
        keys = keys_to_store(call, keys, self._key_type, device)
        is_tensor = isinstance(values, Tensor)
        values = value_kind.as_values(call, values, self.value_dtype, device)
        one = value_kind.value_shape(self._default)
        wanted = keys.shape + one
        if len(values.shape) < len(wanted) and values.shape in ((), one):
            values = value_kind.repeated(values, wanted)
        elif not is_tensor and isinstance(values, Tensor) and 0 in values.shape and 0 in keys.shape:
            values = values.view(wanted)  # An empty list has no value shape of its own.
        if values.shape != wanted:
            raise ValueError(
                f"{call}: values must have shape {tuple(wanted)}, or be one value for all keys, "
                f"but have shape {tuple(values.shape)}."
            )
        if not (key_kind.has_fixed_size and value_kind.has_fixed_size):  # Ops take text flat.
            keys, values = (columns.flatten(column, len(keys.shape)) for column in (keys, values))
        keys, offsets = key_kind.parts_of(keys)
        values, value_offsets = value_kind.parts_of(values)
        return keys, values, offsets, value_offsets

    def remove(self, keys: Any) -> None:
        """Remove keys. Absent ones and nulls are ignored."""
        keys = read_queries(f"{self.name}.remove", keys, self._key_type, self._device).present()
        self._run("mutable_table_remove", "remove", *columns.parts_of(keys))

    def reserve(self, n: int) -> None:
        """Make room for ``n`` entries in all, and keep it."""
        self._run("mutable_table_reserve", "reserve", as_int(f"{self.name}.reserve", "n", n))

    def clear(self) -> None:
        """Remove every entry."""
        self._run("mutable_table_clear", "clear")

    @outside_graphs
    def freeze(self) -> HashTable:
        """Return a copy as a :class:`HashTable`, which can be exported and used under ``vmap``."""
        pair = columns.for_users(self._store.run(self._store.unordered))
        return HashTable(TensorInitializer(*pair, key_shape=self.key_shape), self.default_value)

    def size(self) -> Tensor:
        size: Tensor = self._run("mutable_table_size", "size")
        return size.to(self._default.device)

    @outside_graphs
    def export(self) -> tuple[Any, Any]:
        return columns.for_users(columns.sorted_by_key(self._store.run(self._store.unordered)))

    def __len__(self) -> int:
        if torch.compiler.is_compiling():
            # The count as of tracing would miss the graph's own changes.
            return int(self.size())  # If the compiler refuses this, use size() in place of len().
        refuse_symbolic_tracing(self.name)
        count = self._local_count()
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            problem = f"{self.name}: the trace took len() to be {count}. Trace size() in its place."
            require_in_trace(self.size().cpu() == count, problem)
        return count

    def _local_count(self) -> int:
        count: int = self._with_entries(lambda entries: entries.count)
        return count

    @property
    def _revision(self) -> object:
        return self._store.revision

    def _summary(self) -> tuple[int, int]:
        summary: tuple[int, int] = self._store.locked(self._store.summary)
        return summary

    def _run(self, op: str, method: str, *arguments: Any) -> Any:
        self._check_digest()
        return self._run_unchecked(op, method, *arguments)

    def _run_unchecked(self, op: str, method: str, *arguments: Any) -> Any:
        return _run_op(self, op, f"{self.name}.{method}", arguments)

    def _look_up(self, keys: Column, default: Tensor | None) -> Any:
        default = self._default if default is None else default
        kind = kind_of(keys)
        data, offsets = kind.parts_of(keys)
        arguments = "lookup", data, default, offsets, kind.has_tuples
        if self.value_dtype is not str:
            return kind.shaped_like(keys, self._run("mutable_table_lookup", *arguments))
        data, offsets = self._run("mutable_table_lookup_strings", *arguments)
        return strings_of(data, offsets, keys.shape)

    def _contains(self, keys: Column) -> Tensor:
        found = self._run("mutable_table_contains", "contains", *columns.operands_of(keys))
        return kind_of(keys).shaped_like(keys, found)

    def _look_up_and_contains(self, keys: Column) -> tuple[Tensor, Tensor]:
        kind = kind_of(keys)
        data, offsets = kind.parts_of(keys)
        arguments = "lookup", data, self._default, offsets, kind.has_tuples
        # One op, so that no other thread's change falls between the two.
        both = self._run("_mutable_table_lookup_and_contains", *arguments)
        return kind.shaped_like(keys, both[0]), kind.shaped_like(keys, both[1])

    def _with_entries(self, use: Callable[[Entries], Any]) -> Any:
        return self._store.locked(lambda: use(self._store.entries))

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        entries = entries or no_entries(self._schema, device)
        if "_store" in vars(self):
            self._store.locked(self._store.install, entries)
        else:
            self._store = self._STORE(entries)
            self._store.call, self._handle = self.name, new_handle(self._store)


def _run_on_store(table: MutableHashTable, op: str, call: str, arguments: tuple[Any, ...]) -> Any:
    refuse_symbolic_tracing(call)
    return table._store.run(KERNELS[op], call, table._store, *arguments)


def _run_on_handle(table: MutableHashTable, op: str, call: str, arguments: tuple[Any, ...]) -> Any:
    refuse_tracing_for_onnx(call)
    if is_exporting():
        raise ValueError(
            f"{table.name}: an exported program cannot hold a mutable table. Use its freeze(), or "
            "export torchmx.portable(model)."
        )
    if arguments and isinstance(arguments[0], Tensor):  # A fake kernel could not tell.
        check_same_device(call, "keys", arguments[0], "the table", table._default)
    return getattr(ops, op)(table._handle, *arguments)


_run_op = route(_run_on_store, _run_on_handle)
