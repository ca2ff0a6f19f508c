"""Reads the vocabulary of a lookup layer, less any mask and OOV tokens at its start."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx.sets import isin
from torchmx.strings import Strings
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_for
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._keys.queries import keys_to_store
from torchmx.tables._keys.structure import held_in
from torchmx.tables._storage.entries import first_positions, kept_of
from torchmx.tables.text_file import TextFileInitializer, with_placeholders

CPU = torch.device("cpu")


class IndexLayout(NamedTuple):
    call: str
    dtype: ColumnDtype
    special: Tensor | Strings  # The mask token if any, and then the OOV token for each slot.
    masks: int
    invert: bool

    def starts(self, tokens: Tensor | Strings) -> bool:
        """Whether they start with the special tokens, as those of `get_vocabulary()` do."""
        count = len(self.special)
        return len(tokens) >= count and bool(columns.same(tokens[:count], self.special).all())

    def refuse_special(
        self, tokens: Tensor | Strings, place: Callable[[int], str], is_file: bool = False
    ) -> None:
        """A vocabulary that has a mask or OOV token was probably numbered by position, as BERT's
        is, and Keras's numbering would shift every id. `place` describes a position."""
        found = isin(tokens, self.special[:2]).nonzero()
        if not len(found):
            return
        at, count = int(found[0]), len(self.special)
        token, first = columns.item(tokens, at), columns.item(tokens, 0)
        if self.masks and token == columns.item(self.special, 0):
            name, as_keras = "mask_token", "put a token that never occurs in its place"
        else:
            name, as_keras = "oov_token", "pass an oov_token that is not in the vocabulary"
        by_position = "num_oov_indices=0 and mask_token=None"
        if (at, self.masks, count) == (1, 0, 1):
            by_position = f"mask_token={first!r}" + " and skip_rows=2" * is_file
        elif (
            is_file
            and at < count <= len(tokens)
            and columns.same(tokens[at:count], self.special[at:]).all()
        ):
            by_position = f"skip_rows={count}, or its lines as a list"
        raise ValueError(
            f"{self.call}: {place(at)} is the {name}, {token!r}, so the vocabulary can be numbered "
            "in two ways. To give each token its position, as a pretrained model and "
            f"get_vocabulary() do, pass {by_position}, or use index_table_from_file or a HashTable "
            f"with the id for unknown tokens as its default_value. To add {count} to each "
            f"position, as Keras does, {as_keras}."
        )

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


def from_tokens(layout: IndexLayout, data: Any) -> Any:
    if isinstance(data, Mapping):
        raise TypeError(
            f"{layout.call}: a vocabulary is tokens in order. For a mapping to ids, pass "
            "sorted(mapping, key=mapping.get), and to keep those ids, num_oov_indices=0. A mapping "
            "to counts goes to adapt."
        )
    given = as_tokens(layout.call, "vocabulary", data, layout.dtype)
    start = len(layout.special) if layout.starts(given) else 0
    if not start:
        layout.refuse_special(given, lambda at: f"vocabulary[{at}]")
    tokens, masked = given[start:], layout.is_mask(given[start:]).nonzero()
    if len(masked):
        at, earlier = start + int(masked[0]), "the mask or OOV token"
    elif not layout.invert and (repeat := _first_repeat(tokens)):
        at, earlier = start + repeat[0], f"vocabulary[{start + repeat[1]}]"
    else:
        return tokens
    shown = columns.item(given, at)
    raise ValueError(f"{layout.call}: vocabulary[{at}], {shown!r}, repeats {earlier}.")


def from_file(layout: IndexLayout, path: str | os.PathLike[str], chosen: dict[str, Any]) -> Any:
    """A line that has an index but can have no token gets a placeholder."""
    if unfit := {"value_index", "value_dtype", "value_index_offset", "key_dtype"} & set(chosen):
        raise TypeError(f"{layout.call}: it numbers the lines itself, and takes no {min(unfit)}.")
    file = TextFileInitializer(path, layout.dtype, **chosen)
    refuses_empty = file.empty_lines == "error"
    tokens, numbers, lines = file._rows(keep_empty_lines=refuses_empty)
    assert isinstance(numbers, Tensor) and isinstance(tokens, (Tensor, Strings))

    def line_of(position: int) -> int:
        at = int(torch.searchsorted(numbers, position))
        return int(lines[at] - numbers[at]) + position

    size = int(numbers[-1]) + 1
    tokens = with_placeholders(tokens, numbers, size) if size > len(numbers) else tokens
    if numbers[0] and layout.masks and columns.item(layout.special, 0) == "":  # An empty line.
        tokens = columns.concatenate([layout.special[:1], tokens[1:]])
    layout.refuse_special(tokens, lambda at: f"line {line_of(at)} of {file.filename}", is_file=True)
    if refuses_empty and size > len(numbers):
        file._rows()  # It raises, unless `skip_missing` made the gaps.
    if layout.invert:
        return tokens
    if file.duplicates == "error" and (repeat := _first_repeat(tokens)):
        later, first = (line_of(i) for i in repeat)
        raise ValueError(
            f"{file.filename}, line {later}: {columns.item(tokens, repeat[0])!r} repeats line "
            f"{first}. To keep one, pass duplicates='first' or 'last'."
        )
    kept = kept_of(tokens, file.duplicates)
    if len(kept) == len(tokens):
        return tokens
    return with_placeholders(columns.take(tokens, kept), kept, size)
