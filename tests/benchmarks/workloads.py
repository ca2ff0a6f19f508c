"""The benchmark's rows. Each makes its inputs and returns the calls to time, ours first."""

import collections
import functools
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

import torchmx
from tests.support import last_head

DRAWS = 2**21
QUERIES = 2**21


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


def poisson(low, high, rates=DRAWS, draws=(), dtype=torch.float32):
    def prepare(device, scale):
        lam = torch.empty(rates * scale, device=device, dtype=dtype).uniform_(low, high)
        expanded = lam.unsqueeze(-1).expand(-1, *draws) if draws else lam
        calls = {
            "torchmx": lambda: torchmx.sample_poisson(lam, draws, check=lam.is_cpu),
            "torch.poisson": lambda: torch.poisson(expanded),
        }
        if lam.is_cpu:
            array = expanded.double().numpy()
            generator = np.random.default_rng(0)
            calls["NumPy"] = lambda: generator.poisson(array)
            if installed("mkl_random"):
                import mkl_random

                state = mkl_random.MKLRandomState(0)
                if draws:
                    calls["MKL"] = lambda: [state.poisson(rate, draws) for rate in array[:, 0]]
                else:
                    calls["MKL"] = lambda: state.poisson(array)
            calls["limit: the random bits"] = lambda: last_head(expanded.numel())
        return expanded.numel(), calls

    return prepare


def paired(sample, peer_name, peer, *ranges, whole=False):
    """A sampler of two parameters, each uniform in its range. With `whole` the first is a count."""

    def prepare(device, scale):
        a, b = (torch.empty(DRAWS * scale, device=device).uniform_(*ends) for ends in ranges)
        a = a.floor() if whole else a
        return len(a), {"torchmx": lambda: sample(a, b, check=a.is_cpu), peer_name: peer(a, b)}

    return prepare


def by_class(kind):
    return "torch's class", lambda a, b: kind(a, b, validate_args=False).sample


def by_function(function):
    return f"torch.{function.__name__}", lambda a, b: lambda: function(a, b)


def counts(device, scale):
    weights = torch.softmax(2 * torch.randn(1024 * scale, 2000, device=device), -1)
    shares, generator = weights.double().cpu().numpy(), np.random.default_rng(0)
    shares /= shares.sum(-1, keepdims=True)
    return weights.numel(), {
        "torchmx": lambda: torchmx.sample_counts(5000, weights, check=weights.is_cpu),
        "NumPy": lambda: generator.multinomial(5000, shares),
    }


def likelihood(name):
    """Each call builds the distribution, with validation as it is by default."""

    def prepare(device, scale):
        means = (1.5 * torch.randn(128 * scale, 2000, device=device)).exp()
        shapes = torch.empty_like(means).uniform_(0.5, 10)
        leaves = {
            "Poisson": {"rate": means},
            "NegativeBinomial": {"total_count": shapes, "logits": (means / shapes).log()},
            "Gamma": {"concentration": shapes, "rate": shapes / means},
            "Beta": {"concentration1": shapes, "concentration0": means},
            "Dirichlet": {"concentration": shapes.view(-1, 20)},
        }[name]
        observed = getattr(torchmx.distributions, name)(**leaves).sample()
        inputs = [x.requires_grad_() for x in leaves.values()]

        def step(module):
            scores = getattr(module, name)(**leaves).log_prob(observed)
            return torch.autograd.grad(scores.sum(), inputs)

        return means.numel(), {
            "torchmx": lambda: step(torchmx.distributions),
            "torch's class": lambda: step(torch.distributions),
        }

    return prepare


def multinomial(rows, categories, draws, scaled=True):
    def prepare(device, scale):
        batch = rows * scale if scaled else rows
        weights = torch.softmax(2 * torch.randn(batch, categories, device=device), -1)

        def by_search():
            sums = weights.cumsum(-1)
            return torch.searchsorted(sums, torch.rand(batch, draws, device=device) * sums[:, -1:])

        return 1, {
            "torchmx": lambda: torchmx.sample_multinomial(weights, draws, check=weights.is_cpu),
            "torch.multinomial": lambda: torch.multinomial(weights, draws, replacement=True),
            "cumsum, searchsorted": by_search,
            "limit: reading the input": lambda: weights.sum(-1),
        }

    return prepare


def usual_logits(rows, categories):
    return 3 * torch.randn(rows, categories)


