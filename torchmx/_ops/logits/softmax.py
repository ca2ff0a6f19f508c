"""The kernel op for log-probabilities and entropy under a known kept set, and its gradient."""

import math
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of, subscript
from torchmx._arguments.convert import is_tensor
from torchmx._backend import kernels
from torchmx._native.constants import PADDING, SUMMARY_SIZE, VARIANCE
from torchmx._ops.categories import Caller
from torchmx._ops.logits.composed import composed_softmax
from torchmx._ops.logits.filters import Filters, bad_row, mapped_first
from torchmx._ops.logits.kept import changed_meanwhile
from torchmx._ops.registration import KernelOp, batch_first
from torchmx._ops.routing import route
from torchmx._ops.schema import as_tensor
from torchmx._torch.modes import is_differentiated, is_transformed

Temperature = Tensor | float | None
# Log-probabilities, entropies, and a Summary (csrc/logits/softmax_rule.h) for each row.
Results = tuple[Tensor, Tensor, Tensor]


def _result_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype is torch.float64 else torch.float32


def _fake(logits: Tensor, *rest: Any) -> Results:
    """An entropy that is not wanted has no element."""
    batch, dtype, samples = logits.shape[:-1], _result_dtype(logits), rest[3]
    return (
        logits.new_empty((logits if samples is None else samples).shape, dtype=dtype),
        logits.new_empty(batch if rest[6] else (*batch, 0), dtype=dtype),
        logits.new_empty((*batch, SUMMARY_SIZE), dtype=torch.float64),
    )


def _explain(
    call: str, logits: Tensor, filters: Filters, samples: Tensor | None, pads: bool, index: int
) -> ValueError:
    place, categories = place_of(index, logits.shape[:-1]), logits.shape[-1]
    if error := bad_row(call, logits, filters, place):
        return error
    if samples is not None:
        own = samples[place]
        wrong = (own >= categories) | ((own < 0) & (own != PADDING if pads else True))
        if wrong.any():
            at = (*place, *place_of(int(wrong.byte().argmax()), own.shape))
            return ValueError(
                f"{call}: a sample must be from 0 to {categories - 1}, or {PADDING} for padding, "
                f"but {subscript('samples', at)} is {int(samples[at])}."
            )
    return changed_meanwhile(call)


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, *rest: Any
) -> tuple[Results, tuple[int, ...]]:
    logits, samples = batch_first(logits, dims[0], info.batch_size), rest[3]
    kept = mapped_first(rest[:3], dims[1:], [0, 1, 1], logits)
    samples = None if samples is None else batch_first(samples, dims[4], info.batch_size)
    return torch.ops.torchmx._softmax(logits, *kept, samples, *rest[4:]), (0, 0, 0)


