"""`permutation` beside its definition in plain Python, and the cipher beside a uniform shuffle."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats
import torch

from tests import oracles
from tests.shuffles import statistics
from tests.support import assert_same, layouts_of
from torchmx import permutation
from torchmx.random import key, keys, split

KEY = key(29)
# The method changes after 2^10, 2^18, 2^24 and 2^36.
SIZES = [1, 2, 5, 52, 1023, 1024, 1025, 2048, 2049, 5000]
LARGE = [*(2**k + step for k in (18, 24, 36) for step in (0, 1)), 10**6, 10**15, 2**61 + 1, 2**62]


@pytest.mark.parametrize("n", [0, *SIZES])
def test_it_is_the_documented_permutation(n, device):
    found = permutation(n, key=KEY.to(device))
    assert found.tolist() == oracles.permuted(KEY, n, range(n))
    assert_same(found.sort().values, torch.arange(n))


@pytest.mark.parametrize("n", LARGE)
def test_any_places_of_a_large_one_can_be_had(n, device):
    index = torch.cat([torch.tensor([0, n - 1]), torch.randint(n, (1500,))])
    found = permutation(n, index=index.to(device), key=KEY)
    assert found.tolist() == oracles.permuted(KEY, n, index.tolist())


@pytest.mark.parametrize("n", [2**18 + 1, 2**24 + 1])
def test_a_large_one_has_each_integer_once(n, real_device):
    assert permutation(n, key=KEY.to(real_device)).bincount(minlength=n).eq(1).all()


@pytest.mark.parametrize("n", SIZES)
def test_an_index_is_that_of_indexing(n, device):
    several = split(split(KEY, 2), 3).to(device)
    whole = permutation(n, key=several)
    assert_same(whole[1, 2], permutation(n, key=several[1, 2]))
    index = torch.randint(-n, n, (3, 1400), device=device)
    for each in (*layouts_of(index), index.short(), index[0, 0], index[:0]):
        assert_same(permutation(n, index=each, key=several), whole[..., each.long()])


@pytest.mark.parametrize("index", [3, [3, -1], range(2, 9, 3), np.arange(4)[::-1], []], ids=str)
def test_an_index_need_not_be_a_tensor(index):
    expected = permutation(9, key=KEY).numpy()[index]
    assert permutation(9, index=index, key=KEY).tolist() == expected.tolist()


def test_with_no_key_it_follows_the_generator():
    first, second = (permutation(99, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(permutation(99), permutation(99))


@pytest.mark.parametrize("n", [0, 9, 10**9])
def test_an_index_out_of_range_is_named_or_marked(n, device):
    index = torch.tensor([[n, -n - 1], [2**63 - 1, -(2**63)]], device=device)
    with pytest.raises(ValueError, match=rf"n is {n} and index\[0, 0\] is {n}"):
        permutation(n, index=index)
    assert permutation(n, index=index, check=False).eq(-1).all()
    with pytest.raises(ValueError, match=f"index.0. is {2**64 - 1}"):
        permutation(n, index=torch.tensor([2**64 - 1], dtype=torch.uint64, device=device))


def test_bad_arguments_are_named():
    for n in (-1, 2**62 + 1):
        with pytest.raises(ValueError, match=rf"n must be from 0 to 2\^62, but is {n}"):
            permutation(n, index=[0])
    for index in (torch.ones(3), [0.5], torch.ones(3).bool(), slice(3)):
        with pytest.raises(TypeError, match="permutation: index must"):
            permutation(3, index=index)
    with pytest.raises(TypeError, match="n must be an integer"):
        permutation(torch.arange(3))


def test_every_order_of_five_is_as_likely(real_device):
    def pvalue(orders):
        counts = (orders.cpu() @ 5 ** torch.arange(5)).unique(return_counts=True)[1]
        return scipy.stats.chisquare(counts).pvalue if len(counts) == math.factorial(5) else 0

    assert pvalue(permutation(5, key=split(KEY, 10**6).to(real_device))) > oracles.FALSE_ALARM
    assert pvalue(torch.randint(64, (10**6, 5)).argsort(stable=True)) < oracles.FALSE_ALARM


@pytest.mark.parametrize("n", [1025, 2049, 2**18 + 1, 2**24 + 1, 2**35 + 10**9, 2**62])
def test_pairs_of_the_ciphers_places_are_independent_even_for_consecutive_seeds(n):
    several = keys(torch.arange(2**17))
    found = statistics.pair_pvalues(lambda index: permutation(n, index=index, key=several), n)
    assert min(found) * len(found) > oracles.FALSE_ALARM


@pytest.mark.parametrize("pairs", [1, 2])
def test_a_cipher_of_fewer_rounds_fails_that_test(pairs):
    def weak(index):
        return torch.tensor(oracles.enciphered(split(KEY, 2**17), 1025, index.numpy(), pairs))

    assert min(statistics.pair_pvalues(weak, 1025)) < oracles.FALSE_ALARM / 100


@pytest.mark.parametrize("n", [1025, 2048])
def test_whole_permutations_have_a_uniform_shuffles_parity_fixed_points_and_ascents(n):
    found = statistics.whole_pvalues(permutation(n, key=split(KEY, 3000)))
    assert min(found) * len(found) > oracles.FALSE_ALARM


def test_one_large_permutation_has_no_order_at_any_lag():
    order = permutation(2**21, key=KEY).numpy()
    for lag, shift in itertools.product((1, 2, 1024, 2048, 2**20), (0, 5, 10, 16)):
        digits = order >> shift & 31
        counts = np.bincount(digits[:-lag] * 32 + digits[lag:])
        assert scipy.stats.chisquare(counts).pvalue > oracles.FALSE_ALARM / 20
