"""The ops of `sample_segments`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._ops.categories import Caller
from torchmx._ops.keys import keys_first
from torchmx._ops.registration import KernelOp, PublicOp
from torchmx._torch.compat import active_fake_mode

CALL = "sample_segments"


def _bad_segment(offsets: Tensor, weights: Tensor | None, segment: int) -> ValueError:
    start, end = offsets[segment : segment + 2].tolist()
    if weights is not None and 0 <= start <= end <= len(weights):
        own = weights[start:end].detach().double()
        place = int((own.isfinite() & (own >= 0)).byte().argmin())
        found = f"weights[{start + place}], in segment {segment}, is {own[place].item():.7g}"
        return ValueError(f"{CALL}: weights must be finite and not negative, but {found}.")
    limit = "2^62" if weights is None else f"len(weights), {len(weights)}"
    return ValueError(
        f"{CALL}: offsets must never fall, and must be from 0 to {limit}, but offsets[{segment}] "
        f"is {start} and offsets[{segment + 1}] is {end}."
    )


def _fake(offsets: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    if active_fake_mode() is None:
        raise ValueError(
            f"{CALL}: the size of its result depends on values, which meta tensors lack."
        )
    places = offsets.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
    return places, places.new_empty(offsets.shape)


def _vmap(
    info: Any, dims: Sequence[int | None], offsets: Tensor, key: Tensor, *others: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, None]]:
    if dims[0] is not None or dims[3] is not None or not info.batch_size:
        raise ValueError(
            f"{CALL}: vmap needs results of one size, so it can map over keys alone. Join the "
            "segments into one batch."
        )
    keys = keys_first(CALL, key, dims[1], info.batch_size)
    places, ends = zip(*(_kernel.op(offsets, own, *others) for own in keys), strict=True)
    return (torch.stack(places), ends[0]), (0, None)


def _refuse_shards(call: str, *others: Any) -> NoReturn:
    raise TypeError(
        f"{call}: segments of several lengths are no DTensor. Pass each rank's own offsets and "
        "weights, with a key for each segment, so that its draws do not depend on its rank."
    )


_kernel = KernelOp(
    "_segments(Tensor offsets, Tensor key, SymInt k, Tensor? weights, bool replacement) "
    "-> (Tensor, Tensor)",
    kernels.segments,
    Caller(CALL, "offsets", _bad_segment),
    _fake,
    _vmap,
    tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)


def _body(
    offsets: Tensor, k: int, weights: Tensor | None, replacement: bool, key: Any, generator: Any
) -> Any:
    return _kernel.call(offsets, (key, generator), k, weights, replacement)


sample: Callable[..., tuple[Tensor, Tensor]] = PublicOp(
    "sample_segments(Tensor offsets, SymInt k, Tensor? weights=None, *, bool replacement=False, "
    "Tensor? key=None, Generator? generator=None) -> (Tensor, Tensor)",
    _body,
    _refuse_shards,
).call
