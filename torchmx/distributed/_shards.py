"""One rank's share of a sharded table, and the routing of keys to their owners."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx.distributed._channel import Channel, Delivery
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.store import Store


class ShardedStore(Store):
    """`entries` is this rank's share, and the other members of a `Store` are collectives."""

    channel: Channel

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return self.locked(self.channel.run, self.entries.slots.device, call, *arguments)

    def _before_commit(self) -> None:
        self.channel.close(self.entries.slots.device)

    def look_up(self, keys: Column, default: Tensor) -> Column:
        values, _, places = self._answers(keys, default)
        looked_up: Column = kind_of(values).unflatten(columns.take(values, places), keys.shape)
        return looked_up

    def look_up_and_contains(self, keys: Column, default: Tensor) -> tuple[Column, Tensor]:
        values, found, places = self._answers(keys, default)
        values = kind_of(values).unflatten(columns.take(values, places), keys.shape)
        return values, found.index_select(0, places).view(keys.shape)

    def _answers(self, keys: Column, default: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The distinct keys' values, whether they were found, and each key's place in those."""
        kind = self.entries.schema.value_kind
        # A reply is a value and whether it was found. Strings announce their own sizes.
        reply_bytes = default.nbytes + 1 if kind.has_fixed_size else 0
        asked, counts, places = self._ask("lookup", keys, reply_bytes)
        (queries,) = asked.columns
        answers = self.entries.look_up_and_contains(queries, default)
        values, found = self.channel.reply(answers, asked.counts, counts)
        # The default is the asking rank's, which may not be the owner's.
        return kind.where(found, values, default), found, places

    def contains(self, keys: Column) -> Tensor:
        asked, counts, places = self._ask("contains", keys, reply_bytes=1)
        answers = [self.entries.contains(*asked.columns)]
        found: Tensor = self.channel.reply(answers, asked.counts, counts)[0]
        return found.index_select(0, places).view(keys.shape)

    def insert(self, keys: Column, values: Column) -> None:
        backwards = torch.arange(len(keys) - 1, -1, -1, device=keys.device)
        keys = kind_of(keys).widened(keys)
        found = columns.distinct(columns.take(keys, backwards), ranks=self.channel.size)
        lasts = columns.take_pair((keys, values), backwards[found.firsts])
        # Entries arrive in rank order, and the last of equal keys wins.
        super().insert(*self.send("insert", lasts, found.sizes).columns)

    def add(self, keys: Column, values: Tensor, default: Tensor) -> None:
        """Every value is sent, since floats that were summed here first would round otherwise."""
        keys = kind_of(keys).widened(keys)
        found = columns.distinct(keys, with_counts=True, ranks=self.channel.size)
        counts = torch.stack([part.sum() for part in found.counts.split(found.sizes)]).tolist()
        by_key = columns.take_pair((keys, values), found.inverse.argsort(stable=True))
        keys, values = self.send("add", by_key, counts).columns
        super().add(keys, values, default)

    def remove(self, keys: Column) -> None:
        super().remove(*self._ask("remove", keys)[0].columns)

    def reserve(self, count: int) -> None:
        share = max(self.handshake("reserve", count)) / self.channel.size
        super().reserve(math.ceil(share + 6 * math.sqrt(share)))  # Six standard deviations more.

    def clear(self) -> None:
        self.handshake("clear")
        super().clear()

    def size(self) -> int:
        counts = self.handshake("size", self.entries.count)
        self.channel.awaited = False  # Nothing is left that could fail.
        return sum(counts)

    def unordered(self) -> Pair:
        keys, values = self.send("export or freeze", self.entries.unordered(), None).columns
        return keys, values

    def handshake(self, method: str, number: int = 0) -> list[int]:
        return self.channel.handshake(self._doing(method), self.entries.slots.device, number)

    def send(
        self, method: str, data: Any, counts: list[int] | None, reply_bytes: int = 0
    ) -> Delivery:
        return self.channel.send(self._doing(method), data, counts, reply_bytes=reply_bytes)

    def _ask(
        self, method: str, keys: Column, reply_bytes: int = 0
    ) -> tuple[Delivery, list[int], Tensor]:
        """Send each distinct key to its owner.

        Also return how many went to each rank, and each key's place among those sent.
        """
        keys = kind_of(keys).widened(columns.flat(keys))
        found = columns.distinct(keys, ranks=self.channel.size)
        sent = [columns.take(keys, found.firsts)]
        return self.send(method, sent, found.sizes, reply_bytes), found.sizes, found.inverse

    def _doing(self, method: str) -> str:
        return f"{method} for {self.entries.schema}"
