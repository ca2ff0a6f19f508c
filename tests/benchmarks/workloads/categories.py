"""Rows for weights and logits."""

import numpy as np
import torch

import torchmx
from tests.benchmarks import llama
from tests.benchmarks.workloads.workload import Workload, beside_torch, per_call


def on_cpu(tensor, rivals):
    """`rivals` takes the tensor as an array, and a generator."""
    return rivals(tensor.detach().numpy(), np.random.default_rng(0)) if tensor.is_cpu else {}


def compiled(function):
    """Anew, so that no row meets the shapes of another."""
    torch.compiler.reset()
    result = torch.compile(function, dynamic=False)
    # The compiler turns off the validation of torch's distributions, which other rows time.
    torch.distributions.Distribution.set_default_validate_args(True)
    return result


def multinomial(rows, categories, draws, scaled=True):
    def prepare(device, scale):
        batch = rows * scale if scaled else rows
        weights = torch.softmax(2 * torch.randn(batch, categories, device=device), -1)

        def by_search():
            sums = weights.cumsum(-1)
            return torch.searchsorted(sums, torch.rand(batch, draws, device=device) * sums[:, -1:])

        def in_numpy(array, rng):
            def by_counting():
                sums = array.cumsum(-1)
                return (sums < rng.random((batch, 1), np.float32) * sums[:, -1:]).sum(-1)

            def by_choice():
                return [rng.choice(categories, draws, p=row) for row in probs]

            probs = array / array.sum(-1, np.float64, keepdims=True)
            return {"NumPy": by_counting if draws == 1 else by_choice}

        return 1, {
            "torchmx": lambda: torchmx.sample_multinomial(weights, draws, check=weights.is_cpu),
            "torch.multinomial": lambda: torch.multinomial(weights, draws, replacement=True),
            "cumsum, searchsorted": by_search,
            **on_cpu(weights, in_numpy),
            "limit: reading the input": lambda: weights.sum(-1),
        }

    return prepare


def usual_logits(rows, categories):
    return 3 * torch.randn(rows, categories)


def mostly_masked(rows, categories):
    live = torch.rand(rows, categories).topk(10).indices
    return torch.full((rows, categories), -1e9).scatter_(-1, live, usual_logits(rows, 10))


def from_logits(
    peer_name, peer, rows=32, categories=128256, make=usual_logits, scaled=True, **options
):
    def in_numpy(array, rng):
        def by_counting():
            sums = np.exp(array - array.max(-1, keepdims=True)).cumsum(-1)
            return (sums < rng.random((len(array), 1), np.float32) * sums[:, -1:]).sum(-1)

        if options == {"temperature": 0}:
            return {"NumPy": lambda: array.argmax(-1)}
        return {} if options else {"NumPy": by_counting}

    def prepare(device, scale):
        with torch.device(device):
            logits = make(rows * scale if scaled else rows, categories)
        return 1, {
            "torchmx": lambda: torchmx.sample_categorical(logits, check=logits.is_cpu, **options),
            peer_name: lambda: peer(logits),
            **on_cpu(logits, in_numpy),
            # On short rows, Python's call for each would take longer than llama.cpp does.
            **(llama.rivals(logits, **options) if categories > 10_000 else {}),
            "limit: reading the input": lambda: logits.sum(-1),
        }

    return prepare


def by_softmax(logits):
    return torch.multinomial(logits.softmax(-1), 1)


def by_sort(logits):
    probs, order = logits.softmax(-1).sort(descending=True)
    probs.masked_fill_(probs.cumsum(-1) - probs > 0.9, 0)
    return order.gather(-1, torch.multinomial(probs, 1))


def by_topk(logits):
    values, order = logits.topk(50)
    return order.gather(-1, by_softmax(values))


def by_distribution(logits):
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    return distribution.log_prob(distribution.sample())


def by_gumbel(logits):
    return (logits - torch.empty_like(logits).exponential_().log()).topk(20).indices


def greedy(rows, categories, make):
    return from_logits("argmax", lambda x: x.argmax(-1), rows, categories, make, temperature=0)


def scoring(backward, rows=256, categories=128256):
    def prepare(device, scale):
        with torch.device(device):
            logits = usual_logits(rows * scale, categories).requires_grad_(backward)
        tokens = torch.randint(categories, (len(logits),), device=device)

        def ours():
            options = {"get_entropy": True, "temperature": 0.7, "check": logits.is_cpu}
            return torchmx.categorical_log_prob(logits, tokens, **options)

        def theirs():
            table = (logits / 0.7).log_softmax(-1)
            return table.gather(-1, tokens[:, None])[:, 0], -(table.exp() * table).sum(-1)

        def step(score):
            return (lambda: torch.autograd.grad(sum(score()).sum(), logits)) if backward else score

        return 1, {
            "torchmx": step(ours),
            "log_softmax, gather": step(theirs),
            "torch.compile": step(compiled(theirs)),
            "limit: reading the input": lambda: logits.detach().sum(-1),
        }

    return prepare


