"""The epochs, ranks and state that the samplers of a data set's indices share."""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._arguments.convert import INT64_MAX, as_count, as_int, require_tensor
from torchmx._arguments.errors import as_torchs
from torchmx._arguments.keys import key_for, signed_key
from torchmx.random import fold_in

_STATE = {"key", "pass_key", "epoch", "position", "num_replicas"}

# Given places in a pass, it returns the indices at the first few of them, and at least one.
Reader = Callable[[range], Tensor]


def group_size() -> int | None:
    """That of the default process group, if there is one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None


@dataclass
class Pass:
    """One epoch's indices on one rank, and how far they have been read. Pickles hold these."""

    epoch: int
    # These are set when the pass begins. States of release 0.2.0 have only the key.
    key: Tensor | None = None
    settings: dict[str, Any] | None = None
    checksum: int | None = None  # Of the weights, if there are any.
    num_replicas: int | None = None
    start: int = 0  # The places that were read before `num_replicas` ranks took the pass over.
    # The position is derived from the chunk's iterator, so that no Python runs for each index.
    chunk_end: int = 0
    chunk: Iterator[int] = field(default_factory=lambda: iter([]))
    is_finished: bool = False  # Whether the reader has asked for an index past the last.

    @property
    def position(self) -> int:
        """The indices that each rank has read since `start`."""
        return self.chunk_end - operator.length_hint(self.chunk)

    def resume_on(self, num_replicas: int) -> None:
        """Ranks read in step, so what they have read between them is a prefix of the pass."""
        position = self.position
        if self.num_replicas is not None and self.num_replicas != num_replicas:
            self.start, position = self.start + position * self.num_replicas, 0
        self.num_replicas, self.is_finished = num_replicas, False
        self.chunk_end, self.chunk = position, iter([])


class _Iterator(itertools.chain[int]):
    """It has a state of its own, which StatefulDataLoader saves and loads with the sampler's.

    The sampler's state says where its next iterator starts. This one says what is left of the
    loader's loop, which may be nothing.
    """

    sampler: "ResumableSampler"
    # Empty until the iterator is read or loaded, since loaders make iterators that they never use.
    claimed: list[Pass]

    def state_dict(self) -> dict[str, Any]:
        return self.sampler._state_of(self.sampler._pass_for(self.claimed))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler._claim(self.claimed, self.sampler._parse(state))


