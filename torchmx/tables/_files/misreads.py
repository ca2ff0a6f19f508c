"""Finds what parses, but probably not as the user meant. An explicit argument settles each case."""

import itertools
import json
import re
from collections.abc import Iterator

from torchmx.tables._files.numbers import is_number
from torchmx.tables._files.options import DELIMITERS, WHOLE_LINE, Options, Rows

FROM_THE_END = "key_index=slice(0, -{0}) and value_index=slice(-{0}, None)"
Problems = Iterator[tuple[int, str]]  # A row, and what to say after its text.
_is_quoted_cell = re.compile(r'"([^"]|"")*"').fullmatch


def refuse_json(start: str, options: Options) -> None:
    """`start` is the first block of text, which may cut a long document short."""
    if options.has_columns or not re.match(r'\s*(\{\s*"|\[\s*["\[{])', start):
        return
    try:
        json.loads(start)
    except (ValueError, RecursionError) as error:
        if getattr(error, "pos", 0) < 2**15:
            return
    way_out = "TensorInitializer(mapping), or give a lookup layer the tokens in order"
    raise options.error(1, f"the file is JSON. Read it with json.load, and pass {way_out}.")


def probable_misreads(texts: list[str], part: str, rows: Rows, options: Options) -> Problems:
    """Without a header, spaces and quotes in only some of the strings are taken for real text."""
    if options.strip is None:
        choice = "Pass strip=True to remove them, or strip=False to keep them."
        if len(texts[-1]) > 1 and texts[-1].isspace() and sum(map(str.isspace, texts)) == 1:
            yield len(texts) - 1, f"has only spaces. {choice}"
        are_all = all(x != x.strip(" \t") for x in texts)
        for i, x in enumerate(texts if are_all or (options.header and part == "key") else ()):
            if x != x.strip(" \t"):
                yield i, f"has spaces at an end. {choice}"
        if part == "key" and options.has_vectors and options.value_index.start < 0:
            ends = (reversed(x.split(options.delimiter)[1:]) for x in texts[:1000])
            if more := min(len([*itertools.takewhile(is_number, end)]) for end in ends):
                wider = FROM_THE_END.format(more - options.value_index.start)
                yield 0, f"ends in a number, as all do. Pass {wider}, or strip=False to keep it."
    if options.may_be_quoted and '"' in "".join(texts):
        remove = "quotechar='\"'" + " and key_index=0" * (not options.has_columns)
        for i in _quoted_by_a_writer(texts, options):
            yield i, f"is in quotes. Pass {remove} to remove them, or quotechar=None."
    if options.encoding and all("\0" in x for x in texts[:1000]):
        yield 0, "holds NUL, as UTF-16 does. Pass encoding='utf-16-le', or None for raw bytes."
    is_lone = options.key_index == 0 and not options.header and max(map(len, rows.values())) < 2
    is_default = options.key_index == WHOLE_LINE and not options.wants_whole_lines
    if part == "key" and (is_lone or is_default):
        yield from _unsplit([key.strip() for key in texts[:1000]], options)


def _quoted_by_a_writer(texts: list[str], options: Options) -> list[int]:
    """A CSV writer quotes every cell, or exactly those that hold a quote or its delimiter."""
    quoted = [i for i, x in enumerate(texts) if len(x) > 1 and x[0] == x[-1] == '"']
    if options.header or len(quoted) == len(texts):
        return quoted
    doubled = [i for i in quoted if '""' in texts[i][1:-1]]
    bare = "".join(x for x in texts if not _is_quoted_cell(x))
    if '"' in bare:  # As in the vocabulary of a tokenizer.
        return [i for i in doubled if options.has_columns and texts[i].strip('"')]
    delimiter = options.delimiter if options.has_columns else ","
    return sorted(doubled + [i for i in quoted if delimiter in texts[i]] * (delimiter not in bare))


def _unsplit(keys: list[str], options: Options) -> Problems:
    """Whether most keys look like several columns, as those of `word<TAB>count` lines do."""
    is_each = options.key_index == 0 or len(keys) == 1  # Then a delimiter in each key is enough.
    for delimiter in DELIMITERS:
        if len(keys) == 1 and keys[0].count(delimiter) > 1 and not options.has_columns:
            split = f"If it is a list, give TensorInitializer or a layer its split({delimiter!r})"
            yield 0, f"is the only line. {split}. Else pass key_index=WHOLE_LINE."
        rows = {i: key.split(delimiter) for i, key in enumerate(keys) if delimiter in key}
        if options.key_index == 0 and delimiter == options.delimiter:
            continue  # It can only be within quotes.
        is_csv = delimiter in ",;" and f"{delimiter} " not in "".join(keys)  # Prose has a space.
        if delimiter != "\t" and not ((is_each or is_csv) and len(rows) == len(keys)):
            rows = {i: x for i, x in rows.items() if is_number(x[0]) or is_number(x[-1])}
        # Labels that differ only in a number, such as "class 1" and "class 2", count once.
        words = {tuple(x for x in row if not is_number(x)) or i for i, row in rows.items()}
        if len(words) > len(keys) / 2:
            column = next((i for i, x in enumerate(rows[max(rows)]) if not is_number(x)), 0)
            split = f"Pass key_index={column} and delimiter={delimiter!r} for one of them"
            yield min(rows), f"looks like columns. {split}, or key_index=WHOLE_LINE for all."
