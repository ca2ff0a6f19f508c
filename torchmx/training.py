"""The draws of a training run: masks, integers, initial weights and dropout."""

import numbers

import torch
from torch import Tensor

from torchmx._arguments.convert import Dtype, Shape, as_int, require_flag, require_tensors
from torchmx._ops.elementwise import BERNOULLI, INTEGERS, TRUNCATED_NORMAL
from torchmx._ops.elementwise import dropout as _dropout
from torchmx._ops.elementwise.function import sample_elements

__all__ = ["dropout", "sample_bernoulli", "sample_integers", "sample_truncated_normal"]


def sample_bernoulli(
    p: Tensor | float,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw True with probability exactly ``p``, however small that is.

    The other arguments are those of :func:`torchmx.sample_poisson`. The default ``dtype`` is bool,
    in which ``check=False`` gives False for a bad probability.

    Args:
        p: Probabilities from 0 to 1: a tensor or one number.

    Example:
        >>> sample_bernoulli(torch.tensor([0.0, 1.0]))
        tensor([False,  True])
    """
    return sample_elements(BERNOULLI, (p,), shape, dtype, out, key, generator, check, False)


def _as_end(name: str, end: Tensor | int) -> Tensor | int:
    """Other samplers read a number as a float64, which would round it."""
    if type(end) is int or isinstance(end, Tensor):
        return end
    return as_int(INTEGERS.call, f"{name}, if not a tensor,", end)


def sample_integers(
    low: Tensor | int,
    high: Tensor | int,
    shape: Shape = (),
    dtype: Dtype = None,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw integers from ``[low, high)``, each exactly as likely, in a range of any size.

    The other arguments are those of :func:`torchmx.sample_poisson`. The default ``dtype`` is int64.
    Another must hold every integer of the range.

    Args:
        low: Integers within int64: a tensor or one number.
        high: The same, and above ``low``. The two broadcast.

    Example:
        >>> sample_integers(torch.tensor([-7, 2**62]), torch.tensor([-6, 2**62 + 1]))
        tensor([                 -7, 4611686018427387904])
    """
    ends = _as_end("low", low), _as_end("high", high)
    return sample_elements(INTEGERS, ends, shape, dtype, out, key, generator, check, False)


def sample_truncated_normal(
    mu: Tensor | float,
    sigma: Tensor | float,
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
    """Draw from normal distributions restricted to ``[low, high]``, differentiably in all four.

    The draws are exact however far out or narrow the range is, and are in it after rounding too.
    The other arguments are those of :func:`torchmx.sample_poisson`, but ``dtype`` must be a float.

    Args:
        mu: The means before truncation: a tensor or one number. All four broadcast.
        sigma: The standard deviations before truncation, which may be 0.
        low: The lower ends, which may be ``-inf``. They are values, as in ``trunc_normal_``, and
            not numbers of deviations, as in SciPy.
        high: The upper ends, which may be ``inf``.

    Example:
        >>> round(sample_truncated_normal(0, 1, 100, float("inf"), 10**5).mean().item(), 3)
        100.01
    """
    parameters = (mu, sigma, low, high)
    return sample_elements(
        TRUNCATED_NORMAL, parameters, shape, dtype, out, key, generator, check, False
    )


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """:func:`torch.nn.functional.dropout` in one pass, which keeps its key and no mask.

    It zeroes the elements where :func:`sample_bernoulli` is True for the same key, and divides the
    others by ``1 - p``. It never waits for CUDA.

    Args:
        input: Floats of any shape and strides. The result has their memory format.
        p: The probability of dropping an element.
        training: If not, the result is ``input`` itself.
        inplace: Whether to write the result into ``input``.
        key: A key from :mod:`torchmx.random`, or one for each leading index of ``input``. With one
            for each example, a mask depends on neither the batch nor the ranks.
        generator: Where a key comes from if none is given. The default is torch's own.

    Example:
        >>> import torchmx
        >>> dropout(torch.ones(6), key=torchmx.random.key(0))
        tensor([2., 0., 0., 0., 2., 0.])
    """
    call = _dropout.CALL
    require_tensors(call, "input", input, key)
    if type(p) is not float:
        is_scalar = isinstance(p, Tensor) and p.numel() == 1  # As torch takes it.
        if not (is_scalar or isinstance(p, (numbers.Real, torch.SymFloat))):
            raise TypeError(f"{call}: p must be a number, but has type {type(p).__name__}.")
        p = float(p)
    if not 0 <= p <= 1:
        raise ValueError(f"{call}: p must be from 0 to 1, but is {p}.")
    if training is not True or inplace is not False:
        require_flag(call, "training", training)
        require_flag(call, "inplace", inplace)
    if not training or p == 0:
        return input
    if inplace:
        return _dropout.drop_(input, p, key, generator)
    return _dropout.drop(input, p, True, key, generator)
