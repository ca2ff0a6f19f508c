"""Prints what the CUDA kernels execute for the benchmark's workloads, on 132 multiprocessors.

A warp's instruction counts as 32, however many of its lanes take part. Moves are left out, since
ptxas removes most of them.
"""

import argparse
import functools

import torch

import torchmx
from tests.cuda.ptx.device import on_ptx

PROCESSORS = 132  # An H100's.
VOCABULARY = 128256


def poisson(low, high):
    return torchmx.sample_poisson, torch.empty(2**21).uniform_(low, high)


def gamma():
    return functools.partial(torchmx.sample_gamma, beta=2.0), torch.empty(2**21).uniform_(0.1, 10)


def binomial():
    draw = functools.partial(torchmx.sample_binomial, p=torch.rand(2**21))
    return draw, torch.randint(1000, (2**21,)).float()


def multinomial(rows):
    return torchmx.sample_multinomial, torch.softmax(2 * torch.randn(rows, VOCABULARY), -1)


def logits(rows, **filters):
    draw = functools.partial(torchmx.sample_categorical, **filters)
    return draw, 3 * torch.randn(rows, VOCABULARY)


def scoring(rows):
    score = functools.partial(torchmx.categorical_log_prob, get_entropy=True, temperature=0.7)
    samples = torch.randint(VOCABULARY, (rows,))
    return functools.partial(score, samples=samples), 3 * torch.randn(rows, VOCABULARY)


def race(rows):
    return functools.partial(torchmx.multinomial, num_samples=100), torch.rand(rows, 10**5)


# By id: the work, a function that gives the call and its input, and its number of rows, if any.
WORKLOADS = {
    "P1": ("Poisson, 2^21 rates in U(0, 10)", functools.partial(poisson, 0, 10), None),
    "P2": ("Poisson, U(0, 255)", functools.partial(poisson, 0, 255), None),
    "P3": ("Poisson, U(1e3, 1e5)", functools.partial(poisson, 1e3, 1e5), None),
    "G2": ("Gamma, alpha in U(0.1, 10)", gamma, None),
    "G4": ("Binomial, n under 1,000", binomial, None),
    "M1": ("Multinomial, 64 x 128,256, one draw", multinomial, 64),
    "C1": ("Logits, 32 x 128,256, one draw", logits, 32),
    "C2": ("Logits, top_p=0.9", functools.partial(logits, top_p=0.9), 32),
    "C3": ("Logits, top_k=50", functools.partial(logits, top_k=50), 32),
    "Greedy": ("Logits, temperature=0", functools.partial(logits, temperature=0), 32),
    "C5": ("64 x 1e5 weights, 100 draws without replacement", race, 64),
    "L1": ("Log-probability and entropy, 32 x 128,256", scoring, 32),
}


def is_float64(instruction):
    """Whether it computes in float64. Loads, stores and selections only carry the bits."""
    name = instruction.opcode.partition(".")[0]
    return ".f64" in instruction.opcode and name not in ("ld", "st", "selp")


def launches_of(call, kernels=None, processors=PROCESSORS):
    with on_ptx(kernels, processors=processors) as card:
        card.launches = []
        call()
    return card.launches


def measure(call, data):
    """The blocks of the launch that does most, and all and float64 instructions an element."""
    launches = launches_of(lambda: call(data, check=False))
    every = sum(launch.work.sum() for launch in launches)
    float64 = sum(launch.count(is_float64) for launch in launches)
    blocks = len(max((launch.work for launch in launches), key=lambda work: work.sum()))
    return blocks, 32 * every / data.numel(), 32 * float64 / data.numel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    chosen = parser.parse_args().ids or WORKLOADS
    for name in set(chosen) - set(WORKLOADS):
        parser.error(f"no workload is called {name}")
    print("| Id | Work | Blocks | Blocks for one row | Instructions an element | In float64 |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in chosen:
        title, prepare, rows = WORKLOADS[name]
        torch.manual_seed(0)
        blocks, every, float64 = measure(*(prepare(rows) if rows else prepare()))
        alone = measure(*prepare(1))[0] if rows else ""
        print(
            f"| {name} | {title} | {blocks} | {alone} | {every:.0f} | {float64:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
