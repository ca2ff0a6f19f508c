"""Sampling from a DTensor: each rank draws for its own rows what one process would have drawn."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._core.compat import in_compiler, is_exporting


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Its module is slow to import, so others do not wait for it."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def leader_of(tensors: Sequence[Any]) -> int:
    """Which says how their batch is sharded: the first that is split, or else the first DTensor."""
    found = [i for i, x in enumerate(tensors) if is_sharded(x)]
    split = [i for i in found if any(place.is_shard() for place in tensors[i].placements)]
    return (split or found or [0])[0]


def replicated_beside(tensor: Tensor, other: Any) -> Tensor:
    """A plain tensor that is the same on every rank, as a DTensor if `other` is one."""
    if is_sharded(tensor) or not is_sharded(other):
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, other.device_mesh)


def own_chunk(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """Where a rank's part of a sharded dimension starts, and its length."""
    chunk = (size + ranks - 1) // ranks
    before = min(chunk * rank, size)
    return before, min(chunk, size - before)


class LocalRows:
    """This rank's part of a batch: the first `dims` dimensions of the DTensor `like`.

    Whatever is not sharded plainly on the batch, such as a row's categories, is gathered.
    """

    def __init__(self, call: str, like: Any, dims: int) -> None:
        from torch.distributed.tensor import Replicate

        if not torch.compiler.is_dynamo_compiling():
            _refuse_hidden_tracing(call)
        self.mesh, self.batch = like.device_mesh, list(like.shape[:dims])
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"{call}: this rank is not in the DTensor's mesh, {self.mesh}.")
        self.placements: list[Any] = []
        self.starts, self.sizes = [0] * dims, list(self.batch)
        self.last_sharded = -1
        for axis, placement in enumerate(like.placements):
            # Not by its type, which dynamo in torch 2.11 misreads for a tensor made in the graph.
            if not placement.is_shard() or placement.dim >= dims:
                self.placements.append(Replicate())
                continue
            dim, ranks = placement.dim, self.mesh.size(axis)
            before, self.sizes[dim] = own_chunk(self.sizes[dim], ranks, coordinate[axis])
            self.starts[dim] += before
            self.last_sharded = max(self.last_sharded, dim)
            self.placements.append(placement)

    def of(self, tensor: Any, dims: int) -> Tensor:
        """Our rows of a tensor whose first `dims` dimensions are the batch's.

        A plain tensor stands for one that is the same on every rank.
        """
        from torch.distributed.tensor import DTensor, Replicate

        if not is_sharded(tensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        wanted = [p if p.is_shard() and p.dim < dims else Replicate() for p in self.placements]
        local: Tensor = tensor.redistribute(self.mesh, wanted).to_local()
        return local

    def of_broadcast(self, tensor: Tensor, own_dims: int = 0) -> Tensor:
        """Our rows of a tensor that broadcasts to the batch, but for its last `own_dims`."""
        if tensor.dim() == own_dims and not is_sharded(tensor) and not tensor.requires_grad:
            return tensor
        expanded = tensor.expand(*self.batch, *tensor.shape[tensor.dim() - own_dims :])
        return self.of(expanded, len(self.batch))

    def run(
        self,
        body: Callable[..., list[Tensor]],
        data: Tensor,
        others: Sequence[Tensor | None],
        own_dims: Sequence[int],
    ) -> list[Tensor]:
        """Call `body(data, *others)` on our rows, and return its results as DTensors."""
        own = [
            None if x is None else self.of_broadcast(x, dims)
            for x, dims in zip(others, own_dims, strict=True)
        ]
        try:
            results = body(self.of(data, len(self.batch)), *own)
        except ValueError as error:
            where = f"Places count from the start of this rank's shard, which is at {self.starts}."
            raise ValueError(f"{error} {where}") from None
        return [self.whole(result) for result in results]

    def agreed(self, key: Tensor) -> Tensor:
        """Ranks that hold the same rows take the key of the first of them, whatever their seeds."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        copies = [p.is_replicate() and self.mesh.size(i) > 1 for i, p in enumerate(self.placements)]
        if not any(copies):
            return key
        stacked = [Shard(0) if copied else Replicate() for copied in copies]
        return DTensor.from_local(key[None], self.mesh, stacked).full_tensor()[0]

    def placed(self, key: Tensor) -> Tensor:
        """From our rows of the keys, one for each run of rows that are consecutive in the batch.

        A third word counts the rows that its key serves before the run, as in csrc/base/philox.h.
        """
        keyed, last = key.dim() - 1, self.last_sharded
        if last < keyed:
            return key
        first = key.new_zeros([])
        for dim in range(keyed, len(self.batch)):
            first = first * self.batch[dim] + self.starts[dim]
            if dim < last:
                first = first.unsqueeze(-1) + torch.arange(self.sizes[dim], device=key.device)
                key = key.unsqueeze(-2)
        runs = self.sizes[:last]
        return torch.cat([key.expand(*runs, 2), first.expand(runs).unsqueeze(-1)], -1)

    def whole(self, result: Tensor) -> Tensor:
        """The DTensor of which `result` holds our rows."""
        from torch.distributed.tensor import DTensor

        shape = torch.Size([*self.batch, *result.shape[len(self.batch) :]])
        return DTensor.from_local(
            result.contiguous(), self.mesh, self.placements, shape=shape, stride=_strides(shape)
        )


def on_own_rows(
    call: str,
    logits: Tensor,
    others: Sequence[Tensor | None],
    own_dims: Sequence[int],
    body: Callable[..., list[Tensor]],
) -> list[Tensor]:
    """Call `body(logits, *others)`, on this rank's rows if `logits` is a DTensor."""
    if is_sharded(logits):
        return LocalRows(call, logits, logits.dim() - 1).run(body, logits, others, own_dims)
    if any(other is not None and is_sharded(other) for other in others):
        raise TypeError(f"{call}: another argument is a DTensor, so logits must be one too.")
    return body(logits, *others)


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides[1:])


def _refuse_hidden_tracing(call: str) -> None:
    """Ranks share the compiler's disk cache, whose key covers only what dynamo itself traced."""
    if in_compiler() and not is_exporting():
        raise TypeError(
            f"{call}: under torch.compile, pass a DTensor to torchmx's function, not to torch.ops."
        )
