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

from torchmx.tables._keys import columns

# A bucket is split, a quarter to the lower part, until it has about this many rows to spare.
SMALL = 512


class _Bucket(NamedTuple):
    bound: tuple[Tensor, Tensor] | None  # The highest (score, row) that it may hold, if any.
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

    def take(self, count: int) -> Tensor:
        """Remove the lowest `count`, or all that there are, and return them by rising number."""
        below: list[Tensor] = []
        while True:
            bound, pieces = self._buckets.pop()
            rows = torch.cat([*below, *pieces])
            # A row that left and came back is here twice.
            rows = rows[columns.distinct(rows).firsts].long()
            scores = self._score(rows)
            stays = scores >= 0
            if bound is not None:
                is_within = _at_most(scores, rows, bound)
                self.push(rows[stays & ~is_within])
                stays &= is_within
            rows, scores = rows[stays], scores[stays]
            if len(rows) >= count:
                break
            if bound is None:
                self._buckets.append(_Bucket(None, [rows[:0].to(self._dtype)]))
                return rows.sort().values
            below = [rows.to(self._dtype)]
        while True:
            wanted = len(rows) // 4 if len(rows) > 4 * count + SMALL else count
            edge = _edge(scores, rows, wanted)
            is_low = _at_most(scores, rows, edge)
            self._buckets.append(_Bucket(bound, [rows[~is_low].to(self._dtype)]))
            if wanted == count:
                return rows[is_low].sort().values
            bound, rows, scores = edge, rows[is_low], scores[is_low]


def _at_most(scores: Tensor, rows: Tensor, bound: tuple[Tensor, Tensor]) -> Tensor:
    return torch.where(scores == bound[0], rows <= bound[1], scores < bound[0])


def _edge(scores: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count`th lowest (score, row)."""
    lowest = scores.topk(count, largest=False, sorted=False).values
    score = lowest.max()
    ties = int((lowest == score).sum())
    return score, rows[scores == score].topk(ties, largest=False, sorted=False).values.max()
