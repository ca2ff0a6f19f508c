"""Columns that are tensors: integer keys, and values of any dtype and shape."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.checks import check_integers, place_of, subscript
from torchmx._arguments.dtypes import INTEGERS, SIGNED, UNSIGNED, as_signed
from torchmx._data import Parsed, Text
from torchmx._state.packed_state import as_bytes, to_pickle
from torchmx.tables._keys.convert import as_values, numbers_in, widens
from torchmx.tables._keys.kind import Column, Kind, other_keys

KEY_DTYPES = (torch.int32, torch.int64, torch.uint64)


class TensorKind(Kind[Tensor]):
    """An integer key is its own identity. Integers of different widths are compared by value."""

    has_fixed_size = True
    is_hashed = False

    def dtype_of(self, column: Tensor) -> torch.dtype:
        return column.dtype

    def empty(self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.empty((0, *shape), dtype=dtype, device=device)

    def parts_of(self, column: Tensor) -> tuple[Tensor, None]:
        return column, None

    def flatten(self, column: Tensor, rank: int) -> Tensor:
        if rank == 1:
            return column
        return column.reshape(math.prod(column.shape[:rank]), *column.shape[rank:])

    def unflatten(self, column: Tensor, shape: Sequence[int]) -> Tensor:
        return column.view((*shape, *column.shape[1:]))

    def to_pickle(self, column: Tensor) -> tuple[Any, ...]:
        return to_pickle(column)

    # Flat columns.

    def take(self, column: Tensor, rows: Tensor) -> Tensor:
        return as_signed(column).index_select(0, rows).view(column.dtype)

    def copy(self, column: Tensor) -> Tensor:
        return column.clone(memory_format=torch.contiguous_format)

    def concatenate(self, pieces: Sequence[Tensor]) -> Tensor:
        # `out` keeps autocast away, which refuses some dtypes.
        return torch.cat(list(pieces), out=pieces[0].new_empty(0))

    def extended(self, column: Tensor, more: Tensor) -> Tensor:
        held, *shape = column.shape
        count = held + more.shape[0]
        if count * math.prod(shape) * column.itemsize <= column.untyped_storage().nbytes():
            grown = column.as_strided([count * math.prod(shape)], [1], 0).view(count, *shape)
        else:
            grown = column.new_empty((max(count, held * 3 // 2), *shape))[:count]
            grown[:held] = column
        with torch.inference_mode():  # The storage may date from a call in that mode.
            grown[held:] = more
        return grown

    def same(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = as_signed(a), as_signed(b)
        equal = (a == b) | ((a != a) & (b != b))
        return equal.reshape(len(a), math.prod(a.shape[1:])).all(dim=1)

    # Bytes.

    def row_bytes(self, column: Tensor) -> int:
        return math.prod(column.shape[1:]) * column.itemsize

    def to_fields(self, column: Tensor, counts: Sequence[int]) -> list[Sequence[Tensor]]:
        return [as_bytes(column).split([n * self.row_bytes(column) for n in counts])]

    def from_fields(self, like: Tensor, fields: Iterator[Tensor], rows: int) -> Tensor:
        return next(fields).view(like.dtype).view(rows, *like.shape[1:])

    # Keys.

    def as_stored_keys(self, call: str, keys: Tensor) -> Tensor:
        check_integers(call, "keys", keys)
        if keys.dtype in KEY_DTYPES:
            return keys
        return keys.to(torch.int64 if keys.dtype is torch.uint32 else torch.int32)

    def keys_in(self, call: str, name: str, found: Parsed, dtype: torch.dtype) -> Tensor:
        if isinstance(found.items, Text):
            raise other_keys(call, dtype, str)
        keys = numbers_in(call, name, found, dtype)
        if keys.is_floating_point() and not isinstance(found.items, np.ndarray):
            first = next(
                i for i, x in enumerate(found.items) if not isinstance(x, (int, np.integer))
            )
            raise other_keys(call, dtype, keys.dtype, f": {found.describe(name, first)}")
        if keys.is_floating_point() and keys.isnan().any():
            advice = (
                ", with NaN for a null. Floats round large ids, so read the column with a nullable "
                "dtype, as dtype='Int64' and dtype_backend='pyarrow' do in pandas"
            )
            raise other_keys(call, dtype, keys.dtype, advice)
        return keys

    def checked_queries(self, call: str, keys: Column, dtype: torch.dtype) -> Tensor:
        if not isinstance(keys, Tensor):
            raise other_keys(call, dtype, str)
        given = keys.dtype
        if given is not dtype:
            if given not in INTEGERS:
                raise other_keys(call, dtype, given)
            if given.itemsize == 8 and torch.uint64 in (given, dtype):
                advice = (
                    f", and the two read the top bit differently. Convert them with .to({dtype}), "
                    "or a column with its own astype or cast"
                )
                raise other_keys(call, dtype, given, advice)
        return keys

    def never_stored(self, queries: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Widening a negative query would make it equal a uint64 key."""
        return queries < 0 if dtype is torch.uint64 and queries.dtype in SIGNED else None

    def check_storable(self, call: str, queries: Tensor, dtype: torch.dtype) -> None:
        if queries.dtype is dtype or widens(queries.dtype, dtype):
            return
        info, wide = torch.iinfo(dtype), queries.long().flatten()
        outside = ((wide < info.min) | (wide > min(info.max, 2**63 - 1))).nonzero()
        if len(outside):
            at = int(outside[0])
            raise ValueError(
                f"{call}: the table's keys are {dtype}, but "
                f"{subscript('keys', place_of(at, queries.shape))} is {int(wide[at])}."
            )

    def widened(self, queries: Tensor) -> Tensor:
        return queries.long()

    def narrowed(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        return keys.to(dtype)

    def equal_to(self, keys: Tensor, key: int) -> Tensor:
        return keys == key

    def ascending_order(self, keys: Tensor) -> Tensor:
        signed = as_signed(keys) ^ -(2**63) if keys.dtype is torch.uint64 else keys
        return signed.argsort(stable=True)

    def oov_slots(self, keys: Tensor, unknown: Tensor, count: int) -> Tensor:
        return keys.long() % count

    def placeholders(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The lowest numbers of a signed dtype, and those from 2^63 of uint64."""
        return (ids + (-(2**31) if dtype is torch.int32 else -(2**63))).to(dtype)

    # Values.

    def as_values(
        self, call: str, values: Any, dtype: torch.dtype, device: torch.device, casts: bool = False
    ) -> Tensor:
        return as_values(call, "values", values, dtype, device, casts)

    def repeated(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        return value.expand(*shape)

    def where(self, found: Tensor, values: Tensor, default: Tensor) -> Tensor:
        """`torch.where` may lack unsigned dtypes, and in torch 2.11 vmap cannot view those."""
        found = found.reshape(found.shape + (1,) * (values.dim() - found.dim()))
        if values.dtype not in UNSIGNED:
            return torch.where(found, values, default)
        signed = SIGNED[UNSIGNED.index(values.dtype)]
        return torch.where(found, values.to(signed), default.to(signed)).to(values.dtype)

    def as_default(
        self,
        call: str,
        value: Any,
        dtype: torch.dtype,
        device: torch.device,
        name: str = "default_value",
    ) -> Tensor:
        return as_values(call, name, value, dtype, device)

    def value_of(self, default: Tensor) -> Tensor:
        return default

    def value_shape(self, default: Tensor) -> tuple[int, ...]:
        return tuple(default.shape)

    def column_of(self, default: Tensor) -> Tensor:
        return default[None]


TENSORS = TensorKind()
