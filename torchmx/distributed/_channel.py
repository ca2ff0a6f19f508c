"""The communication among the ranks of one table: `all_to_all`s, on the table's device.

A call opens with a handshake: an exchange of headers of fixed size, which no disagreement can
garble. From the headers every rank sees alike whether one has failed or is in another call, and
raises. Data then moves as bytes, since backends lack some dtypes. A last handshake closes the call,
before any rank changes its table.

A rank that fails in between must leave nobody waiting, though it may have no memory left. So a
large transfer follows a handshake of its own, once every rank has allocated for it. A small one
spares that: a rank that has failed sends zeros from a scratch buffer, and reports afterwards.
"""

import functools
import itertools
import os
import secrets
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._torch.exiting import pause_at_exit
from torchmx.tables._keys.columns import kind_of, row_bytes
from torchmx.tables._keys.kind import Column

# The errors that other ranks repeat in kind. A header numbers them from 1.
ERRORS = (ValueError, TypeError, MemoryError, torch.OutOfMemoryError, RuntimeError)
# How many numbers of its own a call can put in a header.
NUMBERS = 5
# The most bytes that a rank sends or receives in a small transfer.
SMALL = 2**20

# Channels are numbered as they are made. For each set of ranks, the numbers of those in use.
_AGES = itertools.count()
_NAMED: dict[tuple[int, ...], list[int]] = {}


# Every collective table passes it to the op that keeps all their calls in order.
with torch.inference_mode(False):
    _TURN = torch.zeros((), dtype=torch.int64, device="cpu")


def in_order(table: Any, call: Callable[..., Any], *arguments: Any) -> Any:
    """Ranks with other batch sizes compile other graphs, which must not reorder two collectives."""
    if not torch.compiler.is_compiling():
        return call(*arguments)
    torch.ops.torchmx._keep_order(table._handle, _TURN)
    result = call(*arguments)
    torch.ops.torchmx._keep_order(table._handle, _TURN)
    return result


class Delivery(NamedTuple):
    columns: list[Any]  # What the ranks sent, joined in rank order.
    counts: list[int]  # How many rows came from each.
    notes: list[int]


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    """Zeros to send, and room to receive."""
    with torch.inference_mode(False):
        return torch.zeros(2, SMALL, dtype=torch.uint8, device=device)


