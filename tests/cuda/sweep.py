"""Seeded calls of every shape, and the launches among them that leave too much to one block.

A block's *share* is the call's instructions, divided among an H100's multiprocessors. Run as a
module, this prints the busiest block of each call.
"""

import argparse
import functools
import math
import random
from typing import NamedTuple

import torch

import torchmx
from tests.cuda.ptx.profile import PROCESSORS, launches_of

# A block may do this many shares, and besides that a fixed number of instructions: about what it
# costs to sort a sample or to split a tile of counts, however small the call.
SHARES, FIXED = 8, 60_000

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float64]


class Block(NamedTuple):
    kernel: str
    work: int
    share: float

    def is_overloaded(self):
        return self.work > SHARES * self.share + FIXED


def busiest_block(call, kernels=None):
    launches = launches_of(call, kernels)
    share = sum(launch.work.sum() for launch in launches) / PROCESSORS
    work, kernel = max((int(launch.work.sum(1).max()), launch.name) for launch in launches)
    return Block(kernel, work, share)


class Choices(random.Random):
    """It notes what was chosen, to describe the call."""

    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale, self.made = scale, {}

    def one(self, name, options):
        return self.made.setdefault(name, self.choice(options))

    def size(self, name, most):
        """Every order of magnitude is as likely, but the two ends are likelier."""
        power = min(max(self.uniform(-0.2, 1.2), 0), 1)
        return self.made.setdefault(name, max(round(most**power), 1))

    def shape(self, elements):
        elements *= self.scale
        rows = self.size("rows", elements // 2)
        return rows, self.made.setdefault("columns", elements // rows)


def awkward_logits(choose, elements):
    noise = torch.randn(choose.shape(elements))
    kinds = {
        "spread": 3 * noise,
        "flat": 0 * noise,
        "narrow": 1e-4 * noise,
        "tied": noise.round(),
        "sorted": noise.sort().values,
        "masked": noise.where(noise > 3.5, -1e9),
        "one flat row": (3 * noise).index_fill(0, torch.tensor([0]), 0),
    }
    return kinds[choose.one("kind", [*kinds])].to(choose.one("dtype", DTYPES))


def elementwise(choose):
    rows, draws = choose.shape(2**16)
    name = choose.one("sampler", ["poisson", "gamma", "beta", "binomial", "negative_binomial"])
    sizes = (10 ** (torch.rand(rows) * choose.size("digits", 9))).floor().sort().values
    parameters = [sizes] if name == "poisson" else [sizes, 0.3]
    return functools.partial(getattr(torchmx, f"sample_{name}"), *parameters, draws, torch.double)


def dirichlet(choose):
    return functools.partial(torchmx.sample_dirichlet, torch.rand(choose.shape(2**16)) + 0.1)


def counts(choose):
    weights = torch.rand(choose.shape(2**16))
    return functools.partial(torchmx.sample_counts, choose.size("total", 10**9), weights)


def multinomial(choose):
    weights = awkward_logits(choose, 2**19).softmax(-1)
    draws = choose.size("draws", max(2**16 // len(weights), 1))
    return functools.partial(torchmx.sample_multinomial, weights, draws)


def filters(choose):
    logits = awkward_logits(choose, 2**17)
    options = {
        "top_k": choose.size("top_k", logits.shape[1]),
        "top_p": choose.one("top_p", [0.1, 0.9, 0.999]),
        "temperature": 0,
    }
    used = choose.one("filters", [[], ["top_k"], ["top_p"], ["top_k", "top_p"], ["temperature"]])
    draws = choose.size("draws", logits.shape[1])
    options = {name: options[name] for name in used}
    return functools.partial(torchmx.sample_categorical, logits, draws, True, **options)


def races(choose):
    logits = awkward_logits(choose, 2**16)
    draws = choose.size("draws", logits.shape[1])
    return functools.partial(torchmx.sample_categorical, logits, draws, replacement=False)


def scores(choose):
    logits = awkward_logits(choose, 2**18).requires_grad_()
    if choose.one("every category", [False, True]):
        return lambda: torchmx.categorical_log_softmax(logits).sum().backward()
    rows, categories = logits.shape
    samples = torch.randint(categories, (rows, choose.size("samples", categories)))
    return lambda: torchmx.categorical_log_prob(logits, samples).sum().backward()


def penalties(choose):
    rows, length = choose.shape(2**16)
    logits = torch.randn(rows, choose.size("categories", max(2**20 // rows, 1)))
    history = torch.randint(logits.shape[1], (rows, length))
    return functools.partial(torchmx.penalize_, logits, history, frequency=0.1)


def training_draws(choose):
    rows, draws = choose.shape(2**16)
    x = torch.rand(rows).sort().values
    calls = {
        "bernoulli": lambda: torchmx.sample_bernoulli(x, draws),
        "integers": lambda: torchmx.sample_integers(0, (2 ** (x * 62)).long(), draws),
        "truncated_normal": lambda: torchmx.sample_truncated_normal(0, 1, x * 50, 60, draws),
        "dropout": lambda: torchmx.dropout(x[:, None].expand(-1, draws)),
    }
    return calls[choose.one("sampler", [*calls])]


def permutations(choose):
    rows, places = choose.shape(2**16)
    n = choose.one("n", [places, choose.size("length", 2**40)])
    keys = torchmx.random.keys(torch.arange(rows))
    return functools.partial(torchmx.permutation, n, index=torch.arange(places) % n, key=keys)


def segments(choose):
    count, length = choose.shape(2**16)
    offsets = (torch.rand(count + 1) ** choose.one("skew", [1, 9]) * count * length).long()
    offsets = offsets.index_fill(0, torch.tensor([0]), 0).sort().values
    weights = torch.rand(count * length) if choose.one("weighted", [False, True]) else None
    options = {"replacement": choose.one("replacement", [False, True])}
    k = choose.size("k", length)
    return functools.partial(torchmx.sample_segments, offsets, k, weights, **options)


def repeated_ids(choose, count):
    return torch.randint(choose.size("distinct", count), (count,)) * 7919


def lookups(choose):
    count, width = choose.shape(2**18)
    stored = torch.arange(min(count, 1000)) * 7919
    table = torchmx.HashTable(torchmx.TensorInitializer(stored, torch.rand(len(stored), width)), 0)
    return functools.partial(table.lookup, repeated_ids(choose, count))


def changes(choose):
    count, width = choose.shape(2**15)
    table = torchmx.MutableHashTable(torch.int64, torch.float32, torch.zeros(width))
    change = getattr(table, choose.one("change", ["insert", "add"]))
    return functools.partial(change, repeated_ids(choose, count), torch.rand(count, width))


def unique(choose):
    count, width = choose.shape(2**16)
    ids = repeated_ids(choose, count)[:, None].repeat(1, width)
    dim = choose.one("dim", [None, 0])
    return functools.partial(torchmx.unique, ids, dim=dim, return_counts=True)


FAMILIES = [
    *(elementwise, dirichlet, counts, multinomial, filters, races, scores, penalties),
    *(training_draws, permutations, segments, lookups, changes, unique),
]


def sweep(family, calls, scale=1, kernels=None):
    """Yields the choices and the busiest block of each of `calls` seeded calls."""
    for seed in range(calls):
        torch.manual_seed(seed)
        choose = Choices(f"{family.__name__} {seed}", scale)
        call = family(choose)
        yield {"seed": seed, **choose.made}, busiest_block(call, kernels)


def overloaded(family, calls, kernels=None):
    found = sweep(family, calls, kernels=kernels)
    return [(choices, block) for choices, block in found if block.is_overloaded()]


def main():
    named = {family.__name__: family for family in FAMILIES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"default: {' '.join(named)}")
    parser.add_argument("--calls", type=int, default=20, help="of each family")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size of each input")
    options = parser.parse_args()
    for name in set(options.families) - set(named):
        parser.error(f"no family is called {name}")
    for name in options.families or named:
        for choices, block in sweep(named[name], options.calls, options.scale):
            mark = "OVERLOADED " if block.is_overloaded() else ""
            shares = math.ceil(block.work / block.share)
            print(f"{mark}{name}: {block.work:,} in {block.kernel}, {shares} shares, {choices}")


if __name__ == "__main__":
    main()
