"""Parses cells as numbers, more strictly than Python does."""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from torchmx._native.decimals import parse_rows

# What R, spreadsheets and databases write for an empty cell.
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"])
is_number = re.compile(r" ?[-+]?\.?[0-9][0-9.eE+-]*").fullmatch
# Python and NumPy would also take underscores, control characters and other scripts' digits.
_NOT_PLAIN = re.compile(r"[^\t -^`-~]")
# A float's text will do for an integer, unless it may be in thousands, as 1.000 is.
_WITH_A_POINT = re.compile(r"[+-]?(?![1-9]\d{0,2}\.\d{3}$)\d+\.\d*([eE][+-]?\d{1,3})?")
_SEPARATED = r"[+-]?(\d{1,3}([,.'\s]\d{2,3})*[,.'\s]\d{3}([,.]\d+)?|\d*,\d+([eE].*)?)"
_ADVICE = {  # By the form of a cell that cannot be read. The first that matches is given.
    "|".join(map(re.escape, MISSING)): "Pass skip_missing=True to leave out such lines.",
    r"\".*\"|'.*'": "Pass quotechar={first!r}.",
    _SEPARATED: "If it separates thousands or has a decimal comma, read the file with "
    "pandas.read_csv and its thousands= or decimal=, and pass the columns to TensorInitializer.",
    r"[+-]?[\d.]+[eE]\+\d+": "A spreadsheet may have rounded it. Export the column as text.",
    r"\D+": "Check {part}_index and {part}_dtype. Among entries, a row of totals is left out by "
    "skip_missing=True if its other cell is empty, or else by vocab_size.",
    r"(?s).*": "Check {part}_index, or pass a {part}_dtype that holds it.",
}


def _number(text: str, dtype: torch.dtype) -> int | float:
    if _NOT_PLAIN.search(text):
        raise ValueError(text)
    if dtype.is_floating_point:
        convert = float.fromhex if "x" in text.lower() else float
        return np.nan if text in MISSING else convert(text)
    number = Decimal(text if _WITH_A_POINT.fullmatch(text) else int(text))
    is_exact = number == int(number) and int(number.as_tuple().exponent) <= 0  # Unlike 1.2e+15.
    if not (is_exact and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max):
        raise ValueError(text)
    return int(number)


def parse(texts: list[str], dtype: torch.dtype, part: str, fail: Callable[..., Any]) -> np.ndarray:
    """As float64, or an integer `dtype`. `fail` makes the error for a position and its problem."""
    out = np.empty(len(texts), float if dtype.is_floating_point else str(dtype).split(".")[1])
    if dtype.is_floating_point and parse_rows(texts, 0, out[:, None]):
        return out
    if not dtype.is_floating_point and not _NOT_PLAIN.search("".join(texts)):
        with contextlib.suppress(ValueError, OverflowError):
            out[:] = wide = np.array(texts, np.int64)
            if (out == wide).all():
                return out
    for i, text in enumerate(x.strip(" \t") for x in texts):
        try:
            out[i] = _number(text, dtype)
        except (ValueError, OverflowError):
            advice = next(x for pattern, x in _ADVICE.items() if re.fullmatch(pattern, text[:80]))
            advice = advice.format(first=text[:1], part=part)
            raise fail(i, f"{text[:80]!r} is not a {dtype}. {advice}") from None
    return out
