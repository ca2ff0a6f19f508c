"""The ops behind `unique` and `isin`. strings.py says how they take keys of any kind."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import check_integers, check_same_device
from torchmx._core.compat import active_fake_mode
from torchmx._core.dtypes import as_signed
from torchmx._native.constants import BUILD, MOST_NUMBERED
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import contains, empty_slots, new_seed
from torchmx._ops.tables.strings import (
    check_offsets,
    check_text,
    checked_batch,
    identify,
    index_strings,
)

# Comparing with so few test elements, one by one, is quicker than hashing.
FEW_TESTS = 3


class Distinct(NamedTuple):
    """The distinct keys of a flat batch, numbered as csrc/tables/distinct.h says."""

    inverse: Tensor  # For each key, its number.
    firsts: Tensor  # For each number, where its key first is.
    counts: Any  # For each number, if they were asked for.
    sizes: list[int]  # How many numbers each rank has.


def _count_of(keys: Tensor, offsets: Tensor | None, tuples: bool) -> int:
    count = math.prod(checked_batch("unique", keys, offsets, tuples))
    if type(count) is int and count > MOST_NUMBERED:
        raise ValueError(f"unique: it takes up to {MOST_NUMBERED:,} keys, but there are {count:,}.")
    return count


def distinct(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool = False, ranks: int = 1
) -> Distinct:
    """It waits for the device. `firsts` and `counts` hold memory enough for every key."""
    count = _count_of(keys, offsets, tuples)
    inverse, firsts = (keys.new_empty(count, dtype=torch.int64) for _ in range(2))
    counts = torch.empty_like(firsts) if with_counts else None
    if not count:
        return Distinct(inverse, firsts, counts, [0] * ranks)
    sizes = firsts.new_empty(ranks)
    results = (sizes, inverse, firsts, counts)
    while kernels.distinct(keys, offsets, tuples, new_seed(), *results) is not None:
        pass  # Two keys have one hash under that seed.
    listed = sizes.tolist()
    size = sum(listed)
    return Distinct(inverse, firsts[:size], None if counts is None else counts[:size], listed)


def _unique(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inverse, firsts, counts, _ = distinct(keys, offsets, tuples, with_counts)
    if offsets is not None:
        check_offsets("unique", keys, offsets)
    counts = counts if with_counts else firsts.new_empty(0)
    if len(firsts) < len(inverse):
        firsts, counts = firsts.clone(), counts.clone()
    return inverse, firsts, counts


def _fake_unique(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inverse = keys.new_empty(_count_of(keys, offsets, tuples), dtype=torch.int64)
    if active_fake_mode() is None:
        raise ValueError(
            "unique: the size of its result depends on values, which meta tensors lack."
        )
    size = torch.library.get_ctx().new_dynamic_size()
    return inverse, inverse.new_empty(size), inverse.new_empty(size if with_counts else 0)


def _refuse_vmap(*arguments: Any) -> None:
    raise ValueError("unique: vmap needs results of one size. Call it for each row, in a loop.")


def _allocate_answers(elements: Tensor, test_elements: Tensor) -> Tensor:
    check_integers("isin", "elements", elements)
    check_integers("isin", "test_elements", test_elements)
    check_same_device("isin", "test_elements", test_elements, "elements", elements)
    return elements.new_empty(elements.shape, dtype=torch.bool)


def _isin(elements: Tensor, test_elements: Tensor) -> Tensor:
    found, count = _allocate_answers(elements, test_elements), test_elements.numel()
    if 0 < count <= FEW_TESTS and elements.dtype is test_elements.dtype:
        first, *others = as_signed(test_elements).flatten()
        torch.eq(as_signed(elements), first, out=found)
        for other in others:
            found |= as_signed(elements) == other
        return found
    slots = empty_slots(test_elements)
    kernels.change_table(BUILD, slots, test_elements, None, new_seed())
    found = contains(slots, elements)
    if (elements.dtype is torch.uint64) != (test_elements.dtype is torch.uint64):
        found &= elements.long() >= 0  # The kernels compare bits.
    return found


def _allocate_for_strings(data: Tensor, offsets: Tensor, *tests: Tensor) -> Tensor:
    check_text("isin", *tests)
    check_same_device("isin", "test_elements", tests[0], "elements", data)
    return data.new_empty(checked_batch("isin", data, offsets, False), dtype=torch.bool)


def _isin_strings(data: Tensor, offsets: Tensor, test_data: Tensor, test_offsets: Tensor) -> Tensor:
    _allocate_for_strings(data, offsets, test_data, test_offsets)
    while (indexed := index_strings(test_data, test_offsets, new_seed())) is None:
        pass  # Two strings have one hash under that seed.
    return contains(indexed[1], identify(indexed[1], data, offsets, test_data, test_offsets))


def _vmap_isin(
    info: Any, dims: Sequence[int | None], elements: Tensor, test_elements: Tensor
) -> tuple[Tensor, int | None]:
    op = torch.ops.torchmx.isin
    if dims[1] is None:
        return op(elements, test_elements), dims[0]
    rows = batch_first(elements, dims[0], info.batch_size)
    answers = [op(*pair) for pair in zip(rows, test_elements.unbind(dims[1]), strict=True)]
    return torch.stack(answers) if answers else rows.bool(), 0


define_kernel(
    "unique(Tensor keys, Tensor? offsets, bool tuples, bool with_counts) "
    "-> (Tensor inverse, Tensor index, Tensor counts)",
    _unique,
    _fake_unique,
    _refuse_vmap,
    (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)
define_kernel(
    "isin(Tensor elements, Tensor test_elements) -> Tensor", _isin, _allocate_answers, _vmap_isin
)
define_kernel(
    "isin_strings(Tensor data, Tensor offsets, Tensor test_data, Tensor test_offsets) -> Tensor",
    _isin_strings,
    _allocate_for_strings,
    None,
    (torch.Tag.cudagraph_unsafe,),
)
unique = route(_unique, torch.ops.torchmx.unique)
isin = route(_isin, torch.ops.torchmx.isin)
isin_strings = route(_isin_strings, torch.ops.torchmx.isin_strings)
