"""The ops of `sample_exponential`."""

from torch import Tensor

from torchmx._ops.elementwise.derivatives import BySlopes, Point, Slopes
from torchmx._ops.elementwise.sampler import Sampler


def _slopes(point: Point) -> Slopes:
    (lam,) = point.parameters
    return Slopes([lam.reciprocal().neg()], point.redraw(numbers=[1.0]) / lam)


class _Reciprocal(BySlopes):
    def follow(self, draws: Tensor, point: Point) -> Tensor:
        """A draw is in proportion to 1 / lam, and this factor is exactly 1."""
        (lam,) = point.parameters
        return draws * (lam.detach() / lam)


EXPONENTIAL = Sampler(
    "exponential",
    ("lam",),
    requirement="a rate must be positive and finite",
    unfit="a draw at that rate is past the range of {dtype}.",
    advice="Use a wider dtype, or a larger rate.",
    derivative=_Reciprocal(_slopes),
)