def _save(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    logits, temperature, bitmask, cuts, samples = inputs[:5]
    log_probs, entropy, summaries = output
    ctx.set_materialize_grads(False)
    has_entropy = entropy.dim() < logits.dim()
    ctx.mark_non_differentiable(*((summaries,) if has_entropy else (entropy, summaries)))
    # Copies, since a grammar fills the same bitmask at each step, and a caller may change results.
    bitmask = None if bitmask is None else bitmask.clone()
    centered = log_probs.detach() if ctx.needs_input_grad[1] else None
    if centered is not None:
        centered = centered + entropy.detach()[(..., *[None] * (centered.dim() - entropy.dim()))]
    # Making a tensor of a number would take as long as a small call does.
    tensor, ctx.number = (temperature, None) if is_tensor(temperature) else (None, temperature)
    ctx.save_for_backward(logits, tensor, bitmask, cuts, samples, summaries, centered)


def _temperature_gradient(
    saved: Sequence[Any], by_log_probs: Tensor | None, by_entropy: Tensor | None
) -> Tensor:
    """A log-probability's slope is -(itself + entropy) / T, and the entropy's is variance / T."""
    logits, temperature, _, _, samples, summaries, centered = saved
    slope = summaries.new_zeros(logits.shape[:-1])
    if by_entropy is not None:
        slope = slope + by_entropy * summaries[..., VARIANCE]
    if by_log_probs is not None:
        counts = centered.isfinite() if samples is None else centered.isfinite() & (samples >= 0)
        # `is_grads_batched` has no rule for `flatten`.
        each = math.prod(centered.shape[slope.dim() :])
        pulled = (by_log_probs * centered).where(counts, 0).reshape(*slope.shape, each)
        slope = slope - pulled.sum(-1, dtype=torch.float64)
    is_free = (temperature > 0) & ~summaries[..., VARIANCE].isnan()
    total: Tensor = (slope / temperature).where(is_free, 0).sum_to_size(temperature.shape)
    return total.to(temperature.dtype)


def _composed_gradients(ctx: Any, pulls: Sequence[Tensor | None]) -> list[Tensor | None]:
    logits, temperature, bitmask, cuts, samples, summaries, _ = ctx.saved_tensors
    temperature = as_tensor(ctx.number, logits.device) if temperature is None else temperature
    needed, again = ctx.needs_input_grad[:2], torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a temperature that depends on the logits adds nothing to their gradient.
        inputs = [
            x.view_as(x) if own else x for x, own in zip((logits, temperature), needed, strict=True)
        ]
        results = composed_softmax(
            inputs[0], inputs[1], bitmask, cuts, samples, summaries[..., 0].isnan()
        )
    pulled = [pair for pair in zip(results, pulls, strict=True) if pair[1] is not None]
    gradients = iter(
        torch.autograd.grad(
            [result for result, _ in pulled],
            [x for x, own in zip(inputs, needed, strict=True) if own],
            [pull for _, pull in pulled],
            create_graph=again,
        )
    )
    return [next(gradients) if own else None for own in needed]


def _backward(
    ctx: Any, by_log_probs: Tensor | None, by_entropy: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if by_log_probs is None and by_entropy is None:
        return tuple(gradients)
    if torch.is_grad_enabled() or is_transformed():
        gradients[:2] = _composed_gradients(ctx, (by_log_probs, by_entropy))
        return tuple(gradients)
    saved = ctx.saved_tensors  # A checkpoint gives them only once.
    if ctx.needs_input_grad[1]:
        gradients[1] = _temperature_gradient(saved, by_log_probs, by_entropy)
    if ctx.needs_input_grad[0]:
        logits, tensor, bitmask, cuts, samples, summaries, _ = saved
        if by_log_probs is None:
            samples = summaries.new_empty((*summaries.shape[:-1], 0), dtype=torch.int64)
            by_log_probs = samples.to(_result_dtype(logits))
        temperature = ctx.number if tensor is None else tensor
        gradients[0] = _gradient(
            logits, temperature, bitmask, cuts, samples, summaries, by_log_probs, by_entropy
        )
    return tuple(gradients)


_KEPT = "Tensor logits, Tensor? temperature, Tensor? bitmask, Tensor? cuts, Tensor? samples"
CALLER = Caller("categorical_log_prob", "logits", _explain)
_kernel = KernelOp(
    f"_softmax({_KEPT}, bool pads, bool check, bool get_entropy=True) -> (Tensor, Tensor, Tensor)",
    kernels.softmax,
    CALLER,
    _fake,
    _vmap,
    (_save, _backward),
)
_gradient_op = KernelOp(
    f"_softmax_gradient({_KEPT}, Tensor summaries, Tensor by_log_probs, Tensor? by_entropy) "
    "-> Tensor",
    kernels.softmax_gradient,
    CALLER,
    lambda logits, *rest: logits.new_empty(logits.shape),
    None,
).op


def _dispatch_gradient(logits: Tensor, temperature: Temperature, *rest: Any) -> Any:
    return _gradient_op(logits, as_tensor(temperature, logits.device), *rest)


_gradient: Callable[..., Tensor] = route(
    MethodType(kernels.eager_softmax_gradient, (CALLER, _dispatch_gradient)), _dispatch_gradient
)


def needs_entropy(temperature: Temperature) -> bool:
    """Whether the temperature may get a gradient, which is computed from the entropy."""
    return is_tensor(temperature)


def may_differentiate(logits: Tensor, temperature: Temperature) -> bool:
    return is_differentiated(logits) or (is_tensor(temperature) and is_differentiated(temperature))


def _observed(logits: Tensor, temperature: Temperature, *rest: Any) -> tuple[Tensor, ...]:
    if not is_transformed():
        results: Results = _kernel.call(logits, temperature, *rest)
        return results
    tensor = as_tensor(temperature, logits.device)
    fixed = None if tensor is None else tensor.detach()
    values = _kernel.call(logits.detach(), fixed, *rest[:5])[:2]  # The entropy marks bad rows.
    smooth = composed_softmax(logits, tensor, rest[0], rest[1], rest[2], values[1].isnan())
    return tuple(value + (x - x.detach()) for value, x in zip(values, smooth, strict=True))


# These take the op's arguments. Their first two results are the log-probabilities and entropies.
eager_softmax: Callable[..., tuple[Tensor, ...]] = _kernel.eager(CALLER)
softmax = route(eager_softmax, _observed)
