"""Turns the numbers that users pass, in lists and arrays, into tensors."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.checks import check_dense
from torchmx._arguments.dtypes import INTEGERS, as_signed
from torchmx._data import Parsed
from torchmx._ops.tables.narrowing import converted


def numbers_in(call: str, name: str, found: Parsed, dtype: torch.dtype | None = None) -> Tensor:
    """The items of `found`, which are not text, as a tensor. `dtype` is for Python's integers."""
    items = found.items
    if isinstance(items, np.ndarray):
        return _data.tensor_of(items)
    if not len(items):
        return torch.empty(0, dtype=dtype or torch.int64, device="cpu")
    if isinstance(items, range) and (dtype is not torch.uint64 or min(items[0], items[-1]) >= 0):
        whole = _data.tensor_of(items)
        return whole.view(dtype) if dtype is torch.uint64 else whole
    try:
        tensor = _from_list(items, dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise _unreadable(call, name, found, dtype) from error
    if tensor.dim() > 1:
        raise _unreadable(call, name, found, dtype)
    if tensor.is_floating_point() and tensor.isinf().any():  # Python's floats have a wider range.
        wide = torch.tensor(items, dtype=torch.float64, device="cpu")
        return converted(call, name, wide, tensor.dtype)
    return tensor


def _from_list(items: Any, dtype: torch.dtype | None) -> Tensor:
    try:
        tensor = torch.tensor(items, device="cpu")
        if dtype is not torch.uint64 or tensor.dtype is not torch.int64:
            return tensor
    except (TypeError, ValueError, RuntimeError, OverflowError):
        if not all(isinstance(item, numbers.Integral) for item in items):
            raise
        items = list(map(int, items))  # torch cannot mix NumPy's unsigned integers with others.
        if dtype is not torch.uint64 and max(items) < 2**63:
            return torch.tensor(items, device="cpu")
    return torch.from_numpy(np.array(list(map(int, items)), dtype=np.uint64))


def _unreadable(call: str, name: str, found: Parsed, dtype: torch.dtype | None) -> TypeError:
    items, known = found.items, (int, float, complex, np.number, np.bool_)
    others = [i for i, x in enumerate(items) if not isinstance(x, known) and not torch.is_tensor(x)]
    if not others:
        others = [
            i for i, x in enumerate(items) if not np.ndim(x) and not -(2**63) <= x.real < 2**64
        ]
    if not others:  # Negative numbers are beside those that only uint64 holds.
        others = [i for i, x in enumerate(items) if np.ndim(x) or x.real < 0]
    return TypeError(
        f"{call}: {name} must be a tensor, or an array or list of numbers that fit one dtype, but "
        f"{found.describe(name, others[0] if others else 0)}."
    )


def arranged(call: str, name: str, found: Parsed, items: Tensor) -> Tensor:
    """The items in their places. A null is NaN among floats, and otherwise an error."""
    if found.codes is None:
        return items.view(found.shape)
    if not (items.is_floating_point() or items.is_complex()):
        found.refuse_nulls(call, name)
    elif found.has_nulls():
        items = torch.cat([items, items.new_full([1], math.nan)])
    places = _data.tensor_of(found.codes).long()
    return as_signed(items)[places].view(items.dtype).view(found.shape)


def as_values(
    call: str, name: str, data: Any, dtype: torch.dtype, device: torch.device, casts: bool = False
) -> Tensor:
    """Values in a table's dtype. Floats may be rounded; any other loss is an error.

    Tensors and NumPy's arrays are judged by their dtype, unless `casts`, and the rest by its items.
    """
    if isinstance(data, (bool, int, float, complex)):
        _check_holds(call, name, dtype, data)
        return torch.full((), data, dtype=dtype, device=device)
    if isinstance(data, Tensor):
        check_dense(call, name, data)
        return _cast(call, name, data.detach(), dtype, casts).to(device).resolve_conj()
    found = _data.read(call, name, data).dense(call, name)
    if isinstance(found.items, np.ndarray):
        items = _data.tensor_of(found.items)
        items = items if found.codes is not None else items.view(found.shape)
        items = _cast(call, name, items, dtype, casts or not isinstance(data, np.ndarray))
    else:
        items = _from_items(call, name, found.listed_items(), dtype)
    return arranged(call, name, found, items).to(device)


def _cast(call: str, name: str, values: Tensor, dtype: torch.dtype, by_items: bool) -> Tensor:
    if values.dtype is dtype or widens(values.dtype, dtype):
        return converted(call, name, values, dtype)
    if not by_items:
        raise TypeError(f"{call}: the table's values are {dtype}, but {name} is {values.dtype}.")
    if values.dtype in INTEGERS and values.numel():
        array = values.numpy(force=True)
        for extreme in (array.min(), array.max()):
            _check_holds(call, name, dtype, int(extreme))
        return values.to(dtype)
    return _from_items(call, name, values.flatten().tolist(), dtype).view(values.shape)


def _from_items(call: str, name: str, items: list[Any], dtype: torch.dtype) -> Tensor:
    if not set(map(type, items)) <= {int, float}:
        items = [x.item() if isinstance(x, (Tensor, np.generic)) else x for x in items]
    for item in _hardest_to_hold(items, dtype):
        _check_holds(call, name, dtype, item)
    return torch.tensor(items, dtype=dtype, device="cpu")


def _hardest_to_hold(items: list[Any], dtype: torch.dtype) -> list[Any]:
    if not items or not set(map(type, items)) <= {int, float if dtype.is_floating_point else int}:
        return items
    finite = [item for item in items if -math.inf < item < math.inf] or [0]
    return [min(finite), max(finite)]


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether converting can lose no more than a float's rounding or range."""
    if source in INTEGERS and target in INTEGERS:
        wide, narrow = torch.iinfo(target), torch.iinfo(source)
        return wide.min <= narrow.min and narrow.max <= wide.max
    return target.is_complex or (target.is_floating_point and not source.is_complex)


def _check_holds(call: str, name: str, dtype: torch.dtype, number: Any) -> None:
    if not isinstance(number, (numbers.Number, np.bool_)):
        raise TypeError(f"{call}: the table's values are {dtype}, but {name} holds {number!r}.")
    value: Any = number
    if dtype.is_complex:
        holds = not any(
            torch.finfo(dtype).max < abs(x) < math.inf for x in (value.real, value.imag)
        )
    elif isinstance(value, complex):
        holds = False
    elif dtype.is_floating_point:
        holds = not torch.finfo(dtype).max < abs(value) < math.inf
    elif dtype is torch.bool:
        holds = value in (0, 1)
    else:
        holds = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not holds:
        raise ValueError(
            f"{call}: the table's values are {dtype}, which cannot hold {name} {value}. A table's "
            "value_dtype is chosen when it or its initializer is made."
        )
