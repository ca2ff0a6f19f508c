"""The op that draws from weights without replacement, for `torchmx.multinomial`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels, plain
from torchmx._core.checks import check_numeric, place_of
from torchmx._native.constants import LISTED_LOG2
from torchmx._ops.categories import (
    Names,
    bad_weights,
    check_categories,
    exceeds_categories,
    row_name,
    too_few,
)
from torchmx._ops.draws import key_for, samples_shape, vmap_rule, with_key
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route
from torchmx._ops.weights import multinomial

CALL = "multinomial"
OWN = Names(CALL, "input")


def _allocate(names: Names, weights: Tensor, key: Tensor, draws: int, check: bool) -> Tensor:
    check_numeric(*names, weights)
    check_categories(*names, weights, torch.int64, LISTED_LOG2)
    size = samples_shape(*names, weights, weights.shape[:-1], key, [draws])
    return weights.new_empty(size, dtype=torch.int64)


def _explain(names: Names, weights: Tensor, index: int, draws: int) -> ValueError:
    place = place_of(index, weights.shape[:-1])
    positive = int(weights[place].double().count_nonzero())
    available = f"{positive} positive weight{'s' * (positive != 1)}"
    row = row_name(names.data, place)
    return bad_weights(*names, weights, place) or too_few(names.call, draws, row, available)


def _draw(names: Names, weights: Tensor, key: Tensor, draws: int, check: bool) -> Tensor:
    if check and exceeds_categories(weights, [draws]):
        _allocate(names, weights, key, 0, check)
        raise _explain(names, weights, 0, draws)
    samples = _allocate(names, weights, key, draws, check)
    if samples.numel():
        bad = kernels.race(weights, key, samples, check)
        if bad is not None:
            raise _explain(names, weights, bad, draws)
    elif check and weights.numel():
        _draw(names, weights, key, 1, check)  # Bad rows are refused even for no draws.
    return samples


def _sample_directly(
    names: Names,
    weights: Tensor,
    draws: int,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
) -> Tensor:
    return _draw(names, weights, key_for(names.call, weights, key, generator), draws, check)


def _sample_through_op(
    weights: Tensor, draws: int, key: Tensor | None, generator: torch.Generator | None, check: bool
) -> Tensor:
    check_numeric(CALL, "input", weights)

    def body(weights: Tensor, key: Tensor) -> list[Tensor]:
        return [torch.ops.torchmx._race(weights.detach(), key, draws, check)]

    return with_key(CALL, "input", weights, max(weights.dim() - 1, 0), key, generator, body)[0]


def sampler(call: str, data: str) -> Callable[..., Tensor]:
    """Its errors have these names, unless they come from inside an op."""
    names = Names(call, data)
    directly, explain = partial(_sample_directly, names), partial(_explain, names)
    several = route(plain.race(directly, explain), _sample_through_op)
    one = multinomial.sampler(call, data)

    def sample(weights: Tensor, draws: int, *options: Any) -> Tensor:
        """One draw needs no race."""
        if draws == 1:
            return one(weights, [1], False, torch.int64, *options)[0]
        return several(weights, draws, *options)

    return sample


define_kernel(
    "_race(Tensor weights, Tensor key, SymInt draws, bool check) -> Tensor",
    partial(_draw, OWN),
    partial(_allocate, OWN),
    vmap_rule(CALL, "_race"),
)
