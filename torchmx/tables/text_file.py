"""Entries from a vocabulary file or a file of columns."""

import copy
import enum
import os
import pathlib
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.convert import as_choice, as_count, as_int, require_flag
from torchmx._arguments.dtypes import FLOATS, INTEGERS
from torchmx.tables._files import options
from torchmx.tables._files.header import refuse_header_as_entry
from torchmx.tables._files.options import Options, width_of
from torchmx.tables._files.reader import Reader
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Schema, as_column_dtype, kind_of
from torchmx.tables._keys.kind import Column, ColumnDtype, name_of
from torchmx.tables._storage.entries import Entries, as_duplicates, build_entries, checked_kept_of
from torchmx.tables.initializers import Initializer


class _Source(enum.IntEnum):
    """They equal TensorFlow's numbers, but can be told from a column counted from the end."""

    WHOLE_LINE = options.WHOLE_LINE
    LINE_NUMBER = options.LINE_NUMBER

    def __repr__(self) -> str:
        return self.name


WHOLE_LINE = _Source.WHOLE_LINE
LINE_NUMBER = _Source.LINE_NUMBER
CALL = "TextFileInitializer"

Index = int | str | slice


class TextFileInitializer(Initializer):
    """An entry for each line of a file, which is read when a table is initialized.

    Args:
        filename: Its lines end in LF or CRLF, or all in CR, and hold at most 65,536 characters.
        key_dtype: ``str``, ``torch.int32``, ``torch.int64`` or ``torch.uint64``.
        value_dtype: ``str``, or an integer or float dtype.
        key_index: ``WHOLE_LINE``, ``LINE_NUMBER``, a column counted from 0, a name in the header in
            any letter case, or for ``str`` a slice of columns, which are joined as they were.
            The default is the whole line, but it is an error if the lines look like columns.
        value_index: The same, for the values. With a dtype of numbers, a slice gives vectors.
        delimiter: The text between columns.
        vocab_size: How many entries to read. It is an error if there are fewer.
        value_index_offset: Added to values that are line numbers.
        skip_rows: Lines to pass over, such as a header. ``LINE_NUMBER`` is 0 on the next one.
            By default none is, but it is an error if the first line may be a header.
        quotechar: What encloses a column's text, or None. The default is ``"`` if the delimiter
            is a comma or a semicolon, else None.
        encoding: The file's encoding, or None to keep its raw bytes.
        duplicates: For a key that is given different values: ``"error"``, or whether the
            ``"first"`` or the ``"last"`` is kept.
        empty_lines: Where line numbers are used: ``"error"``, ``"keep"`` for an empty line to use
            up a number, or ``"skip"`` for it not to. Those at the end never count.
        strip: Whether spaces and tabs around each key and value are removed. By default they stay,
            but it is an error if they look like an accident.
        skip_missing: Whether lines with an empty key or value are left out. They use up a number.
    """

    _fills_gaps = False

    def __init__(
        self,
        filename: str | os.PathLike[str],
        key_dtype: Any = str,
        value_dtype: Any = torch.int64,
        key_index: Index | EllipsisType = ...,
        value_index: Index = LINE_NUMBER,
        delimiter: str = "\t",
        vocab_size: int | None = None,
        *,
        value_index_offset: int = 0,
        skip_rows: int | None = None,
        quotechar: Any = ...,
        encoding: str | None = "utf-8-sig",
        duplicates: str = "error",
        empty_lines: str = "error",
        strip: bool | None = None,
        skip_missing: bool = False,
    ) -> None:
        self.filename = os.fsdecode(filename)
        self.key_dtype = as_column_dtype(CALL, "key_dtype", key_dtype)
        self.value_dtype = as_column_dtype(CALL, "value_dtype", value_dtype)
        self.key_index = _source(
            "key", WHOLE_LINE if key_index is ... else key_index, self.key_dtype
        )
        self._wants_whole_lines = key_index is not ... and self.key_index == WHOLE_LINE
        self.value_index = _source("value", value_index, self.value_dtype)
        self.vocab_size = (
            None if vocab_size is None else as_count(CALL, "vocab_size", vocab_size, 1)
        )
        self.skip_rows = 0 if skip_rows is None else as_count(CALL, "skip_rows", skip_rows, 0)
        self._may_have_header = skip_rows is None
        self.value_index_offset = as_int(CALL, "value_index_offset", value_index_offset)
        if self.value_index_offset and self.value_index != LINE_NUMBER:
            raise ValueError(f"{CALL}: value_index_offset needs value_index=LINE_NUMBER.")
        is_csv = delimiter in (",", ";")
        self._may_be_quoted = quotechar is ... and not is_csv and '"' not in str(delimiter)
        if quotechar is ...:
            quotechar = '"' if is_csv else None
        self.delimiter: str = _within_a_line("delimiter", delimiter, encoding)
        self._wants_even_rows = self._is_misread_if_ragged()
        self.quotechar = (
            None if quotechar is None else _within_a_line("quotechar", quotechar, encoding)
        )
        if self.quotechar and (len(self.quotechar) > 1 or self.quotechar in self.delimiter):
            raise ValueError(
                f"{CALL}: quotechar must be one character that is not in the delimiter, but is "
                f"{quotechar!r}."
            )
        self.duplicates = as_duplicates(CALL, duplicates)
        self.empty_lines = as_choice(CALL, "empty_lines", empty_lines, ("error", "keep", "skip"))
        require_flag(CALL, "strip", False if strip is None else strip)
        require_flag(CALL, "skip_missing", skip_missing)
        self.strip, self.skip_missing = None if strip is None else bool(strip), bool(skip_missing)
        self.encoding = encoding
        try:
            "a".encode(encoding or "latin-1")
        except LookupError:
            raise ValueError(f"{CALL}: Python knows no encoding {encoding!r}.") from None

    def _is_misread_if_ragged(self) -> bool:
        """Whether a string that holds the delimiter would be cut short. Few hold a tab."""
        parts = [(self.key_index, self.key_dtype), (self.value_index, self.value_dtype)]
        if self.delimiter == "\t" or any(
            isinstance(x, str) or _takes_the_rest(x) for x, _ in parts
        ):
            return False
        # A string of any width moves the columns after it.
        strings = [x for x, dtype in parts if dtype is str]
        can_grow = any(isinstance(x, slice) and width_of(x) is None for x in strings)
        return any(
            isinstance(x, int) and x >= 0 and (dtype is str or can_grow) for x, dtype in parts
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before an option existed reads its file as it did then."""
        vars(self).update(duplicates="error", empty_lines="error", strip=False, skip_missing=False)
        vars(self).update(_may_have_header=False, _wants_even_rows=False)
        vars(self).update({"_may_be_quoted": False, "_wants_whole_lines": True} | state)

    def _reader(self, limit: int, **changes: Any) -> Reader:
        own = {name.lstrip("_"): value for name, value in vars(self).items()}
        with open(self.filename, "rb") as file:
            return Reader(file, Options(**own | changes, header=[]), limit)

    @property
    def _schema(self) -> Schema:
        if not isinstance(self.value_index, slice) or self.value_dtype is str:
            return Schema(self.key_dtype, self.value_dtype, ())
        width = width_of(self.value_index)
        if width is None and pathlib.Path(self.filename).is_fifo():
            raise ValueError(f"{self.filename}: for a pipe, give value_index both of its ends.")
        # The second vector shows whether the first was a header.
        width = width or self._reader(min(self.vocab_size or 2, 2)).width
        return Schema(self.key_dtype, self.value_dtype, (width,))

    def _without_gaps(self) -> "TextFileInitializer":
        has_choices = self.empty_lines == "keep" or self.duplicates != "error" or self.skip_missing
        if not has_choices or self.value_index != LINE_NUMBER:
            return self
        filled = copy.copy(self)
        filled._fills_gaps = True
        return filled

    def _rows(self, keep_empty_lines: bool = False) -> tuple[Column, Column, Sequence[int]]:
        """The keys and values in the file's order, and the line of each, counted from 1."""
        empty_lines = "keep" if keep_empty_lines else self.empty_lines
        reader = self._reader(self.vocab_size or 2**63, empty_lines=empty_lines)
        if not reader.lines or reader.count < (self.vocab_size or 0):
            wanted = f"vocab_size is {self.vocab_size}" if reader.lines else "a table needs one"
            raise ValueError(
                f"{self.filename}: it has {reader.count if reader.lines else 0} entries after "
                f"skip_rows={self.skip_rows}, but {wanted}."
            )
        keys, values = (
            reader.column(part) if part in reader.data else self._line_numbers(part, reader)
            for part in ("key", "value")
        )
        read = reader.options
        if self._may_have_header and read.has_columns and not read.header and len(reader.lines) > 1:
            refuse_header_as_entry(reader.first_rows, read)
        return keys, values, reader.lines

    def _line_numbers(self, part: str, reader: Reader) -> Tensor:
        dtype, last = getattr(self, f"{part}_dtype"), reader.numbers[-1]
        offset, info = self.value_index_offset * (part == "value"), torch.iinfo(dtype)
        if offset < info.min or offset + last > min(info.max, 2**63 - 1):
            raise ValueError(
                f"{self.filename}: {last + 1} line numbers from {offset} do not fit {part}_dtype "
                f"{dtype}."
            )
        return (torch.frombuffer(reader.numbers, dtype=torch.int64) + offset).to(dtype)

    def _read(self, call: str) -> Entries:
        keys, values, lines = self._rows()

        def where(row: int) -> str:
            return f"line {lines[row]}"

        if self._fills_gaps and isinstance(values, Tensor):
            kept = checked_kept_of(self.filename, keys, (keys, values), where, self.duplicates)
            offset = self.value_index_offset
            size = int(values[-1]) - offset + 1
            keys = with_placeholders(columns.take(keys, kept), values[kept].long() - offset, size)
            return build_entries(
                call, keys, (torch.arange(size, device="cpu") + offset).to(values.dtype)
            )
        return build_entries(self.filename, keys, values, where, self.duplicates)


def with_placeholders(keys: Column, ids: Tensor, size: int) -> Any:
    """A key for each id under `size`: that of `keys` which has it, or else a placeholder."""
    rows = torch.full([size], -1, device="cpu")
    rows[ids] = torch.arange(len(ids), device="cpu")
    gaps = (rows < 0).nonzero().flatten()
    rows[gaps] = torch.arange(len(ids), size, device="cpu")
    placeholders = kind_of(keys).placeholders(gaps, columns.dtype_of(keys))
    return columns.take(columns.concatenate([keys, placeholders]), rows)


def _source(part: str, index: Any, dtype: ColumnDtype) -> Index:
    name = f"{part}_index"
    if isinstance(index, slice):
        start, stop = (x if x is None else as_int(CALL, name, x) for x in (index.start, index.stop))
        is_open = stop is None or ((start or 0) >= 0 > stop)
        if index.step not in (None, 1) or not (is_open or (width_of(slice(start, stop)) or 0) > 0):
            raise ValueError(f"{CALL}: {name} must be a run of one or more columns, not {index}.")
        if part == "key" and dtype is not str:
            raise TypeError(f"{CALL}: key_index may be a slice only with key_dtype=str.")
        index = slice(start or 0, stop)
    elif isinstance(index, _Source):
        index = int(index)  # So that a pickle does not name the private class.
    elif (
        not (isinstance(index, str) and index.strip()) and (index := as_int(CALL, name, index)) < 0
    ):
        raise ValueError(
            f"{CALL}: {name} is {index}, but columns are counted from 0. For a string or a vector "
            f"from the end, pass slice({index}, {index + 1 or None}). For TensorFlow's -1 and -2, "
            "pass torchmx.LINE_NUMBER and torchmx.WHOLE_LINE."
        )
    if dtype not in (INTEGERS if index == LINE_NUMBER else (str, *INTEGERS, *FLOATS)):
        source = "line numbers" if index == LINE_NUMBER else "text"
        raise TypeError(f"{CALL}: {part}_dtype {name_of(dtype)} cannot be read from {source}.")
    checked: Index = index
    return checked


def _takes_the_rest(index: Index) -> bool:
    """Whether a line's extra columns go to this index, and leave the earlier ones in place."""
    return isinstance(index, slice) and index.start > 0 and width_of(index) is None


def _within_a_line(name: str, value: Any, encoding: str | None) -> str:
    if not isinstance(value, str) or not value or "\r" in value or "\n" in value:
        raise ValueError(f"{CALL}: {name} must be some text within a line, but is {value!r}.")
    if encoding is None and not value.isascii():
        raise ValueError(f"{CALL}: with encoding=None, {name} must be ASCII, but is {value!r}.")
    return value
