"""Random permutations, and draws from segments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.convert import as_int, require_flag, require_tensor
from torchmx._data import as_tensor_of_weights
from torchmx._ops.shuffles import permutation as _permutation
from torchmx._ops.shuffles import segments as _segments

__all__ = ["permutation", "sample_segments"]

Integers = Tensor | Sequence[Any] | np.ndarray[Any, Any]


def _as_tensor(call: str, name: str, integers: Any, beside: Tensor | None) -> Tensor:
    if isinstance(integers, np.ndarray):
        integers = integers.copy()  # torch refuses negative strides.
    try:
        tensor = torch.tensor(integers, device=None if beside is None else beside.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{call}: {name} must be a tensor, array or list of integers: {error}"
        ) from None
    return tensor if tensor.numel() else tensor.long()


def permutation(
    n: int,
    *,
    index: Integers | int | None = None,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor:
    """Shuffle the integers from 0 to ``n - 1``, or find some places of that shuffle alone.

    Up to 1,024, every order is exactly as likely. A longer one comes from a keyed cipher.

    Args:
        n: From 0 to 2^62.
        index: Integers of any shape. The result is ``permutation(n)[..., index]``, in time and
            memory for ``index`` alone, but for the steps of a shuffle of up to 1,024.
        key: A key from :mod:`torchmx.random`, or several, each of which gives a permutation.
        generator: Where a key comes from if none is given. The default is torch's own.
        check: Whether an index out of range raises ``ValueError``. If not, it gives -1, and CUDA is
            never waited for.

    Returns:
        An int64 tensor of shape ``key.shape[:-1] + (n,)``, or with the shape of ``index`` in place
        of ``n``. It is on the device of ``index``, or else of ``key`` or ``generator``.

    Example:
        >>> import torchmx
        >>> key = torchmx.random.key(0)
        >>> permutation(5, key=key)
        tensor([4, 2, 1, 0, 3])
        >>> permutation(10**15, index=[0, 1], key=key)
        tensor([917741060433994, 571993290795291])
    """
    call = _permutation.CALL
    if key is not None:
        require_tensor(call, "key", key)
    if index is not None and not isinstance(index, Tensor):
        index = _as_tensor(call, "index", index, key)
    return _permutation.permutation(as_int(call, "n", n), index, key, generator, check)


def sample_segments(
    offsets: Integers,
    k: int,
    weights: Tensor | None = None,
    *,
    replacement: bool = False,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw up to ``k`` places from each ``offsets[i]:offsets[i + 1]``, as for a node's neighbours.

    On CUDA it waits for the device, since the size of the result depends on the values.

    Args:
        offsets: Integers that never fall, one more than there are segments.
        k: The draws from each segment. Without replacement, a shorter one gives all of its places
            that have a positive weight. One that has none gives nothing, even with replacement.
        weights: A finite, non-negative weight for each place. Without them all places are equally
            likely, and the time follows ``k`` and not the segment.
        replacement: Whether a place may be drawn again.
        key: A key from :mod:`torchmx.random`, or one for each segment, whose draws then depend on
            no other segment. One key stands for ``split(key, len(offsets) - 1)``.
        generator: Where a key comes from if none is given. The default is torch's own.

    Returns:
        The places, segment by segment in the order of drawing, and the offsets of each segment's
        among them. Both are int64.

    Example:
        >>> offsets, weights = torch.tensor([0, 3, 3, 5]), torch.tensor([0.0, 2.0, 0.0, 0.0, 1.0])
        >>> sample_segments(offsets, 2, weights)
        (tensor([1, 4]), tensor([0, 1, 1, 2]))
    """
    call = _segments.CALL
    if key is not None:
        require_tensor(call, "key", key)
    if weights is not None:
        weights = as_tensor_of_weights(call, "weights", weights)
    if not isinstance(offsets, Tensor):
        offsets = _as_tensor(call, "offsets", offsets, weights)
    require_flag(call, "replacement", replacement)
    k = as_int(call, "k", k)
    return _segments.sample(offsets, k, weights, bool(replacement), key, generator)