class ResumableSampler(torch.utils.data.Sampler[int]):
    """A subclass says which index is at each place of a pass. Ranks take the places in turn."""

    _CALL: ClassVar[str]
    generator: torch.Generator | None

    # Pickles of release 0.1.0 get these defaults.
    key: Tensor | None = None
    num_replicas: int = 1
    rank: int = 0
    epoch: int = 0  # That of the next pass.
    _latest: Pass | None = None  # The pass that `state_dict` describes.
    _loaded: Pass | None = None  # If it is of the next pass's epoch, that pass resumes it.
    _chosen: int | None = None  # The argument of `set_epoch`, until a pass begins.

    def _total(self) -> int:
        """The length of a pass, over all ranks."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What a state must agree with, by the names that errors use."""
        raise NotImplementedError

    def _begin(self, own: Pass) -> Reader:
        """Prepares to read a pass, which it gives a key with `_key_of`."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._total() // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        return self._iterator([])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. If that is the one just loaded, its position is kept."""
        self.epoch = self._chosen = as_int(self._CALL, "epoch", epoch)
        if self._loaded and self._loaded.epoch != self.epoch:
            self._loaded = None
        self._latest = self._loaded

    def state_dict(self) -> dict[str, Any]:
        """The key, the latest pass's epoch and position, and what it read, as plain numbers."""
        latest = self._latest or Pass(self.epoch)
        is_finished = latest.is_finished and self.epoch != latest.epoch
        return {**self._state_of(latest), "finished": is_finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on where the saved one stood, or follow it if it had ended.

        One rank's state serves them all. A state of other data raises ``ValueError``.
        """
        saved = self._parse(state)
        # Ranks that resume one keyless process's pass need their own key for those after it.
        if state["key"] is not None or self.num_replicas == 1:
            self.key = self._saved_key(state["key"])
        self._latest = self._loaded = saved
        self.epoch = saved.epoch + saved.is_finished

    def _set_key(self, key: Tensor | None) -> None:
        self.key = None if key is None else self._one_key(key)
        if key is not None and self.generator is not None:
            raise ValueError(f"{self._CALL}: pass key or generator, not both.")

    def _one_key(self, key: Tensor) -> Tensor:
        call = self._CALL
        require_tensor(call, "key", key)
        if key.dim() != 1:
            raise ValueError(f"{call}: key must be one key, but has shape {tuple(key.shape)}.")
        return signed_key(call, key).to("cpu", copy=True)

    def _saved_key(self, words: list[int] | None) -> Tensor | None:
        return None if words is None else self._one_key(torch.tensor(words, device="cpu"))

    def _checked_ranks(self, num_replicas: int, rank: int | None) -> tuple[int, int]:
        call = self._CALL
        num_replicas = as_count(call, "num_replicas", num_replicas, 1)
        if self.key is None and num_replicas > 1:
            raise ValueError(
                f"{call}: {num_replicas} ranks need a key, and the same one on each. Pass "
                "key=torchmx.random.key(seed), or num_replicas=1 for a whole pass on every rank."
            )
        if rank is None:
            rank = self._rank_in_group(num_replicas) if num_replicas > 1 else 0
        rank = as_count(call, "rank", rank)
        if rank >= num_replicas:
            raise ValueError(f"{call}: rank must be under num_replicas, {num_replicas}: {rank}.")
        return num_replicas, rank

    def _rank_in_group(self, num_replicas: int) -> int:
        problem, size = f"{self._CALL}: num_replicas is {num_replicas}, but", group_size()
        if size is None:
            raise ValueError(
                f"{problem} there is no process group to take the rank from. Pass rank=, or call "
                "torch.distributed.init_process_group first."
            )
        if size != num_replicas:
            raise ValueError(
                f"{problem} the process group has {size} ranks. Pass this process's place among "
                "the replicas as rank=."
            )
        return dist.get_rank()

    def _state_of(self, saved: Pass) -> dict[str, Any]:
        return {
            "key": None if self.key is None else self.key.tolist(),
            "pass_key": None if saved.key is None else saved.key.tolist(),
            "epoch": saved.epoch,
            "position": saved.position,
            "num_replicas": saved.num_replicas or self.num_replicas,
            "settings": dict(saved.settings or self._settings()),
        }

    def _parse(self, state: dict[str, Any]) -> Pass:
        if not set(state) >= _STATE:
            raise ValueError(f"{self._CALL}: the state lacks {sorted(_STATE - set(state))}.")
        saved = self._pass_in(state)
        if not self._is_skipped(saved):
            self._require_same_data(saved)
        return saved

    def _pass_in(self, state: dict[str, Any]) -> Pass:
        """The inverse of `_state_of`."""
        return Pass(
            epoch=as_int(self._CALL, "epoch", state["epoch"]),
            key=self._saved_key(state["pass_key"]),
            settings=state.get("settings"),
            num_replicas=as_count(self._CALL, "num_replicas", state["num_replicas"], 1),
            chunk_end=as_count(self._CALL, "position", state["position"]),
            is_finished=bool(state.get("finished")),
        )

    def _way_out(self, saved: Pass) -> str:
        return f"or leave the state out and start the next epoch, set_epoch({saved.epoch + 1})."

    def _require_same_data(self, saved: Pass) -> None:
        for name, value in self._settings().items():
            if saved.settings and saved.settings.get(name) != value:
                raise ValueError(
                    f"{self._CALL}: the state is of other data: its {name} is "
                    f"{saved.settings.get(name)}, not {value}. Make the sampler as it was, "
                    + self._way_out(saved)
                )
        length = (self._total() - saved.start) // (saved.num_replicas or self.num_replicas)
        if saved.position > length:
            raise ValueError(
                f"{self._CALL}: the state is at index {saved.position}, but a pass has {length}."
            )

    def _key_of(self, own: Pass, device: torch.device) -> Tensor:
        """A new pass's key, or that of a loaded one whose data is unchanged."""
        if own.key is not None:
            self._require_same_data(own)
            return own.key.to(device)
        given = None if self.key is None else fold_in(self.key, own.epoch)
        return key_for(self._CALL, device, given, self.generator if given is None else None)

    def _is_skipped(self, saved: Pass) -> bool:
        """StatefulDataLoader holds a state back until its loop starts, after `set_epoch`."""
        return self._chosen is not None and self._chosen > saved.epoch

    def _claim(self, claimed: list[Pass], saved: Pass) -> None:
        """Gives a loaded pass to one iterator. The others start after it, even if it is unused."""
        claimed[:] = [saved]
        self._loaded = None
        later = self._chosen if self._is_skipped(saved) else None
        self.epoch = max(self.epoch, saved.epoch + 1) if later is None else later

    def _pass_for(self, claimed: list[Pass]) -> Pass:
        """The pass that an iterator reads, or would read if it began now."""
        if claimed:
            return claimed[0]
        if self._loaded and self._loaded.epoch == self.epoch:
            return self._loaded
        return Pass(self.epoch)

    def _iterator(self, claimed: list[Pass]) -> Iterator[int]:
        iterator = cast(_Iterator, _Iterator.from_iterable(self._chunks(claimed)))
        iterator.sampler, iterator.claimed = self, claimed
        return iterator

    def _chunks(self, claimed: list[Pass]) -> Iterator[Iterator[int]]:
        is_skipping = bool(claimed) and self._is_skipped(claimed[0])
        own = Pass(self.epoch) if is_skipping else replace(self._pass_for(claimed))
        try:
            step, rank = self.num_replicas, self.rank
            read = self._begin(own)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        own.settings = self._settings()
        own.resume_on(step)
        claimed[:] = [own]
        self._latest, self._loaded, self._chosen = own, None, None
        # If its saved loop had ended, StatefulDataLoader lets its workers read ahead from the
        # loaded iterator and then drops it. The epoch that was chosen must be left for the next.
        if not is_skipping:
            self.epoch = max(self.epoch, own.epoch + 1)

        total = int(min(self._total(), INT64_MAX))
        places = range(own.start + rank, total - (total - own.start) % step, step)
        while left := places[own.chunk_end :]:
            indices = read(left).tolist()
            own.chunk_end, own.chunk = own.chunk_end + len(indices), iter(indices)
            yield own.chunk
        own.is_finished = True
