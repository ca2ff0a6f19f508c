"""The check of a lookup layer that has no OOV slot.

It is an op so that compiled code raises as eager code does. torch's own assertion would run on the
device, where a failure ends the CUDA context.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_dense, check_integers, place_of, subscript
from torchmx._arguments.errors import BadValueError
from torchmx._backend import backend_of
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables import strings as text


def _fake(indices: Tensor, tokens: Tensor, offsets: Tensor | None, call: str) -> Tensor:
    return indices.new_empty(indices.shape)


def _require_known(indices: Tensor, tokens: Tensor, offsets: Tensor | None, call: str) -> Tensor:
    """A copy of `indices`, unless one is negative. During CUDA graph capture that one is kept."""
    check_dense(call, "indices", indices)
    check_integers(call, "tokens", tokens)
    count = tokens.numel() if offsets is None else offsets.numel() - 1
    if indices.dtype is not torch.int64 or indices.numel() != count:
        raise ValueError(f"{call}: indices must have an int64 for each token.")
    out = indices.clone(memory_format=torch.contiguous_format)
    if not (out.numel() and backend_of(out).can_wait(out)) or int(out.min()) >= 0:
        return out
    at = (out.flatten() < 0).nonzero()[0]
    if offsets is None:
        token = tokens.flatten()[int(at)].item()
    else:
        data, _ = text.take(tokens, offsets, at, tokens[:0])
        token = bytes(data.tolist()).decode("utf-8", "surrogateescape")  # type: ignore[assignment]
    raise BadValueError(
        f"{call}: with num_oov_indices=0, every token must be in the vocabulary, but "
        f"{subscript('inputs', place_of(int(at), out.shape))} is {token!r}."
    )


def _vmap(
    info: Any, dims: Sequence[int | None], indices: Tensor, tokens: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    indices = batch_first(indices, dims[0], info.batch_size)
    tokens = batch_first(tokens, dims[1], info.batch_size)
    return torch.ops.torchmx._require_known(indices, tokens, *rest), 0


define_kernel(
    "_require_known(Tensor indices, Tensor tokens, Tensor? offsets, str call) -> Tensor",
    _require_known,
    _fake,
    _vmap,
    # Inductor then leaves it out of its CUDA graphs, so that it can wait and raise.
    (torch.Tag.cudagraph_unsafe,),
)
require_known = route(_require_known, torch.ops.torchmx._require_known)
