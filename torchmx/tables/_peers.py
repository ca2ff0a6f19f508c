"""Warns when a layer numbers its keys in another way than its replica on another rank.

One rank alone may adapt, load or call a layer, so this can use no collective. Each rank leaves a
digest in the key-value store through which the ranks met, and reads another's if it is there yet.
"""

import collections
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._core.arguments import INT64_MAX
from torchmx._core.checks import warn
from torchmx._core.modes import is_eager
from torchmx._ops.tables.strings import buckets_of
from torchmx.tables._keys.columns import operands_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries

# How many calls after a change look for the other rank's digest.
TRIES = 8

_made: collections.Counter[str] = collections.Counter()
_is_a_rank = True


def _has_other_ranks() -> bool:
    return (
        _is_a_rank and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    )


def _on_fork() -> None:
    # A worker forked from a rank shares that rank's connection to the store.
    global _is_a_rank
    _is_a_rank = _is_a_rank and not _has_other_ranks()


os.register_at_fork(after_in_child=_on_fork)


class Peers:
    """Replicas are the layers with equal settings that were made in the same order."""

    def __init__(self, call: str, settings: dict[str, Any]) -> None:
        kind = f"{call}{settings}"
        _made[kind] += 1
        self._call, self._name = call, f"torchmx/{kind}/{_made[kind]}"
        self._digest, self._digests_left = "", 0
        self.expect_a_change()

    def expect_a_change(self) -> None:
        self.tries_left = TRIES

    def compare(self, table: Any) -> None:
        if not _has_other_ranks():
            self.tries_left = 0
            return
        if not is_eager(table._default):
            return
        store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()  # type: ignore[union-attr]
        if self.tries_left == TRIES:
            digest = table._with_entries(_digest_of)
            if digest != self._digest:
                self._digest, self._digests_left = digest, self._digests_left + 1
                store.set(f"{self._name}/{self._digests_left}/{rank}", digest)
        self.tries_left -= 1
        other = 0 if rank else 1
        theirs = f"{self._name}/{self._digests_left}/{other}"
        if store.check([theirs]):
            self.tries_left, digest = 0, store.get(theirs).decode()
            if digest != self._digest:
                warn(
                    f"{self._call}: the replicas differ: rank {rank} has {self._digest}, and rank "
                    f"{other} has {digest}. Unless each rank is meant to have its own, give every "
                    "rank the same vocabulary or data, or load the same state on every rank."
                )


def _digest_of(entries: Entries) -> str:
    return f"{entries.count} entries with checksum {checksum_of(*entries.unordered()):x}"


def checksum_of(keys: Column, values: Column) -> int:
    """A sum over the entries modulo 2^32, so that their order does not matter."""
    return int((_hashes_of(keys) * (2 * _hashes_of(values) + 1)).sum()) % 2**32


def _hashes_of(column: Column) -> Tensor:
    needed = torch.ones(len(column), dtype=torch.bool, device=column.device)
    return buckets_of(*operands_of(column), needed, INT64_MAX)
