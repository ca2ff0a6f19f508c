"""Rows for tables, sets, vocabularies and embeddings."""

import collections
import itertools
import os
import tempfile

import numpy as np
import pandas as pd
import torch

import torchmx
from tests.benchmarks.workloads.workload import Workload, installed

QUERIES = 2**21


def random_keys(count, device):
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)


def polars_on_one_thread():
    """It reads the variable when it is first imported."""
    os.environ["POLARS_MAX_THREADS"] = "1"
    import polars

    return polars


def polars_lookups(keys, queries):
    """Both hash the keys anew in each call, since polars has no table to keep."""
    pl = polars_on_one_thread()
    known = pl.DataFrame({"key": keys}).with_row_index()
    asked = pl.DataFrame({"key": queries})
    return {
        "polars join": lambda: asked.join(known, "key", "left", maintain_order="left"),
        "polars replace_strict": lambda: asked["key"].replace_strict(
            known["key"], known["index"], default=None
        ),
    }


def arrow():
    import pyarrow.compute

    return pyarrow


def by_hirola(keys, room):
    """It must be told how many distinct keys there may be."""
    import hirola

    table = hirola.HashTable(2 * room, (keys.dtype, keys.shape[1:]))
    table.add(keys)
    return table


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
            rival = by_hirola(keys.numpy(), size)
            calls["hirola"] = lambda: rival.get(queries.numpy())
        if keys.is_cpu and installed("polars"):
            calls |= polars_lookups(keys.numpy(), queries.numpy())
        if keys.is_cpu and installed("pyarrow"):
            asked, known = (arrow().array(x.numpy()) for x in (queries, keys))
            calls["Arrow index_in"] = lambda: arrow().compute.index_in(asked, known)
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

    calls = {"torchmx": lambda: table(queries), "searchsorted, where": search}
    if keys.is_cpu:
        index, array = pd.Index(keys.numpy()), queries.numpy()
        calls["pandas"] = lambda: torch.from_numpy(index.get_indexer(array))
    if keys.is_cpu and installed("hirola"):
        rival = by_hirola(keys.numpy(), len(keys))
        calls["hirola"] = lambda: torch.from_numpy(rival.get(array))
    return 1, calls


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
        calls = {
            "torchmx": lambda: table_of(keys, values).lookup(keys[:1]),
            "pandas": lambda: pd.Index(keys.numpy()).get_indexer(keys[:1].numpy()),
        }
        if installed("hirola"):
            calls["hirola"] = lambda: by_hirola(keys.numpy(), size)
        return size, calls

    return prepare


def zipf_words(count):
    """A vocabulary of 250,000 words, and a text that has some others too."""
    random = np.random.default_rng(0)
    letters = random.integers(97, 123, (300000, 12), dtype=np.uint8)
    lengths = random.integers(3, 13, len(letters))
    distinct = list({bytes(row[:n]).decode(): 0 for row, n in zip(letters, lengths, strict=True)})
    known = random.permutation(distinct)[:250000].tolist()
    chances = 1 / np.arange(1, len(distinct) + 1)
    ranks = random.choice(len(distinct), count, p=chances / chances.sum())
    return known, " ".join(distinct[rank] for rank in ranks).split()


def words(packed):
    def prepare(device, scale):
        known, text = zipf_words(2**20)
        table, entries = table_of(known, range(len(known))), {w: i for i, w in enumerate(known)}
        pyarrow = arrow()
        array, value_set = pyarrow.array(text), pyarrow.array(known)
        if not packed:
            return len(text), {
                "torchmx": lambda: table(text),
                "dict": lambda: torch.tensor([entries.get(word, -1) for word in text]),
                "Arrow index_in": lambda: pyarrow.compute.index_in(
                    pyarrow.array(text, pyarrow.string()), value_set
                ),
            }
        strings = torchmx.Strings(array)
        calls = {
            "torchmx": lambda: table(strings),
            "Arrow index_in": lambda: pyarrow.compute.index_in(array, value_set),
        }
        if installed("polars"):
            calls |= polars_lookups(known, text)
        if installed("hirola"):  # It takes strings padded to one length.
            padded, rival = np.array(text, "S12"), by_hirola(np.array(known, "S12"), len(known))
            calls["hirola"] = lambda: rival.get(padded)
        if installed("tensorflow"):
            calls["TensorFlow"] = tensorflow_lookup(known, text)
        return len(text), calls

    return prepare


