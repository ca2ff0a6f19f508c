"""The public ops for log-probabilities under the filters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._core.checks import check_integers
from torchmx._ops.logits.filters import SCHEMA, may_cut, on_device_of
from torchmx._ops.logits.kept import find_cuts
from torchmx._ops.logits.softmax import softmax
from torchmx._ops.registration import PublicOp
from torchmx._ops.shards import on_local_rows

LOG_PROB, LOG_SOFTMAX = "categorical_log_prob", "categorical_log_softmax"


def _score(call: str, logits: Tensor, samples: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """`rest` is the filters, and then `check`."""
    filters, check = on_device_of(logits, rest[:-1]), rest[-1]
    cuts = find_cuts(logits, *filters, call, check) if may_cut(filters) else None
    return softmax(logits, filters[0], filters[-1], cuts, samples, True, check)


def _log_prob(logits: Tensor, samples: Tensor, get_entropy: bool, *rest: Any) -> list[Tensor]:
    if samples.dtype is not torch.int64:
        check_integers(LOG_PROB, "samples", samples)
        samples = samples.long()
    results = _score(LOG_PROB, logits, samples, *rest)
    return [results[0], results[1]] if get_entropy else [results[0]]


def _log_softmax(logits: Tensor, *rest: Any) -> Tensor:
    return _score(LOG_SOFTMAX, logits, None, *rest)[0]


log_prob: Callable[..., list[Tensor]] = PublicOp(
    f"{LOG_PROB}(Tensor logits, Tensor samples, *, bool get_entropy=False, {SCHEMA}, "
    "bool check=True) -> Tensor[]",
    _log_prob,
    on_local_rows,
).call
log_softmax: Callable[..., Tensor] = PublicOp(
    f"{LOG_SOFTMAX}(Tensor logits, *, {SCHEMA}, bool check=True) -> Tensor",
    _log_softmax,
    on_local_rows,
).call
