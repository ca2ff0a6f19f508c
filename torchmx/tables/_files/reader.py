"""Reads the keys and values of a file, in its order."""

import array
import csv
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import torch

from torchmx._native.decimals import parse_rows
from torchmx.strings import Strings
from torchmx.tables._files.header import read_header
from torchmx.tables._files.lines import cells_of, line_blocks
from torchmx.tables._files.misreads import FROM_THE_END, probable_misreads
from torchmx.tables._files.numbers import MISSING, parse
from torchmx.tables._files.options import WHOLE_LINE, Options, Rows, width_of

_UNEVEN = "If line {0} is a header, pass skip_rows={0}. If strings hold the delimiter, try {1}."


class Reader:
    """Reads `limit` entries. It parses in batches, as text takes more memory than numbers do."""

    def __init__(self, file: BinaryIO, options: Options, limit: int) -> None:
        lines = enumerate(itertools.chain.from_iterable(line_blocks(file, options)), 1)
        self.source = itertools.islice(lines, options.skip_rows, None)
        if any(isinstance(index, str) for index, _ in options.parts.values()):
            options = read_header(self.source, options)
        self.options, self.limit = options, limit
        self.width = (width_of(options.value_index) or 0) if options.has_vectors else 0
        # For each part that is read from the text, its strings or the bytes of its numbers.
        self.data: Any = {n: [] if x[1] is str else bytearray() for n, x in options.parts.items()}
        # Each entry's line, counted from 1 as in an editor, and its number. `count` is the next.
        self.lines, self.numbers, self.count = array.array("q"), array.array("q"), 0
        self.empty: list[int] = []  # The empty lines since the last entry.
        self.first_rows: Rows = {}
        while batch := list(itertools.islice(self.source, max(0, min(1024, limit - self.count)))):
            if columns := self._plain_columns([line.removesuffix("\r") for _, line in batch]):
                steps = np.arange(len(batch), dtype=np.int64)
                self.lines.frombytes((batch[0][0] + steps).tobytes())
                self.numbers.frombytes((self.count + steps).tobytes())
                self.count += len(batch)
            else:
                columns = list(zip(*self._entries(iter(batch)), strict=True))
            for part, texts in zip(options.parts, columns, strict=False):
                self._store(part, texts)

    def _plain_columns(self, lines: list[str]) -> list[Any]:
        """A shortcut for a batch in which each line is an entry with no quotes. Else nothing."""
        options, indices = self.options, [index for index, _ in self.options.parts.values()]
        if self.empty or options.strip or options.skip_missing or not (self.lines and indices):
            return []
        cells: list[Any] = [lines]
        if options.has_vectors and (cells := self._keys_and_vectors(lines)):
            indices = [0, 1]
        elif any(isinstance(index, slice) for index in indices):
            return []
        elif options.has_columns:
            rows = [line.split(options.delimiter) for line in lines]
            if {*map(len, rows)} != {len(self.first_rows[self.lines[0]])}:
                return []
            cells = list(zip(*rows, strict=True))
        is_quoted = options.quotechar and any(options.quotechar in line for line in lines)
        has_header = options.header and options.header[0] in cells[0]
        if is_quoted or has_header or not all(map(str.strip, cells[0])):
            return []
        return [lines if index == WHOLE_LINE else cells[index] for index in indices]

    def _keys_and_vectors(self, lines: list[str]) -> list[Any]:
        """If each line is a key and then decimals, which are most of a file such as GloVe's."""
        options, key, columns = self.options, self.options.key_index, range(self.width + 1)
        is_first = columns[key] == columns[:1] if isinstance(key, slice) else key == 0
        is_plain = options.value_dtype.is_floating_point and options.delimiter in [*" \t,;|"]
        if not (is_first and is_plain and columns[options.value_index] == columns[1:]):
            return []
        keys, _, texts = zip(*(line.partition(options.delimiter) for line in lines), strict=True)
        vectors = np.empty((len(lines), self.width))
        return [keys, vectors] if parse_rows(texts, ord(options.delimiter), vectors) else []

    def _entries(self, batch: Iterator[tuple[int, str]]) -> Iterator[list[Any]]:
        """For each entry, the text of each part, or for a vector a list of cells."""
        following = (line for _, line in itertools.chain(batch, self.source))
        for number, line in batch:
            options, cells = self._split(number, line, following)
            texts = [self._text(line, cells, *part) for part in options.parts.values()]
            is_no_text = options.strip or options.has_numbers or options.header or None in texts
            if not "".join(cells).strip(" \t" if is_no_text else ""):
                self.empty.append(number)  # A spreadsheet writes an empty row as bare delimiters.
                continue
            if len(options.header) > 1 and cells == options.header:  # As where files were joined.
                continue
            if self.empty and options.is_numbered and options.empty_lines == "error":
                choice = "empty_lines='keep' if it has an id, as in a pretrained model, or 'skip'"
                raise options.error(self.empty[0], f"it is empty, or its cells are. Pass {choice}.")
            self.count += len(self.empty) * (options.is_numbered and options.empty_lines == "keep")
            self.empty.clear()
            if self.count >= self.limit:
                return
            is_indented = line[0] == options.delimiter == " " and options.has_columns
            if is_indented and options.strip is None and not options.has_vectors:
                raise options.error(number, "it starts with a space. Pass strip=True, or False.")
            may_be_cut = options.may_be_quoted and '"' in line
            if None in texts and (may_be_cut or not (options.skip_missing and self.lines)):
                skip = "Pass skip_missing=True to leave out such lines."
                advice = skip if self.lines and not may_be_cut else options.other_delimiter(line)
                problem = f"{line[:80]!r} has too few columns when split at {options.delimiter!r}."
                raise self._error(number, f"{problem} {advice}", may_be_cut)
            if len(self.first_rows) < 100 or not self.lines:
                self.first_rows[number] = cells
            if options.skip_missing and any(map(_is_missing, texts, options.parts.values())):
                self.count += options.is_numbered
                continue
            top = self.lines[0] if self.lines else number
            if options.has_vectors or len(cells) != len(self.first_rows[top]):
                self._check_width(top, number, line, cells, texts)
            self.lines.append(number)
            self.numbers.append(self.count)
            self.count += 1
            yield texts

    def _split(self, number: int, line: str, more: Iterator[str]) -> tuple[Options, list[str]]:
        options, width = self.options, len(self.options.header)
        if not (self.lines or width) and options.has_numbers:
            options = self.options = options.quoted_as(line)
        if not options.has_columns:
            return options, [line.removesuffix("\r")]
        spaced = options.delimiter == " " and (options.strip or options.has_vectors)
        try:
            cells = cells_of(line.lstrip(" ") if spaced and options.strip else line, options, more)
        except csv.Error:
            advice = f"If {options.quotechar} is ordinary text here, pass quotechar=None."
            raise options.error(number, f"its quoting is broken. {advice}") from None
        while spaced and len(cells) > 1 and not cells[-1]:
            cells.pop()
        if width and "".join(cells[width:]).strip():
            problem = f"it has {len(cells)} cells, but the header has {width}."
            title = f" If line {options.top} is a title, pass skip_rows={options.top}."
            advice = f"Quote those that hold {options.delimiter!r}.{title * (width == 1)}"
            raise self._error(number, f"{problem} {advice}", '"' in line)
        return options, cells[:width] if width else cells

    def _check_width(self, top: int, number: int, line: str, cells: list[str], texts: Any) -> None:
        """An entry must be as wide as the first, on line `top`, or its cells may have shifted."""
        options, count = self.options, min(len(first := self.first_rows[top]), len(cells))
        width = self.width = self.width or (len(texts[-1]) if options.has_vectors else 0)
        if options.has_vectors and (len(texts[-1]) != width or not width):
            advice = _UNEVEN.format(top, FROM_THE_END.format(width))
            raise options.error(number, f"it has {len(texts[-1])} numbers, not {width}. {advice}")
        if options.wants_even_rows and "".join(first[count:] + cells[count:]).strip():
            key = f"key_index=slice(0, {1 - count or None})"
            ends = key if options.is_numbered else FROM_THE_END.format(count - 1)
            problem = f"it has {len(cells)} cells, not {len(first)}. {_UNEVEN.format(top, ends)}"
            insist = "To ignore the extra cells, use a slice, as in key_index=slice(0, 1)."
            raise self._error(number, f"{problem} {insist}", '"' in line)

    def _text(self, line: str, cells: list[str], index: Any, dtype: Any) -> Any:
        """None if the line ends too soon."""
        options = self.options
        if isinstance(index, slice):
            if len(run := cells[index]) < (width_of(index) or 1):
                return None
            if dtype is not str:  # Spaces come in runs, and there mark no empty cell.
                return list(filter(None, run)) if options.delimiter == " " else run
            text = options.delimiter.join(run)
        elif index >= len(cells):
            return None
        else:
            text = line.removesuffix("\r") if index == WHOLE_LINE else cells[index]
        return text.strip(" \t") if options.strip else text

    def _store(self, part: str, texts: Any) -> None:
        dtype, lines, width = self.options.parts[part][1], self.lines[-len(texts) :], 1
        if dtype is str:
            self.data[part] += texts
            return
        if isinstance(texts[0], list):
            width, texts = self.width, list(itertools.chain.from_iterable(texts))
        if not isinstance(texts, np.ndarray):
            texts = parse(texts, dtype, part, lambda i, text: self._error(lines[i // width], text))
        self.data[part] += torch.from_numpy(texts).to(dtype).view(torch.uint8).numpy().data

    def _error(self, line: int, problem: str, has_quotes: bool = False) -> ValueError:
        if not self.options.header and (not self.lines or line == self.lines[0]):
            problem += f" If it is a title or a header, pass skip_rows={line}, or columns by name."
        if has_quotes and self.options.may_be_quoted:
            problem += " If cells are in quotes, pass quotechar='\"'."
        return self.options.error(line, problem)

    def column(self, part: str) -> torch.Tensor | Strings:
        """The keys or the values, if they come from the text. It refuses a probable misread."""
        options, data, dtype = self.options, self.data[part], self.options.parts[part][1]
        if dtype is str:
            if self.width and (options.key_index, options.delimiter) == (0, " ") and "" in data:
                problem = f"its key may be a space. Pass {FROM_THE_END.format(self.width)}."
                raise options.error(self.lines[data.index("")], problem)
            for row, problem in probable_misreads(data, part, self.first_rows, options):
                raise options.error(self.lines[row], f"the {part} {data[row][:40]!r} {problem}")
            return Strings(data if options.encoding else [x.encode("latin-1") for x in data])
        numbers = torch.frombuffer(data, dtype=dtype)
        if part == "key" or not options.has_vectors:
            return numbers
        if options.value_index.stop is None and numbers[self.width - 1 :: self.width].isnan().all():
            drop = f"Pass value_index=slice({options.value_index.start}, -1), or an end past it."
            raise options.error(self.lines[0], f"the last column of every line is empty. {drop}")
        return numbers.view(-1, self.width)


def _is_missing(text: Any, part: tuple[Any, Any]) -> bool:
    if not text or part[1] is str:
        return not text
    return any(x.strip(" \t") in MISSING for x in (text if isinstance(text, list) else [text]))
