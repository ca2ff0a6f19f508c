"""Keeps the replicas of an embedding's numbering alike.

They make the same changes, for the ids of all ranks. The header that comes with those ids carries a
fingerprint of the numbering, so replicas cannot part unseen.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx.tables._keys.kind import Column


def _fingerprint(numbering: Any) -> Tensor | int:
    """The number of ids times 2^32, plus a hash of what replicas share. 0 if no id was seen."""
    count, history = numbering.size(), numbering.history
    if not (count or history.waiting):
        return 0
    shared = history.steps, len(history.waiting or ()), numbering.policy
    checksum: Tensor = numbering.checksum() >> 32 & 0xFFFFFFFF  # Reading it would mean a wait.
    return checksum.bitwise_xor(count << 32 | zlib.crc32(repr(shared).encode()))


def of_all_ranks(numbering: Any, what: str, own: Sequence[Column]) -> list[Any]:
    """The columns of every rank, joined in rank order. Call it within `Channel.run`."""
    table, channel = numbering.table(), numbering.channel
    joined, _, prints = channel.send(what, own, None, _fingerprint(numbering))
    if len(set(prints)) == 1:
        table._check_digest()
        return list(joined)
    for rank, theirs in enumerate(prints):
        if theirs not in (0, prints[0]):
            raise ValueError(
                f"{table.name}: the replicas differ: rank 0 has numbered {prints[0] >> 32} ids, "
                f"and rank {rank} has numbered {theirs >> 32} in another way, in another number of "
                "steps or under another policy. Load the same state on every rank, and evict alike "
                "on each."
            )
    # Empty replicas copy rank 0, as DDP does with the weights.
    none = torch.empty(0, dtype=torch.uint8, device=table._device)
    (state,) = channel.send("copying rank 0", [none if channel.rank else table._packed()], None)[0]
    load = table._read_state(state)
    channel.close(table._device)
    load()
    table._renew_digest()
    channel.open()
    return of_all_ranks(numbering, what, own)


def check_alone(call: str) -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"{call}: with {dist.get_world_size()} ranks and no process_group, each would give the "
            "same rows to other ids. Pass or set process_group=torch.distributed.group.WORLD; or, "
            "for a layer of this rank's own, torch.distributed.new_subgroups(1)[0]."
        )
