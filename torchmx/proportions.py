"""Samplers of shares and of counts out of a total. MXNet lacks them, so no NumpyScope applies."""

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.convert import Dtype, Shape, require_tensor
from torchmx._data import as_tensor_of_weights
from torchmx._native.constants import MAX_TRIALS
from torchmx._ops.elementwise import BETA, BINOMIAL, DIRICHLET
from torchmx._ops.elementwise.function import sample_elements
from torchmx._ops.weights.counts import COUNTS
from torchmx._torch.compat import is_exporting

__all__ = ["sample_beta", "sample_binomial", "sample_counts", "sample_dirichlet"]


def _refuse_rounding(call: str, name: str, count: object) -> None:
    """Numbers are read as float64, in which 2^53 + 1 would pass for 2^53."""
    if isinstance(count, (int, np.integer)) and not is_exporting() and count > MAX_TRIALS:
        raise ValueError(f"{call}: {name} must be a whole number from 0 to 2^53, but is {count}.")


def sample_binomial(
    n: Tensor | float,
    p: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw the successes in ``n`` trials, each of probability ``p``.

    The other arguments are those of :func:`torchmx.sample_poisson`. The default ``dtype`` is int64.

    Args:
        n: Whole numbers from 0 to 2^53: a tensor or one number.
        p: Probabilities from 0 to 1. The two broadcast.

    Example:
        >>> sample_binomial(10**15, torch.tensor([0.0, 1.0]))
        tensor([               0, 1000000000000000])
    """
    _refuse_rounding(BINOMIAL.call, "n", n)
    return sample_elements(BINOMIAL, (n, p), shape, dtype, out, key, generator, check, False)


def sample_beta(
    a: Tensor | float,
    b: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw numbers strictly between 0 and 1 with mean ``a / (a + b)``, differentiable in both.

    The other arguments are those of :func:`torchmx.sample_poisson`, but ``dtype`` must be a float.

    Args:
        a: Positive concentrations, from 1e-300 to 1e290: a tensor or one number.
        b: The same. The two broadcast.

    Example:
        >>> round(sample_beta(1e-3, 3e-3, 10**6).mean().item(), 2)
        0.25
    """
    return sample_elements(BETA, (a, b), shape, dtype, out, key, generator, check, False)


def sample_dirichlet(
    alpha: Tensor,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw rows of shares that sum to 1, differentiable in ``alpha``.

    The other arguments are those of :func:`torchmx.sample_poisson`, but ``dtype`` must be a float.

    Args:
        alpha: Concentrations along the last dimension, from 1e-300 to 1e290, whose shares are
            positive. One of 0 has a share of 0, but a row needs one that is not 0.

    Returns:
        A tensor of shape ``alpha.shape[:-1] + shape + (categories,)``.

    Example:
        >>> sample_dirichlet(torch.ones(2, 3), 5).shape
        torch.Size([2, 5, 3])
    """
    require_tensor(DIRICHLET.call, "alpha", alpha)
    return sample_elements(DIRICHLET, (alpha,), shape, dtype, out, key, generator, check, False)


def sample_counts(
    total: Tensor | float,
    weights: Tensor,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Count each category in ``total`` draws, in a time that does not grow with ``total``.

    The other arguments are those of :func:`torchmx.sample_poisson`. The default ``dtype`` is int64.

    Args:
        total: Whole numbers from 0 to 2^53: one number, or a tensor that broadcasts with
            ``weights.shape[:-1]``.
        weights: Finite, non-negative weights along the last dimension, at least one of them
            positive in each row. They need not sum to one.

    Returns:
        A tensor of the batch's shape ``+ shape + (categories,)``, whose rows sum to their totals.

    Example:
        >>> sample_counts(torch.tensor([3, 10**12]), torch.tensor([0.0, 1.0]))
        tensor([[            0,             3],
                [            0, 1000000000000]])
    """
    weights = as_tensor_of_weights(COUNTS.call, "weights", weights)
    _refuse_rounding(COUNTS.call, "total", total)
    return sample_elements(
        COUNTS, (total, weights), shape, dtype, out, key, generator, check, False
    )
