"""Samplers whose last parameter is rows of categories, and whose draws are such rows too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import place_of
from torchmx._native.constants import MAX_COUNTED_LOG2
from torchmx._ops.categories import check_categories
from torchmx._ops.elementwise.parameters import Parameters, own_place
from torchmx._ops.elementwise.sampler import Sampler


class RowSampler(Sampler):
    """A subclass has `describe`, whose `place` is the batch's and then the category."""

    row_dims = 1

    def check_parameters(self, parameters: Parameters) -> None:
        super().check_parameters(parameters)
        rows = parameters[-1]
        assert isinstance(rows, Tensor)
        check_categories(self.call, self.names[-1], rows, torch.int64, MAX_COUNTED_LOG2)

    def row_at(
        self, parameters: Parameters, place: Sequence[int]
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The last parameter's row, and its place there."""
        rows = parameters[-1]
        assert isinstance(rows, Tensor)
        own = own_place(rows.shape[:-1], place[:-1])
        return rows[own], own

    def _launch(
        self, parameters: Parameters, key: Tensor, draws: Tensor, *options: Any
    ) -> int | None:
        return kernels.rows(self._name, parameters, key, draws, *options)

    def _place_of(self, bad: int, shape: Sequence[int], draw_dims: int) -> Sequence[int]:
        place = place_of(bad, shape)
        return (*place[: len(shape) - draw_dims - 1], place[-1])

    def _with_plain_calls(self, general: Callable[..., Any]) -> Callable[..., Any]:
        return general
