"""Reads the vocabulary of a lookup layer, less any mask and OOV tokens at its start."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx.strings import Strings
from torchmx.tables._files.rows import read_rows
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_for
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._keys.queries import keys_to_store
from torchmx.tables._keys.structure import held_in
from torchmx.tables._storage.entries import first_positions, kept_of
from torchmx.tables.text_file import TextFileInitializer, with_placeholders

CPU = torch.device("cpu")


class Numbering(NamedTuple):
    call: str
    dtype: ColumnDtype
    special: Column  # The mask token if there is one, and then the OOV token for each slot.
    masks: int
    invert: bool

    def special_count(self, tokens: Tensor | Strings) -> int:
        """How many to leave out at the start: all of the special ones, or none."""
        count = len(self.special)
        starts = len(tokens) >= count and columns.same(tokens[:count], self.special).all()
        return count if starts else 0

    def is_mask(self, tokens: Column) -> Tensor:
        if not self.masks or self.invert:
            return torch.zeros(len(tokens), dtype=torch.bool, device=CPU)
        firsts = torch.zeros(len(tokens), dtype=torch.int64, device=CPU)
        return columns.same(tokens, columns.take(self.special, firsts))


def as_tokens(call: str, name: str, data: Any, dtype: ColumnDtype) -> Any:
    """A flat column on the CPU."""
    tokens = kind_for(dtype).widened(keys_to_store(call, held_in(data), dtype, CPU, name)).to(CPU)
    return columns.flatten(tokens, len(tokens.shape))


def _first_repeat(tokens: Column) -> tuple[int, int] | None:
    first = first_positions(tokens)
    repeats = (first != torch.arange(len(first), device=CPU)).nonzero()
    return (int(repeats[0]), int(first[repeats[0]])) if len(repeats) else None


def from_tokens(numbering: Numbering, data: Any) -> Any:
    if isinstance(data, Mapping):
        raise TypeError(
            f"{numbering.call}: a vocabulary is tokens in order. For a mapping to ids, pass "
            "sorted(mapping, key=mapping.get), and to keep those ids, num_oov_indices=0. A mapping "
            "to counts goes to adapt."
        )
    given = as_tokens(numbering.call, "vocabulary", data, numbering.dtype)
    start = numbering.special_count(given)
    tokens, masked = given[start:], numbering.is_mask(given[start:]).nonzero()
    if len(masked):
        at, earlier = start + int(masked[0]), "the mask or OOV token"
    elif not numbering.invert and (repeat := _first_repeat(tokens)):
        at, earlier = start + repeat[0], f"vocabulary[{start + repeat[1]}]"
    else:
        return tokens
    shown = columns.item(given, at)
    raise ValueError(f"{numbering.call}: vocabulary[{at}], {shown!r}, repeats {earlier}.")


def from_file(numbering: Numbering, path: str | os.PathLike[str], chosen: dict[str, Any]) -> Any:
    """A line that has an index but can have no token gets a placeholder."""
    if unfit := {"value_index", "value_dtype", "value_index_offset", "key_dtype"} & set(chosen):
        raise TypeError(
            f"{numbering.call}: it numbers the lines itself, and takes no {min(unfit)}."
        )
    options = TextFileInitializer(path, numbering.dtype, **chosen)._options
    refuses_empty = options.empty_lines == "error"
    tokens, numbers, lines = read_rows(
        options._replace(empty_lines="keep") if refuses_empty else options
    )
    assert isinstance(numbers, Tensor) and isinstance(tokens, (Tensor, Strings))
    size = int(numbers[-1]) + 1
    whole = with_placeholders(tokens, numbers, size) if size > len(numbers) else tokens
    if numbering.dtype is str and size == len(numbers) + 1 and len(numbering.special):
        # In a file of `get_vocabulary()`, an empty line is the token "".
        gap = int((numbers == torch.arange(len(numbers), device=CPU)).sum())
        own = columns.concatenate([tokens[:gap], Strings([""]), tokens[gap:]])
        whole, refuses_empty = (
            (own, False) if numbering.special_count(own) else (whole, refuses_empty)
        )
    if refuses_empty and size > len(numbers):
        read_rows(options)  # It raises, unless `skip_missing` made the gaps.
    start = numbering.special_count(whole)
    tokens = whole[start:]
    if numbering.invert:
        return tokens
    if options.duplicates == "error" and (repeat := _first_repeat(tokens)):
        later, first = (lines[int(torch.searchsorted(numbers, start + i))] for i in repeat)
        raise options.error(
            later,
            f"{columns.item(tokens, repeat[0])!r} repeats line {first}. To keep one, pass "
            "duplicates='first' or 'last'.",
        )
    kept = kept_of(tokens, options.duplicates)
    kept = kept[~numbering.is_mask(tokens)[kept]]
    if len(kept) == len(tokens):
        return tokens
    return with_placeholders(columns.take(tokens, kept), kept + start, size)[start:]
