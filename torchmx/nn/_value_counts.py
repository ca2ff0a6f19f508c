"""Keeps `adapt` from taking the counts of a `value_counts()` for tokens.

Arrays are read by position, but there the tokens are the index or another column. The result has no
type of its own, so it is known by its names, and refused instead of being guessed at.
"""

from typing import Any

# What pandas and polars call the counts, and Arrow.
NAMES = ("count", "proportion", "counts")
# What polars and pandas call them after grouping.
GROUP_SIZES = ("len", "size")


def refuse_value_counts(call: str, data: Any) -> None:
    if hasattr(type(data), "columns"):
        names = list(data.column_names if hasattr(data, "column_names") else data.columns)
        if len(names) == 2 and (
            names[1] in NAMES + GROUP_SIZES or str(names[1]).endswith("_count")
        ):
            raise _ambiguous(call, f"a mapping from its {names[0]!r} to its {names[1]!r}")
    elif hasattr(data, "iloc") and _holds_counts(data):
        raise _ambiguous(call, "data.to_dict()")


def _holds_counts(series: Any) -> bool:
    """`groupby(name).size()` gives an unnamed series with a named index."""
    index = series.index
    is_numbered = index.name is None and hasattr(index, "step")  # A RangeIndex.
    if is_numbered or series.dtype.kind not in "iuf":
        return False
    return bool(series.name in NAMES or (series.name is None and index.name is not None))


def _ambiguous(call: str, as_mapping: str) -> ValueError:
    return ValueError(
        f"{call}: adapt was given what looks like the result of value_counts(), whose counts would "
        f"be taken for tokens. Pass {as_mapping}; or, if they are tokens, numpy.asarray(data)."
    )
