"""Which rows of the weight a rank numbers, and its collectives with the other ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from torchmx import optim
from torchmx._ops.shards import local_part
from torchmx.distributed._channel import Channel
from torchmx.distributed._layers.vectors import as_dense
from torchmx.nn._embedding.placement import Placement
from torchmx.nn._embedding.weights import Weights
from torchmx.random import fold_in, key
from torchmx.sampling import sample_normal
from torchmx.tables._keys import columns
from torchmx.tables._keys.kind import Column


def even_share(size: int, ranks: int, rank: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


class ShardPlacement(Placement):
    whose, way_to_grow = " of this rank", "make a larger layer"
    # The weight's row for each of the numbering's, in rising order. The shared ones are the last.
    rows: Tensor

    def __init__(self, channel: Channel, mesh: Any, weights: Weights) -> None:
        self.channel, self.mesh, self._weights = channel, mesh, weights
        self.rank, self.ranks = channel.rank, channel.size

    def in_weight(self, rows: Tensor) -> Tensor:
        return self.rows.index_select(0, rows)

    def own_among(self, rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        own = torch.searchsorted(self.rows, rows).clamp_(max=len(self.rows) - 1)
        places = ((self.rows[own] == rows) & (own < limit)).nonzero().flatten()
        return places, own[places]

    def at_home(self, ids: Column) -> Tensor:
        found = columns.distinct(ids, ranks=self.ranks)
        own: Tensor = found.firsts.split(found.sizes)[self.rank]
        return own.sort().values

    def together(self, call: Callable[[], Any]) -> Any:
        if self.rows.is_meta:
            raise ValueError(f"{self.channel.call}: call to_empty(device=...) first.")
        return self.channel.run(self.rows.device, call)

    def agree(self) -> None:
        self.of_each_rank("the end of a check", [0])

    def joined(self, what: str, own: Sequence[Column]) -> list[Any]:
        return self.channel.send(what, own, None).columns

    def of_each_rank(self, what: str, numbers: Sequence[int]) -> list[list[int]]:
        if len(numbers) == 1:
            return [[x] for x in self.channel.handshake(what, self.rows.device, int(numbers[0]))]
        own = torch.tensor([[int(x) for x in numbers]], device=self.rows.device)
        found: list[list[int]] = self.joined(what, [own])[0].tolist()
        return found

    def to_homes(self, what: str, ids: Column, *others: Column) -> list[Any]:
        """Send distinct ids and their columns to the ranks that number them, keeping the order."""
        found = columns.distinct(ids, ranks=self.ranks)
        if len(found.firsts) < len(ids):
            raise ValueError(f"{self.channel.call}: the state is damaged: an id is repeated.")
        order = torch.cat([x.sort().values for x in found.firsts.split(found.sizes)])
        sent = [columns.take(x, order) for x in (ids, *others)]
        return self.channel.send(what, sent, found.sizes).columns

    def takes_sparse_gradients(self) -> bool:
        """torch's optimizers cannot add one to a DTensor."""
        return all(map(_takes_sparse_gradients, self._weights.optimizers))

    def fit_gradient(self, optimizer: Optimizer) -> None:
        if _takes_sparse_gradients(optimizer):
            return
        if isinstance(optimizer, SparseAdam):
            raise TypeError(
                f"{self.channel.call}: torch.optim.SparseAdam cannot step a sharded weight. Use "
                "torchmx.optim.SparseAdam, which has the same arguments and state."
            )
        for weight in self._weights.parameters():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = as_dense(weight.grad, weight)

    def draw(self, weight: Tensor) -> None:
        """From N(0, 1). Ranks with equal seeds must not get equal rows."""
        part = local_part(self.channel.call, weight)[0]
        if part.is_meta:
            return
        own = fold_in(key(int(torch.randint(2**62, (), device="cpu")), part.device), self.rank)
        numbers, std = (torch.view_as_real(part), 0.5**0.5) if part.is_complex() else (part, 1.0)
        sample_normal(0.0, std, numbers.shape, key=own, dtype=numbers.dtype, out=numbers)


def _takes_sparse_gradients(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, (optim.Adagrad, optim.SparseAdam))
