"""Rows for the draws of a training run: dropout, shuffles, integers and initial weights."""

import numpy as np
import torch
from torch.nn import functional

import torchmx
from tests.benchmarks.workloads.elementwise import DRAWS, by_libraries, mkl
from tests.benchmarks.workloads.workload import Workload


def dropout(device, scale):
    x = torch.randn(DRAWS * scale, device=device, requires_grad=True)
    pull = torch.randn_like(x)

    def with_backward(drop):
        return lambda: torch.autograd.grad(drop(x, 0.1), x, pull)

    return len(x), {
        "torchmx": with_backward(torchmx.dropout),
        "F.dropout": with_backward(functional.dropout),
        "torch.compile": with_backward(torch.compile(lambda x, p: functional.dropout(x, p))),
    }


def permutation(device, scale):
    n, generator = 10**6 * scale, torch.Generator(device)
    return n, {
        "torchmx": lambda: torchmx.permutation(n, generator=generator),
        "torch.randperm": lambda: torch.randperm(n, device=device),
        **(by_libraries("permutation", n) if device == "cpu" else {}),
    }


def integers(device, scale):
    n, low = DRAWS * scale, torch.tensor(0, device=device)
    calls = {
        "torchmx": lambda: torchmx.sample_integers(low, 10**8, n, check=low.is_cpu),
        "torch.randint": lambda: torch.randint(10**8, (n,), device=device),
    }
    if low.is_cpu:
        generator = np.random.default_rng(0)
        calls["NumPy"] = lambda: generator.integers(10**8, size=n)
        if state := mkl():
            calls["MKL"] = lambda: state.randint(10**8, size=n, dtype=np.int64)
    return n, calls


def by_inverse_cdf(mu, sigma, low, high):
    """The usual way for tensors. It fails a few deviations out."""
    below, above = (torch.special.ndtr((x - mu) / sigma) for x in (low, high))
    return mu + sigma * (2 * torch.lerp(below, above, torch.rand_like(below)) - 1).erfinv() * 2**0.5


def truncated_normal(device, scale):
    weight, ends = torch.empty(DRAWS * scale, device=device), (0.0, 1.0, -2.0, 2.0)
    edge = torch.special.erf(torch.tensor(2**0.5)).item()
    return len(weight), {
        "torchmx": lambda: torchmx.sample_truncated_normal(*ends, out=weight, check=weight.is_cpu),
        "trunc_normal_": lambda: torch.nn.init.trunc_normal_(weight, *ends),
        "uniform_, erfinv_": lambda: weight.uniform_(-edge, edge).erfinv_().mul_(2**0.5),
    }


def zipf_sizes(segments):
    return torch.from_numpy(np.random.default_rng(0).zipf(1.7, segments).clip(max=5000))


def by_argsort(offsets, k, weights=None):
    sizes = offsets.diff()
    segments = torch.repeat_interleave(sizes)
    noise = torch.rand(segments.shape, dtype=torch.float64, device=offsets.device)
    order = (segments + (noise if weights is None else 1 - noise ** (1 / weights))).argsort()
    is_drawn = torch.arange(len(order), device=offsets.device) - offsets[segments] < k
    return order[is_drawn], functional.pad(sizes.clamp(max=k).cumsum(0), (1, 0))


def segments(is_weighted):
    def prepare(device, scale):
        offsets = functional.pad(zipf_sizes(50_000 * scale).cumsum(0), (1, 0)).to(device)
        weights = torch.rand(offsets[-1], device=device) + 0.1 if is_weighted else None
        return 1, {
            "torchmx": lambda: torchmx.sample_segments(offsets, 10, weights),
            "argsort": lambda: by_argsort(offsets, 10, weights),
        }

    return prepare


def bernoulli(device, scale):
    p = torch.rand(DRAWS * scale, device=device)
    return len(p), {
        "torchmx": lambda: torchmx.sample_bernoulli(p, check=p.is_cpu),
        "torch.bernoulli": lambda: torch.bernoulli(p),
        "rand_like": lambda: torch.rand_like(p) < p,
    }


ROWS = [
    Workload("K1", "Dropout of 0.1 with backward, 2^21", 3, 7, dropout),
    Workload("K2", "Permutation of 1e6", 1.5, 4, permutation),
    Workload("K3", "2^21 integers under 1e8", 1.5, 4, integers),
    Workload("K4", "Normal, cut at two deviations", 6, 15, truncated_normal),
    Workload("K5", "Up to 10 from each of 50,000 Zipf segments", 8, 25, segments(False)),
    Workload("K6", "The same, weighted", None, None, segments(True)),
    Workload("K7", "Bernoulli, 2^21 probabilities", None, None, bernoulli),
]
