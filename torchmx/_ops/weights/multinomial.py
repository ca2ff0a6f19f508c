"""The ops of `sample_multinomial`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels, plain
from torchmx._core.arguments import as_dtype
from torchmx._core.checks import check_numeric, check_sample_dtype, place_of
from torchmx._core.dtypes import dtype_name
from torchmx._native.constants import SUM_TOLERANCE
from torchmx._ops.categories import Names, bad_weights, check_categories, row_name
from torchmx._ops.draws import (
    destination,
    key_for,
    may_mark,
    samples_shape,
    vmap_rule,
    with_key,
)
from torchmx._ops.registration import define_composite, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.weights.log_probs import chosen_log_probs

CALL = "sample_multinomial"
OWN = Names(CALL, "data")
DEFAULT_DTYPE = torch.int32
# The integer rule drops up to 2^-62 of the total for each category.
MAX_CATEGORIES_LOG2 = 36


def _check_data(
    names: Names, data: Tensor, dtype: torch.dtype, normalized: bool, check: bool
) -> None:
    check_sample_dtype(names.call, dtype, check)
    if normalized and not data.is_floating_point():
        raise TypeError(
            f"{names.call}: get_prob needs float probabilities, but data is {data.dtype}."
        )
    check_categories(*names, data, dtype, MAX_CATEGORIES_LOG2)


def _allocate(
    names: Names,
    data: Tensor,
    key: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    normalized: bool,
    check: bool,
    out: Tensor | None = None,
) -> Tensor:
    check_numeric(*names, data)
    _check_data(names, data, dtype, normalized, check)
    size = samples_shape(*names, data, data.shape[:-1], key, shape)
    return destination(size, dtype, (data, key), out)


def _draw(
    names: Names,
    data: Tensor,
    key: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    normalized: bool,
    check: bool,
    out: Tensor | None = None,
) -> Tensor:
    samples = _allocate(names, data, key, shape, dtype, normalized, check, out)
    if samples.numel():
        bad = kernels.multinomial(data, key, samples, normalized, check)
        if bad is not None:
            raise _explain(names, data, bad)
    elif check and data.numel():
        _draw(
            names, data, key, (), dtype, normalized, check
        )  # Bad rows are refused even for no draws.
    return samples


def _explain(names: Names, data: Tensor, row: int) -> ValueError:
    place = place_of(row, data.shape[:-1])
    return bad_weights(*names, data, place) or ValueError(
        f"{names.call}: get_prob needs probabilities that sum to 1 within {SUM_TOLERANCE}, but "
        f"{row_name(names.data, place)} sums to {data[place].double().sum().item():.7g}. "
        "Normalize it, or pass logits to sample_categorical."
    )


def _as_kernel(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """AOTInductor passes an empty list as None, and in torch 2.11 the wrong ScalarType."""

    def run(data: Tensor, key: Tensor, shape: Any, dtype: str, *flags: bool) -> Tensor:
        return function(OWN, data, key, shape or (), as_dtype(CALL, dtype), *flags)

    return run


def _sample_multinomial(
    data: Tensor,
    shape: Sequence[int] = (),
    get_prob: bool = False,
    dtype: torch.dtype | None = None,
    *,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> list[Tensor]:
    dtype = dtype or DEFAULT_DTYPE
    check_numeric(CALL, "data", data)
    _check_data(OWN, data, dtype, get_prob, check)
    name = dtype_name(dtype)

    def body(data: Tensor, key: Tensor) -> list[Tensor]:
        samples = torch.ops.torchmx._multinomial(data.detach(), key, shape, name, get_prob, check)
        return _results(data, samples, get_prob, check)

    return with_key(CALL, "data", data, data.dim() - 1, key, generator, body)


def _results(data: Tensor, samples: Tensor, get_prob: bool, check: bool) -> list[Tensor]:
    if not get_prob:
        return [samples]
    return [samples, chosen_log_probs(data, samples, may_mark(data, check))]


def _sample_directly(
    names: Names,
    data: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    out: Tensor | None = None,
) -> list[Tensor]:
    """The samples are `out` if the kernel could write into that."""
    drawn = key_for(names.call, data, key, generator)
    # With two results, neither is delivered until both are known to fit.
    samples = _draw(names, data, drawn, shape, dtype, get_prob, check, None if get_prob else out)
    return _results(data, samples, get_prob, check)


def _sample_through_op(
    data: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    out: Tensor | None = None,
) -> list[Tensor]:
    return _op(data, shape, get_prob, dtype, key=key, generator=generator, check=check)


def sampler(call: str, data: str) -> Callable[..., list[Tensor]]:
    """Its errors have these names, unless they come from inside an op."""
    names = Names(call, data)
    directly, explain = partial(_sample_directly, names), partial(_explain, names)
    return route(plain.weights(directly, _results, explain), _sample_through_op)


sample = sampler(*OWN)
define_kernel(
    "_multinomial(Tensor data, Tensor key, SymInt[] shape, str dtype, bool normalized, "
    "bool check) -> Tensor",
    _as_kernel(_draw),
    _as_kernel(_allocate),
    vmap_rule(CALL, "_multinomial"),
)
_op = define_composite(
    "sample_multinomial(Tensor data, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? key=None, Generator? generator=None, bool check=True) "
    "-> Tensor[]",
    _sample_multinomial,
)
