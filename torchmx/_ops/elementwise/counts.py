"""The ops of the elementwise samplers of whole numbers."""

import torch

from torchmx._ops.elementwise.sampler import Sampler

WIDER = "Use a wider dtype, such as torch.int64."
_MIXED = "a count drawn from them is past {limit}, or its mean is past 1e18."

POISSON = Sampler(
    "poisson",
    ("lam",),
    requirement="a rate must be between 0 and 1e18",
    unfit="a count drawn from it is past {limit}.",
    advice=WIDER,
    gives_counts=True,
)
BINOMIAL = Sampler(
    "binomial",
    ("n", "p"),
    requirement="{0} must be a whole number from 0 to 2^53, and {1} must be from 0 to 1",
    unfit="a count drawn from them is past {exact_limit}.",
    advice=WIDER,
    gives_counts=True,
    default_dtype=torch.int64,
)
NEGATIVE_BINOMIAL = Sampler(
    "negative_binomial",
    ("k", "p"),
    requirement="{0} must be finite and not negative, and {1} must be above 0 and at most 1",
    unfit=_MIXED,
    advice=WIDER,
    gives_counts=True,
)
GENERALIZED_NEGATIVE_BINOMIAL = Sampler(
    "generalized_negative_binomial",
    ("mu", "alpha"),
    requirement="{0} and {1} must be finite and not negative",
    unfit=_MIXED,
    advice=WIDER,
    gives_counts=True,
)
BERNOULLI = Sampler(
    "bernoulli",
    ("p",),
    requirement="p must be from 0 to 1",
    gives_counts=True,
    default_dtype=torch.bool,
)
INTEGERS = Sampler(
    "integers",
    ("low", "high"),
    requirement="low must be under high, and both must be within int64",
    unfit="{dtype} does not hold every integer between them.",
    advice=WIDER,
    gives_counts=True,
    default_dtype=torch.int64,
)
