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
DECIMAL = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?|nan)", re.I)
HEXADECIMAL = re.compile(r"[+-]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)(p[+-]?[0-9]+)?", re.I)


class Refused(Exception):
    """Any of `lines` may be reported. None stands for the file as a whole."""

    def __init__(self, *lines):
        self.lines = lines


class Undecodable(Refused):
    """Bad bytes in a later block, or at the very end, are not seen if reading stops before."""


def lines_of(content, encoding):
    """Numbered from 1, with the CR of a CRLF. A line that is too long ends them."""
    codec = {None: "latin-1", "utf-8-sig": "utf-8"}.get(encoding, encoding)
    try:
        text = content.decode(codec)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(codec)
        raise Undecodable((before.count("\n") or before.count("\r")) + 1) from None
    text = text.removeprefix("\ufeff")
    if encoding == "utf-8-sig":  # Python's codec drops a mark of its own.
        text = text.removeprefix("\ufeff")
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if len(line.removesuffix("\r")) > MAX_LINE:
            raise Refused(number)
        yield number, line


def fields_of(number, line, lines, delimiter, quote):
    """A quoted field that is open at the end of `line` goes on in `lines`."""
    if quote is None or quote not in line:
        return line.removesuffix("\r").split(delimiter)
    fields, state = [""], "start"
    while True:
        for character in line:
            if state == "quoted":
                if character == quote:
                    state = "closed"
                else:
                    fields[-1] += character
            elif character == "\r":
                state = "ended"
            elif state == "ended":
                raise Refused(number)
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
                raise Refused(number) from None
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


def records_of(lines, pairs, delimiter, options, faults):
    """It goes on past faults where it can, since a batch's are not found in the lines' order."""
    indices = [index for index, _ in pairs]
    has_numbers = any(index != LINE_NUMBER and dtype != "str" for index, dtype in pairs)
    has_string_column = any(index >= 0 and dtype == "str" for index, dtype in pairs)
    count, gap, first = 0, None, None
    for number, line in lines:
        fields = [line.removesuffix("\r")]
        if max(indices) >= 0:
            try:
                fields = fields_of(number, line, lines, delimiter, options["quotechar"])
            except Refused as refusal:
                faults += refusal.lines
                continue
        are_no_strings = has_numbers or max(indices) >= len(fields)
        if not any(field.strip(" \t" if are_no_strings else "") for field in fields):
            gap = gap or number
            continue
        if gap and LINE_NUMBER in indices:
            faults.append(gap)
        if max(indices) >= len(fields):
            faults.append(number)
            continue
        first = first or fields
        short, long = sorted([first, fields], key=len)
        if has_string_column and delimiter != "\t" and "".join(long[len(short) :]).strip():
            faults.append(number)
        yield number, {WHOLE_LINE: line.removesuffix("\r"), **dict(enumerate(fields))}
        count += 1
        if count == options["vocab_size"]:
            return


def read(content, key_dtype, value_dtype, key_index, value_index, delimiter, **options):
    """A dict, with strings as bytes. Dtypes go by name."""
    encoding, pairs = options["encoding"], [(key_index, key_dtype), (value_index, value_dtype)]
    lines = (x for x in lines_of(content, encoding) if x[0] > options["skip_rows"])
    records, faults = [], []
    try:
        for record in records_of(lines, pairs, delimiter, options, faults):
            records.append(record)  # Those before an error count too.
    except Undecodable:
        raise
    except Refused as refusal:
        faults += refusal.lines
    if not faults and len(records) < (options["vocab_size"] or 1):
        faults.append(None)

    def column(index, dtype, offset):
        for i, (number, texts) in enumerate(records):
            line, text = (None, str(offset + i)) if index == LINE_NUMBER else (number, texts[index])
            try:
                yield parse(line, text, dtype, encoding)
            except Refused as refusal:
                faults.extend(refusal.lines)
        if dtype == "str" and encoding and records and all("\0" in x[index] for _, x in records):
            faults.append(records[0][0])

    keys = list(column(key_index, key_dtype, 0))
    values = list(column(value_index, value_dtype, options["value_index_offset"]))
    if faults:
        raise Refused(*faults)
    entries = {}
    for (number, _), key, value in zip(records, keys, values, strict=True):
        first = entries.setdefault(key, value)
        if first != value and (first == first or value == value):
            raise Refused(number)
    return entries
