"""Gives each of a set of int64 keys a slot of its own, so that a lookup never probes twice.

    group = key % len(salts)
    slot = (key ^ salts[group]) % slot_count

A group has two keys on average. Its salt is drawn again and again until all its keys land in free
slots. Large groups go first, while most slots are free. This is "hash and displace" (Belazzougui,
Botelho and Dietzfelbinger, 2009), with the exclusive or of PTHash (Pibiri and Trani, 2021).

The keys need no mixing first. Flipping a bit of the salt in which two keys differ changes the
distance of their slots by a power of two, which no odd `slot_count` divides. So at least half of
all salts part any two keys.
"""

import itertools
import math
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)

_KEYS_A_GROUP = 2
_LOAD = 0.8
# Groups are formed anew if the last ones of some size would each need more draws than this.
_MOST_EXPECTED_DRAWS = 50
_MOST_DRAWS = 20 * _MOST_EXPECTED_DRAWS


class Placement(NamedTuple):
    salts: np.ndarray
    slots: np.ndarray  # Of each key.
    slot_count: int


def slots_of(keys: Array, salts: Array, slot_count: int) -> Array:
    """`salts` are those of the keys' groups."""
    slots: Array = (keys ^ salts) % slot_count
    return slots


def place(keys: np.ndarray, capacity: int) -> Placement | None:
    """For distinct keys, whose order does not matter. The sizes follow from `capacity` alone.

    It is None if the keys have a pattern that crowds them into few groups.
    """
    slot_count = _prime_from(math.ceil(capacity / _LOAD))
    group_count = _prime_from(capacity // _KEYS_A_GROUP)
    return _try_to_place(keys, group_count, slot_count, np.random.default_rng(0))


def _prime_from(start: int) -> int:
    odd = itertools.count(max(start, 3) | 1, 2)
    return next(n for n in odd if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))


def _try_to_place(
    keys: np.ndarray, group_count: int, slot_count: int, random: np.random.Generator
) -> Placement | None:
    groups = keys % group_count
    sizes = np.bincount(groups, minlength=group_count)
    census = np.bincount(sizes)
    falling = np.flatnonzero(census[1:])[::-1] + 1
    free = 1 - np.cumsum(falling * census[falling]) / slot_count
    if (free**falling < 1 / _MOST_EXPECTED_DRAWS).any():
        return None
    order, starts = groups.argsort(), sizes.cumsum() - sizes
    del groups
    salts, slots = np.zeros(group_count, np.int64), np.empty(len(keys), np.int64)
    is_taken, claims = np.zeros(slot_count, bool), np.empty(slot_count, np.uint32)
    for size in falling:
        # A row for each group that has no salt yet.
        waiting = np.flatnonzero(sizes == size)
        members = order[starts[waiting, None] + np.arange(size)]
        own = keys[members]
        for _ in range(_MOST_DRAWS):
            drawn = random.integers(2**63, size=len(waiting))
            tried = slots_of(own, drawn[:, None], slot_count)
            placed = _claim(tried, is_taken, claims)
            salts[waiting[placed]], slots[members[placed]] = drawn[placed], tried[placed]
            left = np.delete(np.arange(len(waiting)), placed)
            waiting, members, own = waiting[left], members.take(left, 0), own.take(left, 0)
            if not len(waiting):
                break
        else:
            return None
    return Placement(salts, slots, slot_count)


def _claim(tried: np.ndarray, is_taken: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """Take the slots of each row that can have all of its own, and return those rows."""
    rows = np.flatnonzero(~is_taken[tried].any(1))
    wanted = tried.take(rows, 0)
    # Of several claims to a slot, in one row or not, a single one is left standing.
    tickets = np.arange(wanted.size, dtype=claims.dtype).reshape(wanted.shape)
    claims[wanted] = tickets
    has_won = (claims[wanted] == tickets).all(1)
    is_taken[wanted[has_won]] = True
    winners: np.ndarray = rows[has_won]
    return winners
