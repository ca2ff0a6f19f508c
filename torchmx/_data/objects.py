"""Reads Python's lists and NumPy's arrays."""

import itertools
import sys
from collections.abc import KeysView, Mapping, ValuesView
from types import NoneType
from typing import Any

import numpy as np
from torch import Tensor

from torchmx._arguments.dtypes import INTEGERS
from torchmx._arguments.errors import BadDataError
from torchmx._data.parsed import Parsed, Text
from torchmx._native.packing import pack

MAX_DEPTH = 64  # NumPy's limit on dimensions.


def _too_deep(call: str, name: str) -> ValueError:
    return ValueError(f"{call}: {name} contains itself, or is nested over {MAX_DEPTH} lists deep.")


def first_item(call: str, name: str, values: Any) -> Any:
    """The first leaf of nested lists. It raises for a cycle, in which a walk would not end."""
    for _ in range(MAX_DEPTH + 1):
        if not (isinstance(values, (list, tuple)) and values):
            return values
        values = values[0]
    raise _too_deep(call, name)


def _is_nan(x: Any) -> bool:
    return isinstance(x, (float, np.floating)) and bool(x != x)


def _is_null(x: Any) -> bool:
    """NaN counts as a null, as it does in pandas."""
    if isinstance(x, (int, str, list, tuple)):
        return False
    if x is None or x is np.ma.masked or _is_nan(x):
        return True
    pandas = sys.modules.get("pandas")
    return pandas is not None and (x is pandas.NA or x is pandas.NaT)


def is_row(x: Any) -> bool:
    if isinstance(x, (list, tuple, KeysView, ValuesView)):
        return True
    if isinstance(x, (int, float, str, bytes, Mapping)):
        return False
    return hasattr(x, "__len__") and hasattr(x, "__getitem__") and getattr(x, "shape", 1) != ()


def packed(items: list[Any]) -> Text | int:
    """The strings in Arrow's layout, or else the index of an item that is no string."""
    parts = pack(items)
    return parts if isinstance(parts, int) else Text.of_buffers(*parts)


def from_numpy(call: str, name: str, array: np.ndarray, as_keys: bool) -> Parsed:
    if isinstance(array, np.ma.MaskedArray):
        known = from_numpy(call, name, array.compressed(), as_keys)
        return known.dense(call, name).among_nulls(np.ma.getmaskarray(array))
    kind, flat = array.dtype.kind, np.asarray(array).reshape(-1)
    if kind in "UST" and not array.size:
        return Parsed(packed([]), array.shape)
    if kind in "OUST":
        return from_objects(call, name, flat.tolist(), array.shape, as_keys, array.ndim == 1)
    if kind not in "biufc" or array.dtype.char in "gG":
        raise TypeError(
            f"{call}: {name} must hold numbers or strings, but holds {array.dtype}. Convert it "
            "first, as astype('int64') does for dates."
        )
    if as_keys and kind == "f" and np.isnan(flat).all():  # pandas' dtype for a column of no keys.
        return Parsed([], array.shape, np.full(array.size, -1))
    return Parsed(flat.astype(flat.dtype.newbyteorder("="), copy=False), array.shape)


def from_objects(
    call: str,
    name: str,
    items: list[Any],
    shape: tuple[int, ...],
    as_keys: bool,
    is_column: bool = False,
) -> Parsed:
    """The items may be lists in their turn. Those of a column are ragged whatever their lengths."""
    level = Parsed(items, shape)
    while True:
        first = next((x for x in level.items if not _is_null(x)), None)
        if hasattr(first, "as_py"):  # Arrow's scalars.
            level = level._replace(
                items=[getattr(x, "as_py", lambda x=x: x)() for x in level.items]
            )
            continue
        if not is_row(first):
            return without_nulls(call, name, level, first, as_keys)
        if len(level.shape) > MAX_DEPTH:
            raise _too_deep(call, name)
        first_item(call, name, first)
        level, is_column = _one_deeper(call, name, level, is_column), False
        if isinstance(level.items, np.ndarray):
            return from_numpy(call, name, level.items, as_keys)._replace(
                shape=level.shape, rows=level.rows
            )


def _one_deeper(call: str, name: str, level: Parsed, is_column: bool) -> Parsed:
    lists = level.items
    kinds = set(map(type, lists)) - {list, tuple}
    if kinds and kinds <= {np.ndarray, NoneType} and all(getattr(x, "ndim", 1) for x in lists):
        lists = [() if x is None else x for x in lists]  # As pandas reads Parquet's lists.
    elif kinds:
        lists = [() if _is_null(x) else x for x in lists]  # A null list has no items.
        for i, x in enumerate(lists):
            if not is_row(x):
                raise BadDataError(f"{call}: {name} holds lists, but {level.describe(name, i)}.")
    lengths, rows = list(map(len, lists)), level.rows
    are_equal = min(lengths) == max(lengths)
    if len(level.shape) == 1 and rows is None and (is_column or not are_equal):
        rows, shape = np.cumsum([0, *lengths]), (sum(lengths),)
    elif are_equal:
        shape = (*level.shape, lengths[0])  # type: ignore[assignment]
    else:
        other = next(i for i, length in enumerate(lengths) if length != lengths[0])
        raise BadDataError(
            f"{call}: only the lists of the first level may differ in length, but "
            f"{level.place(name, other)} has {lengths[other]} items and {level.place(name, 0)} "
            f"has {lengths[0]}."
        )
    return Parsed(_joined(lists), shape, None, rows)


def _joined(lists: list[Any]) -> Any:
    """Concatenate lists. Vectors of numbers of one dtype give an array, and others a list."""
    if len(lists) == 1 and type(lists[0]) is list:
        return lists[0]
    full = [x for x in lists if len(x)]
    if full and all(isinstance(x, Tensor) and x.dtype in INTEGERS for x in full):
        full = [x.numpy(force=True) for x in full]
    if set(map(type, full)) == {np.ndarray} and len({(x.dtype, x.ndim) for x in full}) == 1:
        if full[0].ndim == 1 and full[0].dtype.kind in "iuf":
            return np.concatenate(full)
        if full[0].ndim == 1 and full[0].dtype.kind == "O":
            return np.concatenate(full).tolist()
    return list(itertools.chain.from_iterable(full))


def without_nulls(call: str, name: str, level: Parsed, first: Any, as_keys: bool) -> Parsed:
    """For items that are no lists. `first` is the first that is not null."""
    items, is_text = level.items, isinstance(first, (str, bytes))
    if is_text and isinstance(text := packed(items), Text):
        return Parsed(text, level.shape, None, level.rows)
    if not is_text and set(map(type, items)) <= ({int} if as_keys else {int, float}):
        return level
    keeps_nan = not (is_text or as_keys)
    nulls = [type(x) is not str and _is_null(x) and not (keeps_nan and _is_nan(x)) for x in items]
    if any(nulls):
        known = [x for x, is_null in zip(items, nulls, strict=True) if not is_null]
        codes = Parsed(known, (len(known),)).among_nulls(np.array(nulls)).codes
        level = level._replace(items=known, codes=codes)
    if not is_text:
        return level
    text = packed(level.items)
    if isinstance(text, int):
        raise not_text(call, name, level, text)
    return level._replace(items=text)


def not_text(call: str, name: str, found: Parsed, item: int) -> TypeError:
    return TypeError(
        f"{call}: each of {name} must be bytes or a str that UTF-8 can encode, but "
        f"{found.describe(name, item)}."
    )
