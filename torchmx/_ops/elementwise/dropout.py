"""The ops of `dropout`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.dtypes import widened
from torchmx._arguments.keys import key_for
from torchmx._backend import kernels
from torchmx._ops.categories import Caller
from torchmx._ops.keys import vmap_rule
from torchmx._ops.registration import KernelOp, PublicOp
from torchmx._ops.routing import route
from torchmx._ops.shards import LocalRows, is_sharded
from torchmx._torch.modes import is_transformed, needs_derivative

CALL = "dropout"
_CALLER = Caller(CALL, "input")


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1].clone())  # A caller may change a key in place.
    ctx.p = inputs[2]


def _backward(ctx: Any, pull: Tensor) -> tuple[Tensor, None, None]:
    # Never directly: `is_grads_batched` passes tensors that only the dispatcher can tell apart.
    return _kernel.op(pull, ctx.saved_tensors[0], ctx.p), None, None


_kernel = KernelOp(
    "_dropout(Tensor input, Tensor key, float p) -> Tensor",
    kernels.dropout,
    _CALLER,
    lambda input, key, p: torch.empty_like(input),
    vmap_rule(CALL, "_dropout"),
    (_save, _backward),
)


def _drop(input: Tensor, key: Tensor, p: float) -> Tensor:
    if is_transformed() and needs_derivative(input):
        wide = widened(input)
        factors: Tensor = _kernel.call(torch.ones_like(wide), key, p)
        return (wide * factors).to(input.dtype)
    results: Tensor = _kernel.call(input, key, p)
    return results


def _body(input: Tensor, p: float, training: bool, key: Tensor | None, generator: Any) -> Tensor:
    if not training:
        return input.clone()
    return _drop(input, key_for(CALL, input.device, key, generator), p)


def _eager(input: Tensor, p: float, training: bool, key: Tensor | None, generator: Any) -> Tensor:
    if not training or (input.requires_grad and torch.is_grad_enabled()):
        return _body(input, p, training, key, generator)
    results: Tensor = kernels.dropout(_CALLER, input, (key, generator), p)
    return results


def _on_shards(call: str, body: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    input, p, training, key, generator = arguments.values()
    if not is_sharded(input):
        raise TypeError(f"{call}: the key is a DTensor, so input must be one too.")
    if not training:
        return body(*arguments.values())
    rows = LocalRows(call, input, input.dim())
    results: Tensor = rows.run(
        _drop, rows.of(input, input.dim()), rows.key("input", key, generator), p
    )
    return results


drop: Callable[..., Tensor] = PublicOp(
    "dropout(Tensor input, float p=0.5, bool training=True, *, Tensor? key=None, "
    "Generator? generator=None) -> Tensor",
    _body,
    _on_shards,
    _eager,
).call


def _through_a_copy(input: Tensor, p: float, key: Tensor | None, generator: Any) -> Tensor:
    return input.copy_(drop(input, p, True, key, generator))


def _in_place(input: Tensor, p: float, key: Tensor | None, generator: Any) -> Tensor:
    if input.requires_grad:
        return _through_a_copy(input, p, key, generator)
    results = kernels.dropout(_CALLER, input, (key, generator), p, True)
    return input if results is input else input.copy_(results)


drop_ = route(_in_place, _through_a_copy)
