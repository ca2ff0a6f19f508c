"""Fetches rows of a sharded weight from the ranks that hold them, and returns their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchmx._ops.shards import from_chunks, local_part, own_chunk
from torchmx._ops.tables.updates import sum_rows
from torchmx._torch.compat import coo_parts
from torchmx.tables._keys import columns


def gather(store: Any, weight: Tensor, rows: Tensor, is_sparse: bool) -> tuple[Tensor, Tensor]:
    """The vectors of the distinct rows, and the place of each row among them."""
    placement = store.placement
    found = columns.distinct(rows.flatten())
    distinct = rows.flatten().index_select(0, found.firsts)
    holders = distinct.div(own_chunk(len(weight), placement.ranks, 0)[1], rounding_mode="trunc")
    # Sorting them would take several times as long.
    is_held = holders == torch.arange(placement.ranks, device=rows.device)[:, None]
    order, counts = is_held.nonzero()[:, 1], is_held.count_nonzero(1).tolist()
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=rows.device)
    )
    vectors = _Exchange.apply(weight, store, distinct.index_select(0, order), counts, is_sparse)
    return vectors, places.index_select(0, found.inverse).view(rows.shape)


class _Exchange(torch.autograd.Function):
    """`counts[r]` of the rows in turn are on rank `r`."""

    @staticmethod
    def forward(
        ctx: Any, weight: Any, store: Any, rows: Tensor, counts: list[int], is_sparse: bool
    ) -> Tensor:
        channel, (part, (first, _)) = store.placement.channel, local_part(store.call, weight)
        what = (
            f"reading {part.shape[1]} {part.dtype} a row" + ", to learn" * ctx.needs_input_grad[0]
        )
        asked = channel.send(what, [rows], counts, reply_bytes=part.shape[1] * part.itemsize)
        (wanted,) = asked.columns
        vectors: Tensor = channel.reply(
            [part.index_select(0, wanted - first)], asked.counts, counts
        )[0]
        ctx.weight, ctx.store, ctx.is_sparse, ctx.call = weight, store, is_sparse, store.calls
        ctx.counts, ctx.wanted = counts, wanted
        return vectors.detach()  # A view could not be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        store, weight = ctx.store, ctx.weight
        channel = store.placement.channel

        def send() -> Any:
            sums = gradient
            if gradient.is_sparse:
                indices, values = coo_parts(gradient)
                sums = values.new_zeros(gradient.shape).index_copy_(
                    0, *sum_rows(indices[0], values)
                )
            has_overflowed = ~sums.sum(
                dtype=torch.promote_types(sums.dtype, torch.float32)
            ).isfinite()
            what = f"the backward pass of call {ctx.call}"
            delivery = channel.send(what, [sums], ctx.counts, has_overflowed)
            channel.awaited = False
            return delivery

        (values,), _, overflows = store.locked(store.placement.together, send)
        rows, sums = sum_rows(ctx.wanted, values)
        if any(overflows) and ctx.is_sparse:
            rows, sums = _overflowed(store.call, weight, rows, sums)
        mean = sums.div_(channel.size)
        whole = torch.sparse_coo_tensor(rows[None], mean, weight.shape, check_invariants=False)
        stays_sparse = ctx.is_sparse and store.placement.takes_sparse_gradients()
        stays_sparse &= weight.grad is None or weight.grad.is_sparse
        return whole if stays_sparse else as_dense(whole, weight), None, None, None, None


def _overflowed(call: str, weight: Tensor, rows: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """`GradScaler` sees one rank's sparse gradient alone, and all ranks must skip the step."""
    part, (first, _) = local_part(call, weight)
    if not len(rows) and len(part):
        rows, sums = rows.new_full((1,), first), sums.new_zeros(1, sums.shape[1])
    if sums.isfinite().all():
        sums[:1] = torch.nan
    return rows, sums


def as_dense(gradient: Tensor, weight: Any) -> Tensor:
    """The DTensor for a sparse gradient of this rank's rows."""
    (part, (first, _)), (indices, values) = local_part("step", weight), coo_parts(gradient)
    rows, sums = sum_rows(indices[0] - first, values)
    own = torch.zeros_like(part).index_copy_(0, rows, sums)
    return from_chunks(own, weight.device_mesh, len(weight))
