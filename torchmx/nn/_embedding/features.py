"""Reads the columns of a collection's batch as the keys of one table.

A key is a *tag* and then the id, or a string's fingerprint. A tag holds the feature's number and
the flags below. Above those, a string's has a second hash, so that two strings are one id only if
108 bits agree. docs/internals/formats.md describes them, as they are stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx import _data
from torchmx._ops.tables.strings import fingerprint, lists_begun, offsets_of
from torchmx._torch.compat import ragged_dim
from torchmx.nn._embedding.ids import read_ids
from torchmx.strings import Strings
from torchmx.tables._keys import columns
from torchmx.tables._keys.kind import ColumnDtype
from torchmx.tables._keys.structure import is_structured, map_stored, present_in

MOST_FEATURES = 2**16
STRING, PADDING = 2**16, 2**18  # A null counts as padding, as an id or in place of a list.
_SECOND_HASH = 2**63 - 2**19
# Of the hash that picks an OOV row. No product of two numbers under it overflows.
_PRIME, _FACTOR = 2**31 - 1, 1583458089


class Feature(NamedTuple):
    """One column, with its lists end to end."""

    ids: Tensor  # With a last dimension if there is a `key_shape`.
    flags: Tensor | None  # The tags less the feature's number, unless all are 0.
    lengths: Tensor | None  # Of its lists, if it has any.
    are_strings: bool | None  # None if it has no id to tell by.
    arrange: Callable[[Tensor], Tensor]  # Gives something of each id the column's structure.
    has_padding: bool = False  # Whether it may have.

    @property
    def batch_size(self) -> int:
        return (self.ids if self.lengths is None else self.lengths).shape[0]

    def equal_to(self, padding: Any) -> Tensor:
        """For integers."""
        ids = columns.as_keys(self.ids)
        return columns.kind_of(ids).equal_to(ids, padding)

    def padded(self, is_padding: Tensor) -> "Feature":
        flags = is_padding.long() * PADDING
        flags = flags if self.flags is None else self.flags | flags
        return self._replace(flags=flags, has_padding=True)


def of_strings(strings: Strings) -> tuple[Tensor, Tensor]:
    """The flags and fingerprint of each. The second hash is made of those of its two halves."""
    data, offsets = strings.data, strings.offsets
    starts = offsets[:-1]
    halves = torch.stack([starts, starts + (offsets.diff() >> 1)], 1).flatten()
    first, second = fingerprint(data, torch.cat([halves, offsets[-1:]])).view(-1, 2).unbind(1)
    return (first ^ second >> 1) & _SECOND_HASH | STRING, fingerprint(data, offsets)


def read_feature(
    call: str, column: Any, dtype: ColumnDtype | None, width: int, device: torch.device
) -> Feature:
    """`width` is that of the `key_shape`, or 0."""
    if is_structured(column):
        return _read_jagged(call, column, dtype, width, device)
    queries = read_ids(call, column, dtype, device)
    keys, shape, source = columns.flat(queries.keys), queries.shape, queries.source
    if keys.device != device:
        raise ValueError(f"{call}: its ids are on {keys.device}, but the layer is on {device}.")
    if not 1 <= len(shape) <= 2 - queries.is_ragged:
        raise ValueError(
            f"{call}: a column has an id or a list of ids for each example, but this one has shape "
            f"{tuple(shape)}{' within ragged lists' * queries.is_ragged}."
        )
    flags, ids = (
        of_strings(keys) if isinstance(keys, Strings) else (None, columns.parts_of(keys)[0])
    )
    are_strings = isinstance(keys, Strings) if source is None or len(keys) else None
    if queries.codes is not None:
        places = queries.places()
        flags = ids.new_zeros(len(ids)) if flags is None else flags
        flags = torch.cat([flags.new_full((1,), PADDING), flags])[places]
        ids = torch.cat([ids.new_zeros(1, *ids.shape[1:]), ids])[places]
    lengths = None
    if source is not None and source.rows is not None:
        lengths = _data.tensor_of(source.rows).to(device, torch.int64).diff()
    elif len(shape) == 2:
        lengths = ids.new_full(shape[:1], shape[1])
    has_nulls = source is not None and source.has_nulls()
    return Feature(
        ids, flags, lengths, are_strings, lambda x: queries.in_rows(x.view(shape)), has_nulls
    )


def _read_jagged(
    call: str, column: Any, dtype: ColumnDtype | None, width: int, device: torch.device
) -> Feature:
    if (
        column.layout is not torch.jagged
        or ragged_dim(column) != 1
        or column.dim() != 2 + bool(width)
    ):
        raise TypeError(
            f"{call}: a nested or sparse tensor must be a jagged batch of lists of ids."
        )
    feature = read_feature(call, column.values(), dtype, width, device)
    present = present_in(column, bool(width))
    assert present is not None
    # A hole between two lists counts as padding of one of them.
    ends = torch.cat(
        [column.offsets()[1:-1].long(), feature.ids.new_full((1,), feature.ids.shape[0])]
    )
    lengths = ends.diff(prepend=ends.new_zeros(1))[: column.size(0)]
    return feature.padded(~present)._replace(
        lengths=lengths, arrange=lambda x: map_stored(call, column, lambda _: x, bool(width))
    )


def keys_of(numbers: Sequence[int], features: Sequence[Feature]) -> Tensor:
    """One feature's after another's."""
    tags = [_flags_of(x) + number for number, x in zip(numbers, features, strict=True)]
    return _joined(torch.cat(tags), torch.cat([x.ids for x in features]))


def by_example(features: Sequence[Feature]) -> tuple[Tensor, Tensor | None]:
    """The keys of all features, an example at a time, and if there are lists, where each starts.

    In this order ids are admitted alike, however the examples are split among replicas.
    """
    if all(x.lengths is None for x in features):
        ids = torch.stack([x.ids for x in features], 1)
        tags = torch.arange(len(features), device=ids.device).expand(ids.shape[:2])
        if any(x.flags is not None for x in features):
            tags = tags + torch.stack([_flags_of(x) for x in features], 1)
        return _joined(tags, ids), None
    keys = keys_of(range(len(features)), features)
    ones = keys.new_ones(features[0].batch_size)
    lengths = torch.stack([ones if x.lengths is None else x.lengths for x in features])
    before, starts = (offsets_of(x.flatten())[:-1] for x in (lengths, lengths.t()))
    shifts = before.view(len(features), -1).t().flatten() - starts
    lists = lists_begun(starts, keys.shape[0]) - 1
    places = torch.arange(keys.shape[0], device=keys.device)
    return keys.index_select(0, places + shifts.index_select(0, lists)), starts


def _flags_of(feature: Feature) -> Tensor:
    return feature.ids.new_zeros(feature.ids.shape[0]) if feature.flags is None else feature.flags


def _joined(tags: Tensor, ids: Tensor) -> Tensor:
    return torch.stack([tags, *([ids] if ids.dim() == tags.dim() else ids.unbind(-1))], -1)


def shared_rows(keys: Tensor, buckets: int) -> Tensor:
    """Among the shared rows of all features."""
    tags, *words = keys.unbind(-1)
    rows = tags & MOST_FEATURES - 1
    if buckets == 1:
        return rows
    hashes = torch.zeros_like(tags)
    for word in words:
        hashes = (hashes + word % _PRIME) * _FACTOR % _PRIME
    return rows * buckets + hashes % buckets


def as_served(keys: Tensor) -> Tensor:
    """With bare numbers for tags. A portable copy is given fingerprints, and so has no more."""
    return torch.cat([keys[:, :1] & MOST_FEATURES - 1, keys[:, 1:]], 1)


def kinds_in(keys: Tensor, count: int) -> Tensor:
    """For each of so many features, whether any of the keys is an integer, and whether a string."""
    tags = keys[:, 0]
    places = 2 * (tags & MOST_FEATURES - 1) + (tags & STRING != 0)
    return tags.new_zeros(2 * count, dtype=torch.bool).index_fill_(0, places, True).view(count, 2)
