"""Picks the reader for some data by its library. An index, as in pandas, is ignored."""

import importlib.util
import numbers
import sys
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Proxy

from torchmx._arguments.convert import require_tensor
from torchmx._data.objects import from_numpy, from_objects, without_nulls
from torchmx._data.parsed import Parsed, Text, tensor_of
from torchmx._torch.exporters import refuse_recording


def _is_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__")


def is_array(data: Any) -> bool:
    return hasattr(data, "__array__") or _is_arrow(data)


def read(call: str, name: str, data: Any, as_keys: bool = False) -> Parsed:
    """NaN is a null among strings, and with `as_keys` among Python's integers too."""
    if type(data) is list and data and type(data[0]) in (int, str):  # The most common input.
        return without_nulls(call, name, Parsed(data, (len(data),)), data[0], as_keys)
    if isinstance(data, np.ndarray):
        return from_numpy(call, name, data, as_keys)
    if isinstance(data, range) and max(map(abs, (data.start, data.stop, data.step))) <= 2**62:
        return Parsed(data, (len(data),))
    if isinstance(data, Proxy):
        refuse_recording(call, "torch.fx.symbolic_trace")
    if isinstance(data, (list, tuple, int, float, str, bytes)) or not is_array(data):
        return from_objects(call, name, [data], (), as_keys)
    if hasattr(type(data), "columns"):
        return _from_frame(call, name, data, as_keys)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.MultiIndex):
        return _from_frame(call, name, data.to_frame(allow_duplicates=True), as_keys)
    if pandas and isinstance(
        data, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return _from_pandas(call, name, getattr(data, "array", data), as_keys)
    if not _is_arrow(data):
        return from_numpy(call, name, np.asarray(data), as_keys)
    if importlib.util.find_spec("pyarrow"):
        from torchmx._data.arrow import from_arrow

        return from_arrow(call, name, data, as_keys)
    if not hasattr(data, "to_list"):
        raise TypeError(f"{call}: {name} is Arrow data. To read it, pip install pyarrow.")
    if data.dtype.is_numeric() and not data.null_count():  # polars does not bring pyarrow.
        return from_numpy(call, name, np.asarray(data), as_keys)
    is_ragged = not hasattr(data.dtype, "shape")
    return from_objects(call, name, data.to_list(), (len(data),), as_keys, is_ragged)


def _from_pandas(call: str, name: str, array: Any, as_keys: bool) -> Parsed:
    pandas = sys.modules["pandas"]
    if isinstance(array, pandas.Categorical):
        if len(array.categories) > len(array):
            used, codes = np.unique(array.codes, return_inverse=True)
            start = int(len(used) > 0 and used[0] < 0)  # After the code of the nulls.
            categories, codes = array.categories[used[start:]], codes - start
        else:
            categories, codes = array.categories, array.codes
        known = read(call, name, categories, as_keys)
        if known.rows is None and len(known.shape) == 1:
            return known.picked(codes)
    elif isinstance(array, pandas.arrays.ArrowExtensionArray):
        return read(call, name, array.__arrow_array__(), as_keys)
    elif not isinstance(array, pandas.arrays.NumpyExtensionArray) and array.isna().any():
        nulls = np.asarray(array.isna())
        return from_numpy(call, name, np.asarray(array[~nulls]), as_keys).among_nulls(nulls)
    return from_numpy(call, name, np.asarray(array), as_keys)


def _from_frame(call: str, name: str, frame: Any, as_keys: bool) -> Parsed:
    """As a matrix. Each column has a dtype and nulls of its own."""
    if hasattr(frame, "iloc"):
        columns = [column for _, column in frame.items()]
    elif hasattr(frame, "get_columns"):
        columns = frame.get_columns()
    else:  # Arrow keeps a pandas index as a column.
        pairs = zip(frame.column_names, frame.columns, strict=True)
        columns = [column for own, column in pairs if not own.startswith("__index_level_")]
    if not len(columns):
        raise ValueError(f"{call}: {name} is a data frame with no columns.")
    parts = [read(call, f"column {i} of {name}", x, as_keys) for i, x in enumerate(columns)]
    for i, part in enumerate(parts):
        if part.rows is not None or len(part.shape) > 1:
            raise TypeError(f"{call}: column {i} of {name} holds lists. Pass that column alone.")
    shape = (parts[0].shape[0], len(parts))
    arrays = [x.items for x in parts if x.codes is None and isinstance(x.items, np.ndarray)]
    if len(arrays) == len(parts) and len({x.dtype for x in arrays}) == 1:
        return Parsed(np.stack(arrays, 1).ravel(), shape)  # Without codes, it is read much faster.
    starts = np.cumsum([0] + [part.item_count for part in parts])
    codes = [
        np.where(x.all_codes() < 0, -1, x.all_codes() + starts[i]) for i, x in enumerate(parts)
    ]
    order = np.stack(codes, 1).ravel()
    if not all(isinstance(part.items, np.ndarray) for part in parts):
        items = [item for part in parts for item in part.listed_items()] + [None]
        return from_objects(call, name, [items[i] for i in order.tolist()], shape, as_keys)
    joined = np.concatenate([part.items for part in parts])
    if joined.dtype.kind == "f" and all(part.items.dtype.kind in "iub" for part in parts):
        listed = [item for part in parts for item in part.listed_items()]  # int64 and uint64.
        return Parsed(listed, shape, order)
    return Parsed(joined, shape, order)


def as_weights(call: str, name: str, data: Any) -> Tensor:
    """An array keeps its dtype, and Python's numbers become float64."""
    found = read(call, name, data).dense(call, name)
    found.refuse_nulls(call, name)
    items = found.items
    if isinstance(items, range):
        return tensor_of(items)
    if not isinstance(items, np.ndarray):
        listed = found.listed_items()
        if isinstance(items, Text) or not set(map(type, listed)) <= {int, float}:
            for i, item in enumerate(listed):
                if not (isinstance(item, numbers.Real) or hasattr(type(item), "__float__")):
                    raise TypeError(f"{call}: {name} must be numbers: {found.describe(name, i)}.")
            listed = list(map(float, listed))
        items = np.array(listed, np.float64)
    return tensor_of(items if found.codes is None else items[found.codes]).view(found.shape)


def as_tensor_of_weights(call: str, name: str, data: Any) -> Tensor:
    """For a sampler, which takes an array or a column in place of a tensor, but no list."""
    if isinstance(data, Tensor) or not is_array(data):
        require_tensor(call, name, data)
        tensor: Tensor = data
        return tensor
    return as_weights(call, name, data)
