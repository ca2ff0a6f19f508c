"""`torch.multinomial` and `torch.poisson`, with their signatures and result types."""

import torch
from torch import Tensor

from torchmx._arguments.convert import as_count, require_flag, require_tensors
from torchmx._arguments.errors import as_torchs
from torchmx._data import as_tensor_of_weights
from torchmx._ops.elementwise import POISSON
from torchmx._ops.out import as_outs, deliver
from torchmx._ops.weights import multinomial as _multinomial
from torchmx._ops.weights import race

__all__ = ["multinomial", "poisson"]

_with_replacement = _multinomial.sampler(race.CALL, "input")
_without_replacement = race.sampler(race.CALL, "input")
_POISSON = POISSON.called("poisson", "input")


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    out: Tensor | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Draw ``num_samples`` indices from each row of weights, as :func:`torch.multinomial` does.

    Args:
        input: Finite, non-negative weights along the last dimension, float or integer, with any
            number of batch dimensions.
        num_samples: The draws for each row.
        replacement: If false, a row's draws are distinct and in the order of drawing, and the row
            must have ``num_samples`` positive weights.
        out: An int64 tensor of the result's shape, or an empty one, which is filled and returned.
        key: A key from :mod:`torchmx.random`, or one for each leading index of the batch.
        generator: Where a key comes from if none is given. The default is torch's own.
        check: Whether a bad row raises ``ValueError``. If not, its samples are -1.

    Returns:
        int64 indices of shape ``input.shape[:-1] + (num_samples,)``.

    Example:
        >>> multinomial(torch.tensor([0.0, 1e-30, 0.0, 1.0]), 2)
        tensor([3, 1])
    """
    call = race.CALL
    try:
        # The usual arguments need no call, each of which would show in a small draw.
        if type(input) is not Tensor or key is not None:
            input = as_tensor_of_weights(call, "input", input)
            require_tensors(call, "input", input, key)
        outs = () if out is None else as_outs(call, out, 1)
        draws = as_count(call, "num_samples", num_samples)
        if type(replacement) is not bool:
            require_flag(call, "replacement", replacement)
        if replacement:
            (samples,) = _with_replacement(
                input, [draws], False, torch.int64, key, generator, check
            )
        else:
            samples = _without_replacement(input, draws, key, generator, check)
        if outs and outs[0].numel() == 0 and outs[0].dtype is samples.dtype:
            outs[0].resize_(samples.shape)
        return deliver(call, [samples], outs)[0] if outs else samples
    except (ValueError, TypeError) as error:
        raise as_torchs(error) from None


def poisson(
    input: Tensor,
    generator: torch.Generator | None = None,
    *,
    key: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Draw a count for each rate, in the shape and dtype of ``input``, as :func:`torch.poisson`.

    Args:
        input: Rates from 0 to 1e18.
        generator: Where a key comes from if none is given. The default is torch's own.
        key: A key from :mod:`torchmx.random`, or one for each leading index of ``input``.
        check: Whether a bad rate, or a count past the range of the dtype, raises ``ValueError``.
            If not, its place holds NaN or -1.

    Example:
        >>> poisson(torch.zeros(2, dtype=torch.float64))
        tensor([0., 0.], dtype=torch.float64)
    """
    try:
        if type(input) is not Tensor or key is not None:
            require_tensors("poisson", "input", input, key)
        return _POISSON.sample((input,), [], input.dtype, key, generator, check)
    except (ValueError, TypeError) as error:
        raise as_torchs(error) from None
