"""Set operations by hashing, on integers and strings."""

from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_same_device
from torchmx._arguments.convert import as_int, require_flag
from torchmx._ops.tables import sets
from torchmx.strings import Strings
from torchmx.tables._keys import columns
from torchmx.tables._keys.queries import Queries, read_any_keys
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
    dim = None if dim is None else as_int("unique", "dim", dim)
    if isinstance(input, Tensor):
        results = sets.unique_integers(input, dim=dim, **flags)
    else:
        queries = read_any_keys("unique", "input", input, CPU)
        values, *others = _unique_items(queries, return_counts, dim)
        results = [values] + [x for x, flag in zip(others, flags.values(), strict=False) if flag]
    return tuple(results) if len(results) > 1 else results[0]


def _unique_items(queries: Queries, with_counts: bool, dim: int | None) -> tuple[Any, ...]:
    """The values, index, inverse and any counts of strings, a list or a column."""
    keys, shape = columns.flat(queries.keys), tuple(queries.shape)
    if queries.source is not None:
        queries.source.refuse_nulls("unique", "input")
        shape = shape if dim is None else queries.source.dense("unique", "input").shape
    if queries.codes is None and dim is None:
        inverse, index, counts = sets.unique(*columns.operands_of(keys), with_counts)
        return columns.take(keys, index), index, queries.in_rows(inverse.view(shape)), counts
    # Number the items, since they may be strings, and Arrow's categories may repeat.
    numbers, firsts, _ = sets.unique(*columns.operands_of(keys), False)
    if queries.codes is not None:
        numbers = numbers.index_select(0, queries.places() - 1)
    found, index, inverse, *rest = sets.unique_integers(
        numbers.view(shape), return_index=True, return_inverse=True, return_counts=True, dim=dim
    )
    values = columns.take(keys, firsts.index_select(0, found.flatten()))
    inverse = queries.in_rows(inverse) if dim is None else inverse
    return columns.kind_of(keys).unflatten(values, found.shape), index, inverse, *rest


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
    queries = read_any_keys("isin", "elements", elements, device)
    tests = read_any_keys("isin", "test_elements", held_in(test_elements), device)
    found: Tensor = queries.in_rows(queries.spread(_among(queries.keys, tests.present()), False))
    return found


def _among(keys: Any, tests: Any) -> Tensor:
    if isinstance(keys, Tensor) and isinstance(tests, Tensor):
        return sets.isin(keys, tests)
    if isinstance(keys, Tensor) or isinstance(tests, Tensor):
        if 0 in keys.shape or 0 in tests.shape:  # An empty list does not say what it would hold.
            return torch.zeros(keys.shape, dtype=torch.bool, device=keys.device)
        raise TypeError("isin: elements and test_elements must both be integers, or both strings.")
    check_same_device("isin", "test_elements", tests.data, "elements", keys.data)
    return sets.isin_strings(keys.data, keys.offsets, tests.data, tests.offsets).view(keys.shape)
