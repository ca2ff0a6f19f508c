"""Rows for draws and densities from each element's own parameters."""

import functools

import numpy as np
import torch

import torchmx
from tests.benchmarks.workloads.workload import Workload, beside_torch, installed, per_call
from tests.support import last_head

DRAWS = 2**21


def mkl():
    if not installed("mkl_random"):
        return None
    import mkl_random

    return mkl_random.MKLRandomState(0)


def by_libraries(method, *arguments):
    """NumPy's and MKL's methods have the same names. They draw in float64."""
    sources = {"NumPy": np.random.default_rng(0), "MKL": mkl()}
    return {
        name: functools.partial(getattr(source, method), *arguments)
        for name, source in sources.items()
        if source
    }


def poisson(low, high, rates=DRAWS, draws=(), dtype=torch.float32):
    def prepare(device, scale):
        lam = torch.empty(rates * scale, device=device, dtype=dtype).uniform_(low, high)
        expanded = lam.unsqueeze(-1).expand(-1, *draws) if draws else lam
        calls = {
            "torchmx": lambda: torchmx.sample_poisson(lam, draws, check=lam.is_cpu),
            "torch.poisson": lambda: torch.poisson(expanded),
        }
        if lam.is_cpu:
            array = expanded.double().numpy()
            generator = np.random.default_rng(0)
            calls["NumPy"] = lambda: generator.poisson(array)
            if (state := mkl()) and draws:
                calls["MKL"] = lambda: [state.poisson(rate, draws) for rate in array[:, 0]]
            elif state:
                calls["MKL"] = lambda: state.poisson(array)
            calls["limit: the random bits"] = lambda: last_head(expanded.numel())
        return expanded.numel(), calls

    return prepare


def paired(sample, peer_name, peer, *ranges, whole=False):
    """A sampler of two parameters, each uniform in its range. With `whole` the first is a count."""

    def prepare(device, scale):
        a, b = (torch.empty(DRAWS * scale, device=device).uniform_(*ends) for ends in ranges)
        a = a.floor() if whole else a
        calls = {"torchmx": lambda: sample(a, b, check=a.is_cpu), peer_name: peer(a, b)}
        if a.is_cpu:
            arrays = (a.long() if whole else a.double()).numpy(), b.double().numpy()
            calls |= by_libraries(sample.__name__.removeprefix("sample_"), *arrays)
        return len(a), calls

    return prepare


def standard(sample, numbers, dtype, numpys, mkls, *arguments):
    """Draws from one distribution. NumPy is asked for our dtype, and MKL has only float64."""

    def prepare(device, scale):
        method, own = getattr(np.random.default_rng(0), numpys), str(dtype).removeprefix("torch.")
        calls = {
            "torchmx": lambda: sample(*numbers, DRAWS, dtype),
            "NumPy": lambda: method(*arguments, DRAWS, own),
        }
        if state := mkl():
            calls["MKL"] = functools.partial(getattr(state, mkls), *arguments, DRAWS)
        return DRAWS, calls

    return prepare


def wide_gamma(device, scale):
    alpha = torch.empty(DRAWS, dtype=torch.float64).uniform_(0.1, 10)
    ours = functools.partial(torchmx.sample_gamma, alpha, 1.0, dtype=torch.float64)
    return DRAWS, {"torchmx": ours, **by_libraries("standard_gamma", alpha.numpy())}


def by_class(kind):
    return "torch's class", lambda a, b: kind(a, b, validate_args=False).sample


def by_function(function):
    return f"torch.{function.__name__}", lambda a, b: lambda: function(a, b)


def counts(device, scale):
    weights = torch.softmax(2 * torch.randn(1024 * scale, 2000, device=device), -1)
    shares, generator = weights.double().cpu().numpy(), np.random.default_rng(0)
    shares /= shares.sum(-1, keepdims=True)
    return weights.numel(), {
        "torchmx": lambda: torchmx.sample_counts(5000, weights, check=weights.is_cpu),
        "NumPy": lambda: generator.multinomial(5000, shares),
    }


