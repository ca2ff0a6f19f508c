"""Rows for tables, sets, vocabularies and embeddings."""

import collections
import tempfile

import numpy as np
import pandas as pd
import torch

import torchmx
from tests.benchmarks.workloads.workload import Workload, installed

QUERIES = 2**21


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


ROWS = [
    Workload("T1", "Lookup in 1e4 keys", 4.7, 8, lookup(10**4)),
    Workload("T2", "Lookup in 1e6 keys", 6, 12, lookup(10**6)),
    Workload("T3", "Lookup in 1e7 keys", 7, 14, lookup(10**7)),
    Workload("T4", "Building 1e7 keys", 3, 10, build(10**7)),
    Workload("T5", "A list of 2^20 Zipf words, 250,000 known", 8, 18, words(packed=False)),
    Workload("T6", "The same, already packed", 3.2, 7, words(packed=True)),
    Workload("T7", "2^21 inserts of 1e6 keys, from empty", 2, 6, inserts),
    Workload("I6", "Calling a HashTable of 1e5 keys, 256 queries", 4, 8, small_lookup),
    Workload("I7", "StringLookup of a list of 8 words", 0.5, 1.5, few_words),
    Workload("U1", "unique with inverse and counts, 2^21 ids of 1e6", 2, 5, distinct_ids),
    Workload("U2", "unique of 2^19 rows of 3, with inverse", 50, 120, distinct_rows),
    Workload("U3", "isin, 2^21 ids among 1e5", None, None, membership),
    Workload("E1", "HashEmbedding in training, 256 known ids", 0.5, 0.8, known_ids),
    Workload("F1", "Loading a vocabulary of 1e6 lines", None, None, vocabulary_file),
    Workload("F2", "Loading 400,000 vectors of 100 numbers", 1, 2, vectors_file),
    Workload("N6", "A pandas Categorical of 1e6 rows, 100 strings", 1, 2, categorical_column),
    Workload("N7", "IntegerLookup.adapt on 5,000 batches of 32", 1, 3, adapting),
    Workload("N8", "state_dict() of 1e6 string keys", 1.7, 6, string_state),
]
