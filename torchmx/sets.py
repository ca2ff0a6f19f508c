"""Set operations by hashing, on integers and strings."""

import math
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from torchmx import _data
from torchmx._core.arguments import as_int, require_flag
from torchmx._core.checks import check_integers, check_same_device
from torchmx._core.dtypes import as_signed
from torchmx._ops.tables import sets
from torchmx.strings import Strings, items_in, strings_of
from torchmx.tables._keys import columns
from torchmx.tables._keys.convert import numbers_in
from torchmx.tables._keys.queries import Queries, queries_of
from torchmx.tables._keys.structure import held_in, is_structured, map_stored

CPU = torch.device("cpu")


def unique(
    input: Any,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct values in order of first appearance, where ``torch.unique`` sorts them.

    Args:
        input: Integers or strings: a tensor, :class:`Strings`, array, column or list, with no null.
        return_index: Whether to return where each value first is in the flattened input.
        return_inverse: Whether to return the place of each element among the values.
        return_counts: Whether to return how often each value occurs.
        dim: If given, the elements are the slices along it: ``dim=0`` finds the distinct rows.

    Returns:
        The values, as a tensor or ``Strings``. If more is asked for, a tuple of those and then the
        index, the inverse and the counts. It waits for the device.

    Example:
        >>> unique(torch.tensor([7, 3, 7, 9]), return_inverse=True, return_counts=True)
        (tensor([7, 3, 9]), tensor([0, 1, 0, 2]), tensor([2, 1, 1]))
    """
    flags = {
        "return_index": return_index,
        "return_inverse": return_inverse,
        "return_counts": return_counts,
    }
    for name, flag in flags.items():
        require_flag("unique", name, flag)
    queries = _read("unique", "input", input, CPU)
    if queries.source is not None:
        queries.source.refuse_nulls("unique", "input")
    keys, shape = queries.keys, queries.shape
    if dim is None and queries.codes is not None:  # Arrow's categories may repeat.
        codes = queries.places() - 1
        numbers = sets.unique(*columns.operands_of(keys), False)[0].index_select(0, codes)
        inverse, index, counts = sets.unique(numbers, None, False, return_counts)
        values, inverse = _taken(keys, codes[index]), queries.in_rows(inverse.view(shape))
    elif dim is None:
        inverse, index, counts = sets.unique(*columns.operands_of(keys), return_counts)
        values, inverse = _taken(columns.flat(keys), index), queries.in_rows(inverse.view(shape))
    else:
        keys = queries.present()
        if queries.source is not None:
            shape = torch.Size(queries.source.dense("unique", "input").shape)
        values, index, inverse, counts = _unique_slices(keys, shape, dim, return_counts)
    asked = [x for x, flag in zip((index, inverse, counts), flags.values(), strict=True) if flag]
    return (values, *asked) if asked else values


def isin(elements: Any, test_elements: Any) -> Tensor:
    """Return whether each element is among the test elements, as a bool tensor of their shape.

    Both are integers, or both strings, in any form that a table takes. A null, on either side,
    equals nothing. To test against the same elements often, make a :class:`HashTable` of them.

    Example:
        >>> isin(["oak", "ash", None], ["elm", "oak", None])
        tensor([ True, False, False])
    """
    if is_structured(elements):
        return map_stored("isin", elements, lambda stored: isin(stored, test_elements))
    given = [x for x in (elements, test_elements) if isinstance(x, (Tensor, Strings))]
    device = given[0].device if given else CPU
    queries = _read("isin", "elements", elements, device)
    tests = _read("isin", "test_elements", held_in(test_elements), device)
    found: Tensor = queries.in_rows(queries.spread(_among(queries.keys, tests.present()), False))
    return found


def _read(call: str, name: str, data: Any, device: torch.device) -> Queries:
    """Only lists and arrays go to `device`."""
    if isinstance(data, (Tensor, Strings)):
        queries = Queries(data)
    else:
        found = _data.read(call, name, list(data) if isinstance(data, Set) else data, as_keys=True)
        reader = items_in if isinstance(found.items, _data.Text) else numbers_in
        queries = queries_of(found, reader(call, name, found), device)
    if isinstance(queries.keys, Tensor):
        check_integers(call, name, queries.keys)
    return queries


def _taken(keys: Any, index: Tensor) -> Any:
    """As `columns.take`, by ops that a compiler can trace."""
    if isinstance(keys, Tensor):
        return columns.take(keys, index)
    return strings_of(
        *torch.ops.torchmx.take_strings(keys.data, keys.offsets, index, keys.data[:0])
    )


def _numbered(keys: Strings) -> Tensor:
    """Flat integers that are equal where the strings are."""
    return sets.unique(keys.data, keys.offsets, False, False)[0]


def _unique_slices(keys: Any, shape: torch.Size, dim: int, with_counts: bool) -> tuple[Any, ...]:
    if not -len(shape) <= as_int("unique", "dim", dim) < len(shape):
        raise ValueError(f"unique: dim is {dim}, but input has {len(shape)} dimensions.")
    integers = (keys if isinstance(keys, Tensor) else _numbered(keys)).view(shape)
    rows = integers.movedim(dim, 0)
    width = math.prod(rows.shape[1:])
    rows = rows.reshape(shape[dim], width) if width else rows.new_zeros(shape[dim], 1)
    inverse, index, counts = sets.unique(rows, None, True, with_counts)
    if isinstance(keys, Tensor):
        return as_signed(integers).index_select(dim, index).view(keys.dtype), index, inverse, counts
    places = torch.arange(math.prod(shape), device=keys.device).view(shape).index_select(dim, index)
    values = _taken(keys, places)
    return strings_of(values.data, values.offsets, places.shape), index, inverse, counts


def _among(keys: Any, tests: Any) -> Tensor:
    if isinstance(keys, Tensor) and isinstance(tests, Tensor):
        return sets.isin(keys, tests)
    if isinstance(keys, Tensor) or isinstance(tests, Tensor):
        if 0 in keys.shape or 0 in tests.shape:  # An empty list does not say what it would hold.
            return torch.zeros(keys.shape, dtype=torch.bool, device=keys.device)
        raise TypeError("isin: elements and test_elements must both be integers, or both strings.")
    check_same_device("isin", "test_elements", tests.data, "elements", keys.data)
    return sets.isin_strings(keys.data, keys.offsets, tests.data, tests.offsets).view(keys.shape)
