"""Keys: the explicit state from which samplers draw. The same key gives the same samples."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.checks import check_integers
from torchmx._arguments.convert import as_bits, as_int, require_tensor
from torchmx._ops import keys as _keys
from torchmx._torch.modes import as_constant, is_eager
from torchmx.hashing import fingerprint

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


def _listed(call: str, name: str, given: Any) -> Any:
    """An array's items as nested lists. Anything else is returned as it is."""
    listed = given
    if _data.is_array(given) and not torch.compiler.is_compiling():
        found = _data.read(call, name, given, as_keys=True).dense(call, name)
        found.refuse_nulls(call, name)
        listed = np.array(found.listed_items(), object)[found.all_codes()].reshape(found.shape)
    return listed.tolist() if hasattr(listed, "tolist") else listed


def _words(call: str, each: str, numbers: Any, device: Any) -> Tensor:
    """Nested lists of 64-bit integers as int64. Errors call an item `each`."""
    return torch.tensor(_nested_bits(call, each, numbers), dtype=torch.int64, device=device)


def _fingerprint(string: str) -> int:
    return int(fingerprint(string))


# A loop folds in the same few names at every step, and hashing one takes longer than the rest.
@functools.lru_cache(4096)
def _cached_fingerprint(string: str) -> int:
    return as_constant(_fingerprint, string)


def _with_fingerprints(data: Any) -> Any:
    """`data`, or nested lists of it, with each string replaced by its fingerprint."""
    if isinstance(data, str):
        is_traced = torch.compiler.is_dynamo_compiling()  # Dynamo warns of a cache.
        return as_constant(_fingerprint, data) if is_traced else _cached_fingerprint(data)
    if not isinstance(data, (list, tuple)):
        return data
    if is_eager() and data and all(isinstance(item, str) for item in data):
        return fingerprint(data).tolist()
    return [_with_fingerprints(item) for item in data]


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
        seeds = _words("keys", "each seed", _listed("keys", "seeds", seeds), device)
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


def fold_in(key: Tensor, data: int | str | Tensor | Sequence[Any] | np.ndarray[Any, Any]) -> Tensor:
    """Derive a key from a key and an integer or a string, such as a step or a parameter's name.

    Args:
        key: One key, or a tensor of them.
        data: A 64-bit integer or a ``str``, or a tensor, array or list of them that broadcasts
            with ``key.shape[:-1]``. A string counts as its :func:`torchmx.fingerprint`.

    Example:
        >>> keys = fold_in(key(7), torch.tensor([1001, 1002]))
        >>> torch.equal(keys[1], fold_in(key(7), 1002))
        True
        >>> fold_in(key(7), ["encoder.weight", "encoder.bias"]).shape
        torch.Size([2, 2])
    """
    require_tensor("fold_in", "key", key)
    if type(data) is int or not isinstance(data, Tensor):  # isinstance is slow.
        if isinstance(data, str):
            data = _with_fingerprints(data)
        elif type(data) is not int and (
            isinstance(data, (list, tuple, range)) or _data.is_array(data)
        ):
            numbers = _with_fingerprints(_listed("fold_in", "data", data))
            data = _words("fold_in", "each item of data, if not a str,", numbers, key.device)
        else:
            data = as_bits("fold_in", "data, if not a str,", data)
    return _keys.fold_in(key, data)
