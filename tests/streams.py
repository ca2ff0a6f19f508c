"""Digests of the samples for fixed keys. Run as a module, it prints them as JSON."""

import hashlib
import json

import torch

import torchmx
from torchmx import sample_categorical, sample_multinomial, sample_poisson
from torchmx.random import fold_in, key, split


def ramp(*shape):
    """Numbers in (0, 1] that depend on no random generator and no rounding."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7919 % 65521 + 1) / 65536).view(shape)


def digest(samples):
    return hashlib.sha256(samples.cpu().numpy().tobytes()).hexdigest()[:16]


def digests(device="cpu"):
    root = key(2024, device)

    def poisson(rates, shape=(), keys=root):
        return digest(sample_poisson(rates.to(device), shape, torch.int64, key=keys))

    def multinomial(rows, categories, draws, keys=root):
        return digest(sample_multinomial((ramp(rows, categories) ** 2).to(device), draws, key=keys))

    def categorical(rows, categories, draws, keys=root, **options):
        logits = (ramp(rows, categories) * 16).to(device)
        return digest(sample_categorical(logits, draws, key=keys, **options))

    weights = (ramp(3, 30011) ** 2).to(device)
    return {
        "split": digest(split(root, 5000)),
        "fold_in": digest(fold_in(root, torch.arange(-2500, 2500, device=device))),
        **{f"poisson to 2^{n}": poisson(ramp(100003) * 2.0**n) for n in (-3, 3, 5, 9, 20, 31, 59)},
        "poisson, shared rates": poisson(ramp(7) * 64, 15001),
        "poisson, row keys": poisson(ramp(301, 3) * 32, 33, split(root, 301)),
        "multinomial, short rows": multinomial(20011, 18, 2),
        "multinomial, long rows": multinomial(11, 30011, 3),
        "multinomial, one long row": multinomial(1, 500009, 2000),
        "multinomial, many draws": multinomial(3, 100003, 100003),
        "multinomial, row keys": multinomial(301, 300, 70, split(root, 301)),
        "multinomial, no replacement": digest(torchmx.multinomial(weights, 500, key=root)),
        "categorical, short rows": categorical(20011, 18, 1, temperature=1.5),
        "categorical, one long row": categorical(1, 200003, 50000),
        "categorical, filters": categorical(5, 70001, 99, top_k=9000, top_p=0.7, min_p=0.01),
        "categorical, top-p": categorical(31, 3001, 9, split(root, 31), top_p=0.9),
        "categorical, no replacement": categorical(31, 3001, 40, top_k=300, replacement=False),
        "alias": digest(torchmx.AliasSampler(weights[0]).sample(100003, key=root)),
    }


if __name__ == "__main__":
    print(json.dumps(digests(), indent=2))
