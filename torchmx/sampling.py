"""MXNet's batched samplers."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from torchmx._arguments.convert import Dtype, Shape, require_flag, sampler_arguments
from torchmx._data import as_tensor_of_weights
from torchmx._ops.elementwise import (
    EXPONENTIAL,
    GAMMA,
    GENERALIZED_NEGATIVE_BINOMIAL,
    LOG_GAMMA,
    NEGATIVE_BINOMIAL,
    NORMAL,
    POISSON,
    UNIFORM,
)
from torchmx._ops.elementwise.function import sample_elements
from torchmx._ops.out import Out, as_outs, deliver
from torchmx._ops.weights import multinomial
from torchmx.numpy_scope import check_legacy_shape, thread

__all__ = [
    "sample_exponential",
    "sample_gamma",
    "sample_generalized_negative_binomial",
    "sample_multinomial",
    "sample_negative_binomial",
    "sample_normal",
    "sample_poisson",
    "sample_uniform",
]


def sample_poisson(
    lam: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw Poisson counts for each rate in ``lam``.

    Args:
        lam: Rates from 0 to 1e18: a float or integer tensor with any strides, or one number.
        shape: The draws for each rate, appended to ``lam.shape``. For a number or a 0-dim tensor it
            is appended to ``key.shape[:-1]``, so that each key gives its own draws.
        dtype: A float or integer dtype, or its name. The default is that of ``out``, or float32.
            If numbers alone or wider tensors ask for more than a default float32 resolves, such as
            a count past 2^24, that is an error. In a dtype that you name, draws are rounded.
        out: A tensor with the result's shape, dtype and device, which is filled and returned. It
            may be a DTensor, or under ``no_grad`` a parameter. For a number, it gives ``shape``.
        key: A key from :mod:`torchmx.random`, or one for each leading index of ``lam``.
        generator: Where a key comes from if none is given. The default is torch's own.
        check: Whether a bad rate, or a count past the range of ``dtype``, raises ``ValueError``.
            If not, its place in the result holds -1 or NaN, and CUDA is never waited for.

    Returns:
        Counts of shape ``lam.shape + shape``, with no gradient.

    Example:
        >>> import torchmx
        >>> sample_poisson(torch.tensor([0.0, 4.0, 1e6]), 2, "int64", key=torchmx.random.key(0))
        tensor([[      0,       0],
                [      8,       3],
                [ 999596, 1000833]])
    """
    return sample_elements(POISSON, (lam,), shape, dtype, out, key, generator, check)


