"""Where the rows of a numbering lie in the weight, and which ranks hold the others.

This one is that of a whole layer. torchmx/distributed/_layers/placement.py has that of a shard.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchmx.tables._keys.kind import Column


class Placement:
    rank, ranks = 0, 1
    # For the warning that rows have run out.
    whose, way_to_grow = "", "call resize()"

    def in_weight(self, rows: Tensor) -> Tensor:
        """The weight's row for each of the numbering's."""
        return rows

    def own_among(self, rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """Where rising rows of the weight are among the numbering's `limit`, and its numbers."""
        own = rows[rows < limit]
        return torch.arange(len(own), device=own.device), own

    def at_home(self, ids: Column) -> Tensor:
        """The rising places of those among distinct ids that this rank numbers."""
        return torch.arange(len(ids), device=ids.device)

    def together(self, call: Callable[[], Any]) -> Any:
        """Make a call that has `joined` in it. If it fails on one rank, it raises on all."""
        return call()

    def agree(self) -> None:
        """Within `together`: raise if any rank has failed so far."""

    def joined(self, what: str, own: Sequence[Column]) -> list[Any]:
        """The columns of every rank, in rank order."""
        return list(own)

    def of_each_rank(self, what: str, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def fit_gradient(self, optimizer: Optimizer) -> None:
        """Before its step."""

    def total_of(self, clock: Sequence[int]) -> list[int]:
        """The layer's clock, given this rank's."""
        return total_of(self.together(lambda: self.of_each_rank("counting", clock)))

    def share_of(self, clocks: Sequence[Sequence[int]]) -> list[int]:
        """This rank's clock, given those of any number of ranks."""
        if len(clocks) == self.ranks:
            return list(clocks[self.rank])
        steps, *counts = total_of(clocks)
        return [steps, *((x + self.rank) // self.ranks for x in counts)]

    def all_in_weight(self, rows: Tensor) -> Tensor:
        """`in_weight` of what each rank gives."""
        found: Tensor = self.together(lambda: self.joined("a step", [self.in_weight(rows)])[0])
        return found


def total_of(clocks: Sequence[Sequence[int]]) -> list[int]:
    """Every rank counts the same steps. Whatever follows them is added up."""
    steps, *counts = zip(*clocks, strict=True)
    return [steps[0], *map(sum, counts)]
