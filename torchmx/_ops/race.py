"""The op that draws from weights without replacement, for `torchmx.multinomial`."""

import torch
from torch import Tensor

from torchmx._backend import backend_of
from torchmx._backend.views import CategoricalJob
from torchmx._ops.checks import check_numeric, place_of
from torchmx._ops.draws import key_for, samples_shape, vmap_rule, with_key
from torchmx._ops.library import define_kernel, runs_directly
from torchmx._ops.multinomial import bad_weights, check_categories, row_name

CALL = "multinomial"
# CUDA sums the halves of top-p's masses in 64 bits.
MAX_CATEGORIES_LOG2 = 32


def too_few(call: str, draws: int, row: str, available: str) -> ValueError:
    return ValueError(
        f"{call}: cannot draw {draws} samples without replacement from {row}, which has "
        f"{available}. Draw fewer, or pass replacement=True."
    )


def _allocate(weights: Tensor, key: Tensor, draws: int, check: bool) -> Tensor:
    check_numeric(CALL, "input", weights)
    check_categories(CALL, "input", weights, torch.int64, MAX_CATEGORIES_LOG2)
    size = samples_shape(CALL, "input", weights, weights.shape[:-1], key, [draws])
    return weights.new_empty(size, dtype=torch.int64)


def _draw(weights: Tensor, key: Tensor, draws: int, check: bool) -> Tensor:
    samples = _allocate(weights, key, draws, check)
    if samples.numel():
        job = CategoricalJob(weights, key, samples, weighted=True)
        bad = backend_of(weights).categorical(job, check)
        if bad is not None:
            place = place_of(bad, weights.shape[:-1])
            row = row_name("input", place)
            positive = int(weights[place].double().count_nonzero())
            available = f"{positive} positive weight{'s' * (positive != 1)}"
            raise bad_weights(CALL, "input", weights, place) or too_few(CALL, draws, row, available)
    elif check and weights.numel():
        _draw(weights, key, 1, check)  # Bad rows are refused even for no draws.
    return samples


def sample(
    weights: Tensor, draws: int, key: Tensor | None, generator: torch.Generator | None, check: bool
) -> Tensor:
    """The op, by the quickest route."""
    if runs_directly(weights, key):
        return _draw(weights, key_for(CALL, weights, key, generator), draws, check)
    check_categories(CALL, "input", weights, torch.int64, MAX_CATEGORIES_LOG2)

    def body(weights: Tensor, key: Tensor) -> list[Tensor]:
        return [torch.ops.torchmx._race(weights.detach(), key, draws, check)]

    return with_key(CALL, "input", weights, weights.dim() - 1, key, generator, body)[0]


define_kernel(
    "_race(Tensor weights, Tensor key, SymInt draws, bool check) -> Tensor",
    _draw,
    _allocate,
    vmap_rule(CALL, "_race"),
)
