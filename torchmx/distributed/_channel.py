"""How the ranks of one table talk. Everything is an `all_to_all`, on the table's device.

A call opens with a header of fixed size, which no disagreement can garble. From the headers every
rank sees alike whether one has failed or is in another call, and raises before any data moves.
Data then moves as bytes, since backends lack some dtypes.
"""

import itertools
import math
import os
import secrets
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._ops.text import offsets_of
from torchmx._state import as_bytes
from torchmx.strings import Strings, strings_of
from torchmx.tables._columns import Column

# The errors that other ranks repeat in kind. A header numbers them from 1.
ERRORS = (ValueError, TypeError, RuntimeError)
# How many numbers of its own a call can put in a header.
NUMBERS = 4

# Channels are numbered as they are made. For each set of ranks, the numbers of those that have met.
_AGES = itertools.count()
_NAMED: dict[tuple[int, ...], list[int]] = {}


class Delivery(NamedTuple):
    columns: list[Any]  # What the ranks sent, joined in rank order.
    counts: list[int]  # How many rows came from each.
    notes: list[int]


class Channel:
    def __init__(self, call: str, group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(f"{call}: call torch.distributed.init_process_group first.")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"{call}: the group must be a ProcessGroup of this rank: {group!r}.")
        self.call, self.group = call, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.meetings = 0
        self._process = os.getpid()
        # Rank 0 picks it at the first meeting. It tells this table from others in the group.
        self._name = 0
        self._age = next(_AGES)
        self._ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

    def meet(self, what: str, device: torch.device, number: int = 0) -> list[int]:
        """Check that all ranks are doing `what`, and return the number that each gave."""
        return [row[0] for row in self._meet(what, device, [[number]] * self.size)]

    def report(self, error: Exception, device: torch.device) -> None:
        """Attend the meeting that the others are in, so that they raise too."""
        kind = next((i for i, kind in enumerate(ERRORS, 1) if isinstance(error, kind)), len(ERRORS))
        text = str(error) if isinstance(error, ERRORS) else repr(error)
        self._trade_headers(text, kind, device, [[]] * self.size)

    def send(
        self, what: str, columns: Sequence[Column], counts: Sequence[int] | None, note: int = 0
    ) -> Delivery:
        """Send `counts[r]` rows in turn to each rank `r`, or with None, every row to every rank."""
        rows = [len(columns[0])] * self.size if counts is None else counts
        fields = [_cut(column, counts, self.size) for column in columns]
        texts = [pieces[1] for pieces in fields if len(pieces) == 2]
        numbers = [[note, n, *(len(text[r]) for text in texts)] for r, n in enumerate(rows)]
        notes, arriving, *sizes = map(
            list, zip(*self._meet(what, columns[0].device, numbers), strict=True)
        )
        if counts is None and not any(arriving):
            return Delivery(list(columns), arriving, notes)
        return Delivery(self._deliver(columns, fields, arriving, sizes), arriving, notes)

    def reply(self, columns: Sequence[Column], counts: list[int], asked: list[int]) -> list[Any]:
        """Send a row back for each that came. `asked` is the counts that this rank sent."""
        if any(isinstance(column, Strings) for column in columns):
            return self.send("replying", columns, counts).columns
        return self._deliver(columns, [_cut(x, counts, self.size) for x in columns], asked, [])

    def _deliver(
        self,
        columns: Sequence[Column],
        fields: list[list[Sequence[Tensor]]],
        counts: list[int],
        text_sizes: list[list[int]],
    ) -> list[Column]:
        sizes, texts = [], iter(text_sizes)
        for column in columns:
            if isinstance(column, Strings):
                sizes += [[8 * n for n in counts], next(texts)]
            else:
                sizes.append([n * math.prod(column.shape[1:]) * column.itemsize for n in counts])
        arrived = iter(self._swap([field for pieces in fields for field in pieces], sizes))
        joined: list[Column] = []
        for column in columns:
            if isinstance(column, Strings):
                offsets = offsets_of(next(arrived).view(torch.int64))
                joined.append(strings_of(next(arrived), offsets))
            else:
                joined.append(next(arrived).view(column.dtype).view(sum(counts), *column.shape[1:]))
        return joined

    def _swap(self, fields: list[Sequence[Tensor]], sizes: list[list[int]]) -> list[Tensor]:
        """`fields[f][r]` goes to rank r, whence `sizes[f][r]` bytes come. Each field is joined."""
        leaving, coming = list(zip(*fields, strict=True)), list(zip(*sizes, strict=True))
        data = torch.cat([piece for pieces in leaving for piece in pieces])
        arrived = data.new_empty(sum(map(sum, coming)))
        splits = [sum(row) for row in coming], [sum(map(len, pieces)) for pieces in leaving]
        dist.all_to_all_single(arrived, data, *splits, group=self.group)
        if len(fields) == 1:
            return [arrived]
        pieces = arrived.split([size for row in coming for size in row])
        return [torch.cat(pieces[f :: len(fields)]) for f in range(len(fields))]

    def _meet(self, what: str, device: torch.device, numbers: list[list[int]]) -> list[list[int]]:
        # Until it has a name, a table is known by its place among those that do. A plain count
        # would be upset by a table that one rank made and never used.
        named = _NAMED.setdefault(self._ranks, [])
        known_as = f"table {self._name:x}"
        if not self._name:
            known_as = f"a new table, made before {sum(age > self._age for age in named)} in use"
        headers, texts = self._trade_headers(f"{what} ({known_as})", 0, device, numbers)
        if not texts:
            if not self._name:
                self._name = headers[0][3]
                named.append(self._age)
            return [header[-NUMBERS:] for header in headers]
        for rank, (kind, *_) in enumerate(headers):
            if kind:
                raise ERRORS[kind - 1](f"On rank {rank}: {texts[rank]}")
        other = next(rank for rank, text in enumerate(texts) if text != texts[0])
        raise ValueError(
            f"{self.call}: every rank must make the same calls on the same tables, but rank 0 is "
            f"in {texts[0]}, and rank {other} in {texts[other]}."
        )

    def _trade_headers(
        self, text: str, kind: int, device: torch.device, numbers: list[list[int]]
    ) -> tuple[list[list[int]], list[str]]:
        """Every rank's header and, only if something is wrong, its text."""
        self.meetings += 1
        if os.getpid() != self._process:
            raise RuntimeError(f"{self.call}: a forked process, as of a DataLoader, is no rank.")
        data = text.encode(errors="backslashreplace")
        start = [kind, zlib.crc32(data), len(data), self._name or secrets.randbits(32) + 1]
        rows = [[*start, *row, *[0] * (NUMBERS - len(row))] for row in numbers]
        ours = torch.tensor(rows, device=device)
        theirs = torch.empty_like(ours)
        dist.all_to_all_single(theirs, ours, group=self.group)
        headers = theirs.tolist()
        if all(header[:3] == [0, *start[1:3]] for header in headers):
            return headers, []
        lengths = [header[2] for header in headers]
        own = torch.tensor(list(data), dtype=torch.uint8, device=device)
        (texts,) = self._swap([[own] * self.size], [lengths])
        return headers, [bytes(piece.tolist()).decode() for piece in texts.split(lengths)]


def _cut(column: Column, counts: Sequence[int] | None, ranks: int) -> list[Sequence[Tensor]]:
    """A column's bytes, in a piece for each rank. Strings have two fields: lengths and text."""
    if counts is None:
        return [list(whole) * ranks for whole in _cut(column, [len(column)], 1)]
    if isinstance(column, Tensor):
        width = math.prod(column.shape[1:]) * column.itemsize
        return [as_bytes(column).split([n * width for n in counts])]
    ends = column.offsets[[0, *itertools.accumulate(counts)]].tolist()
    text = [column.data[start:end] for start, end in itertools.pairwise(ends)]
    return [*_cut(column.offsets.diff().long(), counts, ranks), text]
