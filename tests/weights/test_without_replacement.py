"""Draws without replacement, from logits and from weights."""

import itertools
import math

import numpy as np
import pytest
import torch

import torchmx
from tests import oracles
from torchmx import sample_categorical
from torchmx.random import key, split


def from_logits(weights, draws, **options):
    return sample_categorical(weights.double().log(), draws, replacement=False, **options)


both = pytest.mark.parametrize("draw", [from_logits, torchmx.multinomial])


@both
def test_every_order_has_its_probability(draw, device):
    weights = [1.0, 2.0, 0.0, 4.0, 9.0]
    orders = list(itertools.permutations([0, 1, 3, 4], 3))
    chances = [
        math.prod(
            weights[x] / (16 - sum(weights[y] for y in order[:i])) for i, x in enumerate(order)
        )
        for order in orders
    ]
    samples = draw(torch.tensor(weights, device=device).expand(60000, 5), 3, key=key(1)).cpu()
    observed = np.array([(samples == torch.tensor(order)).all(1).sum() for order in orders])
    assert observed.sum() == 60000
    assert oracles.chi_square_pvalue(observed, chances) > oracles.FALSE_ALARM


@both
@pytest.mark.parametrize("power", [1, 8, 40])
@pytest.mark.parametrize(("width", "draws"), [(7, 5), (1000, 2), (20011, 100), (1200, 1000)])
def test_the_order_inverts_the_documented_race(width, draws, power, draw, device):
    weights = torch.rand(3, width, dtype=torch.float64) ** -power
    weights[:, 3::9] = 0
    uniform = oracles.uniforms(key(2), oracles.RACE, 3 * width).reshape(3, width)
    expected = [
        oracles.race_order(*pair)[:draws]
        for pair in zip(weights.log().numpy(), uniform, strict=True)
    ]
    assert draw(weights.to(device), draws, key=key(2)).tolist() == np.stack(expected).tolist()


@both
@pytest.mark.parametrize("side", [-1, 1])
def test_a_boundary_between_two_racers(side, draw, device):
    times = -np.log1p(-oracles.uniforms(key(3), oracles.RACE, 40000).reshape(-1, 2))
    weights = torch.tensor(times * [1, 1 + side * 1e-10], device=device)
    assert (draw(weights, 2, key=key(3))[:, 0] == (side > 0)).all()


def race_of_logits(logits, draws, seed):
    uniform = oracles.uniforms(key(seed), oracles.RACE, logits.numel()).reshape(logits.shape)
    luck, values = -np.log(-np.log1p(-uniform)), logits.double().numpy()
    # Where a score absorbs the luck, equal logits go in the order of their luck.
    return np.lexsort((-luck, -values, -(values + luck)))[:, :draws].tolist()


