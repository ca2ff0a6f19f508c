"""The ops behind `unique` and `isin`. strings.py says how they take keys of any kind."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.checks import check_integers, check_same_device
from torchmx._arguments.dtypes import as_signed
from torchmx._backend import kernels
from torchmx._ops.registration import batch_first, define_composite, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import batch_shape, ops
from torchmx._torch.compat import active_fake_mode


class Distinct(NamedTuple):
    """The distinct keys of a flat batch, numbered as csrc/tables/distinct.h says."""

    inverse: Tensor  # For each key, its number.
    firsts: Tensor  # For each number, where its key first is.
    counts: Tensor  # For each number, if they were asked for.
    sizes: list[int]  # How many numbers each rank has.


def distinct(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool = False, ranks: int = 1
) -> Distinct:
    """It waits for the device. `firsts` and `counts` hold memory enough for every key."""
    inverse, firsts, counts, sizes = kernels.distinct(keys, offsets, tuples, with_counts, ranks)
    sizes = sizes if isinstance(sizes, list) else sizes.tolist()
    size = sum(sizes)
    return Distinct(inverse, firsts[:size], counts[:size] if with_counts else counts, sizes)


class Repeats(NamedTuple):
    """For each key of a flat batch."""

    firsts: Tensor  # Where the first key equal to it is.
    counts: Tensor  # How many are equal to it, if that was asked for.


def repeats(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool = False
) -> Repeats:
    """Unlike `distinct`, it does not wait for the device."""
    inverse, firsts, counts, _ = kernels.distinct(keys, offsets, tuples, with_counts, 1)
    counts = counts.index_select(0, inverse) if with_counts else counts
    return Repeats(firsts.index_select(0, inverse), counts)


def unique_integers(
    input: Tensor,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Tensor]:
    """`torchmx.unique` of a tensor."""
    check_integers("unique", "input", input)
    if dim is None:
        inverse, index, counts = unique(input, None, False, return_counts, return_inverse)
        is_flat = input.dim() == 1
        values = as_signed(input if is_flat else input.flatten()).index_select(0, index)
        inverse = inverse.view(input.shape) if return_inverse and not is_flat else inverse
    else:
        if not -input.dim() <= dim < input.dim():
            raise ValueError(f"unique: dim is {dim}, but input has {input.dim()} dimensions.")
        rows = input.movedim(dim, 0)
        count, width = rows.shape[0], math.prod(rows.shape[1:])
        rows = rows.reshape(count, width) if width else rows.new_zeros(count, 1)
        inverse, index, counts = unique(rows, None, True, return_counts, return_inverse)
        values = as_signed(input).index_select(dim, index)
    values = values if values.dtype is input.dtype else values.view(input.dtype)
    return [values] + [index] * return_index + [inverse] * return_inverse + [counts] * return_counts


def _fake_unique(
    keys: Tensor, offsets: Tensor | None, tuples: bool, with_counts: bool, with_inverse: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    if active_fake_mode() is None:
        raise ValueError(
            "unique: the size of its result depends on values, which meta tensors lack."
        )
    count = math.prod(batch_shape(keys, offsets, tuples))
    inverse = keys.new_empty(count if with_inverse else 0, dtype=torch.int64)
    size = torch.library.get_ctx().new_dynamic_size()
    return inverse, inverse.new_empty(size), inverse.new_empty(size if with_counts else 0)


def _refuse_vmap(*arguments: Any) -> None:
    raise ValueError("unique: vmap needs results of one size. Call it for each row, in a loop.")


def _fake_answers(elements: Tensor, test_elements: Tensor, offsets: Tensor | None = None) -> Tensor:
    check_same_device("isin", "test_elements", test_elements, "elements", elements)
    return elements.new_empty(batch_shape(elements, offsets, False), dtype=torch.bool)


def _vmap_isin(
    info: Any, dims: Sequence[int | None], elements: Tensor, test_elements: Tensor
) -> tuple[Tensor, int | None]:
    if dims[1] is None:
        return ops.isin(elements, test_elements), dims[0]
    rows = batch_first(elements, dims[0], info.batch_size)
    answers = [ops.isin(*pair) for pair in zip(rows, test_elements.unbind(dims[1]), strict=True)]
    return torch.stack(answers) if answers else rows.bool(), 0


# This overload is the public one. It is defined first, so that torch tries it first.
define_composite(
    "unique.input(Tensor input, *, bool return_index=False, bool return_inverse=False, "
    "bool return_counts=False, int? dim=None) -> Tensor[]",
    unique_integers,
)
define_kernel(
    "unique(Tensor keys, Tensor? offsets, bool tuples, bool with_counts, bool with_inverse=True) "
    "-> (Tensor inverse, Tensor index, Tensor counts)",
    kernels.unique,
    _fake_unique,
    _refuse_vmap,
    (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)
define_kernel(
    "isin(Tensor elements, Tensor test_elements) -> Tensor", kernels.isin, _fake_answers, _vmap_isin
)
define_kernel(
    "isin_strings(Tensor data, Tensor offsets, Tensor test_data, Tensor test_offsets) -> Tensor",
    kernels.isin_strings,
    lambda data, offsets, test_data, test_offsets: _fake_answers(data, test_data, offsets),
    None,
    (torch.Tag.cudagraph_unsafe,),
)
unique = route(kernels.unique, ops.unique.default)
isin = route(kernels.isin, ops.isin)
isin_strings = route(kernels.isin_strings, ops.isin_strings)
