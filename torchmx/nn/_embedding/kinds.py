"""Keeps each feature of a collection to one kind of id. Those of the other would all be unknown.

`store` is a `Numbering`, and `kinds` pairs a feature's number with whether it is given strings.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchmx.nn._embedding.features import kinds_in
from torchmx.nn._embedding.hooks import STORES

Kinds = Sequence[tuple[int, bool | None]]


@dataclass
class _Known:
    checked: dict[int, bool] = field(default_factory=dict)  # Each feature's last kind.
    of_all_ranks: Tensor | None = None  # As `kinds_in` gives them, for a sharded layer.
    is_settled: bool = False  # Whether that has a kind for every feature.


# By a numbering's history, which a load replaces.
_KNOWN: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def check_while_tracing(numbers: tuple[int, Kinds]) -> None:
    store = next(x for x in list(STORES) if x.number == numbers[0])
    check(store, store.weights.layers[0].features, numbers[1])


def check(store: Any, names: Sequence[str], kinds: Kinds) -> None:
    known = _known_of(store)
    new = {i: kind for i, kind in kinds if kind is not None and known.checked.get(i) != kind}
    if not new:
        return
    had = _had(store, len(names)).tolist()
    for i, are_strings in new.items():
        if had[i][not are_strings] and not had[i][are_strings]:
            given, other = ("strings", "integers") if are_strings else ("integers", "strings")
            raise TypeError(
                f"{store.call}: feature {names[i]!r} is given {given}, but its ids so far are "
                f"{other}. Convert the column. Only a portable copy takes fingerprints."
            )
    known.checked.update(new)


def agree(store: Any, names: Sequence[str], kinds: Kinds) -> None:
    """For a sharded layer. It is a collective until some rank has met each feature's ids."""
    known, placement = _known_of(store), store.placement
    if known.is_settled:
        return

    def exchange() -> Any:
        own = torch.stack([_had(store, len(names))] * 2)
        for i, are_strings in kinds:
            if are_strings is not None:
                own[1, i, int(are_strings)] = True
        what = f"comparing the kinds of the features {list(names)}"
        return placement.joined(what, [own[None].to(placement.rows.device)])[0].any(0).cpu()

    had, now = store.locked(placement.together, exchange)
    known.checked.clear()
    if mixed := (now.all(1) & ~had.all(1)).nonzero().flatten().tolist():
        raise TypeError(
            f"{store.call}: feature {names[mixed[0]]!r} has integers on one rank and strings on "
            "another. Convert the column, as by giving its dtype to the reader of your files."
        )
    known.of_all_ranks, known.is_settled = now, bool(now.any(1).all())


def _known_of(store: Any) -> _Known:
    return _KNOWN.get(store.history) or _KNOWN.setdefault(store.history, _Known())


def _had(store: Any, count: int) -> Tensor:
    if (found := _known_of(store).of_all_ranks) is not None:
        return found
    ids = store.locked(store.unordered)[0].data
    return kinds_in(
        torch.empty(0, 2, dtype=torch.int64, device="cpu") if ids.is_meta else ids, count
    ).cpu()
