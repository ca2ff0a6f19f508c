"""The `out=` argument."""

from collections.abc import Sequence

from torch import Tensor

from torchmx._arguments.checks import check_dense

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


def deliver(call: str, results: list[Tensor], outs: Sequence[Tensor]) -> list[Tensor]:
    """Put results into their `outs`, or raise before any is changed."""
    pairs = [pair for pair in zip(results, outs, strict=False) if pair[0] is not pair[1]]
    for result, out in pairs:
        check_dense(call, "out", out)
        if out.dtype != result.dtype:
            raise TypeError(
                f"{call}: out is {out.dtype}, but the result's dtype is {result.dtype}."
            )
        if out.shape != result.shape or out.device != result.device:
            raise ValueError(
                f"{call}: out has shape {tuple(out.shape)} on {out.device}, but the result has "
                f"shape {tuple(result.shape)} on {result.device}."
            )
    for result, out in pairs:
        out.copy_(result)
    return [*outs, *results[len(outs) :]]