class Channel:
    def __init__(self, call: str, group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(f"{call}: call torch.distributed.init_process_group first.")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"{call}: the group must be a ProcessGroup of this rank: {group!r}.")
        pause_at_exit()
        # gloo's threads end only when nothing holds their group.
        self.call, self._group = call, None if group is None else weakref.ref(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # Whether the other ranks will wait for this one at a handshake.
        self.awaited = False
        # The small transfers that they will enter before it: the bytes from and to each rank.
        self._due: list[tuple[list[int], list[int]]] = []
        self._process = os.getpid()
        # Rank 0 picks it at the first handshake. It tells this table from others in the group.
        self._name = 0
        self._age = next(_AGES)
        self._ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """None stands for the default group."""
        group = None if self._group is None else self._group()
        if self.is_closed:
            raise ValueError(f"{self.call}: its process group has been destroyed.")
        return group

    @property
    def is_closed(self) -> bool:
        return self._group is not None and self._group() is None

    def fresh(self) -> "Channel":
        """One for another table in the same group."""
        return self if self.is_closed else Channel(self.call, self.group)

    def default_device(self) -> torch.device:
        """torch's default device if the group can send from it, and otherwise the group's own."""
        default, group = torch.get_default_device(), self.group or dist.group.WORLD
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if default.type in (*kinds, "meta"):
            return default
        return getattr(group, "bound_device_id", None) or torch.device(kinds[0])

    def run(self, device: torch.device, call: Callable[..., Any], *arguments: Any) -> Any:
        """Run a collective, under its table's lock. If it fails on one rank, it raises on all."""
        if device.type != "meta":  # A table on that device sends nothing.
            self.open()
        try:
            result = call(*arguments)
            self.close(device)
            return result
        except Exception as error:
            self.report(error, device)
            raise
        finally:
            self.awaited = False

    def open(self) -> None:
        self.awaited, self._due = True, []

    def handshake(self, what: str, device: torch.device, number: int = 0) -> list[int]:
        """Check that all ranks are doing `what`, and return the number that each gave."""
        return [row[0] for row in self._handshake(what, device, [[number]] * self.size)]

    def close(self, device: torch.device) -> None:
        """Raise if any rank has failed in this call."""
        if self.awaited:
            self.handshake("the end of a call", device)
            self.awaited = False

    def report(self, error: Exception, device: torch.device) -> None:
        """Join the collectives that the others are waiting in, so that they raise too."""
        if not self.awaited:
            return
        for coming, leaving in self._due:
            zeros, room = _scratch(device)
            self._all_to_all(room[: sum(coming)], zeros[: sum(leaving)], coming, leaving)
        kind = next((i for i, kind in enumerate(ERRORS, 1) if isinstance(error, kind)), len(ERRORS))
        text = str(error) if isinstance(error, ERRORS) else repr(error)
        self._exchange_headers(text, kind, device, [[]] * self.size)

    def send(
        self,
        what: str,
        columns: Sequence[Column],
        counts: Sequence[int] | None,
        note: Tensor | int = 0,
        reply_bytes: int = 0,
    ) -> Delivery:
        """Send `counts[r]` rows in turn to each rank `r`, or with None, every row to every rank.

        `reply_bytes` is the size of a row of the reply, if one of fixed size is to follow.
        """
        device = columns[0].device
        _scratch(device)  # While there is memory for it.
        rows = [len(columns[0])] * self.size if counts is None else counts
        fields = [_cut(column, counts, self.size) for column in columns]
        pieces = [field for of_column in fields for field in of_column]
        leaving = [sum(map(len, to_rank)) for to_rank in zip(*pieces, strict=True)]
        largest = max(*leaving, max(rows) * reply_bytes)
        texts = [of_column[1] for of_column in fields if len(of_column) == 2]
        numbers = [[note, largest, n, *(len(x[r]) for x in texts)] for r, n in enumerate(rows)]
        headers = self._handshake(what, device, numbers)
        notes, largests, arriving, *text_sizes = map(list, zip(*headers, strict=True))
        if counts is None and not any(arriving):
            return Delivery(list(columns), arriving, notes)
        sizes = _sizes_of(columns, arriving, text_sizes)
        if max(largests) * self.size <= SMALL:
            self._due = [([*map(sum, zip(*sizes, strict=True))], leaving)]
            if reply_bytes:
                self._due += [
                    ([n * reply_bytes for n in rows], [n * reply_bytes for n in arriving])
                ]
        return Delivery(self._deliver(columns, pieces, sizes, sum(arriving)), arriving, notes)

    def deal(self, what: str, parts: Sequence[Tensor]) -> Tensor:
        """Send each rank its part, and return those that came, joined."""
        joined: Tensor = self.send(what, [torch.cat(list(parts))], [*map(len, parts)]).columns[0]
        return joined

    def reply(self, columns: Sequence[Column], counts: list[int], asked: list[int]) -> list[Any]:
        """Send a row back for each that came. `asked` is the counts that this rank sent."""
        if not all(kind_of(column).has_fixed_size for column in columns):
            return self.send("replying", columns, counts).columns
        pieces = [field for column in columns for field in _cut(column, counts, self.size)]
        return self._deliver(columns, pieces, _sizes_of(columns, asked, []), sum(asked))

    def _deliver(
        self,
        columns: Sequence[Column],
        fields: list[Sequence[Tensor]],
        sizes: list[list[int]],
        rows: int,
    ) -> list[Column]:
        arrived = iter(self._exchange(fields, sizes))
        return [kind_of(column).from_fields(column, arrived, rows) for column in columns]

    def _exchange(self, fields: list[Sequence[Tensor]], sizes: list[list[int]]) -> list[Tensor]:
        """`fields[f][r]` goes to rank r, whence `sizes[f][r]` bytes come. Each field is joined."""
        leaving, coming = list(zip(*fields, strict=True)), list(zip(*sizes, strict=True))
        data = torch.cat([piece for pieces in leaving for piece in pieces])
        arrived = data.new_empty(sum(map(sum, coming)))
        splits = [sum(row) for row in coming], [sum(map(len, pieces)) for pieces in leaving]
        if self._due:
            del self._due[0]
        else:
            self.handshake("a large transfer", data.device)
        self._all_to_all(arrived, data, *splits)
        if len(fields) == 1:
            return [arrived]
        pieces = arrived.split([size for row in coming for size in row])
        return [torch.cat(pieces[f :: len(fields)]) for f in range(len(fields))]

    def _all_to_all(
        self,
        arrived: Tensor,
        data: Tensor,
        coming: list[int] | None = None,
        leaving: list[int] | None = None,
    ) -> None:
        self.awaited = False  # If the group itself fails, nobody can be told.
        dist.all_to_all_single(arrived, data, coming, leaving, group=self.group)
        self.awaited = True

    def _handshake(
        self, what: str, device: torch.device, numbers: Sequence[Sequence[Any]]
    ) -> list[list[int]]:
        # Until it has a name, a table is known by its place among those that do. A plain count
        # would be upset by a table that one rank made and never used.
        named = _NAMED.setdefault(self._ranks, [])
        known_as = f"table {self._name:x}"
        if not self._name:
            known_as = f"a new table, made before {sum(age > self._age for age in named)} in use"
        headers, texts = self._exchange_headers(f"{what} ({known_as})", 0, device, numbers)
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

    def _exchange_headers(
        self, text: str, kind: int, device: torch.device, numbers: Sequence[Sequence[Any]]
    ) -> tuple[list[list[int]], list[str]]:
        """Every rank's header and, only if something is wrong, its text."""
        if os.getpid() != self._process:
            self.awaited = False
            raise RuntimeError(f"{self.call}: a forked process, as of a DataLoader, is no rank.")
        data = text.encode(errors="backslashreplace")
        start = [kind, zlib.crc32(data), len(data), self._name or secrets.randbits(32) + 1]
        rows = [[*start, *row, *[0] * (NUMBERS - len(row))] for row in numbers]
        ours = _uploaded(rows, device)
        theirs = torch.empty_like(ours)
        self._all_to_all(theirs, ours)
        headers = theirs.tolist()
        if all(header[:3] == [0, *start[1:3]] for header in headers):
            return headers, []
        lengths = [header[2] for header in headers]
        own = torch.tensor(list(data), dtype=torch.uint8, device=device)
        texts = own.new_empty(sum(lengths))
        self._all_to_all(texts, own.repeat(self.size), lengths, [len(own)] * self.size)
        self.awaited = False
        return headers, [bytes(piece.tolist()).decode() for piece in texts.split(lengths)]


def _uploaded(rows: list[list[Any]], device: torch.device) -> Tensor:
    """With no wait for the device. A column may be one scalar tensor there, in every row."""
    known = [[0 if isinstance(x, Tensor) else x for x in row] for row in rows]
    matrix = torch.tensor(known, device="cpu").to(device, non_blocking=True)
    for column, x in enumerate(rows[0]):
        if isinstance(x, Tensor):
            matrix[:, column].copy_(x)
    return matrix


def _sizes_of(
    columns: Sequence[Column], counts: list[int], text_sizes: list[list[int]]
) -> list[list[int]]:
    """For each field that `_cut` makes, the bytes that come from each rank."""
    sizes, texts = [], iter(text_sizes)
    for column in columns:
        sizes.append([n * row_bytes(column) for n in counts])
        if not kind_of(column).has_fixed_size:
            sizes.append(next(texts))
    return sizes


def _cut(column: Column, counts: Sequence[int] | None, ranks: int) -> list[Sequence[Tensor]]:
    """A column's bytes, in a piece for each rank. Strings have two fields: lengths and text."""
    if counts is None:
        return [list(whole) * ranks for whole in _cut(column, [len(column)], 1)]
    return kind_of(column).to_fields(column, counts)
