"""Keeps the replay of a CUDA graph safe after a table that it reads has moved to other memory.

A graph holds addresses, and nothing says when it is gone. So memory that a graph has read stays
allocated for as long as the table does, as the memory of a parameter would.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, UntypedStorage

_captured: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_kept: weakref.WeakKeyDictionary[object, list[Tensor]] = weakref.WeakKeyDictionary()


def note_captured(tensors: Iterable[Tensor | None]) -> None:
    _captured.update(tensor.untyped_storage() for tensor in tensors if tensor is not None)


def keep_captured(
    owner: object, old: Callable[[], list[Tensor]], new: Callable[[], list[Tensor]] = list
) -> None:
    """Call it before `owner` replaces its tensors. They are listed only if a graph was captured."""
    if not _captured:
        return
    read = [tensor for tensor in old() if tensor.untyped_storage() in _captured]
    if set(map(id, read)) <= set(map(id, new())):
        return
    _kept.setdefault(owner, []).extend(read)
    _captured.difference_update(tensor.untyped_storage() for tensor in read)
    warnings.warn(
        "A CUDA graph was captured over this table or sampler, whose contents have now moved. "
        "A replay would not see this change or later ones: capture the graph again.",
        stacklevel=2,
    )
