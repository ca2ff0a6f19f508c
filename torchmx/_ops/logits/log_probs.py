"""The public ops for log-probabilities under the filters."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_integers
from torchmx._backend import kernels
from torchmx._ops.logits.filters import SCHEMA, may_cut, on_device_of
from torchmx._ops.logits.kept import find_cuts
from torchmx._ops.logits.softmax import CALLER, eager_softmax, needs_entropy, softmax
from torchmx._ops.registration import PublicOp
from torchmx._ops.shards import on_local_rows

LOG_PROB, LOG_SOFTMAX = "categorical_log_prob", "categorical_log_softmax"


def _log_prob(
    kernel: Callable[..., tuple[Tensor, ...]],
    logits: Tensor,
    samples: Tensor | None,
    get_entropy: bool,
    *rest: Any,
) -> list[Tensor]:
    """`rest` is the filters, and then `check`. Without samples, every category is scored."""
    if samples is not None and samples.dtype is not torch.int64:
        check_integers(LOG_PROB, "samples", samples)
        samples = samples.long()
    filters, check, cuts = on_device_of(logits, rest[:-1]), rest[-1], None
    if may_cut(filters):
        cuts = find_cuts(logits, *filters, LOG_SOFTMAX if samples is None else LOG_PROB, check)
    with_entropy = get_entropy or needs_entropy(filters[0])
    results = kernel(logits, filters[0], filters[-1], cuts, samples, True, check, with_entropy)
    return [results[0], results[1]] if get_entropy else [results[0]]


def _log_softmax(logits: Tensor, *rest: Any) -> Tensor:
    return _log_prob(softmax, logits, None, False, *rest)[0]


_EAGER = CALLER, partial(_log_prob, eager_softmax)
log_prob: Callable[..., list[Tensor]] = PublicOp(
    f"{LOG_PROB}(Tensor logits, Tensor samples, *, bool get_entropy=False, {SCHEMA}, "
    "bool check=True) -> Tensor[]",
    partial(_log_prob, softmax),
    on_local_rows,
    MethodType(kernels.log_prob, _EAGER),
).call
log_softmax: Callable[..., Tensor] = PublicOp(
    f"{LOG_SOFTMAX}(Tensor logits, *, {SCHEMA}, bool check=True) -> Tensor",
    _log_softmax,
    on_local_rows,
    MethodType(kernels.log_softmax, _EAGER),
).call
