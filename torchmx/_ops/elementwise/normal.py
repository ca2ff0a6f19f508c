"""The ops of `sample_normal`."""

from torchmx._ops.elementwise.derivatives import Linear
from torchmx._ops.elementwise.sampler import Sampler

NORMAL = Sampler(
    "normal",
    ("mu", "sigma"),
    requirement="{0} and {1} must be finite, and {1} must not be negative",
    unfit="a draw is past the range of {dtype}.",
    derivative=Linear(first=None),
)
