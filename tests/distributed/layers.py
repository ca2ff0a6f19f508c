"""Sharded layers and unsharded twins, with batches for both."""

import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torchmx as mx
from tests.distributed.support import place
from tests.tables.test_eviction import KINDS

WIDTH = 3
OPTIMIZERS = {
    "Adagrad": (True, lambda x: mx.optim.Adagrad(x, 0.1, eps=0.01)),
    "row-wise": (True, lambda x: mx.optim.Adagrad(x, 0.1, eps=0.01, rowwise=True)),
    "SparseAdam": (True, lambda x: mx.optim.SparseAdam(x, 0.1, eps=0.01)),
    "torch's Adagrad": (True, lambda x: torch.optim.Adagrad(x, 0.1, eps=0.01)),
    "sparse SGD": (True, lambda x: torch.optim.SGD(x, 0.1)),
    "Adam": (False, lambda x: torch.optim.Adam(x, 0.1, eps=0.01)),
}
LAYERS = [*KINDS, "bag", "collection"]


def new_layer(kind, rows=400, sharded=False, **options):
    """Its rows start equal, so that it does not matter which one an id gets."""
    options = {"dtype": torch.float64, "sparse": True, "num_oov_buckets": 2} | options
    if kind == "collection":
        layer = mx.nn.HashEmbeddingCollection(["n", "word", "tags"], rows, WIDTH, **options)
    elif kind == "bag":
        layer = mx.nn.HashEmbeddingBag(rows, WIDTH, padding_id=0, **options)
    else:
        layer = mx.nn.HashEmbedding(rows, WIDTH, **KINDS[kind][0], **options)
    layer = mx.distributed.shard(layer) if sharded else layer
    nn.init.zeros_(layer.weight)
    return layer


def input_of(kind, numbers):
    if kind == "collection":
        words = [f"w{n % 17}" if n % 5 else None for n in numbers]
        return {"n": numbers, "word": words, "tags": [[n, n + 1][: n % 3] for n in numbers]}
    if kind == "bag":
        return torch.tensor([[n, n % 3, n // 2] for n in numbers], dtype=torch.int64).view(-1, 3)
    return [KINDS[kind][1](n) for n in numbers]


def shares_of(step, ranks, drift=0):
    """Each rank's numbers. Some are empty, and in every fourth step all are."""
    choice = random.Random(step)
    numbers = [drift * step + choice.randrange(40) for _ in range(12 * (step % 4 != 3))]
    cuts = sorted(choice.choice([0, 0, 1, 5, 9, 12]) for _ in range(ranks - 1))
    return [numbers[a:b] for a, b in zip([0, *cuts], [*cuts, 12], strict=True)]


def loss_of(model, kind, numbers):
    targets = torch.tensor(numbers, dtype=torch.float64).sin()
    vectors = model(input_of(kind, numbers))
    wanted = targets.view(-1, *[1] * (vectors.dim() - 1)) * torch.arange(vectors.shape[-1]).add(1)
    return (vectors - wanted).square().sum()


def train(model, optimizer, kind, steps, joined=False, drift=0):
    """With `joined`, as one process that has all ranks' batches."""
    rank, size = place()
    for step in steps:
        shares = shares_of(step, size, drift)
        optimizer.zero_grad()
        numbers = [n for share in shares for n in share] if joined else shares[rank]
        (loss_of(model, kind, numbers) / (size if joined else 1)).backward()
        optimizer.step()


def seen_by(model, kind, count=200):
    """What it gives for many ids, known or not."""
    with torch.no_grad():
        vectors = model.eval()(input_of(kind, list(range(count))))
    model.train()
    return vectors


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, no_dist=not dist.is_initialized())
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
