"""The op that draws from weights without replacement, for `torchmx.multinomial`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of
from torchmx._backend import kernels
from torchmx._ops.categories import Caller, bad_weights, row_name, too_few
from torchmx._ops.keys import vmap_rule
from torchmx._ops.registration import KernelOp
from torchmx._ops.shards import is_sharded, on_local_rows
from torchmx._ops.weights import multinomial

CALL = "multinomial"


def _explain(caller: Caller, weights: Tensor, index: int, draws: int) -> ValueError:
    call, name, place = caller.call, caller.data, place_of(index, weights.shape[:-1])
    positive = int(weights[place].double().count_nonzero())
    available = f"{positive} positive weight{'s' * (positive != 1)}"
    row = row_name(name, place)
    return bad_weights(call, name, weights, place) or too_few(call, draws, row, available)


def _fake(weights: Tensor, key: Tensor, draws: int, check: bool) -> Tensor:
    return weights.new_empty((*weights.shape[:-1], draws), dtype=torch.int64)


_kernel = KernelOp(
    "_race(Tensor weights, Tensor key, SymInt draws, bool check) -> Tensor",
    kernels.race,
    Caller(CALL, "input", _explain),
    _fake,
    vmap_rule(CALL, "_race"),
)


def _race(kernel: Any, weights: Tensor, draws: int, key: Any, generator: Any, check: bool) -> Any:
    if is_sharded(weights) or is_sharded(key):
        named = {"input": weights, "draws": draws, "key": key, "generator": generator}
        return on_local_rows(CALL, partial(_race, _kernel.call), {**named, "check": check})
    return kernel(weights, (key, generator), draws, check)


def sampler(call: str, data: str) -> Callable[..., Tensor]:
    """It takes (weights, draws, key, generator, check). Its errors have these names."""
    one, kernel = multinomial.sampler(call, data), _kernel.called_by(Caller(call, data, _explain))

    def sample(weights: Tensor, draws: int, *options: Any) -> Tensor:
        if draws == 1:  # It needs no race.
            return one(weights, [1], False, torch.int64, *options)[0]
        samples: Tensor = _race(kernel, weights, draws, *options)
        return samples

    return sample
