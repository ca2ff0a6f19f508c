"""Seeded random inputs, in search of those among weights and rates on which torch is faster."""

import math
import random

import torch

import torchmx
from tests.benchmarks.workloads.workload import Workload
from tests.support import FLOATS

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "one row expanded": lambda x: x[:1].expand_as(x),
}

# Each takes uniform numbers in float64, and the limits of the dtype.
WEIGHTS = {
    "uniform": lambda u, limits: u + 0.01,
    "equal": lambda u, limits: torch.ones_like(u),
    "three values": lambda u, limits: (3 * u).ceil(),
    "peaked": lambda u, limits: (u**40).clamp(min=limits.tiny),
    "rising": lambda u, limits: u.sort().values + 0.01,
    "half masked": lambda u, limits: (u + 0.01) * (torch.arange(u.shape[-1]) % 2 == 0),
    "one and the rest tiny": lambda u, limits: (u == u.amax(-1, True)).double() + limits.tiny,
    "subnormal": lambda u, limits: (u + 1) * limits.tiny / 4,
    "huge": lambda u, limits: (u + 1) * (limits.max / 4 / u.shape[-1]),
    "over the whole range": lambda u, limits: limits.tiny**u,
}
RATES = {
    "zero": lambda u, limits: u * 0,
    "nearly all zero": lambda u, limits: (u > 0.99) * 50.0,
    "subnormal": lambda u, limits: u * limits.tiny,
    "tiny": lambda u, limits: u * 1e-12,
    "under 1": lambda u, limits: u,
    "around 12": lambda u, limits: 11 + 2 * u,
    "pixels": lambda u, limits: (255 * u).round(),
    "1e-9 to 1e18": lambda u, limits: (10 ** (27 * u - 9.1)).clamp(max=limits.max / 2),
    "zero or huge": lambda u, limits: (u > 0.5) * min(1e15, limits.max / 2),
}


def size_between(chooser, low, high):
    return round(math.exp(chooser.uniform(math.log(low), math.log(high))))


def random_case(chooser):
    """A title, a function that makes the input, our call and torch's."""
    is_poisson = chooser.random() < 0.3
    kinds = RATES if is_poisson else WEIGHTS
    kind, layout = chooser.choice(list(kinds)), chooser.choice([*LAYOUTS, "contiguous"])
    dtype, size = chooser.choice(FLOATS), size_between(chooser, 300, 2e6)
    width = size_between(chooser, 2, size)
    shape = (size // width, width)

    def make():
        values = kinds[kind](torch.rand(shape, dtype=torch.float64), torch.finfo(dtype))
        return LAYOUTS[layout](values.to(dtype))

    title = f"{shape[0]} x {width}, {kind}, {dtype}, {layout}"
    if is_poisson:
        return f"Poisson, {title}", make, torchmx.poisson, torch.poisson
    replacement = chooser.random() < 0.5
    most = max(1, 2e6 / shape[0]) if replacement else width // (2 if kind == "half masked" else 1)
    draws = size_between(chooser, 1, most)
    return (
        f"{draws} draws {'with' if replacement else 'without'} replacement, {title}",
        make,
        lambda weights: torchmx.multinomial(weights, draws, replacement),
        lambda weights: torch.multinomial(weights, draws, replacement),
    )


def workload_of(seed):
    title, make, ours, peer = random_case(random.Random(seed))

    def prepare(device, scale):
        data = make()
        return 1, {"torchmx": lambda: ours(data), "torch": lambda: peer(data)}

    return Workload(f"R{seed}", title, 1, None, prepare)


def cases(count):
    return [workload_of(seed) for seed in range(count)]