def sample_uniform(
    low: Tensor | float,
    high: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw uniformly from ``[low, high)``. The draws are differentiable in both.

    A draw is in that range after rounding to ``dtype`` too, and ``low == high`` gives ``low``. The
    other arguments are those of :func:`sample_poisson`, but ``dtype`` must be a float.

    Args:
        low: Finite numbers: a tensor or one number.
        high: The same, and not below ``low``. The two broadcast.

    Example:
        >>> import torchmx
        >>> sample_uniform(0, torch.tensor([1.0, 100.0]), 2, key=torchmx.random.key(0))
        tensor([[3.7210e-02, 2.4259e-01],
                [7.4295e+01, 6.0348e+01]])
    """
    return sample_elements(UNIFORM, (low, high), shape, dtype, out, key, generator, check)


def sample_exponential(
    lam: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw waiting times with mean ``1 / lam``. They are positive, and differentiable in ``lam``.

    The other arguments are those of :func:`sample_poisson`, but ``dtype`` must be a float.

    Args:
        lam: Positive, finite rates: a tensor or one number.

    Example:
        >>> import torchmx
        >>> sample_exponential(0.5, 3, key=torchmx.random.key(0))
        tensor([2.2271, 3.2817, 2.5846])
    """
    return sample_elements(EXPONENTIAL, (lam,), shape, dtype, out, key, generator, check)


def sample_normal(
    mu: Tensor | float,
    sigma: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw from normal distributions. The draws are differentiable in both parameters.

    The other arguments are those of :func:`sample_poisson`, but ``dtype`` must be a float.

    Args:
        mu: Finite means: a tensor or one number.
        sigma: Finite standard deviations, which may be 0. The two broadcast.

    Example:
        >>> sample_normal(torch.tensor([0.0, 100.0]), 0, 2)
        tensor([[  0.,   0.],
                [100., 100.]])
    """
    return sample_elements(NORMAL, (mu, sigma), shape, dtype, out, key, generator, check)


def sample_gamma(
    alpha: Tensor | float,
    beta: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    log: bool = False,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw positive numbers with mean ``alpha * beta``, differentiable in both parameters.

    The other arguments are those of :func:`sample_poisson`, but ``dtype`` must be a float.

    Args:
        alpha: Positive, finite shapes: a tensor or one number.
        beta: Positive, finite **scales**. ``torch.distributions.Gamma`` takes a rate, ``1 / beta``.
        log: Whether to return the logarithm of each draw. A small ``alpha`` needs it: at 0.01, four
            draws in ten are under the range of float32, and stop at its smallest normal number.

    Example:
        >>> import torchmx
        >>> bool(sample_gamma(1e-5, 1, log=True, key=torchmx.random.key(0)) < -1000)
        True
    """
    if type(log) is not bool:
        require_flag(GAMMA.call, "log", log)
    sampler = LOG_GAMMA if log else GAMMA
    return sample_elements(sampler, (alpha, beta), shape, dtype, out, key, generator, check)


def sample_negative_binomial(
    k: Tensor | float,
    p: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw the failures before the ``k``-th success. The mean is ``k * (1 - p) / p``, as in NumPy.

    The other arguments are those of :func:`sample_poisson`.

    Args:
        k: Finite numbers from 0, which need not be whole: a tensor or one number.
        p: The probabilities of success, above 0 and at most 1. The ``probs`` of
            ``torch.distributions.NegativeBinomial`` are ``1 - p``.

    Example:
        >>> sample_negative_binomial(2.5, 1, 3, "int64")
        tensor([0, 0, 0])
    """
    return sample_elements(NEGATIVE_BINOMIAL, (k, p), shape, dtype, out, key, generator, check)


def sample_generalized_negative_binomial(
    mu: Tensor | float,
    alpha: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw negative binomial counts with mean ``mu`` and variance ``mu + alpha * mu**2``.

    The other arguments are those of :func:`sample_poisson`.

    Args:
        mu: Finite means from 0: a tensor or one number.
        alpha: Finite dispersions from 0, which gives Poisson counts. The two broadcast.

    Example:
        >>> round(sample_generalized_negative_binomial(10, 0.5, 10**6).var().item(), -1)
        60.0
    """
    sampler = GENERALIZED_NEGATIVE_BINOMIAL
    return sample_elements(sampler, (mu, alpha), shape, dtype, out, key, generator, check)


@overload
def sample_multinomial(
    data: Tensor,
    shape: Shape = (),
    get_prob: Literal[False] = False,
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor: ...


@overload
def sample_multinomial(
    data: Tensor,
    shape: Shape = (),
    get_prob: Literal[True] = ...,
    dtype: Dtype = None,
    *,
    out: Tensor | Sequence[Tensor] | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> tuple[Tensor, Tensor]: ...


@overload
def sample_multinomial(
    data: Tensor,
    shape: Shape = (),
    get_prob: bool = False,
    dtype: Dtype = None,
    *,
    out: Out = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]: ...


def sample_multinomial(
    data: Tensor,
    shape: Shape = (),
    get_prob: bool = False,
    dtype: Dtype = None,
    *,
    out: Out = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw category indices, with replacement, from each row of weights in ``data``.

    Args:
        data: Finite, non-negative weights along the last dimension, at least one of them positive
            in each row: a float or integer tensor with any strides. They need not sum to one.
        shape: The draws for each row, appended to ``data.shape[:-1]``.
        get_prob: Whether to return ``log(data[sample])`` too, differentiable in ``data``.
            The rows must then be floats that sum to one within 0.01.
        dtype: A dtype that holds every index, or its name. The default is int32.
        out: A tensor with the samples' shape, dtype and device, which is filled and returned.
            With ``get_prob`` it may be a pair.
        key: A key from :mod:`torchmx.random`, or one for each leading index of the batch.
        generator: Where a key comes from if none is given. The default is torch's own.
        check: Whether a bad row raises ``ValueError``. If not, its samples are -1 or NaN, its
            log-probabilities NaN, and CUDA is never waited for.

    Returns:
        Indices of shape ``data.shape[:-1] + shape``; with ``get_prob``, those and their
        log-probabilities in the dtype of ``data``.

    Example:
        >>> sample_multinomial(torch.tensor([[0.0, 1.0], [1.0, 0.0]]), 3)
        tensor([[1, 1, 1],
                [0, 0, 0]], dtype=torch.int32)
    """
    call = multinomial.CALL
    if type(data) is not Tensor:
        data = as_tensor_of_weights(call, "data", data)
    shape, dtype = sampler_arguments(call, "data", data, key, shape, dtype)
    outs = () if out is None else as_outs(call, out, 2 if get_prob else 1)
    # With two results, neither is delivered until both are known to fit.
    first = outs[0] if outs and not get_prob else None
    if not thread.mode.numpy_shape:
        check_legacy_shape(call, "data", data)
        if data.dim() == 1 and not shape:
            shape = [1]
    results = multinomial.sample(data, shape, get_prob, dtype, key, generator, check, first)
    if outs:
        results = deliver(call, results, outs)
    return (results[0], results[1]) if get_prob else results[0]
