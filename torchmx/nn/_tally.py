"""Counts the tokens that `adapt` is given."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from torchmx import _data
from torchmx._native.integer_buffer import IntegerBuffer
from torchmx._native.packing import TextBuffer
from torchmx.nn._value_counts import refuse_value_counts
from torchmx.strings import Strings, strings_of
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_for
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._keys.queries import read_queries
from torchmx.tables._keys.structure import held_in

CPU = torch.device("cpu")
_AT_ONCE = 2**17  # Small batches wait until there are this many tokens to count.
_PIECE_COST = 64  # What a piece takes in memory beside its tokens, in tokens.


class Tally:
    def __init__(self, call: str, dtype: ColumnDtype) -> None:
        self._call, self._dtype, self._kind = call, dtype, kind_for(dtype)
        # Columns of tokens with their counts. The first has no repeats.
        self._pieces = [
            (self._kind.empty(dtype, (), CPU), torch.empty(0, dtype=torch.float64, device=CPU))
        ]
        self._unmerged = 0  # The tokens in the other pieces.
        # The tokens of small, plain batches, which take longer to read one by one than to count.
        self._buffer = TextBuffer() if dtype is str else IntegerBuffer()

    def add_all(self, data: Any) -> None:
        is_collated = isinstance(data, DataLoader) and data.collate_fn is default_collate
        is_batch = _is_one_batch(data)
        for i, batch in enumerate([data] if is_batch else data):
            if not self._buffer.add(batch):
                _refuse_fields(self._call, batch, is_collated)
                refuse_value_counts(self._call, batch)
                given, counts = (
                    self._counts_in(batch) if isinstance(batch, Mapping) else (batch, None)
                )
                self._add(given, counts, "data" if is_batch else f"data[{i}]")
            if len(self._buffer) > _AT_ONCE:
                self._empty_buffer()

    def by_count(self) -> Any:
        """The most frequent token comes first, and of equal counts the last in order."""
        self._empty_buffer()
        self._merge()
        tokens, counts = self._pieces[0]
        order = self._kind.ascending_order(tokens)
        ordinals = counts.view(torch.int64)[order]  # torch sorts integers several times faster.
        return columns.take(tokens, order[ordinals.argsort(stable=True)].flip(0))

    def _counts_in(self, given: Mapping[Any, Any]) -> tuple[list[Any], Tensor]:
        counts = list(given.values())
        if not set(map(type, counts)) <= {int} or min(counts, default=0) < 0:
            for token, count in given.items():
                if not (isinstance(count, numbers.Real) and float(count) >= 0):
                    raise ValueError(
                        f"{self._call}: adapt takes a mapping from each token to its count, but "
                        f"{token!r} maps to {count!r:.80}. From batches with several fields, pass "
                        "the field of tokens alone."
                    )
        return list(given), torch.from_numpy(np.array(counts, np.float64))

    def _add(self, data: Any, counts: Tensor | None = None, name: str = "data") -> None:
        queries = read_queries(self._call, held_in(data), self._dtype, CPU, name)
        if counts is not None and len(queries.shape) != 1:
            raise ValueError(f"{self._call}: each key of a mapping of counts must be one token.")
        tokens: Column = self._kind.widened(queries.keys).to(CPU)
        tokens = columns.flat(tokens)
        if queries.codes is None and counts is None:
            found = columns.distinct(tokens, with_counts=True)
            tokens, counts = columns.take(tokens, found.firsts), found.counts
        elif queries.codes is not None:
            places = queries.places()
            seen = places.bincount(minlength=len(tokens) + 1)
            used = seen[1:].nonzero().flatten()
            totals = seen if counts is None else places.bincount(counts, len(seen))
            tokens, counts = columns.take(tokens, used), totals[1:][used]
        assert counts is not None
        self._pieces.append((tokens, counts.double()))
        self._unmerged += len(tokens) + _PIECE_COST
        # Waiting until as many tokens have come as are known keeps the time linear.
        if self._unmerged > len(self._pieces[0][0]) + _AT_ONCE:
            self._merge()

    def _empty_buffer(self) -> None:
        full, self._buffer = self._buffer, type(self._buffer)()
        if len(full):
            tokens = full.contents()
            self._add(strings_of(*_data.Text.of_buffers(*tokens)) if self._dtype is str else tokens)

    def _merge(self) -> None:
        tokens = columns.concatenate([piece[0] for piece in self._pieces])
        counts, found = torch.cat([piece[1] for piece in self._pieces]), columns.distinct(tokens)
        totals = counts.new_zeros(len(found.firsts)).index_add_(0, found.inverse, counts)
        self._pieces, self._unmerged = [(columns.take(tokens, found.firsts), totals)], 0


def _is_one_batch(data: Any) -> bool:
    if isinstance(data, (list, tuple)) and data:
        is_one = not (
            _data.is_row(data[0]) or _data.is_array(data[0]) or isinstance(data[0], Mapping)
        )
        is_one = is_one or isinstance(data[0], np.generic)
        return is_one and not any(map(_data.is_row, data[:1000]))
    is_one = isinstance(data, (Strings, str, bytes, Mapping, range)) or _data.is_array(data)
    return is_one or not isinstance(data, Iterable)


def _refuse_fields(call: str, batch: Any, is_collated: bool) -> None:
    """Labels would be counted as tokens. Fields are a tuple, or a list after torch's collation."""
    has_parts = isinstance(batch, (list, tuple) if is_collated else tuple) and len(batch) > 1
    if has_parts and any(map(_data.is_row, batch)):
        raise ValueError(
            f"{call}: a batch has {len(batch)} parts, which may be tokens and labels. Pass the "
            "tokens alone, as in adapt(batch[0] for batch in loader), or if all are tokens, "
            "adapt(part for batch in loader for part in batch)."
        )