def mostly_masked(rows, categories):
    live = torch.rand(rows, categories).topk(10).indices
    return torch.full((rows, categories), -1e9).scatter_(-1, live, usual_logits(rows, 10))


def from_logits(
    peer_name, peer, rows=32, categories=128256, make=usual_logits, scaled=True, **options
):
    def prepare(device, scale):
        with torch.device(device):
            logits = make(rows * scale if scaled else rows, categories)
        return 1, {
            "torchmx": lambda: torchmx.sample_categorical(logits, check=logits.is_cpu, **options),
            peer_name: lambda: peer(logits),
            "limit: reading the input": lambda: logits.sum(-1),
        }

    return prepare


def by_softmax(logits):
    return torch.multinomial(logits.softmax(-1), 1)


def by_sort(logits):
    probs, order = logits.softmax(-1).sort(descending=True)
    probs.masked_fill_(probs.cumsum(-1) - probs > 0.9, 0)
    return order.gather(-1, torch.multinomial(probs, 1))


def by_topk(logits):
    values, order = logits.topk(50)
    return order.gather(-1, by_softmax(values))


def by_distribution(logits):
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    return distribution.log_prob(distribution.sample())


def by_gumbel(logits):
    return (logits - torch.empty_like(logits).exponential_().log()).topk(20).indices


def greedy(rows, categories, make):
    return from_logits("argmax", lambda x: x.argmax(-1), rows, categories, make, temperature=0)


def scoring(backward, rows=256, categories=128256):
    def prepare(device, scale):
        with torch.device(device):
            logits = usual_logits(rows * scale, categories).requires_grad_(backward)
        tokens = torch.randint(categories, (len(logits),), device=device)

        def ours():
            options = {"get_entropy": True, "temperature": 0.7, "check": logits.is_cpu}
            return torchmx.categorical_log_prob(logits, tokens, **options)

        def theirs():
            table = (logits / 0.7).log_softmax(-1)
            return table.gather(-1, tokens[:, None])[:, 0], -(table.exp() * table).sum(-1)

        def step(score):
            return (lambda: torch.autograd.grad(sum(score()).sum(), logits)) if backward else score

        return 1, {
            "torchmx": step(ours),
            "log_softmax, gather": step(theirs),
            "limit: reading the input": lambda: logits.detach().sum(-1),
        }

    return prepare


def without_replacement(rows, categories, draws):
    def prepare(device, scale):
        weights = torch.rand(rows * scale, categories, device=device) + 1e-9
        return 1, {
            "torchmx": lambda: torchmx.multinomial(weights, draws, check=weights.is_cpu),
            "torch.multinomial": lambda: torch.multinomial(weights, draws),
        }

    return prepare


def policy_step(device, scale):
    logits = 3 * torch.randn(8, 4, device=device)

    def step(kind):
        policy = kind(logits=logits)
        return policy.log_prob(policy.sample())

    return 1, {
        "torchmx": lambda: step(torchmx.distributions.Categorical),
        "torch's class": lambda: step(torch.distributions.Categorical),
    }


def random_keys(count, device):
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)


def table_of(keys, values):
    return torchmx.HashTable(torchmx.TensorInitializer(keys, values), -1)


def lookup(size):
    def prepare(device, scale):
        count = QUERIES * scale
        keys = random_keys(size, device)
        hits = keys[torch.randint(size, (count,), device=device)]
        queries = torch.where(
            torch.rand(count, device=device) < 0.9, hits, random_keys(count, device)
        )
        table = table_of(keys, torch.arange(size, device=device))
        ordered = keys.sort().values
        calls = {"torchmx": lambda: table.lookup(queries)}
        if keys.is_cpu:
            index = pd.Index(keys.numpy())
            calls["pandas"] = lambda: index.get_indexer(queries.numpy())
        calls["torch.searchsorted"] = lambda: torch.searchsorted(ordered, queries)
        if keys.is_cpu and installed("hirola"):
            import hirola

            rival = hirola.HashTable(2 * size, np.int64)
            rival.add(keys.numpy())
            calls["hirola"] = lambda: rival.get(queries.numpy())
        if keys.is_cpu and installed("tensorflow"):
            calls["TensorFlow"] = tensorflow_lookup(keys.numpy(), queries.numpy())
        calls["limit: copying the queries"] = queries.clone
        return count, calls

    return prepare


