"""Training under float16 autocast and GradScaler, through each differentiable op and class.

The loss is large enough that the first scales overflow. The scaler must see that, and the gradient
at the scale where it settles must be float32's.
"""

import inspect

import pytest
import torch
from torch.distributions import kl_divergence
from torch.nn.functional import softplus

import torchmx as mx
from tests.support import jit_trace
from torchmx import distributions as ours
from torchmx.random import key

ROWS, WIDTH = 8, 4
ACTIONS = torch.arange(ROWS) % WIDTH
COUNTS = torch.arange(ROWS * WIDTH).view(ROWS, WIDTH) % WIDTH  # Each row sums to 6.
SHARES = (COUNTS + 1) / 10


def positive(x):
    return softplus(x) + 0.5


def drawn(sample, *parameters, **options):
    return sample(*parameters, (), parameters[0].dtype, key=key(1), **options)


MODELS = {
    "Normal": lambda x: ours.Normal(x, positive(-x)),
    "Gamma": lambda x: ours.Gamma(positive(x), positive(-x)),
    "Beta": lambda x: ours.Beta(positive(x), positive(-x)),
    "Dirichlet": lambda x: ours.Dirichlet(positive(x)),
    "Poisson": lambda x: ours.Poisson(positive(x)),
    "Binomial": lambda x: ours.Binomial(6, logits=x),
    "Binomial of probs": lambda x: ours.Binomial(6, x.sigmoid()),
    "NegativeBinomial": lambda x: ours.NegativeBinomial(positive(-x), logits=x),
    "NegativeBinomial of probs": lambda x: ours.NegativeBinomial(positive(-x), x.sigmoid()),
    "Categorical": lambda x: ours.Categorical(logits=x),
    "Categorical of probs": lambda x: ours.Categorical(x.softmax(-1)),
    "Multinomial": lambda x: ours.Multinomial(6, logits=x),
    "Multinomial of probs": lambda x: ours.Multinomial(6, x.softmax(-1)),
}


def value_for(model):
    if isinstance(model, ours.Categorical):
        return ACTIONS
    return COUNTS if model.support.is_discrete else SHARES


MEMBERS = {
    "log_prob": lambda build, x: build(x).log_prob(value_for(build(x))),
    "expanded": lambda build, x: (
        build(x).expand((2, *build(x).batch_shape)).log_prob(value_for(build(x)))
    ),
    "entropy": lambda build, x: build(x).entropy(),
    "perplexity": lambda build, x: build(x).perplexity(),
    "mean": lambda build, x: build(x).mean,
    "stddev": lambda build, x: build(x).stddev,
    "probs": lambda build, x: build(x).probs,
    "logits": lambda build, x: build(x).logits,
    "cdf": lambda build, x: build(x).cdf(SHARES),
    "rsample": lambda build, x: build(x).rsample(key=key(2)),
    "kl_divergence": lambda build, x: kl_divergence(build(x), build(x.flip(0) / 2)),
}


def has(build, member):
    x = torch.zeros(ROWS, WIDTH, requires_grad=True)
    try:
        result = member(build, x)
        return result.requires_grad and torch.autograd.grad(result.sum(), x) is not None
    except (NotImplementedError, AttributeError, TypeError):
        return False


