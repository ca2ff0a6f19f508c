"""Every public op and layer through each of the three ways, small and large, beside torch.

A case takes a size. It gives a tuple of tensors, and three functions of them: through
`torch.ops.torchmx`, through torchmx's function or module, and the usual way in torch. Each of the
last two is timed compiled as well.
"""

import statistics
from typing import NamedTuple

import torch
from torch import distributions as theirs
from torch.nn import functional

import torchmx as mx
from tests.benchmarks.report import markdown, shown
from tests.benchmarks.workloads.training import by_argsort, by_inverse_cdf, zipf_sizes

ops = torch.ops.torchmx
SMALL, LARGE, WIDTH = 256, 2**20, 32
CASES = {}


class Ways(NamedTuple):
    inputs: tuple
    op: object  # None for a layer or class, which has no op of its own.
    function: object
    peer: object


def case(make):
    CASES[make.__name__] = make
    return make


def between(low, high, n):
    return torch.empty(n).uniform_(low, high)


def same_name(name, peer, make_inputs):
    """For an op and a function that take the same inputs."""
    function = getattr(mx, name, None) or getattr(mx.random, name)
    CASES[name] = lambda n: Ways(make_inputs(n), getattr(ops, name), function, peer)


def sampled(kind):
    return lambda *parameters: kind(*parameters, validate_args=False).sample()


def pair(first, second):
    return lambda n: (between(*first, n), between(*second, n))


