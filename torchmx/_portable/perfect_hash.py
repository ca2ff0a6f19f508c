"""Gives each of a set of int64 keys a slot of its own, so that a lookup never probes twice.

    group = key % len(salts)
    slot = (key ^ salts[group]) % slot_count

A group has a key or two on average. Its salt is drawn again and again until all its keys land in
free slots. Large groups go first, while most slots are free. This is "hash and displace"
(Belazzougui, Botelho and Dietzfelbinger, 2009), with the exclusive or of PTHash (Pibiri and Trani,
2021).

The keys need no mixing first. Flipping a bit of the salt in which two keys differ changes the
distance of their slots by a power of two, which no odd `slot_count` divides. So at least half of
all salts part any two keys.
"""

import itertools
import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchmx._ops.tables.sets import repeats

Array = TypeVar("Array", Tensor, np.ndarray)

# The keys of a group on average, and the share of slots that are taken. A table that takes deltas
# must find room for any group when it is full, and not only for the smallest.
_FIXED, _CHANGING = (2, 0.8), (1, 0.5)
# Groups are formed anew if the last ones of some size would each need more draws than this.
_MOST_EXPECTED_DRAWS = 50
_MOST_DRAWS = 20 * _MOST_EXPECTED_DRAWS
# A few groups each try several salts at once, up to this many in all.
_DRAWS_AT_ONCE = 256


class Placement(NamedTuple):
    salts: np.ndarray
    slots: np.ndarray  # Of each key.


def slots_of(keys: Array, salts: Array, slot_count: int) -> Array:
    """`salts` are those of the keys' groups."""
    slots: Array = (keys ^ salts) % slot_count
    return slots


def sizes_for(capacity: int, changes: bool) -> tuple[int, int]:
    """How many groups and slots there are."""
    keys_a_group, load = _CHANGING if changes else _FIXED
    return _prime_from(capacity // keys_a_group), _prime_from(math.ceil(capacity / load))


def _prime_from(start: int) -> int:
    odd = itertools.count(max(start, 3) | 1, 2)
    return next(n for n in odd if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))


def place(keys: np.ndarray, group_count: int, slot_count: int) -> Placement | None:
    """For distinct keys, whose order does not matter.

    It is None if the keys have a pattern that crowds them into few groups.
    """
    groups = keys % group_count
    census = np.bincount(np.bincount(groups, minlength=group_count))
    falling = np.flatnonzero(census[1:])[::-1] + 1
    free = 1 - np.cumsum(falling * census[falling]) / slot_count
    if (free**falling < 1 / _MOST_EXPECTED_DRAWS).any():
        return None
    return place_groups(keys, groups, group_count, np.zeros(slot_count, bool))


def place_groups(
    keys: np.ndarray, groups: np.ndarray, group_count: int, is_taken: np.ndarray
) -> Placement | None:
    """Whole groups, in slots that are free. It marks those as taken."""
    sizes, random = np.bincount(groups, minlength=group_count), np.random.default_rng(len(keys))
    order, starts = groups.argsort(), sizes.cumsum() - sizes
    salts, slots = np.zeros(group_count, np.int64), np.empty(len(keys), np.int64)
    for size in np.flatnonzero(np.bincount(sizes)[1:])[::-1] + 1:
        # A row for each group that has no salt yet.
        waiting = np.flatnonzero(sizes == size)
        members = order[starts[waiting, None] + np.arange(size)]
        # In one order whatever that of the keys, so that equal tables get equal tensors.
        members = np.take_along_axis(members, keys[members].argsort(1), 1)
        own = keys[members]
        for _ in range(_MOST_DRAWS):
            drawn, tried = _likely_salts(own, is_taken, random)
            placed = _claim(tried, is_taken)
            salts[waiting[placed]], slots[members[placed]] = drawn[placed], tried[placed]
            left = np.delete(np.arange(len(waiting)), placed)
            waiting, members, own = waiting[left], members.take(left, 0), own.take(left, 0)
            if not len(waiting):
                break
        else:
            return None
    return Placement(salts, slots)


def _likely_salts(
    keys: np.ndarray, is_taken: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A salt for each row of keys, and their slots under it."""
    drawn = random.integers(2**63, size=(len(keys), max(_DRAWS_AT_ONCE // len(keys), 1)))
    tried = slots_of(keys[:, None], drawn[..., None], len(is_taken))
    if drawn.shape[1] == 1:
        return drawn[:, 0], tried[:, 0]
    best = np.arange(len(keys)), is_taken[tried].any(2).argmin(1)
    return drawn[best], tried[best]


def _claim(tried: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
    """Take the slots of each row that can have all of its own, and return those rows."""
    rows = np.flatnonzero(~is_taken[tried].any(1))
    wanted = tried.take(rows, 0)
    # Of several claims to a slot, in one row or not, a single one is left standing.
    firsts = repeats(torch.from_numpy(wanted.ravel()), None, False).firsts.numpy()
    has_won = (firsts == np.arange(wanted.size)).reshape(wanted.shape).all(1)
    is_taken[wanted[has_won]] = True
    winners: np.ndarray = rows[has_won]
    return winners
