"""Results of more than 2^31 elements are right at their start, across 2^31 and at their end.

A test takes 3 to 5 GB, but those named for int64, whose kernels write nothing narrower, take 18.
"""

import numpy as np
import pytest
import scipy.stats
import torch

import torchmx
from tests import oracles
from torchmx.random import key

pytestmark = pytest.mark.long

SIZE = 2**31 + 2**20
WINDOW = 4096
PLACES = np.concatenate([np.arange(WINDOW) + at for at in (0, 2**31 - WINDOW // 2, SIZE - WINDOW)])
KEY = key(31)
WEIGHTS = torch.tensor([3.0, 0.0, 1.0, 2.0])


def at_places(result):
    assert result.numel() == SIZE
    return result.view(-1)[torch.from_numpy(PLACES)].cpu().numpy()


def uniforms(stream, places=PLACES):
    """From the heads alone, which decide all but one draw in a billion."""
    words = np.stack(oracles.blocks(KEY, stream, places // 4), axis=-1)
    heads = np.take_along_axis(words, places[..., None] % 4, -1)[..., 0]
    if stream == oracles.RACE:
        heads = oracles.race_heads(KEY, places, heads)
    return (heads + 0.5) / 2**32


def categories_for(weights):
    return np.searchsorted(
        weights.double().cumsum(0) / weights.sum(), uniforms(oracles.MULTINOMIAL)
    )


@pytest.mark.parametrize("draws", [1, 2**20, SIZE // 3])
def test_poisson(draws, real_device):
    period = torch.tensor([0.25, 3.0, 50.0], device=real_device)
    rates = period.expand(SIZE // draws // 3, 3)
    counts = torchmx.sample_poisson(rates, draws, torch.int8, key=KEY)
    expected = scipy.stats.poisson.ppf(uniforms(oracles.POISSON), period.cpu()[PLACES // draws % 3])
    assert np.array_equal(at_places(counts), expected)


def test_a_bad_rate_is_named_past_2_to_the_31(real_device):
    rates = torch.zeros(SIZE, dtype=torch.int8, device=real_device)
    rates[-2] = -1
    with pytest.raises(ValueError, match=rf"lam\[{SIZE - 2}\] is -1"):
        torchmx.sample_poisson(rates, dtype=torch.int8)


@pytest.mark.parametrize("draws", [1, 2**10, SIZE])
def test_multinomial(draws, real_device):
    weights = WEIGHTS.to(real_device).expand(SIZE // draws, 4)
    samples = torchmx.sample_multinomial(weights, draws, dtype=torch.int8, key=KEY)
    assert np.array_equal(at_places(samples), categories_for(WEIGHTS))


def test_a_row_of_more_than_2_to_the_31_categories(real_device):
    weights = torch.zeros(SIZE, dtype=torch.bfloat16, device=real_device)
    places = torch.tensor([5, 2**31 - 1, 2**31, SIZE - 1])
    weights[places] = 1
    quarters = (oracles.uniforms(KEY, oracles.MULTINOMIAL, 50) * 4).astype(int)
    assert torch.equal(torchmx.multinomial(weights, 50, True, key=KEY).cpu(), places[quarters])


def test_a_lookup(real_device):
    rows = np.arange(SIZE // 2**10)
    initializer = torchmx.TensorInitializer(rows[::2], (rows[::2] % 101).astype(np.int8))
    table = torchmx.HashTable(initializer, -1).to(real_device)
    values = table(torch.tensor(rows, device=real_device)[:, None].expand(-1, 2**10))
    asked = PLACES // 2**10
    assert np.array_equal(at_places(values), np.where(asked % 2, -1, asked % 101))


def test_a_lookup_of_wide_values(real_device):
    wide = (torch.arange(3 * 2**10) % 101).to(torch.int8).view(3, 2**10)
    table = torchmx.HashTable(torchmx.TensorInitializer([0, 1, 2], wide), -1).to(real_device)
    values = table(torch.arange(SIZE // 2**10, device=real_device) % 3)
    assert np.array_equal(at_places(values), PLACES % (3 * 2**10) % 101)


@pytest.mark.parametrize("draws", [2**10, SIZE])
def test_logits_in_int64(draws, real_device):
    logits = torch.tensor([1.0, -5.0, 1.0, -torch.inf, 1.0, 1.0], device=real_device)
    batch = logits.expand(SIZE // draws, 6)
    samples = torchmx.sample_categorical(batch, draws, top_k=4, key=KEY)
    assert np.array_equal(at_places(samples), categories_for((logits == 1).cpu()))


def test_no_replacement_in_int64(real_device):
    weights = torch.arange(1.0, 9.0)
    samples = torchmx.multinomial(weights.to(real_device).expand(SIZE // 8, 8), 8, key=KEY)
    times = -np.log1p(-uniforms(oracles.RACE).reshape(-1, 8)) / weights.numpy()
    assert np.array_equal(at_places(samples), times.argsort().ravel())


def test_alias_in_int64(real_device):
    samples = torchmx.AliasSampler([1, 1, 1, 1]).to(real_device).sample(SIZE, key=KEY)
    assert np.array_equal(at_places(samples), (uniforms(oracles.ALIAS) * 4).astype(int))


def test_integers(real_device):
    draws = torchmx.sample_integers(0, 100, SIZE, torch.int8, key=KEY.to(real_device))
    assert np.array_equal(at_places(draws), (uniforms(oracles.INTEGERS) * 100).astype(int))


def test_bernoulli_and_dropout(real_device):
    words = uniforms(oracles.BERNOULLI, PLACES // 4) * 2**32
    expected = words.astype(np.int64) >> 8 * (PLACES % 4) & 255 < 128
    trials = torchmx.sample_bernoulli(0.5, SIZE, key=KEY.to(real_device))
    assert np.array_equal(at_places(trials), expected)
    ones = torch.ones(1, dtype=torch.float16, device=real_device).expand(SIZE)
    assert np.array_equal(at_places(torchmx.dropout(ones, key=KEY)), 2 * ~expected)


def test_a_permutation_in_int64(real_device):
    order = torchmx.permutation(SIZE, key=KEY.to(real_device))
    assert at_places(order).tolist() == oracles.permuted(KEY, SIZE, PLACES)
