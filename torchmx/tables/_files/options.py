"""How a file is to be read."""

from types import SimpleNamespace
from typing import Any

WHOLE_LINE = -2
LINE_NUMBER = -1
DELIMITERS = ("\t", "::", ",", ";", "|", " ")  # The common ones, for advice.
Rows = dict[int, list[str]]  # The cells of lines, by their number.


class Options(SimpleNamespace):
    """The attributes of a `TextFileInitializer`, and what follows from them."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        key, value = (self.key_index, self.key_dtype), (self.value_index, self.value_dtype)
        self.parts = {n: x for n, x in [("key", key), ("value", value)] if x[0] != LINE_NUMBER}
        self.is_numbered = len(self.parts) < 2
        self.has_columns = any(index != WHOLE_LINE for index, _ in self.parts.values())
        self.has_numbers = any(dtype is not str for _, dtype in self.parts.values())
        self.has_vectors = isinstance(self.value_index, slice) and self.value_dtype is not str

    def but(self, **changes: Any) -> "Options":
        return Options(**vars(self) | changes)

    def quoted_as(self, line: str) -> "Options":
        """Turn quoting on if `line`, a header or a first line of numbers, is in quotes."""
        is_quoted = self.may_be_quoted and line.startswith('"') and line.endswith(('"', '"\r'))
        return self.but(quotechar='"', may_be_quoted=False) if is_quoted else self

    def other_delimiter(self, line: str) -> str:
        """Advice for a line that has too few columns."""
        found = [x for x in DELIMITERS if x in line and self.delimiter not in line]
        return f"Try delimiter={found[0]!r}." if found else "Check key_index and value_index."

    def error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.filename}, line {line}: {problem}")


def width_of(columns: slice) -> int | None:
    """The number of columns, or None if it depends on the line."""
    start, stop = columns.start or 0, columns.stop
    if stop is None:
        return -start if start < 0 else None
    return stop - start if (start < 0) == (stop < 0) else None
