"""The kernel op for log-probabilities and entropy under a known kept set, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.arguments import is_tensor
from torchmx._core.checks import check_dense, check_same_device, place_of, subscript
from torchmx._core.modes import is_differentiated, is_transformed
from torchmx._native.constants import PADDING, SUMMARY_SIZE, VARIANCE
from torchmx._ops.categories import by_row
from torchmx._ops.logits.composed import composed_softmax
from torchmx._ops.logits.filters import (
    Filters,
    as_tensor,
    bad_row,
    check_filters,
    check_logits,
    mapped_first,
)
from torchmx._ops.logits.kept import changed_meanwhile, check_by_row
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route

Temperature = Tensor | float | None
# Log-probabilities, entropies, and a Summary (csrc/logits/softmax_rule.h) for each row.
Results = tuple[Tensor, Tensor, Tensor]


def call_for(samples: Tensor | None) -> str:
    return "categorical_log_softmax" if samples is None else "categorical_log_prob"


def _filters(temperature: Temperature, bitmask: Tensor | None) -> Filters:
    return temperature, None, None, None, bitmask


def _result_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype is torch.float64 else torch.float32


def check_samples(call: str, samples: Tensor, logits: Tensor) -> None:
    check_dense(call, "samples", samples)
    check_same_device(call, "samples", samples, "logits", logits)
    batch = logits.shape[:-1]
    if samples.shape[: len(batch)] != batch:
        raise ValueError(
            f"{call}: samples has shape {tuple(samples.shape)}, which must start with the batch "
            f"shape of logits, {tuple(batch)}."
        )


def _check(
    logits: Tensor,
    temperature: Temperature,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
) -> None:
    call = call_for(samples)
    check_logits(call, logits)
    check_filters(call, _filters(temperature, bitmask), logits)
    if cuts is not None:
        check_by_row(call, "cuts", cuts, logits, [2], torch.float64)
    if samples is not None:
        check_samples(call, samples, logits)
        if samples.dtype is not torch.int64:
            raise TypeError(f"{call}: the kernel's samples must be int64, not {samples.dtype}.")


def _allocate(
    logits: Tensor,
    temperature: Temperature,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
    pads: bool,
    check: bool,
) -> Results:
    _check(logits, temperature, bitmask, cuts, samples)
    batch, dtype = logits.shape[:-1], _result_dtype(logits)
    return (
        logits.new_empty(size=(logits if samples is None else samples).shape, dtype=dtype),
        logits.new_empty(size=batch, dtype=dtype),
        logits.new_empty(size=(*batch, SUMMARY_SIZE), dtype=torch.float64),
    )


def _explain(
    logits: Tensor, filters: Filters, samples: Tensor | None, pads: bool, index: int
) -> ValueError:
    call, place, categories = (
        call_for(samples),
        place_of(index, logits.shape[:-1]),
        logits.shape[-1],
    )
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


def _run(
    logits: Tensor,
    temperature: Temperature,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
    pads: bool,
    check: bool,
) -> Results:
    results = _allocate(logits, temperature, bitmask, cuts, samples, pads, check)
    if logits.numel():
        filters = _filters(temperature, bitmask)
        bad = kernels.softmax(logits, filters, cuts, samples, *results, pads, check)
        if bad is not None:
            raise _explain(logits, filters, samples, pads, bad)
    return results


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, *rest: Any
) -> tuple[Results, tuple[int, ...]]:
    logits, samples = batch_first(logits, dims[0], info.batch_size), rest[3]
    kept = mapped_first(rest[:3], dims[1:], [0, 1, 1], logits)
    samples = None if samples is None else batch_first(samples, dims[4], info.batch_size)
    return torch.ops.torchmx._softmax(logits, *kept, samples, *rest[4:]), (0, 0, 0)


def _allocate_gradient(
    logits: Tensor,
    temperature: Tensor | None,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
    summaries: Tensor,
    by_log_probs: Tensor,
    by_entropy: Tensor | None,
) -> Tensor:
    _check(logits, temperature, bitmask, cuts, samples)
    call, dtype = call_for(samples), _result_dtype(logits)
    each = (logits if samples is None else samples).shape[logits.dim() - 1 :]
    check_by_row(call, "summaries", summaries, logits, [SUMMARY_SIZE], torch.float64)
    check_by_row(call, "by_log_probs", by_log_probs, logits, each, dtype)
    if by_entropy is not None:
        check_by_row(call, "by_entropy", by_entropy, logits, [], dtype)
    return logits.new_empty(size=logits.shape)


def _gradient(
    logits: Tensor,
    temperature: Tensor | None,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
    summaries: Tensor,
    by_log_probs: Tensor,
    by_entropy: Tensor | None,
) -> Tensor:
    gradient = _allocate_gradient(
        logits, temperature, bitmask, cuts, samples, summaries, by_log_probs, by_entropy
    )
    if not gradient.numel():
        return gradient
    categories, dims, pulls = logits.shape[-1], logits.dim() - 1, by_log_probs
    # The CUDA kernel compares every pair of a row's samples, so many are first summed by category.
    is_many = samples is not None and math.prod(samples.shape[dims:]) ** 2 > categories + 64
    if is_many or (samples is None and not pulls.is_contiguous()):
        # The kernel can read these from the memory that it overwrites.
        pulls = gradient if gradient.dtype is pulls.dtype else pulls.new_empty(logits.shape)
        if samples is None:
            pulls.copy_(by_log_probs)
        else:
            flat = by_row(samples, dims)
            indices = flat.clamp(0, categories - 1)
            pulls.zero_().scatter_add_(
                -1, indices, by_row(by_log_probs, dims).where(flat == indices, 0)
            )
            samples = None
    filters = _filters(temperature, bitmask)
    kernels.softmax_gradient(logits, filters, cuts, samples, summaries, pulls, by_entropy, gradient)
    return gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    logits, temperature, bitmask, cuts, samples = inputs[:5]
    log_probs, entropy, summaries = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(summaries)
    # Copies, since a grammar fills the same bitmask at each step, and a caller may change results.
    bitmask = None if bitmask is None else bitmask.clone()
    centered = log_probs.detach() if ctx.needs_input_grad[1] else None
    if centered is not None:
        centered = centered + entropy.detach()[(..., *[None] * (centered.dim() - entropy.dim()))]
    temperature = as_tensor(temperature, logits)
    ctx.save_for_backward(logits, temperature, bitmask, cuts, samples, summaries, centered)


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
        # `is_grads_batched` has no rule for the `flatten` in `by_row`.
        each = math.prod(centered.shape[slope.dim() :])
        pulled = (by_log_probs * centered).where(counts, 0).reshape(*slope.shape, each)
        slope = slope - pulled.sum(-1, dtype=torch.float64)
    is_free = (temperature > 0) & ~summaries[..., VARIANCE].isnan()
    total: Tensor = (slope / temperature).where(is_free, 0).sum_to_size(temperature.shape)
    return total.to(temperature.dtype)


def _composed_gradients(ctx: Any, pulls: Sequence[Tensor | None]) -> list[Tensor | None]:
    logits, temperature, bitmask, cuts, samples, summaries, _ = ctx.saved_tensors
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
    gradients: list[Tensor | None] = [None] * 7
    if by_log_probs is None and by_entropy is None:
        return tuple(gradients)
    if torch.is_grad_enabled() or is_transformed():
        gradients[:2] = _composed_gradients(ctx, (by_log_probs, by_entropy))
        return tuple(gradients)
    saved = ctx.saved_tensors  # A checkpoint gives them only once.
    if ctx.needs_input_grad[1]:
        gradients[1] = _temperature_gradient(saved, by_log_probs, by_entropy)
    if ctx.needs_input_grad[0]:
        *kept, samples, summaries, _ = saved
        if by_log_probs is None:
            samples = summaries.new_empty((*summaries.shape[:-1], 0), dtype=torch.int64)
            by_log_probs = samples.to(_result_dtype(kept[0]))
        # Never directly: `is_grads_batched` passes tensors that only the dispatcher can tell apart.
        gradients[0] = _gradient_op(*kept, samples, summaries, by_log_probs, by_entropy)
    return tuple(gradients)


class _Softmax(torch.autograd.Function):
    """For calls that run directly. A separate `setup_context` would cost more than a small one."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Results:
        results = _run(*inputs)
        _save(ctx, inputs, results)
        return results

    backward = staticmethod(_backward)


