"""One rank's numbering of the ids that hash to it. Its calls are collectives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import held_rows
from torchmx._ops.tables.sets import isin
from torchmx._torch.compat import in_backward
from torchmx.distributed._layers import vectors
from torchmx.distributed._layers.placement import ShardPlacement, even_share
from torchmx.nn._embedding.history import FREE, most_waiting
from torchmx.nn._embedding.numbering import Numbering
from torchmx.nn._embedding.weights import Prepared
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries, build_entries


class ShardNumbering(Numbering):
    placement: ShardPlacement
    total_rows = 0  # The layer's num_embeddings.
    has_met_ids = False  # On any rank.
    calls = 0  # Each backward pass names the one that it belongs to.

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self._asked: Tensor | None = None  # The rows that the last call found on this rank.
        self._freed: dict[int, Tensor] = {}  # Those that are still to be reset.

    @property
    def most_waiting(self) -> int:
        return most_waiting(self.total_rows) // self.placement.ranks

    @property
    def has_never_trained(self) -> bool:
        return bool(self.total_rows) and not self.has_met_ids

    def set_sizes(self, own_rows: int, buckets: int) -> None:
        """It is given the layer's sizes, which never change."""
        if not hasattr(self.placement, "rows"):
            self.total_rows, self.buckets = own_rows, buckets
            self.number_even_share(self._device)

    def number_even_share(self, device: torch.device) -> None:
        share = even_share(self.total_rows, self.placement.ranks, self.placement.rank)
        self.set_rows(torch.arange(share.start, share.stop, device=device))
        self.history.cover(self.own_rows)

    def set_rows(self, rows: Tensor) -> None:
        """Take these rising rows of the weight as its own. Entries and a history must follow."""
        shared = torch.arange(self.buckets, device=rows.device) + self.total_rows
        self.placement.rows, self.own_rows = torch.cat([rows, shared]), len(rows)
        self._allocator, self._freed = None, {}

    # Collectives.

    def rows(
        self, ids: Column, min_count: int, training: bool, present: Any, learns: bool
    ) -> Tensor:
        """Rows of the weight. Each distinct id goes to its rank once, with its count."""
        placement, channel = self.placement, self.placement.channel

        def ask() -> Tensor:
            if ids.device != self._device:
                raise ValueError(f"{self.call}: ids are on {ids.device}, and it on {self._device}.")
            keys = kind_of(ids).widened(columns.flat(ids))
            found = columns.distinct(keys, training and present is None, placement.ranks)
            sent, what = [columns.take(keys, found.firsts)], "eval mode"
            if training:
                counts = found.counts
                if present is not None:
                    counts = torch.zeros_like(found.firsts)
                    counts.index_add_(0, found.inverse, present.flatten().long())
                sent, what = [*sent, counts], f"training step {self.history.steps}"
                what += f" with min_count={min_count} and {self.policy}"
            what += f", for {self.entries.schema} and {self.table()._layer_settings}"
            asked = channel.send(what + ", under no_grad" * (not learns), sent, found.sizes, 0, 8)
            is_change = training and not in_backward()
            if is_change:
                self.has_met_ids = True
                self.table()._release_states()
            own, times = asked.columns[0], asked.columns[1] if training else None
            self._asked = Numbering.rows(self, own, min_count, training, times, learns)
            answers = [placement.in_weight(self._asked)]
            rows: Tensor = channel.reply(answers, asked.counts, found.sizes)[0]
            if is_change:
                self._reset_freed()
            return rows.index_select(0, found.inverse).view(ids.shape)

        rows: Tensor = self._at_once(ask)
        return rows

    def gather(self, weight: Tensor, rows: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
        """After `rows`. The backward pass is a collective, so each rank watches its own graph."""
        self.calls += 1
        gather = functools.partial(vectors.gather, self, weight, rows, layer.sparse)
        matrix, places = self.locked(self._at_once, gather)
        if self._asked is not None:
            self.passes.note_read(self._asked, matrix, not layer.training, False)
        self._asked = None
        return matrix, places

    def evict(self, ids: Column, std: float) -> None:
        def evict() -> None:
            self.check_process("evict")
            distinct = columns.take(ids, columns.distinct(ids).firsts)
            (own,) = self.placement.to_homes(f"evicting with std={std}", distinct)
            self.table()._release_states()
            self._evict(own, std)
            self._reset_freed(std)

        self._at_once(evict)

    def end_step(self) -> None:
        if not (self.history.is_in_step and self.policy and self.policy.free):
            return super().end_step()

        def end_step() -> None:
            Numbering.end_step(self)
            self._reset_freed()

        self._at_once(end_step)

    def report(self, error: Exception) -> None:
        if self._device.type != "meta":
            self.placement.channel.open()
            self.locked(self.placement.channel.report, error, self._device)

    def _at_once(self, call: Callable[[], Any]) -> Any:
        """For a call in which nothing that may fail follows the last exchange."""

        def run() -> Any:
            result = call()
            self.placement.channel.awaited = False
            return result

        return self.placement.together(run)

    def _check_alone(self) -> None:
        pass

    # A freed row may lie on another rank, so all ranks reset the rows of all at the end of a call.

    def _reset(self, rows: Tensor, std: float | None = None, steps: int | None = None) -> Prepared:
        if len(rows):
            self.weights.check_are_parameters(self.call)
        return lambda: self._freed.update({id(rows): rows} if len(rows) else {})

    def _reset_freed(self, std: float | None = None) -> None:
        history, weights = self.history, self.weights
        own = torch.cat([history.usage[:0], *self._freed.values()])
        (rows,) = self.placement.joined("resetting rows", [self.placement.in_weight(own)])
        if len(rows):
            self.table()._release_states()
            held = held_rows(self.call, weights.parameters()[0], rows)[0]
            weights.reset(self.call, held, history.steps, self._std_or(std))()
            if len(weights.optimizers) < history.optimizers:
                history.mark_unreset(own)  # On every rank, since a collective depends on it.
        self._freed = {}

    # Deltas.

    def take_over(self, owned: Tensor, own: Tensor) -> None:
        """A layer on other ranks gave its ids rows that their ranks here do not number."""
        self.table()._release_states()
        self.has_met_ids |= bool(len(owned))
        placement, history, before = self.placement, self.history, self.placement.rows
        places, numbered = placement.own_among(owned, self.own_rows)
        if owned[places].equal(own):
            return
        stays = torch.ones_like(history.usage, dtype=torch.bool).index_fill_(0, numbered, False)
        stays[placement.own_among(own, self.own_rows)[1]] = True
        kept = before[: self.own_rows][stays]
        rows = torch.cat([kept, own[~isin(own, kept)]]).sort().values
        usage = torch.full_like(rows, FREE)
        usage[torch.searchsorted(rows, kept)] = history.usage[stays]
        old = (stays & (history.usage >= 0)).nonzero().flatten()
        entries = build_entries(
            self.call, self.owners_of(old), torch.searchsorted(rows, before[old])
        )
        self.set_rows(rows)
        history.usage, history.unreset = usage, None
        self.install(entries)
        self.changes.forget_numbers()

    # The table's own methods would act on one rank's numbers.

    def insert(self, keys: Column, values: Any) -> None:
        raise TypeError(
            f"{self.call}: a sharded layer's table cannot be changed by hand. Call evict, or make "
            "the change in an unsharded layer and load its state."
        )

    def remove(self, keys: Column) -> None:
        self.insert(keys, None)
