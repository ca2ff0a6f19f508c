"""Finds the kind of a column or of a dtype, and works on columns of any kind."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.checks import check_dense
from torchmx._arguments.convert import as_dtype
from torchmx._backend import kernels
from torchmx._native.constants import PAYLOAD_BYTES
from torchmx._ops.tables import sets
from torchmx._state.packed_state import from_pickle
from torchmx.strings import Strings, strings_in, strings_of
from torchmx.tables._keys.convert import arranged, numbers_in
from torchmx.tables._keys.kind import Column, ColumnDtype, Kind, TupleDtype, Tuples, name_of
from torchmx.tables._keys.strings import STRINGS
from torchmx.tables._keys.tensors import KEY_DTYPES, TENSORS
from torchmx.tables._keys.tuples import TUPLES

# Flat keys and their values.
Pair = tuple[Column, Column]


def kind_of(column: Column) -> Kind[Any]:
    if isinstance(column, Strings):
        return STRINGS
    return TUPLES if isinstance(column, Tuples) else TENSORS


def kind_for(dtype: ColumnDtype) -> Kind[Any]:
    if dtype is str:
        return STRINGS
    return TUPLES if isinstance(dtype, TupleDtype) else TENSORS


class Schema(NamedTuple):
    key_dtype: ColumnDtype
    value_dtype: ColumnDtype
    value_shape: tuple[int, ...]

    @property
    def key_kind(self) -> Kind[Any]:
        return kind_for(self.key_dtype)

    @property
    def value_kind(self) -> Kind[Any]:
        return kind_for(self.value_dtype)

    @property
    def inline(self) -> bool:
        """Whether a slot's payload is the value itself. Otherwise it is the number of a row."""
        if self.key_kind.is_hashed or not isinstance(self.value_dtype, torch.dtype):
            return False
        return not self.value_shape and self.value_dtype.itemsize <= PAYLOAD_BYTES

    def empty(self, device: torch.device) -> Pair:
        keys = self.key_kind.empty(self.key_dtype, (), device)
        return keys, self.value_kind.empty(self.value_dtype, self.value_shape, device)

    def __str__(self) -> str:
        shape = f" of shape {self.value_shape}" if self.value_shape else ""
        return f"{name_of(self.key_dtype)} to {name_of(self.value_dtype)}{shape}"


def schema_of(call: str, keys: Column, values: Column) -> Schema:
    rank, may_have_shape = len(keys.shape), kind_of(values).has_fixed_size
    if values.shape[:rank] != keys.shape or (values.shape[rank:] and not may_have_shape):
        relation = "start with" if may_have_shape else "be"
        raise ValueError(
            f"{call}: the shape of values, {tuple(values.shape)}, must {relation} the shape "
            f"of keys, {tuple(keys.shape)}."
        )
    return Schema(dtype_of(keys), dtype_of(values), tuple(values.shape[rank:]))


# Conversions that decide the kind.


def as_column_dtype(call: str, name: str, dtype: Any) -> ColumnDtype:
    if dtype is str or dtype is np.str_ or (isinstance(dtype, str) and dtype in ("str", "string")):
        return str
    if isinstance(dtype, np.dtype) and dtype.kind in "UT":
        return str
    found = None
    with contextlib.suppress(TypeError):  # Its message would not name the argument, or str.
        found = as_dtype(call, dtype)
    if found is None:
        raise TypeError(
            f"{call}: {name} must be a torch.dtype or str, or a NumPy dtype of numbers or text, "
            f"but is {dtype!r}."
        )
    if name == "key_dtype" and found not in KEY_DTYPES:
        raise TypeError(f"{call}: {name} must be int32, int64, uint64 or str, but is {found}.")
    return found


def as_column(call: str, name: str, data: Any, as_keys: bool = False) -> Tensor | Strings:
    """Keys or values for a new table, in the dtype that they have."""
    if isinstance(data, Strings):
        return data
    if isinstance(data, Tensor):
        check_dense(call, name, data)
        return data.detach()
    found = _data.read(call, name, data, as_keys).dense(call, name)
    if isinstance(found.items, _data.Text):
        return strings_in(call, name, found)
    if as_keys:
        found.refuse_nulls(call, name)
    return arranged(call, name, found, numbers_in(call, name, found))


def from_parts(call: str, data: Tensor, offsets: Tensor | None) -> Column:
    if offsets is None:
        return data
    kernels.check_strings(call, data, offsets, False)
    return strings_of(data, offsets)


def as_keys(flat: Column) -> Column:
    """The rows of a matrix are tuples."""
    return Tuples(flat) if isinstance(flat, Tensor) and flat.dim() == 2 else flat


def unpickled(form: Any) -> Any:
    """The column that `Kind.to_pickle` gave this form."""
    return from_pickle(*form) if isinstance(form, tuple) else form


# Short forms of the commonest methods of a column's kind, which kind.py describes.


def dtype_of(column: Column) -> ColumnDtype:
    return kind_of(column).dtype_of(column)


def parts_of(column: Column) -> tuple[Tensor, Tensor | None]:
    return kind_of(column).parts_of(column)


def operands_of(keys: Column) -> tuple[Tensor, Tensor | None, bool]:
    """As an op for keys of any kind takes them."""
    kind = kind_of(keys)
    return *kind.parts_of(keys), kind.has_tuples


def flatten(column: Column, rank: int) -> Any:
    return kind_of(column).flatten(column, rank)


def concatenate(pieces: Sequence[Column]) -> Any:
    return kind_of(pieces[0]).concatenate(pieces)


def take(column: Column, rows: Tensor) -> Any:
    return kind_of(column).take(column, rows)


def copy(column: Column) -> Any:
    return kind_of(column).copy(column)


def same(a: Column, b: Column) -> Tensor:
    return kind_of(a).same(a, b)


def row_bytes(column: Column) -> int:
    return kind_of(column).row_bytes(column)


# Functions that are built on those.


def flat(keys: Column) -> Any:
    return flatten(keys, len(keys.shape))


def distinct(keys: Column, with_counts: bool = False, ranks: int = 1) -> sets.Distinct:
    return sets.distinct(*operands_of(keys), with_counts, ranks)


def repeats(keys: Column, with_counts: bool = False) -> sets.Repeats:
    return sets.repeats(*operands_of(keys), with_counts)


def for_users(pair: Pair) -> tuple[Any, Any]:
    return kind_of(pair[0]).for_users(pair[0]), pair[1]


def item(column: Column, row: int) -> Any:
    return take(column, torch.tensor([row], device=column.device)).tolist()[0]


def take_pair(pair: Pair, rows: Tensor) -> Pair:
    return take(pair[0], rows), take(pair[1], rows)


def sorted_by_key(pair: Pair) -> Pair:
    return take_pair(pair, kind_of(pair[0]).ascending_order(pair[0]))
