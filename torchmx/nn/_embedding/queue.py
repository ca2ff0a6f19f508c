"""A priority queue of rows whose scores may rise while they wait, in tensor operations.

It is an incremental quicksort (Paredes and Navarro, 2006). Rows lie in a stack of unsorted buckets,
each with an upper bound. Only the lowest bucket is ever looked at, and it is split until it is
small. A row whose score has risen past its bucket's bound moves up when that bucket is opened. So a
row is handled a logarithmic number of times for each time that it is pushed or its score rises.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.convert import INT64_MAX
from torchmx.nn._embedding.masks import are_first, picked, places_in, sizes_of
from torchmx.tables._keys import columns

# A bucket is split, a quarter to the lower part, until it has about this many rows to spare.
SMALL = 512
# Buckets are opened together until they have so many times the rows that are wanted. Some will have
# risen, and each count of those that are left waits for the device.
SURPLUS = 3

Bound = tuple[Tensor, Tensor]  # A score and a row.


class _Bucket(NamedTuple):
    bound: Bound | None  # The highest that it may hold, if any.
    pieces: list[Tensor]


class RowQueue:
    """Rows come out by rising score, and of equal scores by rising number.

    `score` gives that of some rows now. A negative one means that the row has left the queue.
    """

    def __init__(self, rows: Tensor, limit: int, score: Callable[[Tensor], Tensor]) -> None:
        self._dtype = torch.int32 if limit < 2**31 else torch.int64
        self._score, self._buckets = score, [_Bucket(None, [rows.to(self._dtype)])]

    def push(self, rows: Tensor) -> None:
        """Into the lowest bucket. Like pieces are joined, so that they stay few."""
        pieces = self._buckets[-1].pieces
        if len(rows):
            pieces.append(rows.to(self._dtype))
        while len(pieces) > 1 and 2 * len(pieces[-1]) > len(pieces[-2]):
            pieces[-2:] = [torch.cat(pieces[-2:])]

    def take(self, count: int, are_spared: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Remove the lowest `count`, or all that there are, and return them by rising number.

        Rows for which `are_spared` is true stay in the queue.
        """
        rows, spared = self._buckets[0].pieces[0][:0], []
        while True:
            bound, rows = self._open(rows, SURPLUS * count)
            stays = are_first(columns.repeats(rows).firsts)  # A row may have left and come back.
            rows = rows.long()
            scores = self._score(rows)
            stays &= scores >= 0
            is_within = stays if bound is None else stays & _at_most(scores, rows, bound)
            may_go = is_within if are_spared is None else is_within & ~are_spared(rows)
            staying, within, found = sizes_of(stays, is_within, may_go)
            if staying > within:
                self.push(picked(rows, stays ^ is_within, staying - within))
            if within > found:
                spared.append(picked(rows, is_within ^ may_go, within - found))
            if found < len(rows):
                places = places_in(may_go, found)
                rows, scores = rows[places], scores[places]
            if found >= count or bound is None:
                break
        rows = self._split(bound, rows, scores, count)
        for piece in spared:
            self.push(piece)
        return rows.sort().values

    def _open(self, rows: Tensor, least: int) -> tuple[Bound | None, Tensor]:
        """Join the lowest bucket to these rows, and more buckets until there are `least` rows."""
        pieces = [rows.to(self._dtype)]
        while True:
            bound, more = self._buckets.pop()
            pieces += more
            if bound is None or sum(map(len, pieces)) >= least:
                return bound, torch.cat(pieces)

    def _split(self, bound: Bound | None, rows: Tensor, scores: Tensor, count: int) -> Tensor:
        """Put an opened bucket back in parts, but for its lowest `count`, which it returns."""
        if len(rows) <= count:
            self._buckets.append(_Bucket(bound, [rows.new_empty(0, dtype=self._dtype)]))
        while len(rows) > count:
            wanted = len(rows) // 4 if len(rows) > 4 * count + SMALL else count
            edge = _edge(scores, rows, wanted)
            is_low = _at_most(scores, rows, edge)
            high = picked(rows, ~is_low, len(rows) - wanted)
            self._buckets.append(_Bucket(bound, [high.to(self._dtype)]))
            places = places_in(is_low, wanted)
            bound, rows, scores = edge, rows[places], scores[places]
        return rows


def _at_most(scores: Tensor, rows: Tensor, bound: Bound) -> Tensor:
    return torch.where(scores == bound[0], rows <= bound[1], scores < bound[0])


def _edge(scores: Tensor, rows: Tensor, count: int) -> Bound:
    """The `count`th lowest (score, row)."""
    score = _highest_of_lowest(scores, count)
    # Rows of a lower score come before those that tie with it, and the others after.
    ties = rows.masked_fill(scores < score, -1).masked_fill_(scores > score, INT64_MAX)
    return score, _highest_of_lowest(ties, count)


def _highest_of_lowest(vector: Tensor, count: int) -> Tensor:
    return vector.topk(count, largest=False, sorted=False).values.max()
