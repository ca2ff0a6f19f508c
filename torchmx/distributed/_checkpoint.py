"""Saves and loads the shares of a sharded table, in the form of tables/_saving/sharded_state.py."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from torchmx._state.live_state import as_plain, write_as_object
from torchmx._state.packed_state import checksum_in
from torchmx.distributed._shards import ShardedStore
from torchmx.tables._keys import columns
from torchmx.tables._saving import sharded_state
from torchmx.tables._saving.state import from_state
from torchmx.tables._storage.store import no_entries


class _Advice(type):
    def __repr__(cls) -> str:
        return "ShardedHashTable, which needs dcp.save without full_state_dict or cpu_offload"


class _ShardMarker(metaclass=_Advice):
    """`full_state_dict=True` would pass one rank's share off as the whole table. It refuses and
    prints a type that it does not know, as does `cpu_offload`. This is saved as an empty set."""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()

    __create_write_items__ = staticmethod(write_as_object)


def save(store: ShardedStore) -> dict[str, Any]:
    entries, rank, ranks = store.entries, store.channel.rank, store.channel.size
    parts, sums = {}, [0] * sharded_state.PARTS
    if not entries.slots.is_meta:
        pair = entries.unordered()
        if ranks > sharded_state.PARTS:
            counts = [
                len(pair[0]) * (other == rank % sharded_state.PARTS) for other in range(ranks)
            ]
            pair = tuple(store.send("state_dict", pair, counts).columns)
        parts = sharded_state.to_parts(entries.schema, pair, _share(store))
        own = [[int(number), checksum_in(state)] for number, (state,) in parts.items()]
        sent = torch.tensor(own, dtype=torch.int64, device=entries.slots.device).view(-1, 2)
        for number, value in store.send("state_dict", [sent], None).columns[0].tolist():
            sums[number] = value
    return {
        "format_version": sharded_state.FORMAT_VERSION,
        "checksums": sums,
        "parts": parts,
        "sharded": _ShardMarker(),
    }


class _Draft(ShardedStore):
    """Nobody sees it until it is complete, so ranks need not agree on each change."""

    def _before_commit(self) -> None:
        pass


def load(call: str, store: ShardedStore, state: Any) -> None:
    """Ranks insert a part at a time, to need little more memory than it."""
    schema, device, ranks = store.entries.schema, store.entries.slots.device, store.channel.size
    if isinstance(state, Mapping):
        pairs = sharded_state.from_parts(call, state, schema, _share(store))
        rounds, digest = (
            math.ceil(sharded_state.PARTS / ranks),
            hash(tuple(state["checksums"])) % 2**32,
        )
    else:  # Every rank has the state of a one-process table.
        state = as_plain(state)
        whole = from_state(call, state, schema) or schema.empty(device)
        rows = torch.arange(len(whole[0]), device=whole[0].device)[store.channel.rank :: ranks]
        pairs, rounds, digest = [columns.take_pair(whole, rows)], 1, checksum_in(state)
    own = sum(len(keys) for keys, _ in pairs)
    count = sum(store.handshake(f"load_state_dict with checksum {digest:x}", own))
    fresh = _Draft(no_entries(schema, device))
    fresh.channel = store.channel
    fresh.reserve(count)
    for keys, values in pairs + [schema.empty(device)] * (rounds - len(pairs)):
        fresh.insert(keys.to(device), values.to(device))
    if sum(fresh.handshake("size", fresh.locked(lambda: fresh.entries.count))) != count:
        raise ValueError(f"{call}: the state is damaged: some of its {count} keys are repeated.")
    store.load(fresh.entries)


def _share(store: ShardedStore) -> range:
    return range(store.channel.rank, sharded_state.PARTS, store.channel.size)
