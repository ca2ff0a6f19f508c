"""However a tile's draws are shared among passes and loops, each is the one that its rule gives."""

import functools
import math

import pytest
import torch

import torchmx as mx
from torchmx.random import key, split

KEY = key(3)
FROM_GAMMAS = {
    "gamma": mx.sample_gamma,
    "log gamma": functools.partial(mx.sample_gamma, log=True),
    "beta": mx.sample_beta,
    "negative binomial": lambda k, b, **rest: mx.sample_negative_binomial(k, 1 / (1 + b), **rest),
    "generalized": lambda mu, b, **rest: mx.sample_generalized_negative_binomial(mu, 1 / b, **rest),
}
INVERTING = {
    "normal": mx.sample_normal,
    "uniform": lambda a, b, **rest: mx.sample_uniform(a, a + b, **rest),
    "exponential": lambda a, b, **rest: mx.sample_exponential(a, **rest),
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["32", "64"])


def between(low, high, n):
    shares = torch.rand(2, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return low * (shares * math.log(high / low)).exp()


# The squeeze starts at a shape of 1, and float32 ends at 16, 64 or 256.
@dtypes
@pytest.mark.parametrize("shapes", [(0.01, 1.2), (0.7, 20), (10, 2000), (255.99, 256.5)], ids=str)
@pytest.mark.parametrize("name", FROM_GAMMAS)
def test_a_squeezed_tile_equals_calls_too_small_to_be_squeezed(name, shapes, dtype):
    (a, b), keys = between(*shapes, 2400), split(KEY, 2400)
    sample = functools.partial(FROM_GAMMAS[name], dtype=dtype)
    parts = zip(a.split(8), b.split(8), keys.split(8), strict=True)
    expected = torch.cat([sample(x, y, key=own) for x, y, own in parts])
    assert torch.equal(sample(a, b, key=keys), expected)


@dtypes
@pytest.mark.parametrize("name", FROM_GAMMAS | INVERTING)
def test_repeated_parameters_give_the_draws_of_their_copies(name, dtype):
    """Some tiles lie within a row of 1,500, and some span two."""
    sample = functools.partial((FROM_GAMMAS | INVERTING)[name], dtype=dtype, key=KEY)
    a, b = between(0.3, 1000, 12)
    copies = (x[:, None].repeat(1, 1500) for x in (a, b))
    assert torch.equal(sample(a, b, shape=1500), sample(*copies))


@pytest.mark.parametrize("before", [1, 4, 50, 333, 960])
def test_a_run_of_blocks_carries_into_the_high_word_of_the_counter(before, device):
    """A key's third word says how many draws come first. Block 2^32 starts at draw 2^34."""
    low, high = torch.zeros(1200, device=device), torch.ones(1200, device=device)
    starts = torch.arange(2**34 - before, 2**34 - before + 1200)
    keys = torch.cat([KEY.expand(1200, 2), starts[:, None]], 1).to(device)
    draw = functools.partial(torch.ops.torchmx._uniform, shape=[], dtype="float32", check=True)
    assert torch.equal(draw(low, high, keys[0]), draw(low, high, keys))
