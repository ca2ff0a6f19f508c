"""The `out=` argument."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._arguments.checks import check_dense
from torchmx._arguments.errors import BadValueError
from torchmx._ops.shards import is_sharded, replicated_beside

Out = Tensor | Sequence[Tensor] | None


def as_outs(call: str, out: Out, results: int) -> Sequence[Tensor]:
    """The tensors for the first results of a call that has `results` of them."""
    if out is None:
        return ()
    if isinstance(out, Tensor):
        return (out,)
    if (
        isinstance(out, (tuple, list))
        and len(out) == results
        and all(isinstance(tensor, Tensor) for tensor in out)
    ):
        return out
    wanted = "a tensor" if results == 1 else f"a tensor, or {results} of them"
    raise TypeError(f"{call}: out must be {wanted}, but is {out!r}.")


def check_out(
    call: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Whether it can take a result of that kind."""
    check_dense(call, "out", out)
    if out.dtype != dtype:
        raise TypeError(f"{call}: out is {out.dtype}, but the result's dtype is {dtype}.")
    if out.shape != shape or out.device != device:
        raise ValueError(
            f"{call}: out has shape {tuple(out.shape)} on {out.device}, but the result has "
            f"shape {tuple(shape)} on {device}."
        )
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise BadValueError(f"{call}: out requires a gradient. Fill it under torch.no_grad().")


def deliver(call: str, results: list[Tensor], outs: Sequence[Tensor]) -> list[Tensor]:
    """Put results into their `outs`, or raise before any is changed."""
    pairs = [pair for pair in zip(results, outs, strict=False) if pair[0] is not pair[1]]
    for result, out in pairs:
        check_out(call, out, result.shape, result.dtype, result.device)
        if is_sharded(result) and not is_sharded(out):
            raise TypeError(f"{call}: the result is a DTensor, so out must be one too.")
    for result, out in pairs:
        out.copy_(replicated_beside(result, out))
    return [*outs, *results[len(outs) :]]