CALLS = {
    "sample_uniform": lambda x: drawn(mx.sample_uniform, x, x + positive(x)),
    "sample_normal": lambda x: drawn(mx.sample_normal, x, positive(x)),
    "sample_exponential": lambda x: drawn(mx.sample_exponential, positive(x)),
    "sample_gamma": lambda x: drawn(mx.sample_gamma, positive(x), positive(-x)),
    "sample_gamma, log": lambda x: drawn(mx.sample_gamma, positive(x), positive(-x), log=True),
    "sample_beta": lambda x: drawn(mx.sample_beta, positive(x), positive(-x)),
    "sample_dirichlet": lambda x: drawn(mx.sample_dirichlet, positive(x)),
    "sample_multinomial": lambda x: mx.sample_multinomial(x.softmax(-1), (), True, key=key(3))[1],
    "sample_multinomial, 3": lambda x: mx.sample_multinomial(x.softmax(-1), 3, True, key=key(3))[1],
    "sample_categorical": lambda x: mx.sample_categorical(x, 2, True, key=key(3))[1],
    "sample_categorical, distinct": lambda x: mx.sample_categorical(
        x, 2, True, replacement=False, temperature=positive(x[:, 0]), key=key(3)
    )[1],
    "categorical_log_prob": lambda x: mx.categorical_log_prob(x, ACTIONS),
    "categorical_log_prob, entropy": lambda x: mx.categorical_log_prob(
        x, ACTIONS, get_entropy=True
    )[1],
    "categorical_log_prob, temperature": lambda x: mx.categorical_log_prob(
        x.detach(), ACTIONS, temperature=positive(x[:, 0])
    ),
    "categorical_log_softmax": lambda x: mx.categorical_log_softmax(x, temperature=0.7),
    **{
        f"{name}, {member_name}": lambda x, build=build, member=member: member(build, x)
        for name, build in MODELS.items()
        for member_name, member in MEMBERS.items()
        if has(build, member)
    },
}


def weight_gradient(call, is_mixed):
    """That of the first step which the scaler does not skip, and how many it skipped."""
    generator = torch.Generator().manual_seed(0)
    # These and the layer's results are exact in float16, so that both runs make the same draws.
    inputs = torch.randint(-2, 3, (ROWS, 3), generator=generator) / 64
    weight = (torch.randint(-16, 17, (WIDTH, 3), generator=generator) * 1.0).requires_grad_()
    optimizer, scaler = (
        torch.optim.SGD([weight], lr=0),
        torch.amp.GradScaler("cpu", enabled=is_mixed),
    )
    for skipped in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=is_mixed):
            result = call(torch.nn.functional.linear(inputs, weight)).float()
        advantages = 100 + 50 * (torch.arange(result.numel()) % 3).view(result.shape)
        scaler.scale((result * advantages).sum() / ROWS).backward()
        scaler.step(optimizer)
        scaler.update()
        if weight.grad.isfinite().all():
            return weight.grad, skipped
    raise AssertionError("no scale gave a finite gradient")


def error_of(call):
    (mixed, skipped), (right, _) = weight_gradient(call, True), weight_gradient(call, False)
    return (mixed - right).norm() / right.norm(), skipped


@pytest.mark.parametrize("name", CALLS)
def test_the_scaler_settles_on_the_gradient_of_float32(name):
    error, skipped = error_of(CALLS[name])
    assert skipped > 0 and error < 0.02


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", [x for x in CALLS if x.endswith("log_prob") or "," not in x])
def test_compiled_code_does_too(name, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    error, skipped = error_of(torch.compile(CALLS[name], fullgraph=True, backend="aot_eager"))
    assert skipped > 0 and error < 0.02


def test_the_same_test_rejects_a_clipped_gradient():
    def clipped(x):
        wide = x.float()
        wide.register_hook(lambda gradient: gradient.clamp(-65504, 65504))
        return mx.categorical_log_prob(wide, ACTIONS)

    assert error_of(clipped)[0] > 0.5


def test_every_class_and_every_differentiable_function_is_trained():
    wrappers = {"Independent", "TransformedDistribution"}  # Their arithmetic is all torch's.
    assert {name.split()[0] for name in MODELS} == set(ours.__all__) - wrappers
    assert all(f"{name}, log_prob" in CALLS for name in MODELS) and len(CALLS) > 110
    for name, function in inspect.getmembers(mx, inspect.isfunction):
        if "differentiable" in function.__doc__ and name != "reshape_like":
            assert name in CALLS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_a_trace_is_the_same_with_and_without_gradients(name):
    """torch.jit.trace checks that itself, by tracing again under no_grad."""
    model, x = torch.nn.Linear(3, WIDTH), torch.randn(ROWS, 3)

    class Program(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return CALLS[name](self.model(x))

    traced, y = jit_trace(Program(), x), torch.randn(ROWS, 3)
    found, right = (
        (result, *torch.autograd.grad(result.square().sum(), model.weight))
        for result in (traced(y), Program()(y))
    )
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)
