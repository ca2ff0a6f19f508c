"""The ops of `sample_normal`."""

from torchmx._ops.elementwise.derivatives import BySlopes, Point, Slopes
from torchmx._ops.elementwise.sampler import Sampler


def _slopes(point: Point) -> Slopes:
    by_mu, by_sigma = point.wanted
    return Slopes([1.0 if by_mu else None, point.redraw(numbers=[0.0, 1.0]) if by_sigma else None])


NORMAL = Sampler(
    "normal",
    ("mu", "sigma"),
    requirement="{0} and {1} must be finite, and {1} must not be negative",
    unfit="a draw is past the range of {dtype}.",
    derivative=BySlopes(_slopes, is_linear=True),
)
