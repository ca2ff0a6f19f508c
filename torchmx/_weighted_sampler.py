"""Weighted passes over a data set, which ranks can share and which can be resumed."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.convert import INT64_MAX, as_count, require_flag, require_tensor
from torchmx._data import as_weights
from torchmx._ops.weights import alias, race
from torchmx._ops.weights.alias_table import build_table
from torchmx._resumable_sampler import Pass, Reader, ResumableSampler
from torchmx.random import fold_in

CALL = "WeightedRandomSampler"
_distinct = race.sampler(CALL, "weights")
_CHUNK = 2**16  # The indices that are drawn at a time. Each chunk has a key, so this is fixed.


def _checksum(weights: Tensor) -> int:
    """The CRC-32 of the weights as float64, so that it depends on neither dtype nor device."""
    checksum = 0
    for part in weights.detach().split(2**20):
        checksum = zlib.crc32(part.cpu().double().contiguous().numpy().data, checksum)
    return checksum


class WeightedRandomSampler(ResumableSampler, torch.utils.data.WeightedRandomSampler):
    """:class:`torch.utils.data.WeightedRandomSampler` for any length, and for several ranks.

    With replacement the indices are drawn as they are needed, so ``num_samples`` costs no memory.
    Without, there must be ``num_samples`` positive weights. Each pass reads ``weights`` afresh.

    Args:
        key: With one, a pass depends on it and on the epoch alone. Epochs count from 0, and a pass
            uses one up with its first index. Without, each pass takes a new key from ``generator``.
        num_replicas: The ranks that share a pass, which needs ``key``. Each gets
            ``num_samples // num_replicas`` indices.
        rank: This one takes every ``num_replicas``-th index of the pass, from the ``rank``-th. The
            default is the rank in the process group, which must then have ``num_replicas`` ranks.

    Example:
        >>> sorted(WeightedRandomSampler([1, 0, 5], 2, replacement=False))
        [0, 2]
    """

    _CALL = CALL

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        *,
        key: Tensor | None = None,
        num_replicas: int = 1,
        rank: int | None = None,
    ) -> None:
        if not isinstance(weights, Tensor):
            weights = as_weights(CALL, "weights", weights)
        if isinstance(num_samples, np.integer):
            num_samples = int(num_samples)
        super().__init__(weights, num_samples, replacement, generator)
        self._set_key(key)
        self.num_replicas, self.rank = self._checked_ranks(num_replicas, rank)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrates the pickles of release 0.2.0, which hold the latest pass as a list."""
        state = dict(state)
        progress, resumes = state.pop("_progress", ()), state.pop("_resumes", False)
        vars(self).update(state)
        if progress:
            self._latest = Pass(self.epoch, progress[0], chunk_end=progress[1], chunk=progress[2])
            self._loaded = self._latest if resumes else None

    def __iter__(self) -> Iterator[int]:
        claimed: list[Pass] = []
        saved = self._loaded
        # A loader's state of release 0.2.0 has no part for the iterator, so claim in its place.
        is_old = saved and saved.key is not None and saved.settings is None
        if saved and is_old and (saved.position == self.__len__() or self._is_skipped(saved)):
            self._claim(claimed, saved)
        return self._iterator(claimed)

    def _total(self) -> int:
        return self.num_samples

    def _settings(self) -> dict[str, Any]:
        return {
            "len(weights)": len(self.weights),
            "num_samples": int(min(self.num_samples, INT64_MAX)),
            "replacement": bool(self.replacement),
        }

    def _state_of(self, saved: Pass) -> dict[str, Any]:
        return {**super()._state_of(saved), "checksum": saved.checksum}

    def _pass_in(self, state: dict[str, Any]) -> Pass:
        if state["num_replicas"] != self.num_replicas:
            raise ValueError(
                f"{CALL}: the state is of {state['num_replicas']} ranks, not {self.num_replicas}. "
                "Leave it out, and start the next epoch with set_epoch."
            )
        return replace(super()._pass_in(state), checksum=state.get("checksum"))

    def _require_same_data(self, saved: Pass) -> None:
        super()._require_same_data(saved)
        # Weights may change between passes, so they matter only to the rest of one.
        needs_weights = saved.position < self.__len__() and saved.checksum is not None
        if needs_weights and saved.checksum != _checksum(self.weights):
            raise ValueError(
                f"{CALL}: the state is at index {saved.position} of a pass over other weights. "
                f"Before loading it, give the sampler those that epoch {saved.epoch} began with, "
                + self._way_out(saved)
            )

    def _begin(self, own: Pass) -> Reader:
        # The attributes may have been assigned since the constructor checked them.
        require_tensor(CALL, "weights", self.weights)
        require_flag(CALL, "replacement", self.replacement)
        # A number past int64 is a way to ask for an endless stream.
        total = as_count(CALL, "num_samples", min(self.num_samples, INT64_MAX))
        key = own.key = self._key_of(own, self.weights.device)
        table = build_table(CALL, self.weights) if self.replacement else None
        drawn = table if table is not None else _distinct(self.weights, total, key, None, True)
        own.checksum = _checksum(self.weights)

        def read(places: range) -> Tensor:
            start = places.start - places.start % _CHUNK
            size = min(_CHUNK, total - start)
            if table is None:
                chunk = drawn[start : start + size]
            else:
                chunk = alias.draw(table, [size], fold_in(key, start))
            return chunk[places.start - start : places.stop - start : places.step]

        return read
