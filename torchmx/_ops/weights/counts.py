"""The ops of `sample_counts`."""

from collections.abc import Sequence

import torch

from torchmx._backend import kernels
from torchmx._native.constants import RULES
from torchmx._ops.categories import fault_of_weights, row_name
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.elementwise.counts import WIDER
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.elementwise.rows import RowSampler


class _Counts(RowSampler):
    def describe(
        self, parameters: Parameters, place: Sequence[int], dtype: torch.dtype | None
    ) -> str:
        (total,), found = given.at(self.names[:1], parameters[:1], place[:-1])
        if not kernels.parameters_are_valid(RULES["binomial"], [total, 0]):
            return f"a total must be a whole number from 0 to 2^53, but {found}."
        (row, own), name = self.row_at(parameters, place), self.names[1]
        assert isinstance(parameters[1], torch.Tensor)
        if fault := fault_of_weights(name, parameters[1], own):
            return fault
        if row.sum(dtype=torch.float64).isinf():
            return f"{row_name(name, own)} sums past the range of float64. Scale it down."
        return f"{found}, and {self.unfit(dtype)}"


COUNTS = _Counts(
    "counts",
    ("total", "weights"),
    unfit="it or a count drawn from it is past {exact_limit}.",
    advice=WIDER,
    gives_counts=True,
    default_dtype=torch.int64,
)
