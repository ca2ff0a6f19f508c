"""What every table does, given its own way to find keys."""

from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn, strided

from torchmx._torch.exporters import refuse_recording
from torchmx._torch.modes import outside_graphs
from torchmx.tables._keys.columns import Schema, as_column_dtype, kind_for
from torchmx.tables._keys.kind import Column, ColumnDtype, name_of
from torchmx.tables._keys.padding import as_pad, map_padded
from torchmx.tables._keys.queries import Queries, in_python, is_untraceable, read_queries
from torchmx.tables._keys.structure import is_structured, map_stored
from torchmx.tables._keys.tensors import TENSORS
from torchmx.tables._keys.tuples import key_type, split_key_type


class LookupTable(nn.Module):
    """The base class of tables: modules that map keys to values.

    ``table[keys]`` is :meth:`lookup`, and ``key in table`` asks for one key. A table is not
    iterable: :meth:`export` gives its entries.

    Attributes:
        key_dtype: ``torch.int32``, ``torch.int64``, ``torch.uint64`` or ``str``.
        key_shape: ``()``, or ``(d,)`` if each key is a row of ``d`` integers.
        value_dtype: A ``torch.dtype``, or ``str``.
        name: A label for messages.
    """

    key_shape: tuple[int, ...] = ()
    # One value, or a string's bytes. It is on the table's device.
    _default: Tensor

    def __init__(self, schema: Schema, default_value: Any, device: torch.device, name: str) -> None:
        super().__init__()
        self.name = name
        self.key_dtype, self.key_shape = split_key_type(schema.key_dtype)
        self.value_dtype: ColumnDtype = schema.value_dtype
        default = self._as_default(name, default_value, device)
        if schema.value_kind.has_fixed_size:
            if default.shape not in ((), schema.value_shape):
                raise ValueError(
                    f"{name}: default_value must be a scalar or have the shape of one value, "
                    f"{schema.value_shape}, but has shape {tuple(default.shape)}."
                )
            default = default.expand(schema.value_shape)
        self._default = default.clone(memory_format=torch.contiguous_format)

    @property
    def _key_type(self) -> ColumnDtype:
        return key_type(self.name, self.key_dtype, self.key_shape)

    @property
    def default_value(self) -> Any:
        """The value of absent keys: a tensor like one value, or a ``str``."""
        return kind_for(self.value_dtype).value_of(self._default)

    def lookup(self, keys: Any, default_value: Any = None, pad: Any = None) -> Any:
        """Return the value stored for each key, or the default if there is none.

        Args:
            keys: Of any shape: an integer tensor or :class:`Strings` on the table's device, or an
                array, column or list, in which a null is an absent key. Sparse and jagged tensors
                keep their structure, and ragged lists give a jagged tensor.
            default_value: In place of the table's own: a scalar or string, one value, or a tensor
                with one for each key.
            pad: A scalar or string, or one value. If given, ragged lists and jagged tensors give a
                dense result, whose rows are filled up with it to the length of the longest.

        Returns:
            A new tensor with a value for each key and no gradient, or ``Strings``.

        Example:
            >>> from torchmx import HashTable, TensorInitializer
            >>> table = HashTable(TensorInitializer([7, 9], [0, 1]), default_value=-1)
            >>> table.lookup(torch.tensor([9, 8]))
            tensor([ 1, -1])
            >>> table.lookup([[9], [7, 8]], pad=5)
            tensor([[ 1,  5],
                    [ 0, -1]])
        """
        is_alike = isinstance(keys, Tensor) and keys.dtype is self.key_dtype
        is_ready = is_alike and keys.layout is strided and not (keys.is_nested or self.key_shape)
        if is_ready and default_value is None and pad is None:  # Nothing to convert or arrange.
            return self._look_up(keys, None)
        call = f"{self.name}.lookup"
        if is_untraceable(keys):
            return in_python(LookupTable.lookup, self, keys, default_value, pad)
        if pad is not None:
            pad = as_pad(call, pad, self.value_dtype, self._default)
        if is_structured(keys):
            tuples = bool(self.key_shape)
            if pad is not None:
                return map_padded(call, keys, lambda x: self.lookup(x, default_value), pad, tuples)
            self._refuse_strings(call)
            return map_stored(call, keys, lambda stored: self.lookup(stored, default_value), tuples)
        queries = read_queries(call, keys, self._key_type, self._default.device)
        if queries.is_ragged and pad is None:
            self._refuse_strings(call)
        return queries.in_rows(self._values_of(call, queries, default_value), pad)

    def _refuse_strings(self, call: str) -> None:
        if not kind_for(self.value_dtype).has_fixed_size:
            raise TypeError(
                f"{call}: a sparse or jagged tensor cannot hold strings. Pass pad='' for a dense "
                "result, or the keys of all rows as one vector, as values() gives them."
            )

    def _values_of(self, call: str, queries: Queries, default_value: Any) -> Any:
        keys, own, dtype = queries.keys, self._default, self._key_type
        negative = kind_for(dtype).never_stored(keys, dtype)
        has_strings = not kind_for(self.value_dtype).has_fixed_size
        if negative is not None and has_strings:
            raise TypeError(f"{call}: convert these signed keys to torch.uint64.")
        if default_value is None:
            if negative is None:
                values = self._look_up(keys, None)
            else:
                values, found = self._look_up_and_contains(keys)
                values = self._where(found & ~negative, values, self._if_absent(keys))
            return values if queries.codes is None else queries.spread(values, self._if_null())
        default = self._as_default(call, default_value, own.device)
        if has_strings:
            return queries.spread(self._look_up(keys, default), default)
        # The rank decides first, since comparing a dynamic size would tie a graph to the outcome.
        wanted = own.shape if default.dim() <= own.dim() else queries.shape + own.shape
        if default.dim() and (default.dim() != len(wanted) or default.shape != wanted):
            raise ValueError(
                f"{call}: default_value must have shape (), {tuple(own.shape)} or "
                f"{tuple(queries.shape + own.shape)}, but has shape {tuple(default.shape)}."
            )
        if default.dim() <= own.dim() and negative is None:
            default = default.expand_as(own)
            return queries.spread(self._look_up(keys, default), default)
        values, found = self._look_up_and_contains(keys)
        found = found if negative is None else found & ~negative
        return self._where(queries.spread(found, False), queries.spread(values, own), default)

    def forward(self, keys: Any, default_value: Any = None, pad: Any = None) -> Any:
        """The same as :meth:`lookup`."""
        return self.lookup(keys, default_value, pad)

    def contains(self, keys: Any) -> Tensor:
        """Return whether each key is in the table, as a bool tensor shaped like ``keys``."""
        call, kind = f"{self.name}.contains", kind_for(self._key_type)
        if is_untraceable(keys):
            return cast(Tensor, in_python(LookupTable.contains, self, keys))
        if is_structured(keys):
            return map_stored(call, keys, self.contains, kind.has_tuples)
        queries = read_queries(call, keys, self._key_type, self._default.device)
        found = self._contains(queries.keys)
        negative = kind.never_stored(queries.keys, self._key_type)
        found = queries.spread(found if negative is None else found & ~negative, False)
        answers: Tensor = queries.in_rows(found)
        return answers

    def __getitem__(self, keys: Any) -> Any:
        return self.lookup(keys)

    def __contains__(self, key: Any) -> bool:
        found = self.contains(key)
        if found.dim():
            raise TypeError(f"{self.name}: `in` takes one key. For several, call contains(keys).")
        return bool(found)

    # Python would otherwise iterate by looking up 0, 1, 2 and so on for ever. Use `export`.
    __iter__ = __reversed__ = None

    def size(self) -> Tensor:
        """Return the number of entries, as a 0-dim int64 tensor."""
        raise NotImplementedError

    def export(self) -> tuple[Any, Any]:
        """Return all keys and their values, sorted by key; strings, by their bytes."""
        raise NotImplementedError

    def initialize(self) -> None:
        """Fill the table from its initializer, if it has one."""

    def check_data_types(self, key_dtype: Any, value_dtype: Any) -> None:
        """Raise ``TypeError`` unless these are exactly the table's dtypes."""
        call = f"{self.name}.check_data_types"
        given = (
            as_column_dtype(call, "keys", key_dtype),
            as_column_dtype(call, "values", value_dtype),
        )
        if given != (self.key_dtype, self.value_dtype):
            raise TypeError(f"{call}: the table maps {self._mapping()}, not {Schema(*given, ())}.")

    def __len__(self) -> int:
        return int(self.size())

    def __bool__(self) -> bool:
        # `if table:` asks whether there is a table, as it does of any other module.
        return True

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_recording(self.name, "torch.jit.script")

    @outside_graphs
    def extra_repr(self) -> str:
        return f"{len(self)} entries, {self._mapping()}"

    def _mapping(self) -> str:
        return f"{name_of(self._key_type)} to {name_of(self.value_dtype)}"

    def _as_default(self, call: str, value: Any, device: torch.device) -> Tensor:
        return kind_for(self.value_dtype).as_default(call, value, self.value_dtype, device)

    def _look_up(self, keys: Column, default: Tensor | None) -> Any:
        """With no `default`, absent keys get what the table itself gives them."""
        raise NotImplementedError

    def _where(self, found: Tensor, values: Tensor, default: Tensor) -> Tensor:
        return TENSORS.where(found, values, default)

    def _if_absent(self, keys: Column) -> Tensor:
        """What the table itself would give these keys if it lacked them all."""
        return self._default

    def _if_null(self) -> Tensor:
        return self._default

    def _contains(self, keys: Column) -> Tensor:
        raise NotImplementedError

    def _look_up_and_contains(self, keys: Column) -> tuple[Tensor, Tensor]:
        return self._look_up(keys, self._default), self._contains(keys)
