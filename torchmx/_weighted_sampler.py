"""Weighted passes over a data set, which ranks can share and which can be resumed."""

import itertools
import operator
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._arguments.convert import INT64_MAX, as_count, as_int, require_flag, require_tensor
from torchmx._arguments.errors import as_torchs
from torchmx._arguments.keys import key_for, signed_key
from torchmx._data import as_weights
from torchmx._ops.weights import alias, race
from torchmx._ops.weights.alias_table import build_table
from torchmx.random import fold_in

CALL = "WeightedRandomSampler"
_distinct = race.sampler(CALL, "weights")
_CHUNK = 2**16  # The indices that are drawn at a time.
_STATE = {"key", "pass_key", "epoch", "position", "num_replicas"}


def _one_key(key: Tensor) -> Tensor:
    require_tensor(CALL, "key", key)
    if key.dim() != 1:
        raise ValueError(f"{CALL}: key must be one key, but has shape {tuple(key.shape)}.")
    return signed_key(CALL, key).to("cpu", copy=True)


def _saved_key(words: list[int] | None) -> Tensor | None:
    return None if words is None else _one_key(torch.tensor(words, device="cpu"))


def _rank_in_group(num_replicas: int) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            f"{CALL}: num_replicas is {num_replicas}, but there is no process group to take the "
            "rank from. Pass rank=, or call torch.distributed.init_process_group first."
        )
    if dist.get_world_size() != num_replicas:
        raise ValueError(
            f"{CALL}: num_replicas is {num_replicas}, but the process group has "
            f"{dist.get_world_size()} ranks. Pass this process's place among the replicas as rank=."
        )
    return dist.get_rank()


def _checksum(weights: Tensor) -> int:
    """The CRC-32 of the weights as float64, so that it depends on neither dtype nor device."""
    checksum = 0
    for part in weights.detach().split(2**20):
        checksum = zlib.crc32(part.cpu().double().contiguous().numpy().data, checksum)
    return checksum


@dataclass
class _Pass:
    """One epoch's indices on one rank, and how far they have been read."""

    epoch: int
    # These are set when the pass begins. States of release 0.2.0 have only the key.
    key: Tensor | None = None
    settings: dict[str, Any] | None = None
    checksum: int | None = None
    # The position is derived from the chunk's iterator, so that no Python runs for each index.
    chunk_end: int = 0
    chunk: Iterator[int] = field(default_factory=lambda: iter([]))
    is_finished: bool = False  # Whether the reader has asked for an index past the last.

    @property
    def position(self) -> int:
        return self.chunk_end - operator.length_hint(self.chunk)


class _Iterator(itertools.chain[int]):
    """It has a state of its own, which StatefulDataLoader saves and loads with the sampler's.

    The sampler's state says where its next iterator starts. This one says what is left of the
    loader's loop, which may be nothing.
    """

    sampler: "WeightedRandomSampler"
    # Empty until the iterator is read or loaded, since loaders make iterators that they never use.
    claimed: list[_Pass]

    def state_dict(self) -> dict[str, Any]:
        return self.sampler._state_of(self.sampler._pass_for(self.claimed))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler._claim(self.claimed, self.sampler._parse(state))


