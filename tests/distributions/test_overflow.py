"""A gradient overflows, but for a slope that is itself past the range of its dtype."""

import math

import pytest
import torch

from tests.support import FLOATS
from torchmx import sample_categorical, sample_multinomial
from torchmx.distributions import Binomial, Categorical, Poisson


def largest(dtype):
    return pytest.approx(torch.finfo(dtype).max, rel=1e-3)


def test_a_float16_softmax_over_a_vocabulary_has_finite_gradients(real_device):
    logits = torch.randn(64, 50257, device=real_device).half().requires_grad_()
    probs = logits.softmax(-1)
    policy = Categorical(probs)
    for log_probs in (policy.log_prob(policy.sample()), sample_multinomial(probs, (), True)[1]):
        assert log_probs.min() < -math.log(65504)
        assert torch.autograd.grad(log_probs.sum(), logits, retain_graph=True)[0].isfinite().all()


SCORES = {
    "Categorical": lambda p: Categorical(torch.stack([p, 1 - p.detach()])).log_prob(
        torch.tensor(0)
    ),
    "Binomial": lambda p: Binomial(1, p).log_prob(torch.tensor(1)),
    "Poisson": lambda p: Poisson(p).log_prob(torch.ones((), dtype=p.dtype)),
}


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_only_the_slope_is_capped_and_only_if_the_gradient_would_overflow(name, dtype, device):
    info = torch.finfo(dtype)

    def gradient(p, pull):
        p = torch.tensor(p, dtype=dtype, device=device, requires_grad=True)
        score = SCORES[name](p)
        return torch.autograd.grad(score, p, torch.full_like(score, pull))[0].item()

    steep = info.tiny / 64  # Its reciprocal is 16 times the largest number.
    assert gradient(steep, 1) == largest(dtype) == -gradient(steep, -1) == 2 * gradient(steep, 0.5)
    assert gradient(steep, 2**-6) == pytest.approx(1 / info.tiny, rel=2e-3)
    assert not math.isfinite(gradient(steep, 2))
    assert not math.isfinite(gradient(0.125, info.max / 2))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (5,)])
def test_the_gradient_of_a_drawn_probability_overflows(dtype, shape):
    probs = torch.full((4,), 0.25, dtype=dtype, requires_grad=True)
    log_probs = sample_multinomial(probs, shape, True)[1]
    log_probs.backward(torch.full_like(log_probs, torch.finfo(dtype).max / 2))
    assert probs.grad.max() == math.inf


@pytest.mark.usefixtures("fresh_compiler")
def test_the_rest_of_a_float16_row_keeps_its_gradient_in_every_backward_pass():
    def score(probs):
        return Categorical(probs, validate_args=False).log_prob(torch.tensor(1))

    probs = torch.tensor([1, 1e-6], dtype=torch.float16, requires_grad=True)
    compiled = torch.compile(score, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(function(probs), probs)[0] for function in (score, compiled)]
    gradients.append(torch.func.grad(score)(probs))
    assert [gradient.tolist() for gradient in gradients] == [[-1, 65504]] * 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("least", [0.0, 0.25])
def test_an_overflow_in_the_loss_is_not_hidden_from_a_gradient_scaler(dtype, least):
    values = torch.tensor([1 - least, least], dtype=dtype, requires_grad=True)
    outcomes = torch.tensor([0, 1])
    for log_probs in [
        Categorical(values).log_prob(outcomes),
        Categorical(logits=values).log_prob(outcomes),
        sample_multinomial(values, 2, True)[1],
        sample_categorical(values, 2, True, temperature=0.5)[1],
    ]:
        (gradient,) = torch.autograd.grad(log_probs, values, torch.full_like(log_probs, math.inf))
        assert not gradient.isfinite().all()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_gradient(strict):
    class Entropy(torch.nn.Module):
        def forward(self, probs):
            return Categorical(probs, validate_args=False).entropy()

    probs = torch.tensor([1.0, 3], requires_grad=True)
    exported = torch.export.export(Entropy(), (probs,), strict=strict).module()
    gradients = [torch.autograd.grad(module(probs), probs) for module in (exported, Entropy())]
    torch.testing.assert_close(*gradients)