def rows(n):
    return (3 * torch.randn(n // WIDTH, WIDTH),)


def weights(n):
    return (rows(n)[0].softmax(-1),)


def ids(n, distinct=None):
    return torch.randint(distinct or n, (n,)) * 0x9E3779B97F4A7C1


def mixed_poisson(mu, alpha):
    return torch.poisson(sampled(theirs.Gamma)(1 / alpha, 1 / (alpha * mu)))


def by_scatter(total, p):
    draws = torch.multinomial(p, 100, replacement=True)
    return torch.zeros_like(p, dtype=torch.int64).scatter_add_(-1, draws, torch.ones_like(draws))


def by_packing(logits):
    bits = (logits > -torch.inf).long() << torch.arange(WIDTH)
    return bits.sum(-1, keepdim=True).int()


def by_log_softmax(logits, samples):
    return logits.log_softmax(-1).gather(-1, samples.unsqueeze(-1)).squeeze(-1)


def by_remainder(low, high):
    return low + torch.randint(2**62, high.shape) % (high - low)


def truncations(n):
    return *pair((-1, 1), (0.1, 1))(n), torch.tensor(-1.0), torch.tensor(1.0)


def random_keys(*inputs):
    return torch.randint(-(2**63), 2**63 - 1, (*inputs[-1].shape, 2))


POSITIVE, SHARE = (0.1, 10), (0.05, 0.95)
for name, peer, make_inputs in [
    ("sample_poisson", torch.poisson, lambda n: (between(0, 50, n),)),
    ("sample_uniform", lambda a, b: torch.lerp(a, b, torch.rand_like(a)), pair((0, 1), (1, 9))),
    ("sample_normal", torch.normal, pair((-1, 1), POSITIVE)),
    ("sample_exponential", sampled(theirs.Exponential), lambda n: (between(*POSITIVE, n),)),
    ("sample_gamma", sampled(theirs.Gamma), pair(POSITIVE, POSITIVE)),
    ("sample_beta", sampled(theirs.Beta), pair(POSITIVE, POSITIVE)),
    (
        "sample_binomial",
        torch.binomial,
        lambda n: (between(0, 1000, n).floor(), between(*SHARE, n)),
    ),
    ("sample_negative_binomial", sampled(theirs.NegativeBinomial), pair(POSITIVE, SHARE)),
    ("sample_generalized_negative_binomial", mixed_poisson, pair(POSITIVE, SHARE)),
    (
        "sample_dirichlet",
        sampled(theirs.Dirichlet),
        lambda n: (between(*POSITIVE, n).view(-1, WIDTH),),
    ),
    ("sample_bernoulli", torch.bernoulli, lambda n: (between(*SHARE, n),)),
    ("sample_integers", by_remainder, lambda n: (torch.tensor(0), torch.randint(1, 10**8, (n,)))),
    ("sample_truncated_normal", by_inverse_cdf, truncations),
    ("dropout", functional.dropout, rows),
    ("sample_counts", by_scatter, lambda n: (torch.tensor(100), *weights(n))),
    ("sample_multinomial", lambda p: torch.multinomial(p, 1), weights),
    ("sample_categorical", lambda logits: torch.multinomial(logits.softmax(-1), 1), rows),
    (
        "categorical_log_prob",
        by_log_softmax,
        lambda n: (*rows(n), torch.randint(WIDTH, (n // WIDTH,))),
    ),
    ("categorical_log_softmax", lambda logits: logits.log_softmax(-1), rows),
    ("categorical_bitmask", by_packing, rows),
    ("fold_in", random_keys, lambda n: (mx.random.key(0), torch.arange(n // 2))),
    ("split", random_keys, lambda n: (mx.random.keys(torch.arange(n // 4)),)),
    ("shape_array", lambda x: torch.tensor(x.shape), rows),
    ("size_array", lambda x: torch.tensor([x.numel()]), rows),
    ("reshape_like", lambda x, y: x.reshape(y.shape).clone(), lambda n: (*rows(n), ids(n))),
    ("isin", torch.isin, lambda n: (ids(n), ids(n // 8, n))),
]:
    same_name(name, peer, make_inputs)


@case
def permutation(n):
    return Ways((), *(lambda f=f: f(n) for f in (ops.permutation, mx.permutation, torch.randperm)))


@case
def sample_segments(n):
    sizes = zipf_sizes(n // 16)
    ways = (ops.sample_segments, mx.sample_segments, by_argsort)
    offsets = functional.pad(sizes.cumsum(0), (1, 0))
    return Ways((offsets,), *(lambda x, f=f: f(x, 10) for f in ways))


@case
def Dropout(n):
    return Ways(rows(n), None, mx.nn.Dropout(0.1), torch.nn.Dropout(0.1))


@case
def penalize_(n):
    one = torch.tensor(1.0001)

    def by_gather(logits, history):
        seen = logits.gather(-1, history)
        logits.scatter_(-1, history, torch.where(seen > 0, seen / one, seen * one))

    return Ways(
        (*rows(n), torch.randint(WIDTH, (n // WIDTH, 8))),
        lambda logits, history: ops.penalize_(logits, history, repetition=one),
        lambda logits, history: mx.penalize_(logits, history, repetition=one),
        by_gather,
    )


@case
def unique(n):
    ways = (ops.unique, mx.unique, torch.unique)
    return Ways((ids(n),), *(lambda x, f=f: f(x, return_inverse=True) for f in ways))


def by_search(keys, values):
    ordered, order = keys.sort()
    values = values[order]

    def look_up(queries):
        places = torch.searchsorted(ordered, queries).clamp(max=len(keys) - 1)
        return torch.where(ordered[places] == queries, values[places], -1)

    return look_up


def entries():
    keys = ids(200_000).unique()
    return keys, torch.arange(len(keys))


@case
def hash_table_lookup(n):
    keys, values = entries()
    slots, default = ops.hash_table_build(keys, values, 1), torch.tensor(-1)
    return Ways(
        (ids(n, 200_000),),
        lambda queries: ops.hash_table_lookup(slots, queries, default),
        mx.HashTable(mx.TensorInitializer(keys, values), -1),
        by_search(keys, values),
    )


@case
def hash_table_contains(n):
    keys, values = entries()
    slots, table = ops.hash_table_build(keys), mx.HashTable(mx.TensorInitializer(keys, values), -1)
    find = by_search(keys, values)
    return Ways(
        (ids(n, 200_000),),
        lambda queries: ops.hash_table_contains(slots, queries),
        table.contains,
        lambda queries: find(queries) >= 0,
    )


def mutable_table():
    table = mx.MutableHashTable(torch.int64, torch.int64, -1)
    table.insert(*entries())
    return table


@case
def mutable_table_lookup(n):
    table, default = mutable_table(), torch.tensor(-1)
    return Ways(
        (ids(n, 200_000),),
        lambda queries: ops.mutable_table_lookup(table.handle, queries, default),
        table,
        by_search(*entries()),
    )


@case
def mutable_table_add(n):
    """Beside a tensor of totals whose keys are known in advance."""
    table, queries, default = mutable_table(), ids(n, 200_000), torch.tensor(-1)
    find, totals = by_search(queries.unique(), torch.arange(len(queries.unique()))), ids(n)
    return Ways(
        (queries, torch.ones_like(queries)),
        lambda keys, values: ops.mutable_table_add(table.handle, keys, values, default),
        table.add,
        lambda keys, values: totals.index_add_(0, find(keys), values),
    )


@case
def IntegerLookup(n):
    keys, values = entries()
    return Ways((ids(n, 200_000),), None, mx.nn.IntegerLookup(keys), by_search(keys, values))


@case
def HashEmbedding(n):
    """In eval mode, beside a layer that is given the ids' numbers."""
    keys, numbers = entries()[0], torch.randint(100_000, (n // 8,))
    layer, plain = mx.nn.HashEmbedding(len(keys), 8), torch.nn.Embedding(len(keys), 8)
    layer(keys)
    layer.eval().requires_grad_(False)
    plain.requires_grad_(False)
    return Ways((keys[numbers], numbers), None, lambda x, _: layer(x), lambda _, x: plain(x))


@case
def HashEmbeddingBag(n):
    keys, numbers = entries()[0], torch.randint(100_000, (n // 32, 4))
    layer, weight = mx.nn.HashEmbeddingBag(len(keys), 8), torch.randn(len(keys), 8)
    layer(keys[:, None])
    layer.eval().requires_grad_(False)
    return Ways(
        (keys[numbers], numbers),
        None,
        lambda x, _: layer(x),
        lambda _, x: functional.embedding_bag(x, weight),
    )


@case
def PoissonNoise(n):
    noise = mx.nn.PoissonNoise(30)
    return Ways((torch.rand(n),), None, noise, lambda x: torch.poisson(x * 30) / 30)


@case
def AliasSampler(n):
    p = between(0, 1, 10_000)
    sampler = mx.AliasSampler(p)
    return Ways((p,), None, lambda _: sampler(n), lambda p: torch.multinomial(p, n, True))


def calls_of(ways):
    """By column. Each compiled function is a new one, so that no case meets another's cache."""
    torch.compiler.reset()
    functions = {
        "torch.ops": ways.op,
        "Function or module": ways.function,
        "Compiled": torch.compile(lambda *inputs: ways.function(*inputs)),
        "torch": ways.peer,
        "torch, compiled": torch.compile(lambda *inputs: ways.peer(*inputs)),
    }
    return {
        column: lambda function=function: function(*ways.inputs)
        for column, function in functions.items()
        if function is not None
    }


def table(times):
    """`times` has, for each case and size, each column's seconds in each round. Worst first."""
    columns = ["torch.ops", "Function or module", "Compiled", "torch", "torch, compiled"]
    peers = dict(zip(columns, ["torch", "torch", "torch, compiled"], strict=False))
    lines = []
    for (name, size), rounds in times.items():
        own = {column: statistics.median(seconds) for column, seconds in rounds.items()}
        ratios = {column: own[peers[column]] / own[column] for column in peers if column in own}
        cells = [
            shown(own[x]) + (f" (**{ratios[x]:.2g}**)" if x in ratios else "") if x in own else ""
            for x in columns
        ]
        lines.append((min(ratios.values()), [name, f"{size:,}", *cells]))
    return markdown(["Call", "Elements", *columns], [line for _, line in sorted(lines)])
