"""An impossible size is refused at once, in a process whose memory is capped."""

import json
import re
import resource
import tempfile
from pathlib import Path

import pytest
import torch

import torchmx as mx
from tests.support import run_python

pytestmark = pytest.mark.memory

ONES, KEY = torch.ones(3), mx.random.key(0)


def wide(n, dtype=torch.float32):
    """A tensor of any size in no memory."""
    return torch.ones(1, dtype=dtype).expand(n)


def static():
    return mx.HashTable(mx.TensorInitializer([1], [2]), 0)


def mutable():
    return mx.MutableHashTable(torch.int64, torch.int64, 0)


def from_file(**options):
    with tempfile.NamedTemporaryFile("w") as file:
        print("word", file=file, flush=True)
        return mx.index_table_from_file(file.name, **options)


CALLS = {
    "sample_poisson, shape": lambda n: mx.sample_poisson(ONES, n),
    "sample_poisson, shape of three": lambda n: mx.sample_poisson(ONES, (n, n, n)),
    "sample_poisson, lam": lambda n: mx.sample_poisson(wide(n)),
    "sample_multinomial, shape": lambda n: mx.sample_multinomial(ONES / 3, n, True),
    "sample_multinomial, rows": lambda n: mx.sample_multinomial(wide(n)[:, None]),
    "sample_multinomial, categories": lambda n: mx.sample_multinomial(wide(n), dtype="int64"),
    "sample_categorical, shape": lambda n: mx.sample_categorical(ONES, n),
    "sample_categorical, distinct": lambda n: mx.sample_categorical(ONES, n, replacement=False),
    "sample_categorical, categories": lambda n: mx.sample_categorical(wide(n), top_p=0.5),
    "categorical_log_prob": lambda n: mx.categorical_log_prob(ONES, wide(n, torch.int64)),
    "categorical_log_softmax": lambda n: mx.categorical_log_softmax(wide(n)),
    "categorical_bitmask": lambda n: mx.categorical_bitmask(wide(n)[:, None]),
    "penalize_": lambda n: mx.penalize_(ONES.clone(), wide(n, torch.int64)),
    "multinomial, num_samples": lambda n: mx.multinomial(ONES, n, True),
    "multinomial, distinct": lambda n: mx.multinomial(ONES, n),
    "multinomial, categories": lambda n: mx.multinomial(wide(n), 2),
    "poisson, input": lambda n: mx.poisson(wide(n)),
    "Categorical.sample": lambda n: mx.distributions.Categorical(ONES).sample([n]),
    "Poisson.sample": lambda n: mx.distributions.Poisson(ONES).sample([n]),
    "AliasSampler, weights": lambda n: mx.AliasSampler(wide(n)),
    "AliasSampler.sample": lambda n: mx.AliasSampler(ONES).sample(n),
    "WeightedRandomSampler": lambda n: next(iter(mx.WeightedRandomSampler(ONES, n, False))),
    "sample_bernoulli": lambda n: mx.sample_bernoulli(0.5, n),
    "sample_integers": lambda n: mx.sample_integers(0, 9, n),
    "dropout": lambda n: mx.dropout(wide(n)),
    "permutation": lambda n: mx.permutation(n),
    "permutation, index": lambda n: mx.permutation(9, index=wide(n, torch.int64)),
    "sample_segments, k": lambda n: mx.sample_segments(torch.tensor([0, n]), n),
    "sample_segments, offsets": lambda n: mx.sample_segments(wide(n, torch.int64), 1),
    "split": lambda n: mx.random.split(KEY, n),
    "fold_in": lambda n: mx.random.fold_in(KEY, wide(n, torch.int64)),
    "reshape_like": lambda n: mx.reshape_like(wide(n), wide(n)),
    "HashTable, keys": lambda n: mx.HashTable(mx.TensorInitializer(*[wide(n, torch.int64)] * 2), 0),
    "HashTable, a range": lambda n: mx.TensorInitializer(range(n), range(n)),
    "num_oov_indices": lambda n: mx.nn.IntegerLookup([1], num_oov_indices=n),
    "lookup": lambda n: static()(wide(n, torch.int64)),
    "MutableHashTable, default_value": lambda n: mx.MutableHashTable(str, torch.float32, wide(n)),
    "insert": lambda n: mutable().insert(*[wide(n, torch.int64)] * 2),
    "reserve": lambda n: mutable().reserve(n),
    "vocab_size": lambda n: from_file(vocab_size=n),
    "HashEmbedding, num_embeddings": lambda n: mx.nn.HashEmbedding(n, 8),
    "HashEmbedding, embedding_dim": lambda n: mx.nn.HashEmbedding(8, n),
    "HashEmbedding, num_oov_buckets": lambda n: mx.nn.HashEmbedding(8, 8, num_oov_buckets=n),
}
# These numbers only bound something, and cost nothing.
FREE = {
    "places of a permutation": lambda n: mx.permutation(n, index=[0]),
    "a long segment": lambda n: mx.sample_segments(torch.tensor([0, n]), 3),
    "RandomSampler": lambda n: next(iter(mx.RandomSampler(range(n)))),
    "top_k": lambda n: mx.sample_categorical(ONES, top_k=n),
    "an empty shape": lambda n: mx.sample_poisson(ONES, (n // 8, 0)),
    "num_oov_buckets": lambda n: from_file(num_oov_buckets=n)(["other"]),
    "max_tokens": lambda n: mx.nn.IntegerLookup(max_tokens=n).adapt([1]),
    "num_samples of a stream": lambda n: next(iter(mx.WeightedRandomSampler(ONES, n))),
}
# Too much for the cap, for any machine, and to count its bytes in 64 bits.
SIZES = [2**38, 2**50, 2**62]


def kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def attempt(call, size):
    """The error, and the megabytes that were touched on the way to it."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, error = kilobytes("VmRSS"), None
    try:
        call(size)
    except Exception as caught:
        error = f"{type(caught).__name__}: {caught}"
    return error, (kilobytes("VmHWM") - before) / 1024


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(run_python("-m", __name__))


@pytest.mark.parametrize("name", CALLS)
def test_an_impossible_size_is_refused_before_memory_fills(name, outcomes):
    # A size that only memory forbids gets torch's own error, which gives the bytes or the shape.
    clear = r"\w*ValueError: |RuntimeError: .*(allocate \d+ bytes|overflow)"
    for error, megabytes in outcomes[name]:
        assert re.match(clear, error or "no error"), error
        assert megabytes < 50


@pytest.mark.parametrize("name", FREE)
def test_a_huge_bound_costs_nothing(name, outcomes):
    assert all(error is None and megabytes < 50 for error, megabytes in outcomes[name])


if __name__ == "__main__":
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, (1024 * kilobytes("VmSize") + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # A call that grinds on ends the process.
    print(json.dumps({k: [attempt(f, n) for n in SIZES] for k, f in (CALLS | FREE).items()}))
