"""Every SIMD path equals the portable one, on both sides of each lane and tile boundary."""

import pytest
import torch

import torchmx as mx
from torchmx._backend import cpu
from torchmx._backend.devices import cpu_tensors_on
from torchmx.random import key, split

# Of vectors, Philox batches, blocks of weights, short rows and tiles.
BOUNDARIES = [4, 8, 16, 24, 32, 48, 64, 96, 128, 224, 256, 512, 960, 1024, 1920]
SIZES = [1, 2, *sorted({size + step for size in BOUNDARIES for step in (-1, 0, 1)})]
FEW = [1, 3, 8, 15, 16, 17, 19, 31, 33, 61, 65]
KEY = key(5)


def poisson(n):
    for top in (0.4, 11, 300, 1e12):
        for dtype in (torch.float16 if top < 1e4 else torch.bfloat16, torch.float32, torch.float64):
            yield mx.sample_poisson((torch.rand(n) * top).to(dtype), dtype="int64", key=KEY)
    yield mx.sample_poisson(torch.rand(3) * 20, n, key=KEY)
    yield mx.sample_poisson(torch.rand(n) * 20, 3, key=split(KEY, n))


def continuous(n):
    for dtype in (torch.float16, torch.float32, torch.float64):
        yield mx.sample_uniform(-1.0, torch.rand(n), dtype=dtype, key=KEY)
        yield mx.sample_exponential(torch.rand(2) + 1, n, dtype, key=KEY)


def gammas(n):
    a, b = 10 ** (torch.rand(2, n) * 5 - 2)
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for sample in (mx.sample_normal, mx.sample_gamma, mx.sample_beta):
            yield sample(a, b, (), dtype, key=KEY)
        yield mx.sample_dirichlet(a, 3, dtype, key=KEY)
    yield mx.sample_dirichlet(torch.rand(n, 3) + 0.01, key=split(KEY, n))


def counts(n):
    for top in (20, 3000, 10**12):
        totals, chances = torch.randint(top, (n,)), torch.rand(n) * 0.99 + 0.01
        yield mx.sample_binomial(totals, chances, key=KEY)
        yield mx.sample_negative_binomial(totals / 7, chances, dtype="int64", key=KEY)
        yield mx.sample_counts(top, chances, 3, key=KEY)
        yield mx.sample_counts(totals, torch.rand(n, 5), key=split(KEY, n))


def training(n):
    x = torch.rand(n)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        yield mx.sample_bernoulli(x.to(dtype), key=KEY)
        yield mx.dropout(x.repeat(4).to(dtype), 0.3, key=KEY)
        yield mx.sample_truncated_normal(0, 1, -2, 2, n, dtype, key=KEY)
        yield mx.sample_truncated_normal(x * 9, x.flip(0), -1, 2, (), dtype, key=KEY)
    for high in (10**8, 3 * 10**9, 10**19 // 2, (2 ** (x * 62)).long()):
        yield mx.sample_integers(0, high, () if torch.is_tensor(high) else n, key=KEY)


def shuffles(n):
    for length in (n, 2100, 2**37):
        yield mx.permutation(length, index=torch.arange(n), key=KEY)
    offsets, weights = torch.tensor([0, n, n + 1500]), torch.rand(n + 1500)
    for given in (None, weights):
        for replacement in (False, True):
            yield from mx.sample_segments(offsets, n, given, replacement=replacement, key=KEY)


def weights(n):
    for few in FEW:
        for dtype in (torch.float32, torch.float64):
            yield mx.sample_multinomial(torch.rand(few, n, dtype=dtype), key=KEY)
            yield mx.sample_multinomial(torch.rand(n, few, dtype=dtype), 2, key=KEY)
            yield mx.sample_multinomial(torch.rand(2, n, dtype=dtype), few, key=KEY)
        yield mx.sample_multinomial(torch.ones(19, few), n, key=KEY)
        yield mx.multinomial(torch.rand(few, n) + 0.01, min(n, few), key=KEY)
    yield mx.multinomial(torch.rand(2, n) + 0.01, n, key=KEY)
    yield mx.AliasSampler(torch.rand(n)).sample(n, key=KEY)


def logits(n):
    for options in ({}, {"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.1}, {"temperature": 0}):
        for dtype in (torch.bfloat16, torch.float32, torch.float64):
            for shape, draws in (((17, n), 1), ((1, n), 8), ((n, 10), 1), ((2, 10), n)):
                yield mx.sample_categorical(torch.randn(shape).to(dtype), draws, key=KEY, **options)


def scores(n):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        for shape in ((19, n), (n, 10)):
            x = torch.randn(shape).to(dtype)
            kept, samples = mx.categorical_bitmask(x, top_p=0.8), x.argmax(-1, keepdim=True)
            yield from (kept, mx.sample_categorical(x, bitmask=kept, key=KEY))
            yield mx.penalize_(x.clone(), torch.randint(shape[1], shape), repetition=1.5)
            for filters in ({}, {"bitmask": kept}, {"top_k": 3}):
                given = mx.categorical_log_prob(
                    x.requires_grad_(), samples, get_entropy=True, **filters
                )
                table = mx.categorical_log_softmax(x, **filters)
                yield from (*given, table)
                yield from torch.autograd.grad([y.sum() for y in (*given, table.exp())], x)


def count_scores(n):
    for dtype in (torch.float32, torch.float64):
        sizes, logits = ((torch.rand(n, dtype=dtype) * 4).requires_grad_() for _ in range(2))
        observed = torch.randint(9, (n,))
        for model in (
            mx.distributions.Poisson(sizes + 1),
            mx.distributions.NegativeBinomial(sizes + 1, logits=logits - 2),
        ):
            yield (scores := model.log_prob(observed))
            yield from torch.autograd.grad(scores.sum(), sizes)
        yield from torch.autograd.grad(
            mx.sample_beta(sizes, logits, (), dtype, key=KEY).sum(), sizes
        )


def tables(n):
    keys = torch.randperm(4 * n)[:n]
    yield mx.HashTable(mx.TensorInitializer(keys, keys * 3), -1)(torch.randint(4 * n, (n,)))
    words = [str(x) for x in keys.tolist()]
    yield mx.HashTable(mx.TensorInitializer(words, keys), -1)([*words[1:], "absent"])


def results_on(simd, calls, n):
    torch.manual_seed(n)
    with cpu_tensors_on(cpu.Cpu(simd)):
        return list(calls(n))


def test_each_path_has_its_own_kernels():
    """They are compiled from the same C++, with the same module names in it."""
    addresses = [x for simd in cpu.AVAILABLE for x in cpu.Cpu(simd).entries.values()]
    assert len(set(addresses)) == len(addresses)


@pytest.mark.parametrize(
    "calls", [poisson, continuous, gammas, counts, training, shuffles, weights, logits, tables]
)
@pytest.mark.parametrize("simd", cpu.AVAILABLE[:-1])
def test_a_path_equals_the_portable_one(simd, calls):
    for n in SIZES:
        pairs = zip(results_on(simd, calls, n), results_on("portable", calls, n), strict=True)
        for index, (actual, expected) in enumerate(pairs):
            assert torch.equal(actual, expected), f"size {n}, call {index}"


@pytest.mark.parametrize("calls", [scores, count_scores])
@pytest.mark.parametrize("simd", cpu.AVAILABLE[:-1])
def test_log_probabilities_equal_the_portable_ones_to_rounding(simd, calls):
    for n in SIZES:
        torch.testing.assert_close(results_on(simd, calls, n), results_on("portable", calls, n))