def small_lookup(device, scale):
    keys, values = random_keys(10**5, device).sort().values, torch.arange(10**5, device=device)
    table, queries = table_of(keys, values), keys[torch.randint(10**5, (256,), device=device)]

    def search():
        places = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
        return torch.where(keys[places] == queries, values[places], -1)

    return 1, {"torchmx": lambda: table(queries), "searchsorted, where": search}


def few_words(device, scale):
    numbers = {f"word{i}": i + 1 for i in range(10**4)}
    layer = torchmx.nn.StringLookup(list(numbers))
    sentence = [f"word{i}" for i in (5, 9000, 77, 5, 12345, 310, 4242, 1)]  # One is unknown.
    return 1, {
        "torchmx": lambda: layer(sentence),
        "dict": lambda: torch.tensor([numbers.get(word, 0) for word in sentence]),
    }


def tensorflow_lookup(keys, queries):
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    initializer = tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys)))
    table, constant = tf.lookup.StaticHashTable(initializer, -1), tf.constant(queries)
    return lambda: table.lookup(constant)


def build(size):
    def prepare(device, scale):
        keys, values = random_keys(size, device), torch.arange(size, device=device)
        return size, {
            "torchmx": lambda: table_of(keys, values).lookup(keys[:1]),
            "pandas": lambda: pd.Index(keys.numpy()).get_indexer(keys[:1].numpy()),
        }

    return prepare


def words(packed):
    def prepare(device, scale):
        random = np.random.default_rng(0)
        letters = random.integers(97, 123, (300000, 12), dtype=np.uint8)
        lengths = random.integers(3, 13, len(letters))
        distinct = list(
            {bytes(row[:n]).decode(): 0 for row, n in zip(letters, lengths, strict=True)}
        )
        known = random.permutation(distinct)[:250000].tolist()
        chances = 1 / np.arange(1, len(distinct) + 1)
        ranks = random.choice(len(distinct), 2**20, p=chances / chances.sum())
        text = " ".join(distinct[rank] for rank in ranks).split()
        table, entries = table_of(known, range(len(known))), {w: i for i, w in enumerate(known)}
        if not packed:
            return len(text), {
                "torchmx": lambda: table(text),
                "dict": lambda: torch.tensor([entries.get(word, -1) for word in text]),
            }
        import pyarrow.compute

        array, value_set = pyarrow.array(text), pyarrow.array(known)
        strings = torchmx.Strings(array)
        calls = {
            "torchmx": lambda: table(strings),
            "Arrow index_in": lambda: pyarrow.compute.index_in(array, value_set),
        }
        if installed("tensorflow"):
            calls["TensorFlow"] = tensorflow_lookup(known, text)
        return len(text), calls

    return prepare


def inserts(device, scale):
    distinct = random_keys(10**6, device)
    keys, values = distinct[torch.randperm(QUERIES) % len(distinct)], torch.arange(QUERIES)
    return QUERIES, {
        "torchmx": lambda: torchmx.MutableHashTable(torch.int64, torch.int64, -1).insert(
            keys, values
        ),
        "pandas.factorize": lambda: pd.factorize(keys.numpy()),
    }


def distinct_ids(device, scale):
    ids = random_keys(10**6, device)[torch.randint(10**6, (QUERIES * scale,), device=device)]
    options = {"return_inverse": True, "return_counts": True}
    calls = {
        "torchmx": lambda: torchmx.unique(ids, **options),
        "torch.unique": lambda: torch.unique(ids, **options),
    }
    if ids.is_cpu:
        calls["pandas.factorize"] = lambda: pd.factorize(ids.numpy())
    return len(ids), calls


def distinct_rows(device, scale):
    rows = torch.randint(100, (2**19 * scale, 3), device=device)
    return len(rows), {
        "torchmx": lambda: torchmx.unique(rows, dim=0, return_inverse=True),
        "torch.unique": lambda: torch.unique(rows, dim=0, return_inverse=True),
    }


def membership(device, scale):
    tests = random_keys(10**5, device)
    ids = tests[torch.randint(10**5, (QUERIES * scale,), device=device)]
    ids[::2] += 1
    return len(ids), {
        "torchmx": lambda: torchmx.isin(ids, tests),
        "torch.isin": lambda: torch.isin(ids, tests),
    }


