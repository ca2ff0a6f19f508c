"""A batch of strings as two tensors."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.convert import as_shape, require_tensor
from torchmx._backend import kernels
from torchmx._native.packing import unpack as unpack_buffers
from torchmx._ops.tables import strings as text
from torchmx._state.packed_state import from_pickle, to_pickle
from torchmx._torch.compat import is_exporting, register_collation, register_tensor_bundle
from torchmx._torch.modes import can_look, is_transformed

__all__ = ["Strings"]


class Strings:
    """Strings of any shape, packed so that they compile, export and move to a GPU.

    They are indexed, sliced and iterated as a tensor is, but that one string comes as a ``str``.

    Args:
        values: A ``str`` or ``bytes``, nested lists of them, or NumPy, pandas, polars or Arrow
            data, with no null. Arrow's string and binary arrays are used without a copy.

    Attributes:
        data: The UTF-8 bytes, as a uint8 tensor.
        offsets: String ``i``, in row-major order, is ``data[offsets[i]:offsets[i + 1]]``.

    Example:
        >>> words = Strings([["naïve", "café"], ["", b"raw"]])
        >>> words.shape, words.tolist()
        (torch.Size([2, 2]), [['naïve', 'café'], ['', 'raw']])
    """

    data: Tensor
    offsets: Tensor
    # The shape, with -1 first where the offsets imply it, so that the batch size can be dynamic.
    _dims: tuple[int, ...]
    _has_any_batch_size = False  # Whether `with_any_batch_size` made them.

    def __init__(self, values: Any) -> None:
        source = values if isinstance(values, Strings) else as_strings("Strings", "values", values)
        self.data, self.offsets, self._dims = source.data, source.offsets, source._dims

    @classmethod
    def from_tensors(
        cls, data: Tensor, offsets: Tensor, shape: Sequence[int] | None = None
    ) -> "Strings":
        """Wrap the two attributes, with no copy. The default shape is a vector's."""
        call = "Strings.from_tensors"
        require_tensor(call, "data", data)
        require_tensor(call, "offsets", offsets)
        # Otherwise the kernels check them as they use them.
        if can_look(data) and can_look(offsets) and not is_transformed():
            kernels.check_strings(call, data, offsets, True)
        if shape is None:
            return strings_of(data, offsets)
        count, sizes = offsets.shape[0] - 1, as_shape(call, shape)
        try:
            return strings_of(data, offsets, offsets[1:].view(sizes).shape)
        except RuntimeError:
            raise ValueError(f"{call}: {count} strings cannot have shape {tuple(sizes)}.") from None

    @property
    def shape(self) -> torch.Size:
        if self._dims and self._dims[0] == -1:
            inner = self._dims[1:]
            return torch.Size([(self.offsets.shape[0] - 1) // math.prod(inner), *inner])
        return torch.Size(self._dims)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Strings":
        """Return the same strings on ``device``."""
        parts = (self.data, self.offsets)
        if {self.device.type, torch.device(device).type} == {"cpu", "cuda"}:
            parts = _own_part_of(*parts)
        data, offsets = (x.to(device, non_blocking=non_blocking) for x in parts)
        return _assemble(data, offsets, self._dims)

    def pin_memory(self) -> "Strings":
        """Return a copy in pinned memory, as a ``DataLoader`` with ``pin_memory=True`` asks."""
        data, offsets = (x.pin_memory() for x in _own_part_of(self.data, self.offsets))
        return _assemble(data, offsets, self._dims)

    def tolist(self) -> Any:
        """Return nested lists of ``str``. Bytes that are not UTF-8 become surrogate escapes."""
        items = np.empty(math.prod(self.shape), dtype=object)
        items[:] = unpack(self, decode=True)
        return items.reshape(self.shape).tolist()

    def __len__(self) -> int:
        if not self._dims:
            raise TypeError("len() of 0-dim Strings")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """A row, or a slice of rows with step 1, shares its memory. Anything else is a copy."""
        found = self._indexed(index)
        return found if found._dims else unpack(found, decode=True)[0]

    def _indexed(self, index: Any) -> "Strings":
        shape = self.shape
        width = math.prod(shape[1:])
        if shape and isinstance(index, (int, np.integer)) and not isinstance(index, bool):
            if not -shape[0] <= index < shape[0]:
                raise IndexError(f"Strings: index {index} is out of range for {shape[0]} rows.")
            start = operator.index(index) % shape[0] * width
            return strings_of(self.data, self.offsets[start : start + width + 1], shape[1:])
        if shape and isinstance(index, slice):
            rows = range(shape[0])[index]
            if rows.step == 1:
                offsets = self.offsets[rows.start * width :][: len(rows) * width + 1]
                return strings_of(self.data, offsets, (len(rows), *shape[1:]))
            index = rows.start + rows.step * torch.arange(len(rows), device=self.device)
        positions = _positions(shape, index, self.device)
        parts = text.take(self.data, self.offsets, positions, self.data[:0])
        return strings_of(*parts, positions.shape)

    def __getitems__(self, indices: list[int]) -> "Strings":
        """A `DataLoader` takes a batch of a data set this way."""
        return self._indexed(list(indices))

    def __iter__(self) -> Iterator[Any]:
        if len(self._dims) == 1:
            starts = range(0, len(self), 4096)
            return (x for start in starts for x in unpack(self[start : start + 4096], decode=True))
        return (self[row] for row in range(len(self)))

    def __contains__(self, string: object) -> bool:
        return string in unpack(self, decode=isinstance(string, str))

    def __getstate__(self) -> dict[str, Any]:
        # A pickled tensor takes all of its storage along.
        data, offsets = (
            from_pickle(*to_pickle(x))
            if _is_plain(x) and x.nbytes < x.untyped_storage().nbytes()
            else x
            for x in _own_part_of(self.data, self.offsets)
        )
        return {**vars(self), "data": data, "offsets": offsets}

    def __repr__(self) -> str:
        few = math.prod(self.shape) <= 20 and _is_plain(self.data)
        return f"Strings({self.tolist()!r})" if few else f"Strings(shape={tuple(self.shape)})"


def _positions(shape: torch.Size, index: Any, device: torch.device) -> Tensor:
    """Those of the strings that an index picks. A list of rows takes no time for the other rows."""
    if isinstance(index, (list, np.ndarray)):
        index = torch.as_tensor(index, dtype=None if len(index) else torch.int64, device=device)
    if not (shape and isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)):
        return torch.arange(math.prod(shape), device=device).view(shape)[index]
    rows, width = index.to(device, torch.int64), math.prod(shape[1:])
    outside = rows[(rows < -shape[0]) | (rows >= shape[0])]
    if len(outside):
        raise IndexError(f"Strings: index {int(outside[0])} is out of range for {shape[0]} rows.")
    starts = rows.where(rows >= 0, rows + shape[0]) * width
    return (starts[..., None] + torch.arange(width, device=device)).view(rows.shape + shape[1:])


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta and not torch.compiler.is_compiling()


def _own_part_of(data: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Strings sliced from an Arrow array point into the bytes of that whole array."""
    if not _is_plain(offsets):
        return data, offsets
    start, end = int(offsets[0]), int(offsets[-1])
    return data[start:end], from_pickle(*to_pickle(offsets - start)) if start else offsets


def _assemble(data: Tensor, offsets: Tensor, dims: Sequence[int]) -> Strings:
    strings = object.__new__(Strings)
    strings.data, strings.offsets, strings._dims = data, offsets, tuple(dims)
    return strings


def strings_of(data: Tensor, offsets: Tensor, shape: Sequence[int] = (-1,)) -> Strings:
    """Wrap two tensors, unchecked. Kernels check offsets as they use them."""
    implied = len(shape) > 0 and math.prod(shape[1:]) > 0
    return _assemble(data, offsets, (-1, *shape[1:]) if implied else shape)


def with_any_batch_size(strings: Strings) -> Strings:
    """Lets an exported program take a batch of one string, or none."""
    if not is_exporting() or strings._has_any_batch_size or strings._dims[:1] != (-1,):
        return strings
    offsets = text.offsets_of_any_batch(strings.offsets, math.prod(strings._dims[1:]))
    strings = _assemble(strings.data, offsets, strings._dims)
    strings._has_any_batch_size = True
    return strings


def unpack(strings: Strings, decode: bool) -> list[Any]:
    """A flat list of `str`, or of `bytes`."""
    parts = _data.Text(strings.data, strings.offsets).as_arrays()
    items: list[Any] = unpack_buffers(*parts, decode)
    return items


def items_in(call: str, name: str, found: _data.Parsed) -> Strings:
    """The items of `found`, which must be strings."""
    items = found.items
    if not isinstance(items, _data.Text):
        if len(items):
            raise _data.not_text(call, name, found, 0)
        items = _data.packed([])
    return strings_of(*items)


def strings_in(call: str, name: str, found: _data.Parsed) -> Strings:
    found = found.dense(call, name)
    found.refuse_nulls(call, name)
    items = items_in(call, name, found)
    parts = (items.data, items.offsets)
    if found.codes is not None:
        parts = text.take(*parts, _data.tensor_of(found.codes), items.data[:0])
    return strings_of(*parts, found.shape)


def as_strings(call: str, name: str, values: Any) -> Strings:
    if isinstance(values, Tensor):
        raise TypeError(f"{call}: {name} must be strings, but are a tensor of {values.dtype}.")
    return strings_in(call, name, _data.read(call, name, values, as_keys=True))


def joined(pieces: Sequence[Strings]) -> Strings:
    """All their strings, as a vector."""
    parts = [_own_part_of(piece.data, piece.offsets) for piece in pieces]
    lengths = torch.cat([offsets.diff() for _, offsets in parts])
    return strings_of(torch.cat([data for data, _ in parts]), text.offsets_of(lengths))


def _collate(batch: Sequence[Strings], **options: Any) -> Strings:
    if isinstance(batch, Strings):
        return batch
    for i, sample in enumerate(batch):
        if getattr(sample, "shape", None) != batch[0].shape:
            raise ValueError(
                f"Strings: to be collated, samples must have one shape, but sample {i} differs "
                f"from the first's, {tuple(batch[0].shape)}. Pass collate_fn=list: tables read "
                "such a list, as ragged if its lengths differ."
            )
    whole = joined(batch)
    return strings_of(whole.data, whole.offsets, (len(batch), *batch[0].shape))


register_collation(Strings, _collate)
register_tensor_bundle(Strings, "torchmx.Strings", ("data", "offsets"), "_dims", _assemble)
torch.serialization.add_safe_globals([Strings])
