"""The ops of `sample_uniform`."""

from torchmx._ops.elementwise.derivatives import BySlopes, Point, Slopes
from torchmx._ops.elementwise.sampler import Sampler


def _slopes(point: Point) -> Slopes:
    """A draw is (1 - u) low + u high. The draw itself may be too coarse to tell u."""
    u = point.redraw(numbers=[0.0, 1.0])
    return Slopes([1 - u if point.wanted[0] else None, u if point.wanted[1] else None])


UNIFORM = Sampler(
    "uniform",
    ("low", "high"),
    requirement="low and high must be finite, with low <= high",
    unfit="{dtype} has no number in that range, or the draw is past them all.",
    derivative=BySlopes(_slopes, is_linear=True),
)