def known_ids(device, scale):
    ids, rows = random_keys(10**5, device), torch.randint(10**5, (256,), device=device)
    ours = torchmx.nn.HashEmbedding(10**5, 32, device=device)
    theirs = torch.nn.Embedding(10**5, 32, device=device)
    ours(ids)
    ids = ids[rows]
    return 1, {"torchmx": lambda: ours(ids), "nn.Embedding": lambda: theirs(rows)}


def vocabulary_file(device, scale):
    file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115  # It goes when the calls do.
    file.writelines(f"token{number:x}\n" for number in torch.randperm(10**6).tolist())
    file.flush()

    def into_a_dict():
        with open(file.name, encoding="utf-8") as lines:
            return {line.rstrip("\n"): number for number, line in enumerate(lines)}

    return 10**6, {"torchmx": lambda: torchmx.index_table_from_file(file.name), "dict": into_a_dict}


def vectors_file(device, scale):
    file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115  # It goes when the calls do.
    rows = [" ".join(f"{x:.5g}" for x in row) for row in (torch.randn(4000, 100) / 2).tolist()]
    file.writelines(f"word{number:x} {rows[number % 4000]}\n" for number in range(400_000))
    file.flush()
    glove = (file.name, str, torch.float32, 0, slice(1, None), " ")
    return 400_000, {
        "torchmx": lambda: torchmx.HashTable(torchmx.TextFileInitializer(*glove), 0),
        "pandas.read_csv": lambda: pd.read_csv(
            file.name, sep=" ", header=None, index_col=0, quoting=3
        ),
    }


def categorical_column(device, scale):
    names = pd.Index([f"category {i}" for i in range(100)])
    column = pd.Series(pd.Categorical.from_codes(torch.randint(100, (10**6,)).numpy(), names[::-1]))
    table = table_of(names, range(100))
    return 10**6, {
        "torchmx": lambda: table(column),
        "get_indexer": lambda: names.get_indexer(column),
    }


def adapting(device, scale):
    batches = list((torch.rand(5000, 32) ** 4 * 10**4).long())

    def by_counter():
        counts = collections.Counter()
        for batch in batches:
            counts.update(batch.tolist())
        return counts.most_common()

    return 1, {"torchmx": lambda: torchmx.nn.IntegerLookup().adapt(batches), "Counter": by_counter}


def string_state(device, scale):
    import pyarrow.compute

    letters = np.random.default_rng(0).integers(97, 123, (1_001_000, 12), dtype=np.uint8)
    words = list(dict.fromkeys(bytes(row[: 6 + i % 7]) for i, row in enumerate(letters)))[: 10**6]
    table, array = table_of(words, range(len(words))), pyarrow.array(words)
    return len(words), {
        "torchmx": table.state_dict,
        "Arrow's sort": lambda: array.take(pyarrow.compute.sort_indices(array)),
    }


def beside_torch(peer_name, make):
    """`make` gives our call and the peer's, for a row that times one call."""
    return lambda device, scale: (1, dict(zip(("torchmx", peer_name), make(), strict=True)))


def raw_poisson():
    lam, ours, theirs = torch.rand(8) * 10, torch.ops.torchmx.sample_poisson, torch.ops.aten.poisson
    return lambda: ours(lam), lambda: theirs(lam)


def raw_categorical():
    logits, ours = usual_logits(64, 18), torch.ops.torchmx.sample_categorical
    return lambda: ours(logits), lambda: torch.multinomial(logits.softmax(-1), 1)


def compiled_chain(keyed):
    def chain(draw):
        def run(x):
            for _ in range(16):
                x = draw(x + 0.5)
            return x

        return functools.partial(torch.compile(run, fullgraph=True), torch.rand(8) * 10)

    key = torchmx.random.key(0) if keyed else None
    return lambda: (chain(lambda x: torchmx.sample_poisson(x, key=key)), chain(torch.poisson))


def poisson_with_options():
    lam, out, generator = torch.rand(8) * 10, torch.empty(8), torch.Generator()
    return (
        lambda: torchmx.sample_poisson(lam, out=out, generator=generator),
        lambda: torch.poisson(lam, generator),
    )


def normal_with_backward(n):
    def step(kinds):
        leaves = torch.randn(n).requires_grad_(), (torch.rand(n) + 0.5).requires_grad_()
        return lambda: torch.autograd.grad(kinds.Normal(*leaves).rsample().sum(), leaves)

    return lambda: (step(torchmx.distributions), step(torch.distributions))


def per_call(prepare):
    return lambda device, scale: (1, dict(list(prepare(device, scale)[1].items())[:2]))


