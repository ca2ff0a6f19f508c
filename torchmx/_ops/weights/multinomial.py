"""The ops of `sample_multinomial`."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of
from torchmx._arguments.dtypes import BY_NAME
from torchmx._backend import kernels
from torchmx._native.constants import SUM_TOLERANCE
from torchmx._ops.categories import Caller, bad_weights, may_mark, row_name
from torchmx._ops.keys import vmap_rule
from torchmx._ops.registration import KernelOp, PublicOp
from torchmx._ops.routing import route
from torchmx._ops.shards import on_local_rows
from torchmx._ops.weights.log_probs import chosen_log_probs

CALL = "sample_multinomial"


def _explain(caller: Caller, data: Tensor, row: int) -> ValueError:
    place = place_of(row, data.shape[:-1])
    return bad_weights(caller.call, caller.data, data, place) or ValueError(
        f"{caller.call}: get_prob needs probabilities that sum to 1 within {SUM_TOLERANCE}, but "
        f"{row_name(caller.data, place)} sums to {data[place].double().sum().item():.7g}. "
        "Normalize it, or pass logits to sample_categorical."
    )


def _fake(
    data: Tensor, key: Tensor, shape: Sequence[int] | None, dtype: str, *flags: bool
) -> Tensor:
    return data.new_empty((*data.shape[:-1], *(shape or ())), dtype=BY_NAME[dtype])


# The dtype goes by name because AOTInductor in torch 2.11 passes the wrong ScalarType.
_kernel = KernelOp(
    "_multinomial(Tensor data, Tensor key, SymInt[] shape, str dtype, bool normalized, "
    "bool check) -> Tensor",
    kernels.multinomial,
    Caller(CALL, "data", _explain),
    _fake,
    vmap_rule(CALL, "_multinomial"),
)


def _with_log_probs(data: Tensor, samples: Tensor, check: bool) -> list[Tensor]:
    return [samples, chosen_log_probs(data, samples, may_mark(data, check))]


def _sample(data: Tensor, shape: Any, get_prob: bool, dtype: Any, *rest: Any) -> list[Tensor]:
    key, generator, check = rest
    samples = _kernel.call(data, (key, generator), shape, dtype or torch.int32, get_prob, check)
    return _with_log_probs(data, samples, check) if get_prob else [samples]


def _eager(call: str, data: str) -> Callable[..., list[Tensor]]:
    """It also takes an `out`, which is the samples if the kernel could write into that."""
    return MethodType(kernels.sample_multinomial, (Caller(call, data, _explain), _with_log_probs))


_op = PublicOp(
    "sample_multinomial(Tensor data, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? key=None, Generator? generator=None, bool check=True) "
    "-> Tensor[]",
    _sample,
    on_local_rows,
    _eager(CALL, "data"),
)
sample: Callable[..., list[Tensor]] = _op.call


def sampler(call: str, data: str) -> Callable[..., list[Tensor]]:
    """As `sample`, with these names in its errors unless they come from inside an op."""
    return route(_eager(call, data), _op.dispatch)
