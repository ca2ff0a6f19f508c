"""The form to which the lists, arrays and columns of every library are converted."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.checks import place_of, subscript
from torchmx._arguments.errors import BadDataError
from torchmx._native.packing import unpack


def tensor_on(buffer: Any, dtype: torch.dtype) -> Tensor:
    if len(buffer) == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype, count=len(buffer) // dtype.itemsize)


class Text(NamedTuple):
    """Strings in Arrow's layout."""

    data: Tensor
    offsets: Tensor

    @staticmethod
    def of_buffers(data: bytearray, offsets: bytearray, device: Any = None) -> "Text":
        """From what `pack` gives."""
        parts = tensor_on(data, torch.uint8), tensor_on(offsets, torch.int64)
        return Text(*parts) if device is None else Text(*(x.to(device) for x in parts))

    def as_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.data.cpu().contiguous().numpy(), self.offsets.long().cpu().contiguous().numpy()


class Parsed(NamedTuple):
    """`items` is flat and holds no null: `Text`, an array of numbers, or other Python objects."""

    items: Any
    # If it is ragged, the first dimension is that of all its rows end to end.
    shape: tuple[int, ...]
    # For each position, its item's number or -1 for a null. If None, the items are in order.
    codes: np.ndarray | None = None
    # If it is ragged, where each row starts, and then the end.
    rows: np.ndarray | None = None

    @property
    def item_count(self) -> int:
        return len(self.items.offsets) - 1 if isinstance(self.items, Text) else len(self.items)

    def all_codes(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)) if self.codes is None else self.codes

    def place(self, name: str, position: int) -> str:
        first, *others = place_of(position, self.shape) or (None,)
        if first is None:
            return name
        if self.rows is None:
            return subscript(name, (first, *others))
        row = int(self.rows.searchsorted(first, "right")) - 1
        return subscript(name, (row, first - int(self.rows[row]), *others))

    def describe(self, name: str, item: int) -> str:
        """For errors: the first place that holds an item, and its value."""
        found = [item] if self.codes is None else np.flatnonzero(self.codes == item)
        place = self.place(name, int(found[0])) if len(found) else f"a category of {name}"
        value = self.items[item] if isinstance(self.items, range) else self.listed_items()[item]
        return f"{place} is {value!r:.80}"

    def listed_items(self) -> list[Any]:
        if isinstance(self.items, Text):
            return list(unpack(*self.items.as_arrays(), True))
        return list(self.items.tolist() if isinstance(self.items, np.ndarray) else self.items)

    def has_nulls(self) -> bool:
        return self.codes is not None and self.codes.size > 0 and bool(self.codes.min() < 0)

    def refuse_nulls(self, call: str, name: str) -> None:
        if self.has_nulls():
            place = self.place(name, int(self.all_codes().argmin()))
            raise BadDataError(
                f"{call}: {place} is null. Drop the nulls, or fill them with a value."
            )

    def dense(self, call: str, name: str) -> "Parsed":
        """Convert ragged rows to one more dimension. It raises unless their lengths are equal."""
        if self.rows is None:
            return self
        lengths = np.diff(self.rows)
        width = int(lengths[0]) if len(lengths) else 0
        if (lengths != width).any():
            row = int((lengths != width).argmax())
            or_null = " A null list has 0." * (not (lengths[row] and width))
            raise BadDataError(
                f"{call}: here the lists must have equal lengths, but {name}[{row}] has "
                f"{lengths[row]} items and {name}[0] has {width}.{or_null}"
            )
        return Parsed(self.items, (len(lengths), width, *self.shape[1:]), self.codes)

    def among_nulls(self, nulls: np.ndarray) -> "Parsed":
        """Insert null rows where `nulls` is true. The result's shape starts as `nulls`."""
        width = math.prod(self.shape[1:])
        codes = np.full((nulls.size, width), -1)
        codes[~nulls.ravel()] = self.all_codes().reshape(self.shape[0], width)
        return Parsed(self.items, (*nulls.shape, *self.shape[1:]), codes.ravel())

    def picked(self, codes: np.ndarray) -> "Parsed":
        """The column that has these items as its categories. A code of -1 is a null."""
        own = codes if self.codes is None else np.append(self.codes, -1)[codes]
        return Parsed(self.items, codes.shape, own)


def tensor_of(array: np.ndarray | range) -> Tensor:
    """torch takes neither read-only arrays nor negative strides."""
    if isinstance(array, range):  # Listing a long one would take hours to run out of memory.
        return torch.arange(len(array), device="cpu").mul_(array.step).add_(array.start)
    if torch.compiler.is_compiling():
        return torch.from_numpy(array)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
