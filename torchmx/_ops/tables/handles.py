"""How an op finds a mutable table, whose storage lives outside any compiled graph.

A handle is a tensor that holds a number, under which this process has registered the storage.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmx._core.exporters import call_while_tracing


class Storage(Protocol):
    """What the ops need of the `Store` in torchmx/tables/_storage/store.py."""

    number: int
    is_lent: bool
    was_lent: bool

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that no other thread's can overlap."""


_stores: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def new_handle(store: Storage) -> Tensor:
    """On the CPU, so that reading it never waits. No other process knows the number."""
    number = store.number = secrets.randbits(62)
    _stores[number] = store
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def lend(number: int) -> None:
    """Tell the store of that number that a recorded program now holds its slots."""
    call_while_tracing(_mark_lent, number)


def _mark_lent(number: int) -> None:
    _stores[number].is_lent = _stores[number].was_lent = True


def store_of(call: str, handle: Tensor) -> Storage:
    well_formed = handle.dtype is torch.int64 and handle.dim() == 0
    store = _stores.get(int(handle)) if well_formed else None
    if store is None:
        raise ValueError(
            f"{call}: handle is not that of a live table in this process. Pass the handle of a "
            "MutableHashTable, and keep that table. A traced program cannot hold one: trace its "
            "freeze(), or a HashEmbedding in eval mode."
        )
    return store
