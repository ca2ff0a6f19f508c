"""The ops of `sample_uniform`."""

from torchmx._ops.elementwise.derivatives import Linear
from torchmx._ops.elementwise.sampler import Sampler

UNIFORM = Sampler(
    "uniform",
    ("low", "high"),
    requirement="low and high must be finite, with low <= high",
    unfit="{dtype} has no number in that range, or the draw is past them all.",
    # A draw is (1 - u) low + u high. The draw itself may be too coarse to tell u.
    derivative=Linear(first=lambda u: 1 - u),
)