class WeightedRandomSampler(torch.utils.data.WeightedRandomSampler):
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

    # Pickles of release 0.1.0 get these defaults.
    key: Tensor | None = None
    num_replicas: int = 1
    rank: int = 0
    epoch: int = 0  # That of the next pass.
    _latest: _Pass | None = None  # The pass that `state_dict` describes.
    _loaded: _Pass | None = None  # If it is of the next pass's epoch, that pass resumes it.
    _chosen: int | None = None  # The argument of `set_epoch`, until a pass begins.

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
        self.key = None if key is None else _one_key(key)
        self.num_replicas = as_count(CALL, "num_replicas", num_replicas, 1)
        if key is None and self.num_replicas > 1:
            raise ValueError(f"{CALL}: several ranks need a key, and the same one on each.")
        if key is not None and generator is not None:
            raise ValueError(f"{CALL}: pass key or generator, not both.")
        if rank is None:
            rank = _rank_in_group(self.num_replicas) if self.num_replicas > 1 else 0
        self.rank = as_count(CALL, "rank", rank)
        if self.rank >= self.num_replicas:
            raise ValueError(f"{CALL}: rank must be under num_replicas, {num_replicas}: {rank}.")

    def __len__(self) -> int:
        return self.num_samples // self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. If that is the one just loaded, its position is kept."""
        self.epoch = self._chosen = as_int(CALL, "epoch", epoch)
        if self._loaded and self._loaded.epoch != self.epoch:
            self._loaded = None
        self._latest = self._loaded

    def state_dict(self) -> dict[str, Any]:
        """The key, the latest pass's epoch and position, and what it read, as plain numbers."""
        latest = self._latest or _Pass(self.epoch)
        is_finished = latest.is_finished and self.epoch != latest.epoch
        return {**self._state_of(latest), "finished": is_finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on where the saved one stood, or follow it if it had ended.

        One rank's state serves them all. A state of other data raises ``ValueError``.
        """
        saved = self._parse(state)
        self.key = _saved_key(state["key"])
        self._latest = self._loaded = saved
        self.epoch = saved.epoch + saved.is_finished

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrates the pickles of release 0.2.0, which hold the latest pass as a list."""
        state = dict(state)
        progress, resumes = state.pop("_progress", ()), state.pop("_resumes", False)
        vars(self).update(state)
        if progress:
            self._latest = _Pass(self.epoch, progress[0], chunk_end=progress[1], chunk=progress[2])
            self._loaded = self._latest if resumes else None

    def __iter__(self) -> Iterator[int]:
        claimed: list[_Pass] = []
        saved = self._loaded
        # A loader's state of release 0.2.0 has no part for the iterator, so claim in its place.
        is_old = saved and saved.key is not None and saved.settings is None
        if saved and is_old and (saved.position == self.__len__() or self._is_skipped(saved)):
            self._claim(claimed, saved)
        iterator = cast(_Iterator, _Iterator.from_iterable(self._chunks(claimed)))
        iterator.sampler, iterator.claimed = self, claimed
        return iterator

    def _settings(self) -> dict[str, Any]:
        return {
            "len(weights)": len(self.weights),
            "num_samples": int(min(self.num_samples, INT64_MAX)),
            "replacement": bool(self.replacement),
        }

    def _state_of(self, saved: _Pass) -> dict[str, Any]:
        return {
            "key": None if self.key is None else self.key.tolist(),
            "pass_key": None if saved.key is None else saved.key.tolist(),
            "epoch": saved.epoch,
            "position": saved.position,
            "num_replicas": self.num_replicas,
            "settings": dict(saved.settings or self._settings()),
            "checksum": saved.checksum,
        }

    def _parse(self, state: dict[str, Any]) -> _Pass:
        if not set(state) >= _STATE:
            raise ValueError(f"{CALL}: the state lacks {sorted(_STATE - set(state))}.")
        if state["num_replicas"] != self.num_replicas:
            raise ValueError(
                f"{CALL}: the state is of {state['num_replicas']} ranks, not {self.num_replicas}. "
                "Leave it out, and start the next epoch with set_epoch."
            )
        saved = _Pass(
            epoch=as_int(CALL, "epoch", state["epoch"]),
            key=_saved_key(state["pass_key"]),
            settings=state.get("settings"),
            checksum=state.get("checksum"),
            chunk_end=as_count(CALL, "position", state["position"]),
            is_finished=bool(state.get("finished")),
        )
        if not self._is_skipped(saved):
            self._require_same_data(saved)
        return saved

    def _require_same_data(self, saved: _Pass) -> None:
        way_out = f"or leave the state out and start the next epoch, set_epoch({saved.epoch + 1})."
        for name, value in self._settings().items():
            if saved.settings and saved.settings.get(name) != value:
                raise ValueError(
                    f"{CALL}: the state is of other data: its {name} is "
                    f"{saved.settings.get(name)}, not {value}. Make the sampler as it was, "
                    + way_out
                )
        position, length = saved.position, self.__len__()
        if position > length:
            raise ValueError(f"{CALL}: the state is at index {position}, but a pass has {length}.")
        # Weights may change between passes, so they matter only to the rest of one.
        needs_weights = position < length and saved.checksum is not None
        if needs_weights and saved.checksum != _checksum(self.weights):
            raise ValueError(
                f"{CALL}: the state is at index {position} of a pass over other weights. Before "
                f"loading it, give the sampler those that epoch {saved.epoch} began with, {way_out}"
            )

    def _is_skipped(self, saved: _Pass) -> bool:
        """StatefulDataLoader holds a state back until its loop starts, after `set_epoch`."""
        return self._chosen is not None and self._chosen > saved.epoch

    def _claim(self, claimed: list[_Pass], saved: _Pass) -> None:
        """Gives a loaded pass to one iterator. The others start after it, even if it is unused."""
        claimed[:] = [saved]
        self._loaded = None
        later = self._chosen if self._is_skipped(saved) else None
        self.epoch = max(self.epoch, saved.epoch + 1) if later is None else later

    def _pass_for(self, claimed: list[_Pass]) -> _Pass:
        """The pass that an iterator reads, or would read if it began now."""
        if claimed:
            return claimed[0]
        if self._loaded and self._loaded.epoch == self.epoch:
            return self._loaded
        return _Pass(self.epoch)

    def _chunks(self, claimed: list[_Pass]) -> Iterator[Iterator[int]]:
        is_skipping = bool(claimed) and self._is_skipped(claimed[0])
        own = _Pass(self.epoch) if is_skipping else replace(self._pass_for(claimed))
        try:
            # The attributes may have been assigned since the constructor checked them.
            require_tensor(CALL, "weights", self.weights)
            require_flag(CALL, "replacement", self.replacement)
            # A number past int64 is a way to ask for an endless stream.
            total = as_count(CALL, "num_samples", min(self.num_samples, INT64_MAX))
            if own.key is None:
                given = None if self.key is None else fold_in(self.key, own.epoch)
                generator = self.generator if given is None else None
                own.key = key_for(CALL, self.weights.device, given, generator)
            else:
                self._require_same_data(own)
            key, step = own.key.to(self.weights.device), self.num_replicas
            table = build_table(CALL, self.weights) if self.replacement else None
            drawn = table if table is not None else _distinct(self.weights, total, key, None, True)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        own.settings, own.checksum = self._settings(), _checksum(self.weights)
        own.chunk_end, own.chunk, own.is_finished = own.position, iter([]), False
        claimed[:] = [own]
        self._latest, self._loaded, self._chosen = own, None, None
        # If its saved loop had ended, StatefulDataLoader lets its workers read ahead from the
        # loaded iterator and then drops it. The epoch that was chosen must be left for the next.
        if not is_skipping:
            self.epoch = max(self.epoch, own.epoch + 1)

        used = total // step * step
        while (first := own.chunk_end * step + self.rank) < used:
            start = first - first % _CHUNK
            size = min(_CHUNK, total - start)
            if table is None:
                chunk = drawn[start : start + size]
            else:
                chunk = alias.draw(table, [size], fold_in(key, start))
            indices = chunk[first - start : used - start : step].tolist()
            own.chunk_end, own.chunk = own.chunk_end + len(indices), iter(indices)
            yield own.chunk
        own.is_finished = True
