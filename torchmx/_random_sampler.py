"""Shuffled passes over a data set, in constant memory, which resume on any number of ranks."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchmx._arguments.convert import as_count
from torchmx._resumable_sampler import Pass, Reader, ResumableSampler, group_size
from torchmx.shuffling import permutation

CALL = "RandomSampler"
_CHUNK = 2**14  # The indices that are drawn at a time.
_CPU = torch.device("cpu")


# Lightning shares any other class's indices among the ranks again, and most would go unused.
class RandomSampler(ResumableSampler, DistributedSampler[int]):
    """Shuffles a data set in constant memory, for one process or for several ranks.

    It takes the place of torch's ``RandomSampler`` and ``DistributedSampler``. A pass of epoch
    ``e`` is ``permutation(len(data_source), key=fold_in(key, e))``. A saved one can go on with
    another number of ranks.

    Args:
        data_source: Only its length is used, which each pass reads afresh.
        key: With one, a pass depends on it and on the epoch alone. Epochs count from 0, and a pass
            uses one up with its first index. Without, each pass takes a new key from ``generator``.
        num_replicas: The ranks that share a pass. Several need ``key``, and each gets
            ``len(data_source) // num_replicas`` indices. The default is the size that the process
            group has when the pass begins, or 1 if there is none.
        rank: This one takes every ``num_replicas``-th index of the pass, from the ``rank``-th. The
            default is the rank in the process group, which must then have ``num_replicas`` ranks.

    Example:
        >>> sorted(RandomSampler(["a", "b", "c"]))
        [0, 1, 2]
    """

    _CALL = CALL

    def __init__(
        self,
        data_source: Sized,
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if not isinstance(data_source, Sized):
            raise TypeError(
                f"{CALL}: data_source must have a length, but has type "
                f"{type(data_source).__name__}. For the indices under n, pass range(n)."
            )
        self.data_source, self.generator = data_source, generator
        self._set_key(key)
        self._given_ranks = num_replicas, rank
        ranks = self._ranks()
        if num_replicas is not None:
            self._given_ranks = ranks

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks()[1]

    def _ranks(self) -> tuple[int, int]:
        """The default is not stored, since a trainer may start the group after we are made."""
        num_replicas, rank = self._given_ranks
        if num_replicas is None:
            num_replicas = group_size() or 1
        return self._checked_ranks(num_replicas, rank)

    def _total(self) -> int:
        return len(self.data_source)

    def _settings(self) -> dict[str, Any]:
        return {"len(data_source)": self._total()}

    def _state_of(self, saved: Pass) -> dict[str, Any]:
        return {**super()._state_of(saved), "start": saved.start}

    def _pass_in(self, state: dict[str, Any]) -> Pass:
        start = as_count(CALL, "start", state.get("start", 0))
        return replace(super()._pass_in(state), start=start)

    def _begin(self, own: Pass) -> Reader:
        total = self._total()
        key = own.key = self._key_of(own, _CPU)

        def read(places: range) -> Tensor:
            chunk = places[:_CHUNK]
            index = torch.arange(chunk.start, chunk.stop, chunk.step, device=_CPU)
            return permutation(total, index=index, key=key)

        return read
