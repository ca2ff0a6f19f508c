"""The ops of `penalize_`. A pure kernel gives the new values, and torch's `scatter_` stores them.

So nothing is changed if the kernel refuses a row, and compilers see an ordinary change in place.
Eager calls on the CPU let the kernel store them, once it has checked every row.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchmx._arguments.checks import place_of, subscript
from torchmx._arguments.convert import is_tensor
from torchmx._backend import kernels
from torchmx._native.constants import PENALTY_PLACES
from torchmx._ops.categories import Caller
from torchmx._ops.logits.filters import Range, bad_settings, mapped_first, on_device_of
from torchmx._ops.logits.kept import changed_meanwhile
from torchmx._ops.registration import KernelOp, PublicOp, batch_first
from torchmx._ops.shards import on_local_rows
from torchmx._torch.compat import in_forward_mode
from torchmx._torch.modes import is_transformed

CALL = "penalize_"

_FLOAT = torch.finfo(torch.float32)
_RANGES: dict[str, Range] = {
    "repetition": (_FLOAT.tiny, _FLOAT.max, "positive and finite in float32 (1 is no penalty)"),
    "frequency": (_FLOAT.min, _FLOAT.max, "finite in float32"),
    "presence": (_FLOAT.min, _FLOAT.max, "finite in float32"),
}
PENALTIES = {name: _RANGES[name] for name in sorted(PENALTY_PLACES, key=PENALTY_PLACES.__getitem__)}
_NEUTRAL = 1.0, 0.0, 0.0

# In the order of PENALTIES.
Penalties = tuple[Any, ...]


def _fake(logits: Tensor, history: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dtypes = torch.int64, torch.promote_types(logits.dtype, torch.float32)
    return tuple(logits.new_empty(history.shape, dtype=dtype) for dtype in dtypes)


def _explain(logits: Tensor, history: Tensor, penalties: Penalties, index: int) -> ValueError:
    place, categories = place_of(index, logits.shape[:-1]), logits.shape[-1]
    for at, token in enumerate(history[place].tolist()):
        if token >= categories:
            return ValueError(
                f"{CALL}: a token must be under {categories}, or negative for padding, but "
                f"{subscript('history', (*place, at))} is {token}."
            )
    return bad_settings(CALL, PENALTIES, penalties, place) or changed_meanwhile(CALL)


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, history: Tensor, *rest: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    logits = batch_first(logits, dims[0], info.batch_size)
    history = batch_first(history, dims[1], info.batch_size)
    penalties = mapped_first(rest[:-1], dims[2:], [0] * len(PENALTIES), logits)
    return torch.ops.torchmx._penalized(logits, history, *penalties, rest[-1]), (0, 0)


def _refuse_gradients(*tensors: Tensor | float) -> None:
    for x in tensors:
        if is_tensor(x) and (
            (x.requires_grad and torch.is_grad_enabled())
            or (in_forward_mode() and forward_ad.unpack_dual(x).tangent is not None)
        ):
            raise ValueError(
                f"{CALL}: it has no gradient, but an argument requires one. Call it under "
                "torch.no_grad(), or on a detached tensor."
            )


_CALLER = Caller(CALL, "logits", _explain)
_kernel = KernelOp(
    "_penalized(Tensor logits, Tensor history, Tensor repetition, Tensor frequency, "
    "Tensor presence, bool check) -> (Tensor, Tensor)",
    kernels.penalized,
    _CALLER,
    _fake,
    _vmap,
).call


def _changes(logits: Tensor, history: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The places in each row, and their new values. `rest` is the penalties, and then `check`."""
    given = tuple(own if x is None else x for own, x in zip(_NEUTRAL, rest, strict=False))
    _refuse_gradients(logits, *given)
    places, values = _kernel(logits, history, *on_device_of(logits, given), rest[-1])
    return places, values.to(logits.dtype)


def _penalized(logits: Tensor, *rest: Any) -> Tensor:
    return logits.scatter(-1, *_changes(logits, *rest))


def _penalize(logits: Tensor, *rest: Any) -> None:
    if is_transformed():  # vmap has no rule for `scatter_`.
        logits.copy_(_penalized(logits, *rest))
    else:
        logits.scatter_(-1, *_changes(logits, *rest))


def _penalize_shards(call: str, body: Any, arguments: dict[str, Any]) -> None:
    """A DTensor's rows may be gathered from other ranks, so they are changed in a copy."""
    arguments["logits"].copy_(on_local_rows(call, _penalized, arguments))


penalize = PublicOp(
    "penalize_(Tensor(a!) logits, Tensor history, *, Tensor? repetition=None, "
    "Tensor? frequency=None, Tensor? presence=None, bool check=True) -> ()",
    _penalize,
    _penalize_shards,
    MethodType(kernels.penalize, (_CALLER, _penalize)),
).call
