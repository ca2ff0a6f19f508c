"""Finds the columns that are asked for by name, and a header that was not."""

import csv
import itertools
from collections.abc import Iterator

from torchmx.tables._files.lines import cells_of
from torchmx.tables._files.numbers import MISSING, is_number
from torchmx.tables._files.options import Options, Rows


def read_header(lines: Iterator[tuple[int, str]], options: Options) -> Options:
    """Read up to the header. Return the options with its cells, and a number for each name."""
    names = {f"{part}_index": x for part, (x, _) in options.parts.items() if isinstance(x, str)}
    above: list[tuple[int, list[str]]] = []
    for number, line in itertools.islice(lines, 100):
        raw = line if options.encoding else line.encode("latin-1").decode("utf-8-sig", "replace")
        try:
            cells = cells_of(raw, options.quoted_as(raw))
        except csv.Error:  # The quotes of a title need not match.
            cells = [raw]
        while cells and not cells[-1].strip():
            cells.pop()
        places = {option: _places(name, cells) for option, name in names.items()}
        if all(places.values()):
            break
        above.append((number, cells))
    else:
        wanted = [name.casefold() for name in names.values()]
        above.sort(key=lambda row: -sum(name in str(row[1]).casefold() for name in wanted))
        number, cells = above[0] if above else (options.skip_rows + 1, [])
        problem = f"no header has {[*names.values()]}. This line has {cells!r:.300}."
        advice = options.other_delimiter(options.delimiter.join(cells))
        raise options.error(number, f"{problem} {advice} skip_rows must not skip the header.")
    if len(names) == 1 and above and sum(map(bool, above[-1][1])) >= len(cells):
        problem = "it may be the header, but the line before looks more like an entry than a title."
        raise options.error(number, f"{problem} If it is the header, pass skip_rows={number - 1}.")
    for option, found in places.items():
        if len(found) > 1:
            raise options.error(number, f"columns {found} have one name. Pass one as {option}.")
    options = options.quoted_as(line).but(top=number, **{x: at[0] for x, at in places.items()})
    return options.but(header=cells if options.encoding else cells_of(line, options)[: len(cells)])


def _places(name: str, cells: list[str]) -> list[int]:
    alike = [i for i, x in enumerate(cells) if x.strip().casefold() == name.strip().casefold()]
    return [i for i in alike if cells[i] == name] or alike


def refuse_header_as_entry(rows: Rows, options: Options) -> None:
    """The form of the first `rows` decides, and never the name of a column."""
    first, *rest = rows.values()
    # By default pandas gives its index no name, and names the other columns 0, 1 and so on.
    names = [str(i) for i in range(len(first))]
    has_index = not first[0] and options.delimiter != " " and all(row[0] for row in rest)
    is_header = has_index or (len(first) > 2 and first[1:] == names[:-1])
    is_header |= first == names and not "".join(rest[0]).isdigit()
    if not options.has_numbers:  # Otherwise the first line has been parsed as numbers.
        columns = zip([*first, "absent"], *rest, strict=False)
        filled = ((top, {*below} - MISSING) for top, *below in columns)
        tops = {top for top, below in filled if below and all(map(is_number, below))}
        is_header |= not all(map(is_number, tops - MISSING))
        # Most CSV files have a header, so only a number shows that their first line is an entry.
        is_header |= options.delimiter in (",", ";") and not any(map(is_number, first))
    if is_header:
        past = "key_index=1 and " * (has_index and (options.key_index, rest[0][0]) == (0, "0"))
        advice = f"Pass {past}skip_rows={min(rows)}, or skip_rows=0 if it is an entry."
        raise options.error(min(rows), f"{first!r:.80} may be a header. {advice}")
