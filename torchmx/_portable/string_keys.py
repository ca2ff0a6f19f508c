"""Fingerprints in place of the strings that a table has as keys."""

from typing import Any

import torch
from torch import Tensor

from torchmx import _data
from torchmx._ops.tables import sets
from torchmx.hashing import NULL_FINGERPRINT, fingerprint
from torchmx.sets import unique
from torchmx.strings import Strings, joined


def collision_among(strings: Strings, padding: bytes | None) -> str | None:
    """Says which of a table's keys, and its layer's padding, a fingerprint cannot tell apart."""
    if padding is not None:
        strings = unique(joined([strings, Strings([padding]).to(strings.device)]))
    hashes = fingerprint(strings)
    if len(nulls := (hashes == NULL_FINGERPRINT).nonzero()):
        return f"{strings[int(nulls[0])]!r} has the fingerprint that stands for a null."
    firsts = sets.repeats(hashes, None, False).firsts
    later = (firsts != torch.arange(len(firsts), device=firsts.device)).nonzero()
    if not len(later):
        return None
    at = int(later[0])
    return f"{strings[int(firsts[at])]!r} and {strings[at]!r} have the same fingerprint."


def as_fingerprints(call: str, given: Any) -> Any:
    """Check what a copy is given in place of strings. FarmHash's own type is uint64."""
    if isinstance(given, Tensor):
        if given.dtype in (torch.int64, torch.uint64):
            return given if given.dtype is torch.int64 else given.long()
        kind = str(given.dtype)
    elif isinstance(given, Strings) or isinstance(_items_in(call, given), _data.Text):
        kind = "strings"
    else:
        return given
    raise TypeError(
        f"{call}: a copy that was made with hash_strings=True takes 64-bit fingerprints, not "
        f"{kind}. Pass torchmx.fingerprint(strings)."
    )


def _items_in(call: str, given: Any) -> Any:
    """None while compiling, where reading them would break the graph once more."""
    is_traced = torch.compiler.is_dynamo_compiling()
    return None if is_traced else _data.read(call, "keys", given, as_keys=True).items