def inserts(device, scale):
    distinct = random_keys(10**6, device)
    keys, values = distinct[torch.randperm(QUERIES) % len(distinct)], torch.arange(QUERIES)
    calls = {
        "torchmx": lambda: torchmx.MutableHashTable(torch.int64, torch.int64, -1).insert(
            keys, values
        ),
        "pandas.factorize": lambda: pd.factorize(keys.numpy()),
    }
    if installed("pyarrow"):
        calls["Arrow dictionary_encode"] = arrow().array(keys.numpy()).dictionary_encode
    if installed("hirola"):
        calls["hirola"] = lambda: by_hirola(keys.numpy(), len(distinct))
    return QUERIES, calls


def repeated_ids(count, device):
    return random_keys(10**6, device)[torch.randint(10**6, (count,), device=device)]


def distinct_values(device, scale):
    ids = repeated_ids(QUERIES, device)
    array = ids.numpy()
    calls = {
        "torchmx": lambda: torchmx.unique(ids),
        "pandas.unique": lambda: pd.unique(array),
        "torch.unique": lambda: torch.unique(ids),
        "NumPy's sort": lambda: by_sorting(array),
    }
    if installed("pyarrow"):
        calls["Arrow"] = arrow().array(array).unique
    if installed("polars"):
        calls["polars"] = polars_on_one_thread().Series(array).unique
    if installed("hirola"):
        calls["hirola"] = lambda: by_hirola(array, 10**6).keys
    return len(ids), calls


def by_sorting(array):
    """NumPy sorts in vectors, which is quicker than its own `unique`."""
    ordered = np.sort(array)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]


def distinct_ids(device, scale):
    ids = repeated_ids(QUERIES * scale, device)
    options = {"return_inverse": True, "return_counts": True}
    calls = {
        "torchmx": lambda: torchmx.unique(ids, **options),
        "torch.unique": lambda: torch.unique(ids, **options),
    }
    if ids.is_cpu:
        calls["pandas.factorize"] = lambda: pd.factorize(ids.numpy())
        calls["NumPy"] = lambda: np.unique(ids.numpy(), **options)
    if ids.is_cpu and installed("pyarrow"):  # It gives no counts, and nor does hirola.
        calls["Arrow dictionary_encode"] = arrow().array(ids.numpy()).dictionary_encode
    if ids.is_cpu and installed("hirola"):
        calls["hirola"] = lambda: by_hirola(ids.numpy(), 10**6)
    if ids.is_cpu and installed("polars"):  # It gives no inverse.
        calls["polars value_counts"] = polars_on_one_thread().Series(ids.numpy()).value_counts
    return len(ids), calls


def distinct_rows(device, scale):
    rows = torch.randint(100, (2**19 * scale, 3), device=device)
    calls = {
        "torchmx": lambda: torchmx.unique(rows, dim=0, return_inverse=True),
        "torch.unique": lambda: torch.unique(rows, dim=0, return_inverse=True),
    }
    if rows.is_cpu and installed("polars"):  # It gives no inverse.
        calls["polars unique"] = polars_on_one_thread().DataFrame(rows.numpy()).unique
    if rows.is_cpu and installed("hirola"):
        calls["hirola"] = lambda: by_hirola(rows.numpy(), len(rows))
    return len(rows), calls


def membership(device, scale):
    tests = random_keys(10**5, device)
    ids = tests[torch.randint(10**5, (QUERIES * scale,), device=device)]
    ids[::2] += 1
    calls = {
        "torchmx": lambda: torchmx.isin(ids, tests),
        "torch.isin": lambda: torch.isin(ids, tests),
    }
    if ids.is_cpu:
        series = pd.Series(ids.numpy())
        calls["pandas"] = lambda: series.isin(tests.numpy())
    if ids.is_cpu and installed("polars"):
        column, among = (polars_on_one_thread().Series(x.numpy()) for x in (ids, tests))
        calls["polars"] = lambda: column.is_in(among.implode())
    if ids.is_cpu and installed("pyarrow"):
        asked, known = (arrow().array(x.numpy()) for x in (ids, tests))
        calls["Arrow"] = lambda: arrow().compute.is_in(asked, known)
    if ids.is_cpu and installed("hirola"):
        calls["hirola"] = lambda: by_hirola(tests.numpy(), len(tests)).contains(ids.numpy())
    return len(ids), calls


def known_ids(count):
    def prepare(device, scale):
        ids, rows = random_keys(10**5, device), torch.randint(10**5, (count,), device=device)
        ours = torchmx.nn.HashEmbedding(10**5, 32, device=device)
        theirs = torch.nn.Embedding(10**5, 32, device=device)
        ours(ids)
        ids = ids[rows]
        return 1, {"torchmx": lambda: ours(ids), "nn.Embedding": lambda: theirs(rows)}

    return prepare


