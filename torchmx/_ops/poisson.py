"""The ops of `sample_poisson`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._backend import backend_of
from torchmx._ops.checks import check_numeric, check_sample_dtype, place_of, subscript
from torchmx._ops.draws import define_sampler, destination, dtype_name, key_for, samples_shape
from torchmx._ops.library import define_composite

CALL = "sample_poisson"
DEFAULT_DTYPE = torch.float32
MAX_RATE = 1e18


def _allocate(
    lam: Tensor,
    key: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    check: bool,
    out: Tensor | None = None,
) -> Tensor:
    check_numeric(CALL, "lam", lam)
    check_sample_dtype(CALL, dtype, check)
    size = samples_shape(CALL, "lam", lam, lam.shape, key, shape)
    return destination(size, dtype, lam, key, out)


def draw(
    lam: Tensor,
    key: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    check: bool,
    out: Tensor | None = None,
) -> Tensor:
    counts = _allocate(lam, key, shape, dtype, check, out)
    if counts.numel():
        bad = backend_of(lam).poisson(lam, key, counts, check)
        if bad is not None:
            raise _explain(lam, place_of(bad, counts.shape)[: lam.dim()], dtype)
    elif check and lam.numel():
        draw(lam, key, (), torch.float32, check)  # Bad rates are refused even for no draws.
    return counts


def _explain(lam: Tensor, place: tuple[int, ...], dtype: torch.dtype) -> ValueError:
    rate = lam[place].item()
    found = f"{subscript('lam', place)} is {rate:.7g}"
    if 0 <= rate <= MAX_RATE:
        return ValueError(
            f"{CALL}: {found}, and a count drawn from it is past the range of {dtype}. "
            "Use a wider dtype, such as torch.int64."
        )
    return ValueError(f"{CALL}: a rate must be between 0 and 1e18, but {found}.")


def _sample_poisson(
    lam: Tensor,
    shape: Sequence[int] = (),
    dtype: torch.dtype | None = None,
    *,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    check_numeric(CALL, "lam", lam)
    key = key_for(CALL, lam, key, generator)
    counts: Tensor = torch.ops.torchmx._poisson(
        lam.detach(), key, shape, dtype_name(dtype or DEFAULT_DTYPE), check
    )
    return counts


define_sampler(
    CALL,
    "_poisson(Tensor lam, Tensor key, SymInt[] shape, str dtype, bool check) -> Tensor",
    draw,
    _allocate,
)
define_composite(
    "sample_poisson(Tensor lam, SymInt[] shape=[], ScalarType? dtype=None, *, Tensor? key=None, "
    "Generator? generator=None, bool check=True) -> Tensor",
    _sample_poisson,
)
