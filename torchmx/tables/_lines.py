"""Reads the lines and records of a text file as people save them."""

import csv
import functools
import itertools
from collections.abc import Iterator
from typing import TextIO

MAX_LINE = 65536
BATCH = 1024


def open_text(filename: str, encoding: str | None) -> TextIO:
    """With no encoding, each character stands for one raw byte."""
    return open(filename, encoding=encoding or "latin-1", newline="\n")


def lines_of(file: TextIO) -> Iterator[str]:
    """Without their endings, which are LF or CRLF only."""
    return itertools.chain.from_iterable(_batches(file))


def _batches(file: TextIO) -> Iterator[list[str]]:
    pieces = iter(functools.partial(file.readline, MAX_LINE + 3), "")
    before = 0
    while True:
        batch: list[str] = []
        problem = None
        try:
            batch.extend(itertools.islice(pieces, BATCH))
        except UnicodeError as error:
            # The decoder works on chunks, which may start some lines before the fault.
            passed = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            line = before + len(batch) + passed.count(b"\n") + 1
            problem = ValueError(
                f"{file.name}, line {line}: it is not {file.encoding} ({error}). "
                "Name the file's own with encoding=, or pass None to keep raw bytes."
            )
        if batch:
            if not batch[-1].endswith("\n"):
                if before + len(batch) == 1 and "\r" in batch[0][:-1]:
                    raise ValueError(
                        f"{file.name}, line 1: the file's lines end in CR alone. "
                        "Save it with LF or CRLF."
                    )
                batch[-1] += "\n"
            if not before:
                batch[0] = batch[0].removeprefix("\ufeff")
            too_long = max(map(len, batch)) > MAX_LINE
            lines = "".join(batch).replace("\r\n", "\n").split("\n")[:-1]
            for i, text in enumerate(lines if too_long else ()):
                if len(text) > MAX_LINE:
                    yield lines[:i]
                    raise ValueError(
                        f"{file.name}, line {before + i + 1}: it is longer than the limit of "
                        f"{MAX_LINE} characters. Lines must end in LF or CRLF."
                    )
            yield lines
        if problem is not None:
            raise problem
        if len(batch) < BATCH:
            return
        before += BATCH


def records_of(
    lines: Iterator[str], first: int, filename: str, delimiter: str, quotechar: str | None
) -> Iterator[tuple[int, str, list[str]]]:
    """Each record's first line number, that line, and its fields. Quotes may span lines."""
    numbered = enumerate(lines, first)
    for number, line in numbered:
        if quotechar is None or quotechar not in line:
            yield number, line, line.split(delimiter)
            continue
        rest = (text + "\n" for _, text in itertools.chain([(number, line)], numbered))
        try:
            fields = next(csv.reader(rest, delimiter=delimiter, quotechar=quotechar, strict=True))
        except csv.Error as error:
            raise ValueError(
                f"{filename}, line {number}: its quoting is broken ({error}). "
                f"If {quotechar} is ordinary text here, pass quotechar=None."
            ) from None
        yield number, line, fields
