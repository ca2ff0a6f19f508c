"""The numbering of a `HashEmbedding`, which every replica must have alike."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx.distributed._channel import Channel
from torchmx.distributed._collective import CollectiveStore
from torchmx.tables._keys.kind import Column

CALL = "HashEmbedding"


class ReplicatedStore(CollectiveStore):
    """Replicas stay equal by making the same changes, for the ids of all ranks.

    The header that comes with those ids carries a digest, so replicas cannot part unseen.
    """

    def _digest(self) -> int:
        """The number of entries times 2^32, plus a checksum. It is 0 if no id has been seen."""
        raise NotImplementedError

    def _whole_state(self) -> Tensor:
        raise NotImplementedError

    def _load_whole_state(self, state: Tensor) -> None:
        raise NotImplementedError

    def _of_all_ranks(self, what: str, own: Sequence[Column]) -> list[Any]:
        """The columns of every rank, joined in rank order. Call it within `together`."""
        channel = self.channel
        assert channel is not None
        joined, _, digests = channel.send(what, own, None, self._digest())
        if len(set(digests)) == 1:
            return joined
        self._follow_rank_0(channel, digests)
        channel.open()
        return self._of_all_ranks(what, own)

    def _follow_rank_0(self, channel: Channel, digests: list[int]) -> None:
        """As DDP does with the weights, but only where no rank loses an entry by it."""
        for rank, digest in enumerate(digests):
            if digest not in (0, digests[0]):
                raise ValueError(
                    f"{CALL}: the replicas differ: rank 0 has numbered {digests[0] >> 32} ids, and "
                    f"rank {rank} has numbered {digest >> 32} in another way or in another number "
                    "of steps. Load the same state on every rank, and evict alike on each."
                )
        none = self.entries.slots.new_empty(0, dtype=torch.uint8)
        state = none if channel.rank else self._whole_state()
        self._load_whole_state(*channel.send("copying rank 0", [state], None).columns)


def check_alone() -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"{CALL}: with {dist.get_world_size()} ranks and no process_group, each would give the "
            "same rows to other ids. Pass or set process_group=torch.distributed.group.WORLD; or, "
            "for a layer of this rank's own, torch.distributed.new_subgroups(1)[0]."
        )
