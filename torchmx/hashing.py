"""A hash of keys that other systems can compute too."""

from typing import Any, cast

import torch
from torch import Tensor

from torchmx._ops.tables import strings as text
from torchmx.tables._keys.columns import kind_of, parts_of
from torchmx.tables._keys.queries import CPU, in_python, is_untraceable, read_any_keys
from torchmx.tables._keys.structure import is_structured, map_stored

# It falls in the first OOV bucket, as a null does.
NULL_FINGERPRINT = 0


def fingerprint(keys: Any) -> Tensor:
    """Return FarmHash's ``Fingerprint64`` of each string, or of each integer's decimal text.

    It is the hash of the OOV buckets, and what a :func:`portable` copy takes in place of a string.
    It is the same on every machine and in every release, and is not cryptographic.

    Args:
        keys: Integers or strings, in any form that a table takes. A ``str`` is hashed as UTF-8.

    Returns:
        An int64 tensor that is arranged as ``keys`` are, with the 64 bits of each fingerprint. A
        null gets 0. It is on the device of a tensor or :class:`Strings`, and otherwise on the CPU.

    Example:
        >>> fingerprint(["oak", "42", None])
        tensor([4760989987945059574,  623910487284905736,                   0])
        >>> fingerprint(torch.tensor([42]))
        tensor([623910487284905736])
    """
    if type(keys) is Tensor and keys.dtype is torch.int64 and not is_structured(keys):
        return text.fingerprint(keys)  # There is nothing to convert or arrange.
    if is_untraceable(keys):
        return cast(Tensor, in_python(fingerprint, keys))
    if is_structured(keys):
        return map_stored("fingerprint", keys, fingerprint)
    queries = read_any_keys("fingerprint", "keys", keys, CPU)
    hashes = text.fingerprint(*parts_of(queries.keys))
    hashes = kind_of(queries.keys).shaped_like(queries.keys, hashes)
    return cast(Tensor, queries.in_rows(queries.spread(hashes, NULL_FINGERPRINT)))
