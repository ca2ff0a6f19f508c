"""Sampling from a DTensor: each rank draws for its own rows what one process would have drawn."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.keys import PLACED, check_key_batch, key_for
from torchmx._torch.compat import in_compiler, is_exporting
from torchmx._torch.exiting import pause_at_exit


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor. Its module is slow to import, so others do not wait for it."""
    if tensor is None or type(tensor) is Tensor:
        return False
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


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


def local_part(call: str, tensor: Any) -> tuple[Tensor, list[int]]:
    """This rank's part of a tensor, which may be a DTensor, and where it starts."""
    starts, sizes = [0] * tensor.dim(), list(tensor.shape)
    if not is_sharded(tensor):
        return tensor.detach(), starts
    from torch.distributed.tensor import Shard  # It is slow to import.

    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:  # Its strided subclass lays rows out otherwise.
            dim = placement.dim
            before, sizes[dim] = own_chunk(sizes[dim], mesh.size(axis), mesh.get_local_rank(axis))
            starts[dim] += before
        elif not (placement.is_replicate() or placement.is_partial()):
            raise ValueError(
                f"{call}: it cannot set rows of a weight that is placed as {placement}."
            )
    with torch.no_grad():
        return tensor.to_local().detach(), starts


def held_rows(call: str, tensor: Any, rows: Tensor) -> tuple[Tensor, int]:
    """Those of a tensor's rows that are in this rank's part, and where that starts."""
    part, (first, *_) = local_part(call, tensor)
    return rows[(rows >= first) & (rows < first + len(part))], first


def from_chunks(own: Tensor, mesh: Any, length: int) -> Tensor:
    """The DTensor with `length` rows, of which `own` is this rank's `own_chunk`."""
    from torch.distributed.tensor import DTensor, Shard

    shape = torch.Size([length, *own.shape[1:]])
    return DTensor.from_local(own, mesh, [Shard(0)], shape=shape, stride=_strides(shape))


class LocalRows:
    """This rank's part of a batch: the first `dims` dimensions of the DTensor `like`.

    Whatever is not sharded plainly on the batch, such as a row's categories, is gathered.
    """

    def __init__(self, call: str, like: Any, dims: int) -> None:
        from torch.distributed.tensor import Replicate

        if not torch.compiler.is_dynamo_compiling():
            _refuse_hidden_tracing(call)
            pause_at_exit()
        self.call, self.mesh, self.batch = call, like.device_mesh, list(like.shape[:dims])
        self.device = like.device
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

    def run(self, body: Callable[..., Any], *arguments: Any) -> Any:
        """Call `body` on what are our rows already, and return its results as DTensors."""
        try:
            results = body(*arguments)
        except ValueError as error:
            where = f"Places count from the start of this rank's shard, which is at {self.starts}."
            raise ValueError(f"{error} {where}") from None
        return self.whole(results) if isinstance(results, Tensor) else [*map(self.whole, results)]

    def key(self, name: str, key: Tensor | None, generator: torch.Generator | None) -> Tensor:
        """The keys with which our rows get the draws that they would in one process."""
        keys = key_for(self.call, self.device, key, generator)
        check_key_batch(self.call, name, keys, self.batch)
        if key is None:
            keys = self._agreed(keys)
        elif is_sharded(keys) or keys.dim() > 1:
            keys = self.of(keys, keys.dim() - 1)
        return self._placed(keys)

    def _agreed(self, key: Tensor) -> Tensor:
        """Ranks that hold the same rows take the key of the first of them, whatever their seeds."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        copies = [p.is_replicate() and self.mesh.size(i) > 1 for i, p in enumerate(self.placements)]
        if not any(copies):
            return key
        stacked = [Shard(0) if copied else Replicate() for copied in copies]
        return DTensor.from_local(key[None], self.mesh, stacked).full_tensor()[0]

    def _placed(self, key: Tensor) -> Tensor:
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


def on_local_rows(call: str, body: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The DTensor rule of an op whose first argument holds rows of categories."""
    name = next(iter(arguments))
    data = arguments[name]
    if not is_sharded(data):
        raise TypeError(f"{call}: another argument is a DTensor, so {name} must be one too.")
    rows, local = LocalRows(call, data, max(data.dim() - 1, 0)), dict(arguments)
    for other, x in arguments.items():
        if other in (name, "samples", "history"):
            if list(x.shape[: len(rows.batch)]) != rows.batch:
                raise ValueError(
                    f"{call}: {other} has shape {tuple(x.shape)}, which must start with the batch "
                    f"shape of {name}, {tuple(rows.batch)}."
                )
            local[other] = rows.of(x, len(rows.batch))
        elif other == "key":
            local[other], local["generator"] = rows.key(name, x, arguments["generator"]), PLACED
        elif isinstance(x, Tensor):
            local[other] = rows.of_broadcast(x, int(other == "bitmask"))
    return rows.run(body, *local.values())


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
