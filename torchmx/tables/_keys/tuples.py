"""Columns of keys of several integers, as `key_shape` asks for."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.convert import as_count
from torchmx._arguments.errors import BadDataError
from torchmx._data import Parsed, tensor_of
from torchmx.tables._keys.kind import Column, ColumnDtype, Kind, TupleDtype, Tuples
from torchmx.tables._keys.tensors import TENSORS


def as_key_shape(call: str, key_shape: Any) -> tuple[int, ...]:
    if not isinstance(key_shape, (tuple, list)) or len(key_shape) > 1:
        raise ValueError(
            f"{call}: key_shape must be (), or (d,) for keys of d integers, but is {key_shape!r}."
        )
    return tuple(as_count(call, "key_shape[0]", width, 1) for width in key_shape)


def key_type(call: str, dtype: ColumnDtype, key_shape: tuple[int, ...]) -> ColumnDtype:
    if not key_shape:
        return dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{call}: key_shape is for integer keys. Join strings into one instead.")
    return TupleDtype(dtype, key_shape[0])


def split_key_type(dtype: ColumnDtype) -> tuple[Any, tuple[int, ...]]:
    """Its `key_dtype` and `key_shape`."""
    return (dtype.integer, (dtype.width,)) if isinstance(dtype, TupleDtype) else (dtype, ())


def _check_width(call: str, name: str, shape: Sequence[int], dtype: TupleDtype) -> None:
    if not len(shape) or shape[-1] != dtype.width:
        raise ValueError(
            f"{call}: with key_shape=({dtype.width},), the last dimension of {name} must have "
            f"length {dtype.width}, but the shape is {tuple(shape)}."
        )


def _lists_as_keys(call: str, name: str, found: Parsed, width: int) -> Parsed:
    """For lists of integers that were read as ragged, since a column held them or one was null."""
    assert found.rows is not None
    lengths = np.diff(found.rows)
    wrong = np.flatnonzero((lengths != width) & (lengths != 0))
    if len(wrong):
        raise BadDataError(
            f"{call}: with key_shape=({width},), each key has {width} integers, but "
            f"{name}[{wrong[0]}] has {lengths[wrong[0]]}."
        )
    whole = Parsed(found.items, (found.shape[0] // width, width), found.codes)
    return whole if lengths.all() else whole.among_nulls(lengths == 0)


class TupleKind(Kind[Tuples]):
    """A key's identity is that of its bytes as int64, which is how a table holds it."""

    has_fixed_size = True
    is_hashed = True
    has_tuples = True

    def dtype_of(self, column: Tuples) -> TupleDtype:
        return TupleDtype(column.data.dtype, column.data.shape[-1])

    def empty(self, dtype: TupleDtype, shape: tuple[int, ...], device: torch.device) -> Tuples:
        return Tuples(TENSORS.empty(dtype.integer, (dtype.width,), device))

    def parts_of(self, column: Tuples) -> tuple[Tensor, None]:
        return column.data, None

    def flatten(self, column: Tuples, rank: int) -> Tuples:
        return Tuples(TENSORS.flatten(column.data, rank))

    def unflatten(self, column: Tuples, shape: Sequence[int]) -> Tuples:
        return Tuples(TENSORS.unflatten(column.data, shape))

    # Flat columns.

    def take(self, column: Tuples, rows: Tensor) -> Tuples:
        return Tuples(TENSORS.take(column.data, rows))

    def copy(self, column: Tuples) -> Tuples:
        return Tuples(TENSORS.copy(column.data))

    def concatenate(self, pieces: Sequence[Tuples]) -> Tuples:
        return Tuples(TENSORS.concatenate([piece.data for piece in pieces]))

    def extended(self, column: Tuples, more: Tuples) -> Tuples:
        return Tuples(TENSORS.extended(column.data, more.data))

    def same(self, a: Tuples, b: Tuples) -> Tensor:
        return TENSORS.same(a.data, b.data)

    # Bytes.

    def row_bytes(self, column: Tuples) -> int:
        return TENSORS.row_bytes(column.data)

    def to_fields(self, column: Tuples, counts: Sequence[int]) -> list[Sequence[Tensor]]:
        return TENSORS.to_fields(column.data, counts)

    def from_fields(self, like: Tuples, fields: Iterator[Tensor], rows: int) -> Tuples:
        return Tuples(TENSORS.from_fields(like.data, fields, rows))

    # Keys.

    def whole_keys_in(
        self, call: str, name: str, found: Parsed, dtype: TupleDtype
    ) -> tuple[Parsed, Tuples]:
        """A key is null if any of its integers is."""
        width = dtype.width
        if found.shape[-1:] == (0,):  # An empty batch has no last dimension to check.
            found = found._replace(shape=(*found.shape, width))
        elif found.rows is not None and len(found.shape) == 1:
            found = _lists_as_keys(call, name, found, width)
        _check_width(call, name, found.shape, dtype)
        items, codes = TENSORS.keys_in(call, name, found, dtype.integer), None
        if found.codes is not None:
            places = found.codes.reshape(-1, width)
            if found.has_nulls():
                is_whole = (places >= 0).all(1)
                places, codes = places[is_whole], np.where(is_whole, is_whole.cumsum() - 1, -1)
            items = TENSORS.take(items, tensor_of(places.ravel()).long())
        keys = items.view(-1, width)
        return Parsed(range(len(keys)), found.shape[:-1], codes, found.rows), Tuples(keys)

    def checked_queries(self, call: str, keys: Column, dtype: TupleDtype) -> Tuples:
        data = TENSORS.checked_queries(
            call, keys.data if isinstance(keys, Tuples) else keys, dtype.integer
        )
        _check_width(call, "keys", data.shape, dtype)
        return Tuples(data)

    def never_stored(self, queries: Tuples, dtype: TupleDtype) -> Tensor | None:
        negative = TENSORS.never_stored(queries.data, dtype.integer)
        return None if negative is None else negative.any(-1)

    def check_storable(self, call: str, queries: Tuples, dtype: TupleDtype) -> None:
        TENSORS.check_storable(call, queries.data, dtype.integer)

    def widened(self, queries: Tuples) -> Tuples:
        return Tuples(queries.data.long())

    def narrowed(self, keys: Tuples, dtype: TupleDtype) -> Tuples:
        return Tuples(keys.data.to(dtype.integer))

    def for_users(self, keys: Tuples) -> Tensor:
        return keys.data

    def equal_to(self, keys: Tuples, key: Sequence[int]) -> Tensor:
        return torch.stack([x == y for x, y in zip(keys.data.unbind(-1), key, strict=True)]).all(0)

    def ascending_order(self, keys: Tuples) -> Tensor:
        """By the first integer, then the second, and so on."""
        order = torch.arange(len(keys), device=keys.device)
        for column in reversed(keys.data.unbind(1)):
            order = order[TENSORS.ascending_order(TENSORS.take(column, order))]
        return order


TUPLES = TupleKind()
