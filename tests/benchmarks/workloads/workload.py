"""What a row of the benchmark is."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    id: str
    title: str
    floor: float | None
    aim: float | None
    # Takes a device and a factor on the batch size. Returns (units of work, calls by name): ours,
    # then the peer that the ratio is taken against, then other rivals and limits.
    prepare: Callable


def installed(module):
    return importlib.util.find_spec(module) is not None


def beside_torch(peer_name, make):
    """`make` gives our call and the peer's, for a row that times one call."""
    return lambda device, scale: (1, dict(zip(("torchmx", peer_name), make(), strict=True)))


def per_call(prepare):
    return lambda device, scale: (1, dict(list(prepare(device, scale)[1].items())[:2]))