def fbgemm_layer(rows, width):
    """Its backward pass is also its optimizer's step."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        device="cpu",
    )


def sparse_training(device, scale):
    """Batches take turns, so that the rows of rare ids are not in the cache."""
    size, width, shape = 10**6, 16, (2048 * scale, 26)
    ranks = torch.multinomial(1 / torch.arange(1.0, size + 1), 16 * 2048 * scale * 26, True)
    numbered = torch.randperm(size)[ranks].view(-1, *shape).to(device)
    ids, pull = random_keys(size, device), torch.randn(*shape, width, device=device)
    ours = torchmx.nn.HashEmbedding(size, width, sparse=True, device=device)
    theirs = torch.nn.Embedding(size, width, sparse=True, device=device)
    ours(ids)

    def training(layer, kind, batches):
        optimizer, turns = kind(layer.parameters()), itertools.cycle(batches)

        def step():
            optimizer.zero_grad()
            layer(next(turns)).backward(pull)
            optimizer.step()

        return step

    calls = {
        "torchmx": training(ours, torchmx.optim.Adagrad, ids[numbered]),
        "nn.Embedding": training(theirs, torch.optim.Adagrad, numbered),
    }
    if numbered.is_cpu and installed("fbgemm_gpu"):
        fused, turns = fbgemm_layer(size, width), itertools.cycle(numbered.flatten(1))
        offsets = torch.arange(shape[0] * shape[1] + 1)  # Each id is a bag.
        calls["FBGEMM"] = lambda: fused(next(turns), offsets).backward(pull.view(-1, width))
    return 1, calls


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

    def by_numpy():
        tokens, counts = np.unique(torch.cat(batches).numpy(), return_counts=True)
        return tokens[counts.argsort()]

    return 1, {
        "torchmx": lambda: torchmx.nn.IntegerLookup().adapt(batches),
        "Counter": by_counter,
        "NumPy's unique": by_numpy,
    }


def adapting_to_words(device, scale):
    sentences = iter(zipf_words(400_000)[1])
    lists = [list(itertools.islice(sentences, 10 + i % 21)) for i in range(20_000)]

    def by_counter():
        return collections.Counter(itertools.chain.from_iterable(lists)).most_common()

    calls = {"torchmx": lambda: torchmx.nn.StringLookup().adapt(lists), "Counter": by_counter}
    if installed("polars"):
        pl = polars_on_one_thread()
        calls["polars value_counts"] = lambda: pl.Series(
            list(itertools.chain.from_iterable(lists))
        ).value_counts(sort=True)
    if installed("pyarrow"):
        pa = arrow()
        calls["Arrow value_counts"] = lambda: (
            pa.array(lists, pa.list_(pa.string())).flatten().value_counts().sort(by="counts")
        )
    return sum(map(len, lists)), calls


def string_state(device, scale):
    pyarrow = arrow()
    letters = np.random.default_rng(0).integers(97, 123, (1_001_000, 12), dtype=np.uint8)
    words = list(dict.fromkeys(bytes(row[: 6 + i % 7]) for i, row in enumerate(letters)))[: 10**6]
    table, array = table_of(words, range(len(words))), pyarrow.array(words)
    calls = {
        "torchmx": table.state_dict,
        "Arrow's sort": lambda: array.take(pyarrow.compute.sort_indices(array)),
    }
    if installed("polars"):
        calls["polars sort"] = polars_on_one_thread().Series(words).sort
    return len(words), calls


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
    Workload("E1", "HashEmbedding in training, 256 known ids", 0.5, 0.8, known_ids(256)),
    Workload("E2", "The same, 65,536 of 1e5, 32 wide", 0.7, 1.2, known_ids(65536)),
    Workload("E3", "A step of Adagrad on 2,048 x 26 Zipf ids of 1e6", 2.5, 5, sparse_training),
    Workload("R7", "unique, values alone, 2^21 ids of 1e6", 2.2, 4, distinct_values),
    Workload("R8", "StringLookup.adapt on 20,000 lists of words", 1.5, 4, adapting_to_words),
    Workload("F1", "Loading a vocabulary of 1e6 lines", None, None, vocabulary_file),
    Workload("F2", "Loading 400,000 vectors of 100 numbers", 1, 2, vectors_file),
    Workload("N6", "A pandas Categorical of 1e6 rows, 100 strings", 1, 2, categorical_column),
    Workload("N7", "IntegerLookup.adapt on 5,000 batches of 32", 1, 3, adapting),
    Workload("N8", "state_dict() of 1e6 string keys", 1.7, 6, string_state),
]
