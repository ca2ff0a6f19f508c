"""Samplers whose last parameter is rows of categories, and whose draws are such rows too."""

from collections.abc import Sequence

from torch import Tensor

from torchmx._arguments.checks import own_place, place_of
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.elementwise.sampler import Sampler


class RowSampler(Sampler):
    """A subclass has `describe`, whose `place` is the batch's and then the category."""

    row_dims = 1

    def row_at(
        self, parameters: Parameters, place: Sequence[int]
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The last parameter's row, and its place there."""
        rows = parameters[-1]
        assert isinstance(rows, Tensor)
        own = own_place(rows.shape[:-1], place[:-1])
        return rows[own], own

    def _place_of(self, bad: int, shape: Sequence[int], draw_dims: int) -> Sequence[int]:
        place = place_of(bad, shape)
        return (*place[: len(shape) - draw_dims - 1], place[-1])