def likelihood(name):
    """Each call builds the distribution, with validation as it is by default."""

    def prepare(device, scale):
        means = (1.5 * torch.randn(128 * scale, 2000, device=device)).exp()
        shapes = torch.empty_like(means).uniform_(0.5, 10)
        leaves = {
            "Poisson": {"rate": means},
            "NegativeBinomial": {"total_count": shapes, "logits": (means / shapes).log()},
            "Gamma": {"concentration": shapes, "rate": shapes / means},
            "Beta": {"concentration1": shapes, "concentration0": means},
            "Dirichlet": {"concentration": shapes.view(-1, 20)},
        }[name]
        observed = getattr(torchmx.distributions, name)(**leaves).sample()
        inputs = [x.requires_grad_() for x in leaves.values()]

        def step(module):
            scores = getattr(module, name)(**leaves).log_prob(observed)
            return torch.autograd.grad(scores.sum(), inputs)

        def total(*parameters):
            kind, given = getattr(torch.distributions, name), zip(leaves, parameters, strict=True)
            return kind(**dict(given), validate_args=False).log_prob(observed).sum()

        calls = {
            "torchmx": lambda: step(torchmx.distributions),
            "torch's class": lambda: step(torch.distributions),
        }
        if means.is_cpu:
            torch.compiler.reset()
            compiled = torch.compile(total)
            calls["torch.compile"] = lambda: torch.autograd.grad(compiled(*inputs), inputs)
        return means.numel(), calls

    return prepare


def raw_poisson():
    lam, ours, theirs = torch.rand(8) * 10, torch.ops.torchmx.sample_poisson, torch.ops.aten.poisson
    return lambda: ours(lam), lambda: theirs(lam)


def compiled_chain(keyed):
    def chain(draw):
        def run(x):
            for _ in range(16):
                x = draw(x + 0.5)
            return x

        return functools.partial(torch.compile(run, fullgraph=True), torch.rand(8) * 10)

    key = torchmx.random.key(0) if keyed else None
    return lambda: (chain(lambda x: torchmx.sample_poisson(x, key=key)), chain(torch.poisson))


def poisson_with_options():
    lam, out, generator = torch.rand(8) * 10, torch.empty(8), torch.Generator()
    return (
        lambda: torchmx.sample_poisson(lam, out=out, generator=generator),
        lambda: torch.poisson(lam, generator),
    )


def normal_with_backward(n):
    def step(kinds):
        leaves = torch.randn(n).requires_grad_(), (torch.rand(n) + 0.5).requires_grad_()
        return lambda: torch.autograd.grad(kinds.Normal(*leaves).rsample().sum(), leaves)

    return lambda: (step(torchmx.distributions), step(torch.distributions))