CPU = [
    Workload("P1", "Poisson, 2^21 rates in U(0, 10)", 13, 40, poisson(0, 10)),
    Workload("P2", "Poisson, U(0, 255)", 13, 35, poisson(0, 255)),
    Workload("P3", "Poisson, U(1e3, 1e5)", 11, 25, poisson(1e3, 1e5)),
    Workload("P4", "Poisson, U(0, 0.2)", 9, 25, poisson(0, 0.2)),
    Workload("P5", "Poisson, 256 rates x 8,192 draws", 25, 60, poisson(0, 50, 256, (8192,))),
    Workload(
        "G1",
        "Normal, 2^21 means and scales",
        1.5,
        4,
        paired(torchmx.sample_normal, *by_function(torch.normal), (-3, 3), (0.1, 2)),
    ),
    Workload(
        "G2",
        "Gamma, alpha in U(0.1, 10)",
        5,
        12,
        paired(torchmx.sample_gamma, *by_class(torch.distributions.Gamma), (0.1, 10), (0.5, 2)),
    ),
    Workload(
        "G3",
        "Beta, both in U(0.1, 10)",
        6,
        18,
        paired(torchmx.sample_beta, *by_class(torch.distributions.Beta), (0.1, 10), (0.1, 10)),
    ),
    Workload(
        "G4",
        "Binomial, n under 1,000, p in U(0, 1)",
        5,
        15,
        paired(
            torchmx.sample_binomial, *by_function(torch.binomial), (0, 1000), (0, 1), whole=True
        ),
    ),
    Workload(
        "G5",
        "Negative binomial, k in U(0.5, 10), p in U(0.05, 0.95)",
        6,
        16,
        paired(
            torchmx.sample_negative_binomial,
            *by_class(torch.distributions.NegativeBinomial),
            (0.5, 10),
            (0.05, 0.95),
        ),
    ),
    Workload("G6", "Counts, 1,024 x 2,000, total 5,000", 3, 8, counts),
    Workload("D1", "Poisson.log_prob with backward, 128 x 2,000", 3, 9, likelihood("Poisson")),
    Workload("D2", "NegativeBinomial.log_prob, the same", 4, 14, likelihood("NegativeBinomial")),
    Workload("D3", "Gamma.log_prob, the same", 2, 6, likelihood("Gamma")),
    Workload("D4", "Beta.log_prob, the same", 2, 6, likelihood("Beta")),
    Workload("D5", "Dirichlet.log_prob, the same, in rows of 20", 2, 6, likelihood("Dirichlet")),
    Workload("M1", "Multinomial, 64 x 128,256, one draw", 60, 130, multinomial(64, 128256, 1)),
    Workload("M2", "Multinomial, 65,536 x 18, one draw", 35, 100, multinomial(65536, 18, 1)),
    Workload(
        "M3", "Multinomial, 1,024 x 1,000, 1,000 draws", 13, 30, multinomial(1024, 1000, 1000)
    ),
    Workload("M4", "Multinomial, 1 x 1e6, 1e6 draws", 18, 40, multinomial(1, 10**6, 10**6)),
    Workload(
        "C1",
        "Logits, 32 x 128,256, one draw",
        30,
        90,
        from_logits("softmax, multinomial", by_softmax),
    ),
    Workload(
        "C2", "Logits, top_p=0.9", 65, 200, from_logits("sort, multinomial", by_sort, top_p=0.9)
    ),
    Workload(
        "C3", "Logits, top_k=50", 4.5, 10, from_logits("topk, multinomial", by_topk, top_k=50)
    ),
    Workload(
        "C4",
        "Logits, 65,536 x 18, draw and log-prob",
        18,
        45,
        from_logits("Categorical", by_distribution, 65536, 18, get_prob=True),
    ),
    Workload(
        "C5",
        "64 x 1e5 weights, 100 draws without replacement",
        22,
        55,
        without_replacement(64, 10**5, 100),
    ),
    Workload("L1", "Log-prob and entropy of given tokens, 256 x 128,256", 10, 30, scoring(False)),
    Workload("L2", "The same, with the backward pass", 4, 12, scoring(True)),
    Workload("T1", "Lookup in 1e4 keys", 3, 7, lookup(10**4)),
    Workload("T2", "Lookup in 1e6 keys", 6, 12, lookup(10**6)),
    Workload("T3", "Lookup in 1e7 keys", 7, 14, lookup(10**7)),
    Workload("T4", "Building 1e7 keys", 3, 10, build(10**7)),
    Workload("T5", "A list of 2^20 Zipf words, 250,000 known", 8, 16, words(packed=False)),
    Workload("T6", "The same, already packed", 3.2, 7, words(packed=True)),
    Workload("T7", "2^21 inserts of 1e6 keys, from empty", 2, 4, inserts),
    Workload("I6", "Calling a HashTable of 1e5 keys, 256 queries", 4, 8, small_lookup),
    Workload("I7", "StringLookup of a list of 8 words", 0.5, 1.5, few_words),
    Workload("U1", "unique with inverse and counts, 2^21 ids of 1e6", 2, 5, distinct_ids),
    Workload("U2", "unique of 2^19 rows of 3, with inverse", 50, 120, distinct_rows),
    Workload("U3", "isin, 2^21 ids among 1e5", None, None, membership),
    Workload("E1", "HashEmbedding in training, 256 known ids", 0.35, 0.7, known_ids),
    Workload("F1", "Loading a vocabulary of 1e6 lines", None, None, vocabulary_file),
    Workload("F2", "Loading 400,000 vectors of 100 numbers", 1, 2, vectors_file),
    Workload("I1", "torch.ops' Poisson, 8 rates", 0.35, 1, beside_torch("aten", raw_poisson)),
    Workload(
        "I2",
        "torch.ops' logits, 64 x 18",
        4,
        8,
        beside_torch("softmax, multinomial", raw_categorical),
    ),
    Workload(
        "I3",
        "Compiled: 16 Poisson steps of 8 rates",
        0.8,
        1.5,
        beside_torch("torch.poisson", compiled_chain(keyed=True)),
    ),
    Workload(
        "I4",
        "The same, with no key",
        0.4,
        1,
        beside_torch("torch.poisson", compiled_chain(keyed=False)),
    ),
    Workload(
        "I5",
        "Poisson, 8 rates, with out= and generator=",
        0.3,
        1,
        beside_torch("torch.poisson", poisson_with_options),
    ),
    Workload(
        "I8",
        "Normal.rsample with backward, 256",
        0.7,
        1.5,
        beside_torch("torch's class", normal_with_backward(256)),
    ),
    Workload("S1", "Multinomial, 1 x 8, one draw", 3, 5, per_call(multinomial(1, 8, 1))),
    Workload("S2", "Poisson, 8 rates", 0.4, 1, per_call(poisson(0, 10, 8))),
    Workload("S3", "Categorical(logits=8 x 4): construct, sample, log_prob", 4, 8, policy_step),
    Workload(
        "N1",
        "All of 5e6 weights, without replacement",
        1,
        3,
        without_replacement(1, 5 * 10**6, 5 * 10**6),
    ),
    Workload(
        "N2",
        "16 x 128,256 logits, all but 10 at -1e9, top_k=50",
        1,
        5,
        from_logits("topk, multinomial", by_topk, 16, make=mostly_masked, top_k=50),
    ),
    Workload(
        "N3",
        "The same, 20 draws without replacement",
        1,
        5,
        from_logits(
            "Gumbel noise, topk", by_gumbel, 16, make=mostly_masked, shape=20, replacement=False
        ),
    ),
    Workload("N4", "Greedy, 16 x 128,256 equal logits", 1, 5, greedy(16, 128256, torch.zeros)),
    Workload("N5", "Greedy, 8,192 x 100", 1, 4, greedy(8192, 100, usual_logits)),
    Workload("N6", "A pandas Categorical of 1e6 rows, 100 strings", 1, 2, categorical_column),
    Workload("N7", "IntegerLookup.adapt on 5,000 batches of 32", 1, 3, adapting),
    Workload("N8", "state_dict() of 1e6 string keys", 1, 3, string_state),
    Workload("X1", "Poisson, U(1e7, 1e8)", None, None, poisson(1e7, 1e8)),
    Workload("X2", "Poisson, U(1e12, 1e13)", None, None, poisson(1e12, 1e13)),
]

LONG_ROW = Workload("M5", "Multinomial, 1 x 1e7, one draw", None, None, multinomial(1, 10**7, 1))
BY_ID = {workload.id: workload for workload in CPU}
THREADED = [*(BY_ID[name] for name in ("P2", "G2", "M4", "L1", "T2", "U1")), LONG_ROW]
