"""Finds the columns that are asked for by name."""

import csv
import itertools
from collections.abc import Iterator

from torchmx.tables._files.lines import cells_of
from torchmx.tables._files.options import Options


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
    options = options.quoted_as(line).but(**{x: found[0] for x, found in places.items()})
    return options.but(header=cells if options.encoding else cells_of(line, options)[: len(cells)])


def _places(name: str, cells: list[str]) -> list[int]:
    alike = [i for i, x in enumerate(cells) if x.strip().casefold() == name.strip().casefold()]
    return [i for i in alike if cells[i] == name] or alike
