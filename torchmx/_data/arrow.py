"""Reads whatever has Arrow's PyCapsule interface. Only this module imports pyarrow."""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import types

from torchmx._data.objects import from_numpy, from_objects, packed
from torchmx._data.parsed import Parsed, Text, tensor_on

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_NARROW, _WIDE = (pa.string(), pa.binary()), (pa.large_string(), pa.large_binary())


def imported(call: str, name: str, data: Any) -> Any:
    """As an array or a chunked array, with no copy."""
    if isinstance(data, (pa.Array, pa.ChunkedArray)):
        return data
    try:
        return pa.chunked_array(data) if hasattr(data, "__arrow_c_stream__") else pa.array(data)
    except pa.ArrowException as error:
        raise TypeError(f"{call}: Arrow cannot read {name} ({error}). Cast it first.") from error


def from_arrow(call: str, name: str, data: Any, as_keys: bool) -> Parsed:
    array = imported(call, name, data)
    if types.is_struct(array.type):
        raise TypeError(
            f"{call}: {name} holds {array.type}. Pass one of its fields or columns "
            f"{[field.name for field in array.type]}."
        )
    try:
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        return _from_array(call, name, array, as_keys)
    except pa.ArrowException:  # Arrow lacks kernels for some types, and limits others to 2 GB.
        return _from_items(call, name, array, as_keys)


def _from_items(call: str, name: str, array: Any, as_keys: bool) -> Parsed:
    is_ragged = not isinstance(array.type, (pa.FixedSizeListType, pa.FixedShapeTensorType))
    return from_objects(call, name, array.to_pylist(), (len(array),), as_keys, is_ragged)


def _nulls_in(array: Any) -> np.ndarray:
    nulls: np.ndarray = array.is_null().to_numpy(zero_copy_only=False)
    return nulls


def _from_array(call: str, name: str, array: Any, as_keys: bool) -> Parsed:
    kind = array.type
    if isinstance(kind, _LISTS) and not types.is_map(kind):
        return _from_lists(call, name, array, as_keys)
    if types.is_dictionary(kind) and not kind.value_type.num_fields:
        codes = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return _from_array(call, name, array.dictionary, as_keys).picked(codes)
    if kind in (pa.string_view(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        array, kind = array.cast(pa.large_binary()), pa.large_binary()
    if types.is_null(kind) or not (kind in _NARROW + _WIDE or types.is_primitive(kind)):
        return _from_items(call, name, array, as_keys)
    if array.null_count:
        return _from_array(call, name, array.drop_null(), as_keys).among_nulls(_nulls_in(array))
    if types.is_primitive(kind):
        return from_numpy(call, name, array.to_numpy(zero_copy_only=False), as_keys)
    if not len(array):
        return Parsed(packed([]), (0,))
    _, offsets, data = array.buffers()
    all_offsets = _as_tensor(offsets, torch.int64 if kind in _WIDE else torch.int32)
    text = Text(_as_tensor(data, torch.uint8), all_offsets[array.offset :][: len(array) + 1])
    return Parsed(text, (len(array),))


def _from_lists(call: str, name: str, array: Any, as_keys: bool) -> Parsed:
    """`flatten` leaves out the null lists. If the size is fixed, their items are nulls."""
    try:
        inner = _from_array(call, name, array.flatten(), as_keys).dense(call, name)
    except (TypeError, ValueError):
        _from_items(call, name, array, as_keys)  # Its error has the place in the whole.
        raise
    if isinstance(array.type, pa.FixedSizeListType):
        shape = (len(array) - array.null_count, array.type.list_size, *inner.shape[1:])
        known = inner._replace(shape=shape)
        return known.among_nulls(_nulls_in(array)) if array.null_count else known
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return inner._replace(rows=np.append(0, lengths.cumsum(dtype=np.int64)))


def _as_tensor(buffer: Any, dtype: torch.dtype) -> torch.Tensor:
    """With no copy. torch has no read-only tensors, so it is given a writable view of the bytes."""
    if buffer is None:
        return tensor_on(b"", dtype)
    view: Any = (ctypes.c_char * buffer.size).from_address(buffer.address)
    view.owner = buffer
    return tensor_on(view, dtype)
