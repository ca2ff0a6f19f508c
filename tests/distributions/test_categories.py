"""The shorter ways that `Categorical` and `Multinomial` take for some inputs."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from torch.testing import assert_close

from torchmx.distributions import Categorical, Multinomial


# Totals up to 200 have a formula of their own, unless they are tensors.
@pytest.mark.parametrize("total", [1, 2, 3, 50, 200, 201])
@pytest.mark.parametrize("name", ["probs", "logits"])
def test_the_entropy_of_a_small_total_is_scipys_and_has_the_general_gradient(name, total):
    probs = torch.tensor([[0.2, 0.3, 0.5], [1e-9, 0.25, 0.75], [0.01, 0.01, 0.98]]).double()
    probs = probs / probs.sum(-1, keepdim=True)
    x = (probs.clone() if name == "probs" else probs.log()).requires_grad_()
    found, general = (Multinomial(n, **{name: x}).entropy() for n in (total, torch.tensor(total)))
    expected = scipy.stats.multinomial.entropy(total, probs.numpy())
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-10)
    slopes = [torch.autograd.grad(entropy.sum(), x)[0] for entropy in (found, general)]
    assert_close(*slopes, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("total", [1, 2, 9])
def test_a_certain_outcome_has_no_entropy_and_a_finite_gradient(total):
    for name, values in [("probs", [0.0, 1, 0]), ("logits", [-math.inf, 3, -math.inf])]:
        x = torch.tensor(values, requires_grad=True)
        entropy = Multinomial(total, **{name: x}).entropy()
        assert entropy == 0 and torch.autograd.grad(entropy, x)[0].isfinite().all()


# Over 1,000 logits in rows shorter than torch's vectors are normalized as columns.
@pytest.mark.parametrize("shape", [(250, 4), (251, 4), (2, 99, 7), (200, 15), (200, 16)], ids=str)
def test_short_rows_are_normalized_and_may_then_be_changed_in_place(shape):
    logits = torch.randn(shape, requires_grad=True)
    distribution, expected = Categorical(logits=logits), scipy.special.softmax(logits.data, -1)
    np.testing.assert_allclose(distribution.logits.detach(), np.log(expected), atol=2e-6)
    np.testing.assert_allclose(distribution.probs.detach(), expected, atol=2e-6)
    assert distribution.probs.is_contiguous()
    distribution.probs[..., 0] = 0
    (slope,) = torch.autograd.grad(distribution.entropy().sum(), logits)
    assert_close(slope[..., 0], torch.zeros(shape[:-1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_logits_of_many_weights_with_zeros_are_their_logarithms(dtype):
    weights = torch.rand(3, 1000, dtype=dtype)
    weights[:, ::2], weights[0, 1], weights[1, 3:] = 0, torch.finfo(dtype).tiny, 0
    distribution = Categorical(weights)
    assert torch.equal(distribution.logits, distribution.probs.log())


def test_weights_are_copied_at_once_though_normalized_later():
    weights = torch.tensor([1.0, 3, 0])
    distribution = Categorical(weights)
    weights.fill_(1)
    assert 2 not in distribution.sample((100,))
    assert distribution.probs.tolist() == [0.25, 0.75, 0]


@pytest.mark.parametrize("bad", [[0, 0], [-1, 2], [math.nan, 1], [math.inf, 1], [3e38, 3e38]])
def test_weights_that_cannot_be_normalized_are_refused(bad):
    with pytest.raises(ValueError, match="Simplex"):
        Categorical(torch.tensor([[1.0, 1], bad]), validate_args=True)
