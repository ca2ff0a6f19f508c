"""The rules of docs/reference/vocabularies.md for files, a character at a time, with no torchmx."""

import math
import re
from decimal import Decimal

import numpy as np

WHOLE_LINE, LINE_NUMBER = -2, -1
MAX_LINE = 65536
INTEGER = re.compile(r"[+-]?[0-9]+")
WITH_A_POINT = re.compile(r"[+-]?[0-9]+\.[0-9]*(e[+-]?[0-9]{1,3})?", re.I)
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]?[0-9]?\.[0-9][0-9][0-9]")
DECIMAL = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?|nan)", re.I)
HEXADECIMAL = re.compile(r"[+-]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)(p[+-]?[0-9]+)?", re.I)


class Refused(Exception):
    """The line at fault is None if it is the file as a whole."""

    def __init__(self, line=None):
        self.line = line


def lines_of(content, encoding, has_columns):
    """Numbered from 1. It stops with an error only when it comes to the bad line."""
    codec = {None: "latin-1", "utf-8-sig": "utf-8"}.get(encoding, encoding)
    try:
        text, broken = content.decode(codec), False
    except UnicodeDecodeError as error:
        text, broken = content[: error.start].decode(codec), True
    text = text.removeprefix("\ufeff")
    if encoding == "utf-8-sig":  # Python's codec drops a mark of its own.
        text = text.removeprefix("\ufeff")
    start = content.decode(codec, "replace")[: MAX_LINE + 3]
    if "\n" not in start and "\r" in start[:-1]:
        if not has_columns:
            raise Refused(1)
        text = text.replace("\r", "\n")
    *lines, rest = text.split("\n")
    for number, line in enumerate([*lines, rest] if rest and not broken else lines, 1):
        if len(line.removesuffix("\r")) > MAX_LINE:
            raise Refused(number)
        yield number, line.removesuffix("\r")
    if broken:
        raise Refused(len(lines) + 1)


def fields_of(number, line, lines, delimiter, quote):
    """A quoted field that is open at the end of `line` goes on in `lines`."""
    fields, state = [""], "start"
    while True:
        for character in line:
            if state == "quoted":
                if character == quote:
                    state = "closed"
                else:
                    fields[-1] += character
            elif character == delimiter:
                fields.append("")
                state = "start"
            elif character == quote and state != "plain":
                fields[-1] += quote if state == "closed" else ""
                state = "quoted"
            elif state == "closed":
                raise Refused(number)
            else:
                fields[-1] += character
                state = "plain"
        if state != "quoted":
            return fields
        fields[-1] += "\n"
        _, line = next(lines, (None, None))
        if line is None:
            raise Refused(number)


def parse(number, text, dtype, encoding):
    if dtype == "str":
        return text.encode("utf-8" if encoding else "latin-1")
    text = text.strip(" \t")
    if dtype.startswith("float"):
        if text in ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"):
            value = math.nan
        elif DECIMAL.fullmatch(text):
            value = float(text)
        elif HEXADECIMAL.fullmatch(text):
            try:
                value = float.fromhex(text)
            except OverflowError:
                value = -math.inf if text[0] == "-" else math.inf
        else:
            raise Refused(number)
        with np.errstate(over="ignore"):
            return float(np.dtype(dtype).type(value))
    is_whole = INTEGER.fullmatch(text) or (
        WITH_A_POINT.fullmatch(text)
        and not THOUSANDS.fullmatch(text)
        and Decimal(text).as_tuple().exponent <= 0
        and Decimal(text) == Decimal(text).to_integral_value()
    )
    if is_whole and np.iinfo(dtype).min <= Decimal(text) <= np.iinfo(dtype).max:
        return int(Decimal(text))
    raise Refused(number)


def read(content, key_dtype, value_dtype, key_index, value_index, delimiter, **options):
    """A dict, with strings as bytes. Dtypes go by name."""
    indices, encoding = {key_index, value_index}, options["encoding"]
    lines = (
        x for x in lines_of(content, encoding, max(indices) >= 0) if x[0] > options["skip_rows"]
    )
    records, gap = [], None
    for number, line in lines:
        fields = [line]
        if max(indices) >= 0:
            fields = fields_of(number, line, lines, delimiter, options["quotechar"])
        pairs = [(key_index, key_dtype), (value_index, value_dtype)]
        has_numbers = any(index != LINE_NUMBER and dtype != "str" for index, dtype in pairs)
        are_no_strings = has_numbers or max(indices) >= len(fields)
        if not any(field.strip(" \t" if are_no_strings else "") for field in fields):
            gap = gap or number
            continue
        if gap and LINE_NUMBER in indices:
            raise Refused(gap)
        if max(indices) >= len(fields):
            raise Refused(number)
        records.append((number, {WHOLE_LINE: line, **dict(enumerate(fields))}))
        if len(records) == options["vocab_size"]:
            break
    if len(records) < (options["vocab_size"] or 1):
        raise Refused

    def column(index, dtype, offset):
        if index == LINE_NUMBER:
            return [parse(None, str(offset + i), dtype, encoding) for i in range(len(records))]
        return [parse(number, texts[index], dtype, encoding) for number, texts in records]

    keys = column(key_index, key_dtype, 0)
    values = column(value_index, value_dtype, options["value_index_offset"])
    entries = {}
    for (number, _), key, value in zip(records, keys, values, strict=True):
        first = entries.setdefault(key, value)
        if first != value and (first == first or value == value):
            raise Refused(number)
    return entries
