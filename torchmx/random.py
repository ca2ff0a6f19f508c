"""Keys: the explicit state from which samplers draw. The same key gives the same samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.checks import check_integers
from torchmx._arguments.convert import as_bits, as_int, require_tensor
from torchmx._ops import keys as _keys

__all__ = ["fold_in", "key", "keys", "split"]


def key(seed: int, device: torch.device | str | None = None) -> Tensor:
    """Return the key for a seed, an int64 tensor of shape ``(2,)``.

    Args:
        seed: Any signed or unsigned 64-bit integer. Only its bits count.
        device: Where to put the key. It does not change the samples.

    Example:
        >>> key(7)
        tensor([7, 0])
    """
    return torch.tensor([as_bits("key", "seed", seed), 0], dtype=torch.int64, device=device)


def _nested_bits(call: str, each: str, numbers: Any) -> Any:
    if isinstance(numbers, (list, tuple, range)):
        return [_nested_bits(call, each, number) for number in numbers]
    return as_bits(call, each, numbers)


def _words(call: str, name: str, each: str, given: Any, device: Any) -> Tensor:
    """A list or array of 64-bit integers as int64. Errors call it `name`, and an item `each`."""
    listed = given
    if _data.is_array(given) and not torch.compiler.is_compiling():
        found = _data.read(call, name, given, as_keys=True).dense(call, name)
        found.refuse_nulls(call, name)
        listed = np.array(found.listed_items(), object)[found.all_codes()].reshape(found.shape)
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    return torch.tensor(_nested_bits(call, each, listed), dtype=torch.int64, device=device)


def keys(
    seeds: Tensor | Sequence[Any] | np.ndarray[Any, Any], device: torch.device | str | None = None
) -> Tensor:
    """Return the :func:`key` for each seed, in shape ``seeds.shape + (2,)``.

    Args:
        seeds: Signed or unsigned 64-bit integers, as a tensor, an array or a list.
        device: Where to put the keys. The default is the device of a tensor of seeds.

    Example:
        >>> keys([7, 8]).tolist()
        [[7, 0], [8, 0]]
    """
    if not isinstance(seeds, Tensor):
        seeds = _words("keys", "seeds", "each seed", seeds, device)
    check_integers("keys", "seeds", seeds)
    words = seeds.to(device=device, dtype=torch.int64)
    return torch.stack([words, torch.zeros_like(words)], -1)


def split(key: Tensor, n: int = 2) -> Tensor:
    """Derive ``n`` independent keys from each key, in shape ``key.shape[:-1] + (n, 2)``.

    Example:
        >>> for_noise, for_actions = split(key(7))
        >>> split(for_actions, 5).shape
        torch.Size([5, 2])
    """
    require_tensor("split", "key", key)
    return _keys.split(key, as_int("split", "n", n))


def fold_in(key: Tensor, data: int | Tensor | Sequence[Any] | np.ndarray[Any, Any]) -> Tensor:
    """Derive a key from a key and an integer, such as a step number or a request's id.

    Args:
        key: One key, or a tensor of them.
        data: A 64-bit integer, or a tensor, array or list of them that broadcasts with
            ``key.shape[:-1]``.

    Example:
        >>> keys = fold_in(key(7), torch.tensor([1001, 1002]))
        >>> torch.equal(keys[1], fold_in(key(7), 1002))
        True
    """
    require_tensor("fold_in", "key", key)
    if type(data) is int or not isinstance(data, Tensor):  # isinstance is slow.
        if type(data) is not int and (isinstance(data, list) or _data.is_array(data)):
            data = _words("fold_in", "data", "each item of data", data, key.device)
        else:
            data = as_bits("fold_in", "data", data)
    return _keys.fold_in(key, data)
