"""Columns of strings, as keys or as values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchmx._data import Parsed, Text
from torchmx._native.comparing import ascending, equal
from torchmx._ops.tables import strings as text
from torchmx.strings import Strings, as_strings, items_in, joined, strings_of, with_any_batch_size
from torchmx.tables._keys.kind import Column, Kind, other_keys
from torchmx.tables._keys.tensors import TENSORS


def _as_arrays(column: Strings) -> tuple[np.ndarray, np.ndarray]:
    return Text(column.data, column.offsets).as_arrays()


class StringKind(Kind[Strings]):
    """csrc/tables/strings.h describes a string's identity. A default is the bytes of one string."""

    has_fixed_size = False
    is_hashed = True

    def dtype_of(self, column: Strings) -> type[str]:
        return str

    def empty(self, dtype: Any, shape: tuple[int, ...], device: torch.device) -> Strings:
        return Strings([]).to(device)

    def parts_of(self, column: Strings) -> tuple[Tensor, Tensor]:
        return column.data, column.offsets

    def flatten(self, column: Strings, rank: int) -> Strings:
        return strings_of(column.data, column.offsets)

    def unflatten(self, column: Strings, shape: Sequence[int]) -> Strings:
        return strings_of(column.data, column.offsets, shape)

    def to_pickle(self, column: Strings) -> Strings:
        return column

    # Flat columns.

    def take(self, column: Strings, rows: Tensor) -> Strings:
        return strings_of(*text.take(column.data, column.offsets, rows, column.data[:0]))

    def copy(self, column: Strings) -> Strings:
        return self.take(column, torch.arange(len(column), device=column.device))

    def concatenate(self, pieces: Sequence[Strings]) -> Strings:
        return joined(pieces)

    def extended(self, column: Strings, more: Strings) -> Strings:
        added = self.copy(more)
        offsets = TENSORS.extended(column.offsets, added.offsets[1:] + len(column.data))
        return strings_of(TENSORS.extended(column.data, added.data), offsets)

    def same(self, a: Strings, b: Strings) -> Tensor:
        answers = np.empty(len(a), np.uint8)
        equal(*_as_arrays(a), *_as_arrays(b), answers)
        return torch.from_numpy(answers).to(a.device, torch.bool)

    # Bytes.

    def row_bytes(self, column: Strings) -> int:
        """An offset in a table, or a length on its way to another rank."""
        return torch.int64.itemsize

    def text_bytes(self, column: Strings, rows: Tensor) -> int:
        return int((column.offsets[rows + 1] - column.offsets[rows]).sum())

    def last_text_bytes(self, column: Strings, count: int) -> int:
        return len(column.data) - int(column.offsets[-count - 1])

    def to_fields(self, column: Strings, counts: Sequence[int]) -> list[Sequence[Tensor]]:
        ends = column.offsets[[0, *itertools.accumulate(counts)]].tolist()
        runs = [column.data[start:end] for start, end in itertools.pairwise(ends)]
        return [*TENSORS.to_fields(column.offsets.diff().long(), counts), runs]

    def from_fields(self, like: Strings, fields: Iterator[Tensor], rows: int) -> Strings:
        offsets = text.offsets_of(next(fields).view(torch.int64))
        return strings_of(next(fields), offsets)

    # Keys.

    def keys_in(self, call: str, name: str, found: Parsed, dtype: Any) -> Strings:
        return items_in(call, name, found)

    def checked_queries(self, call: str, keys: Column, dtype: Any) -> Strings:
        if isinstance(keys, Tensor):
            raise other_keys(call, str, keys.dtype)
        return with_any_batch_size(cast(Strings, keys))

    def equal_to(self, keys: Strings, key: bytes) -> Tensor:
        same = keys.offsets.diff() == len(key)
        if key:
            wanted = torch.tensor(list(key), dtype=torch.uint8, device=keys.device)
            data = torch.cat([keys.data, wanted])  # So that no string's window passes the end.
            places = keys.offsets[:-1, None] + torch.arange(len(key), device=keys.device)
            same &= (data[places.clamp(0, data.shape[0] - 1)] == wanted).all(-1)
        return same.view(keys.shape)

    def shaped_like(self, keys: Strings, answers: Tensor) -> Tensor:
        return answers if len(keys._dims) == 1 else answers.view(keys.shape + answers.shape[1:])

    def ascending_order(self, keys: Strings) -> Tensor:
        """By their bytes."""
        order = np.empty(len(keys), np.int64)
        ascending(*_as_arrays(keys), order)
        return torch.from_numpy(order).to(keys.device)

    def oov_slots(self, keys: Strings, unknown: Tensor, count: int) -> Tensor:
        return text.buckets_of(keys.data, keys.offsets, False, unknown, count)

    def placeholders(self, ids: Tensor, dtype: Any) -> Strings:
        return Strings([f"[UNUSED {number}]" for number in ids.tolist()])

    # Values.

    def as_values(
        self, call: str, values: Any, dtype: Any, device: torch.device, casts: bool = False
    ) -> Strings:
        return (
            values if isinstance(values, Strings) else as_strings(call, "values", values).to(device)
        )

    def repeated(self, value: Strings, shape: Sequence[int]) -> Strings:
        rows = torch.zeros(math.prod(shape), dtype=torch.int64, device=value.device)
        data, offsets = text.take(value.data, value.offsets, rows, value.data[:0])
        return strings_of(data, offsets, shape)

    def where(self, found: Tensor, values: Strings, default: Tensor) -> Strings:
        rows = torch.arange(len(found), device=found.device).where(found, -1)
        return strings_of(*text.take(values.data, values.offsets, rows, default))

    def as_default(
        self, call: str, value: Any, dtype: Any, device: torch.device, name: str = "default_value"
    ) -> Tensor:
        if isinstance(value, Strings) and not value.shape:
            value = value.tolist()
        if isinstance(value, str):
            value = value.encode("utf-8", "surrogateescape")
        if not isinstance(value, bytes):
            raise TypeError(f"{call}: the table's values are str, but {name} is {value!r}.")
        return torch.tensor(list(value), dtype=torch.uint8, device=device)

    def value_of(self, default: Tensor) -> str:
        return bytes(default.tolist()).decode("utf-8", "surrogateescape")

    def value_shape(self, default: Tensor) -> tuple[int, ...]:
        return ()

    def column_of(self, default: Tensor) -> Strings:
        return strings_of(default, torch.tensor([0, len(default)], device=default.device))


STRINGS = StringKind()
