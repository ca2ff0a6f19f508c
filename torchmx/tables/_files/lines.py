"""Splits a file into lines, and a line into cells."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from torchmx.tables._files.misreads import refuse_json
from torchmx.tables._files.options import Options

MAX_LINE = 65536
# How gzip, bzip2, xz, Zstandard, zip (and so Excel), Parquet and Arrow files begin.
_BINARY = rb"\x1f\x8b\x08|BZh\d1AY&SY|\xfd7zXZ\0|\(\xb5/\xfd|PK\x03\x04|PAR1\x15|ARROW1\0"


def line_blocks(file: BinaryIO, options: Options) -> Iterator[list[str]]:
    """Lists of lines. They keep the CR of a CRLF, which may belong to a quoted cell."""
    if re.match(_BINARY, start := file.read(4 * MAX_LINE)):
        advice = "Unpack it, or read it with pandas and pass its columns to TensorInitializer."
        raise options.error(1, f"the file is compressed, a workbook, Parquet or Arrow. {advice}")
    blocks = itertools.chain([start], iter(lambda: file.read(4 * MAX_LINE), b""))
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
        advice = "Name the file's own, as in encoding='cp1252' or 'utf-16', or None for raw bytes."
        raise options.error(count + 1, f"it is not {options.encoding}. {advice}") from error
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