ROWS = [
    Workload("P1", "Poisson, 2^21 rates in U(0, 10)", 16, 40, poisson(0, 10)),
    Workload("P2", "Poisson, U(0, 255)", 13, 35, poisson(0, 255)),
    Workload("P3", "Poisson, U(1e3, 1e5)", 11, 25, poisson(1e3, 1e5)),
    Workload("P4", "Poisson, U(0, 0.2)", 9, 25, poisson(0, 0.2)),
    Workload("P5", "Poisson, 256 rates x 8,192 draws", 25, 60, poisson(0, 50, 256, (8192,))),
    Workload(
        "G1",
        "Normal, 2^21 means and scales",
        2,
        4,
        paired(torchmx.sample_normal, *by_function(torch.normal), (-3, 3), (0.1, 2)),
    ),
    Workload(
        "G2",
        "Gamma, alpha in U(0.1, 10)",
        5,
        12,
        paired(torchmx.sample_gamma, *by_class(torch.distributions.Gamma), (0.1, 10), (0.5, 2)),
    ),
    Workload(
        "G3",
        "Beta, both in U(0.1, 10)",
        7,
        18,
        paired(torchmx.sample_beta, *by_class(torch.distributions.Beta), (0.1, 10), (0.1, 10)),
    ),
    Workload(
        "G4",
        "Binomial, n under 1,000, p in U(0, 1)",
        9,
        20,
        paired(
            torchmx.sample_binomial, *by_function(torch.binomial), (0, 1000), (0, 1), whole=True
        ),
    ),
    Workload(
        "G5",
        "Negative binomial, k in U(0.5, 10), p in U(0.05, 0.95)",
        6,
        16,
        paired(
            torchmx.sample_negative_binomial,
            *by_class(torch.distributions.NegativeBinomial),
            (0.5, 10),
            (0.05, 0.95),
        ),
    ),
    Workload("G6", "Counts, 1,024 x 2,000, total 5,000", 5, 12, counts),
    Workload(
        "R1",
        "Standard normal, 2^21, float64",
        1.6,
        5,
        standard(torchmx.sample_normal, (0, 1), torch.float64, *["standard_normal"] * 2),
    ),
    Workload(
        "R2",
        "Standard exponential, float64",
        1.4,
        3,
        standard(torchmx.sample_exponential, (1,), torch.float64, *["standard_exponential"] * 2),
    ),
    Workload("R3", "Gamma, alpha in U(0.1, 10), float64", 1.6, 3, wide_gamma),
    Workload(
        "R4",
        "Gamma, alpha 1,000",
        1.2,
        3,
        standard(torchmx.sample_gamma, (1000, 1), torch.float32, *["standard_gamma"] * 2, 1000),
    ),
    Workload(
        "R5",
        "Uniform in [0, 1)",
        2.4,
        4,
        standard(torchmx.sample_uniform, (0, 1), torch.float32, "random", "random_sample"),
    ),
    Workload(
        "R6",
        "Normal.rsample with backward, 2^21",
        1.3,
        2.5,
        beside_torch("torch's class", normal_with_backward(DRAWS)),
    ),
    Workload("D1", "Poisson.log_prob with backward, 128 x 2,000", 3, 9, likelihood("Poisson")),
    Workload("D2", "NegativeBinomial.log_prob, the same", 4, 14, likelihood("NegativeBinomial")),
    Workload("D3", "Gamma.log_prob, the same", 2, 6, likelihood("Gamma")),
    Workload("D4", "Beta.log_prob, the same", 2, 6, likelihood("Beta")),
    Workload("D5", "Dirichlet.log_prob, the same, in rows of 20", 2, 6, likelihood("Dirichlet")),
    Workload("I1", "torch.ops' Poisson, 8 rates", 0.35, 1, beside_torch("aten", raw_poisson)),
    Workload(
        "I3",
        "Compiled: 16 Poisson steps of 8 rates",
        0.8,
        1.5,
        beside_torch("torch.poisson", compiled_chain(keyed=True)),
    ),
    Workload(
        "I4",
        "The same, with no key",
        0.4,
        1,
        beside_torch("torch.poisson", compiled_chain(keyed=False)),
    ),
    Workload(
        "I5",
        "Poisson, 8 rates, with out= and generator=",
        0.3,
        1,
        beside_torch("torch.poisson", poisson_with_options),
    ),
    Workload(
        "I8",
        "Normal.rsample with backward, 256",
        0.7,
        1.5,
        beside_torch("torch's class", normal_with_backward(256)),
    ),
    Workload("S2", "Poisson, 8 rates", 0.4, 1, per_call(poisson(0, 10, 8))),
    Workload("X1", "Poisson, U(1e7, 1e8)", None, None, poisson(1e7, 1e8)),
    Workload("X2", "Poisson, U(1e12, 1e13)", None, None, poisson(1e12, 1e13)),
]