def _with_composed_derivatives(
    logits: Tensor, temperature: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    fixed = None if temperature is None else temperature.detach()
    values = torch.ops.torchmx._softmax(logits.detach(), fixed, *rest)[:2]
    smooth = composed_softmax(logits, temperature, rest[0], rest[1], rest[2], values[1].isnan())
    return tuple(value + (x - x.detach()) for value, x in zip(values, smooth, strict=True))


def may_differentiate(logits: Tensor, temperature: Temperature) -> bool:
    return is_differentiated(logits) or (is_tensor(temperature) and is_differentiated(temperature))


def _through_op(logits: Tensor, temperature: Temperature, *rest: Any) -> tuple[Tensor, ...]:
    if is_transformed():
        return _with_composed_derivatives(logits, as_tensor(temperature, logits), *rest)
    results: Results = torch.ops.torchmx._softmax(logits, as_tensor(temperature, logits), *rest)
    return results


def _directly(logits: Tensor, temperature: Temperature, *rest: Any) -> tuple[Tensor, ...]:
    if is_transformed():
        return _through_op(logits, temperature, *rest)
    run: Any = _Softmax.apply if may_differentiate(logits, temperature) else _run
    results: Results = run(logits, temperature, *rest)
    return results


_KEPT = "Tensor logits, Tensor? temperature, Tensor? bitmask, Tensor? cuts, Tensor? samples"
define_kernel(
    f"_softmax({_KEPT}, bool pads, bool check) -> (Tensor, Tensor, Tensor)",
    _run,
    _allocate,
    _vmap,
    gradient=(_save, _backward),
)
define_kernel(
    f"_softmax_gradient({_KEPT}, Tensor summaries, Tensor by_log_probs, Tensor? by_entropy) "
    "-> Tensor",
    _gradient,
    _allocate_gradient,
    None,
)
_gradient_op = torch.ops.torchmx._softmax_gradient.default
# Takes the op's arguments. Its first two results are the log-probabilities and the entropies.
softmax = route(_directly, _through_op)