def log_softmax(device, scale):
    with torch.device(device):
        logits = usual_logits(512 * scale, 2000)
    return 1, {
        "torchmx": lambda: torchmx.categorical_log_softmax(logits, check=logits.is_cpu),
        "log_softmax": lambda: logits.log_softmax(-1),
        "torch.compile": compiled(lambda: logits.log_softmax(-1)),
        "limit: copying the input": logits.clone,
    }


def without_replacement(rows, categories, draws):
    def prepare(device, scale):
        weights = torch.rand(rows * scale, categories, device=device) + 1e-9

        def in_numpy(array, rng):
            def by_race():
                times = rng.standard_exponential(array.shape, np.float32) / array
                if draws == categories:
                    return times.argsort()
                first = times.argpartition(draws)[:, :draws]
                return np.take_along_axis(first, np.take_along_axis(times, first, -1).argsort(), -1)

            return {"NumPy": by_race}

        return 1, {
            "torchmx": lambda: torchmx.multinomial(weights, draws, check=weights.is_cpu),
            "torch.multinomial": lambda: torch.multinomial(weights, draws),
            **on_cpu(weights, in_numpy),
        }

    return prepare


def policy_step(device, scale):
    logits = 3 * torch.randn(8, 4, device=device)

    def step(kind):
        policy = kind(logits=logits)
        return policy.log_prob(policy.sample())

    return 1, {
        "torchmx": lambda: step(torchmx.distributions.Categorical),
        "torch's class": lambda: step(torch.distributions.Categorical),
    }


def raw_categorical():
    logits, ours = usual_logits(64, 18), torch.ops.torchmx.sample_categorical
    return lambda: ours(logits), lambda: torch.multinomial(logits.softmax(-1), 1)


ROWS = [
    Workload("M1", "Multinomial, 64 x 128,256, one draw", 60, 160, multinomial(64, 128256, 1)),
    Workload("M2", "Multinomial, 65,536 x 18, one draw", 35, 130, multinomial(65536, 18, 1)),
    Workload(
        "M3", "Multinomial, 1,024 x 1,000, 1,000 draws", 13, 30, multinomial(1024, 1000, 1000)
    ),
    Workload("M4", "Multinomial, 1 x 1e6, 1e6 draws", 18, 50, multinomial(1, 10**6, 10**6)),
    Workload(
        "C1",
        "Logits, 32 x 128,256, one draw",
        33,
        100,
        from_logits("softmax, multinomial", by_softmax),
    ),
    Workload(
        "C2", "Logits, top_p=0.9", 75, 200, from_logits("sort, multinomial", by_sort, top_p=0.9)
    ),
    Workload(
        "C3", "Logits, top_k=50", 4.5, 14, from_logits("topk, multinomial", by_topk, top_k=50)
    ),
    Workload(
        "C4",
        "Logits, 65,536 x 18, draw and log-prob",
        20,
        50,
        from_logits("Categorical", by_distribution, 65536, 18, get_prob=True),
    ),
    Workload(
        "C5",
        "64 x 1e5 weights, 100 draws without replacement",
        24,
        55,
        without_replacement(64, 10**5, 100),
    ),
    Workload("L1", "Log-prob and entropy of given tokens, 256 x 128,256", 16, 40, scoring(False)),
    Workload("L2", "The same, with the backward pass", 6, 30, scoring(True)),
    Workload("R9", "categorical_log_softmax, 512 x 2,000, no filter", 1.3, 2, log_softmax),
    Workload(
        "I2",
        "torch.ops' logits, 64 x 18",
        4,
        8,
        beside_torch("softmax, multinomial", raw_categorical),
    ),
    Workload("S1", "Multinomial, 1 x 8, one draw", 3, 5, per_call(multinomial(1, 8, 1))),
    Workload("S3", "Categorical(logits=8 x 4): construct, sample, log_prob", 4, 8, policy_step),
    Workload(
        "N1",
        "All of 5e6 weights, without replacement",
        1.7,
        5,
        without_replacement(1, 5 * 10**6, 5 * 10**6),
    ),
    Workload(
        "N2",
        "16 x 128,256 logits, all but 10 at -1e9, top_k=50",
        4,
        14,
        from_logits("topk, multinomial", by_topk, 16, make=mostly_masked, top_k=50),
    ),
    Workload(
        "N3",
        "The same, 20 draws without replacement",
        3,
        10,
        from_logits(
            "Gumbel noise, topk", by_gumbel, 16, make=mostly_masked, shape=20, replacement=False
        ),
    ),
    Workload("N4", "Greedy, 16 x 128,256 equal logits", 4, 15, greedy(16, 128256, torch.zeros)),
    Workload("N5", "Greedy, 8,192 x 100", 3, 15, greedy(8192, 100, usual_logits)),
]