@pytest.mark.parametrize("draws", [17000, 40000])
@pytest.mark.parametrize("low", [0.0, -1e4, -1e9, -1e38])
def test_a_crowded_race_keeps_its_order_among_clusters_of_logits(low, draws, real_device):
    logits = torch.randn(2, 40000).round()
    logits[:, ::2] = low
    samples = sample_categorical(logits.to(real_device), draws, replacement=False, key=key(4))
    assert samples.tolist() == race_of_logits(logits, draws, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("low", [-100.0, -1e4, -1e9, -1e38])
def test_a_race_goes_on_among_finite_masks_once_the_live_logits_are_drawn(low, dtype, device):
    logits = torch.full((3, 9001), low, dtype=dtype)
    logits[1] += torch.randn(9001)
    logits[2, 1::2] *= 2
    logits[:, 5::1000] = torch.randn(3, 9, dtype=dtype)
    samples = sample_categorical(logits.to(device), 20, replacement=False, key=key(5))
    assert samples.tolist() == race_of_logits(logits, 20, 5)


@pytest.mark.parametrize("draws", [20, 400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_race_goes_on_among_tiny_weights_once_the_others_are_drawn(dtype, draws, device):
    weights = torch.finfo(dtype).tiny * 4 * torch.rand(2, 9001, dtype=dtype)
    weights[:, ::3], weights[:, 5::1000] = 0, 1
    uniform = oracles.uniforms(key(7), oracles.RACE, weights.numel()).reshape(weights.shape)
    pairs = zip(weights.double().log().numpy(), uniform, strict=True)
    expected = [oracles.race_order(*pair)[:draws].tolist() for pair in pairs]
    assert torchmx.multinomial(weights.to(device), draws, key=key(7)).tolist() == expected


@both
@pytest.mark.parametrize("scale", [1e-320, 1, 1e300])
@pytest.mark.parametrize(("width", "draws"), [(2, 2), (5, 3), (64, 40), (200, 150)])
def test_rows_that_span_more_than_float32_keep_the_order(width, draws, scale, draw, device):
    weights = scale * 10 ** (-(300 if scale >= 1 else 2) * torch.rand(90, width).double())
    weights[::3] = scale * (torch.rand(width).double() + 1)
    weights[:, 4::7] = 0
    uniform = oracles.uniforms(key(6), oracles.RACE, weights.numel()).reshape(weights.shape)
    pairs = zip(weights.log().numpy(), uniform, strict=True)
    expected = np.stack([oracles.race_order(*pair)[:draws] for pair in pairs])
    assert draw(weights.to(device), draws, key=key(6)).tolist() == expected.tolist()


def test_weights_of_any_range_keep_their_order(device):
    weights = torch.tensor([1e-200, 5e-324, 1e308, 0, 1], dtype=torch.float64, device=device)
    assert torchmx.multinomial(weights, 4).tolist() == [2, 4, 0, 1]


def test_equal_logits_far_below_the_largest_are_still_shuffled(device):
    logits = torch.tensor([0, -1e30, -1e30, -1e30], device=device).expand(3000, 4)
    second = sample_categorical(logits, 2, replacement=False, key=key(4))[:, 1]
    observed = second.bincount()[1:].cpu().numpy()
    assert oracles.chi_square_pvalue(observed, [1 / 3] * 3) > oracles.FALSE_ALARM


@pytest.mark.parametrize("draws", [3, 6])
def test_log_probabilities_are_conditional_on_the_earlier_draws(draws, device):
    logits = torch.tensor([0, -40, 1, -math.inf, -41, 2, -90, -500], device=device)
    logits.requires_grad_()
    options = {"temperature": 0.5, "top_k": 6, "replacement": False}
    samples, log_probs = sample_categorical(logits, draws, True, **options)
    left = logits.detach().double().requires_grad_()
    gone, expected = [3, 7], []
    for sample in samples.tolist():
        scores = (left / 0.5).index_fill(0, torch.tensor(gone, device=device), -math.inf)
        expected.append(scores.log_softmax(0)[sample])
        gone.append(sample)
    torch.testing.assert_close(log_probs, torch.stack(expected).float())
    log_probs.sum().backward()
    sum(expected).backward()
    torch.testing.assert_close(logits.grad, left.grad.float())


@pytest.mark.parametrize("padding", [0, 200])
def test_too_few_categories_are_named_or_marked(padding, device):
    weights = torch.tensor([[1, 1, 1, 1], [0, 5, 0, 1]], device=device)
    weights = torch.nn.functional.pad(weights, (0, padding))
    with pytest.raises(ValueError, match=r"draw 3 .* row input\[1\], which has 2 positive weights"):
        torchmx.multinomial(weights, 3)
    with pytest.raises(ValueError, match=r"draw 3 .* row logits\[0\], which has 2 left"):
        from_logits(weights, 3, top_p=0.5)
    with pytest.raises(ValueError, match=r"draw 999 .* which has 4 positive"):
        torchmx.multinomial(weights, 999)
    for draw in (from_logits, torchmx.multinomial):
        assert (draw(weights, 3, check=False) < 0).tolist() == [[False] * 3, [True] * 3]


def test_a_row_follows_its_own_key(device):
    weights, keys = torch.rand(4, 333, device=device), split(key(6), 4)
    alone = torchmx.multinomial(weights[2], 9, key=keys[2])
    assert torch.equal(torchmx.multinomial(weights, 9, key=keys)[2], alone)


LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("logits", "temperature", "last_two"),
    [
        ([1, 0, LOWEST, LOWEST], 0.7, [-math.log(2), 0]),
        ([1, 0, -1e30, -1e30], 1.0, [-math.log(2), 0]),
        ([0, -10, -20], 1e-38, [0, 0]),
    ],
)
def test_log_probabilities_hold_among_very_low_logits(logits, temperature, last_two, device):
    logits = torch.tensor(logits, dtype=torch.float32, device=device)
    options = {"temperature": temperature, "replacement": False}
    log_probs = sample_categorical(logits, len(logits), True, **options)[1]
    assert log_probs[-2:].tolist() == pytest.approx(last_two, abs=1e-6)


@pytest.mark.parametrize("replacement", [True, False])
def test_the_lowest_float_masks_as_minus_infinity_does(replacement, device):
    def gradients(mask):
        logits = torch.tensor([1, 0, 0.5, mask], device=device, requires_grad=True)
        temperature = torch.tensor(0.7, requires_grad=True)
        options = {"temperature": temperature, "replacement": replacement, "key": key(1)}
        total = sample_categorical(logits, 2, True, **options)[1].sum()
        return torch.autograd.grad(total, [logits, temperature])

    torch.testing.assert_close(gradients(LOWEST), gradients(-math.inf))


def test_the_conditional_gradient_in_the_temperature_is_the_slope():
    def total(logits, temperature):
        options = {"temperature": temperature, "replacement": False, "key": key(2)}
        return sample_categorical(logits, 4, True, **options)[1]

    logits = torch.tensor([[1, 1, 0.5, -2, 1, 0], [0, 3, -math.inf, 1, 2, -900]]).double()
    temperature = torch.tensor([0.7, 1.5]).double()
    assert torch.autograd.gradcheck(total, [logits.requires_grad_(), temperature.requires_grad_()])
