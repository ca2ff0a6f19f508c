"""Splits a file into lines, and a line into cells."""

import codecs
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from torchmx.tables._files.misreads import refuse_json
from torchmx.tables._files.options import Options

MAX_LINE = 65536


def line_blocks(file: BinaryIO, options: Options) -> Iterator[list[str]]:
    """Lists of lines. They keep the CR of a CRLF, which may belong to a quoted cell."""
    blocks = iter(lambda: file.read(4 * MAX_LINE), b"")
    count, rest, ending = 0, "", ""
    try:
        for text in codecs.iterdecode(blocks, options.encoding or "latin-1"):
            if not ending:
                text = text.removeprefix("\ufeff")
                ending = _ending_in(text)
                refuse_json(text, options)
            *lines, rest = whole = (rest + text).split(ending)
            for i, line in enumerate(whole if max(map(len, whole)) > MAX_LINE else ()):
                if len(line.removesuffix("\r")) > MAX_LINE:
                    yield lines[:i]  # With `vocab_size`, these may be all that is wanted.
                    problem = f"it is longer than the limit of {MAX_LINE} characters."
                    raise options.error(count + i + 1, f"{problem} Is it a text file?")
            yield lines
            count += len(lines)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(error.encoding, "ignore")
            count += before.count(ending or _ending_in(before))
        raise options.error(
            count + 1,
            f"it is not {options.encoding}. Name the file's own, as in encoding='cp1252' or "
            "'utf-16', or pass None to keep raw bytes. Save a workbook as text first.",
        ) from error
    yield [rest]


def _ending_in(text: str) -> str:
    return "\r" if "\r" in text and "\n" not in text else "\n"


def cells_of(line: str, options: Options, following: Iterable[str] = ()) -> list[str]:
    """A quoted cell may go on in the `following` lines. Broken quoting raises `csv.Error`."""
    delimiter, quote = options.delimiter, options.quotechar
    if quote is None or quote not in line:
        return line.removesuffix("\r").split(delimiter)
    # The csv module takes one character, so a Unicode noncharacter stands in for several.
    short = delimiter if len(delimiter) == 1 else "\uffff"
    text = (x.replace(delimiter, short) + "\n" for x in itertools.chain([line], following))
    skip = bool(options.strip) and short != " "
    row = csv.reader(text, delimiter=short, quotechar=quote, skipinitialspace=skip, strict=True)
    return [cell.replace(short, delimiter) for cell in next(row)]
