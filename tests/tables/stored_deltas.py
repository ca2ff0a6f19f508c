"""What tests/data/format-3/deltas.pt holds: a collection's state, its deltas, and their outcome.

`python -m tests.tables.stored_deltas FOLDER` writes it. Never rewrite an old one.
"""

import copy
import pickle
import sys
from pathlib import Path

import torch

import torchmx as mx


def start():
    options = {"num_oov_buckets": 3, "min_count": 2, "padding_id": 0, "sparse": True}
    layer = mx.nn.HashEmbeddingCollection(["user", "tags"], 20, 2, **options)
    layer.auto_evict()
    return layer, mx.optim.Adagrad(layer.parameters(), 0.1, rowwise=True)


def batch_of(numbers):
    return {"user": list(numbers), "tags": [[f"naïve {n // 2}", f"tag {n}"] for n in numbers]}


def train(layer, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        (layer(batch_of(range(step, step + 4))) - 1).square().sum().backward()
        optimizer.step()


def check(stored):
    (layer, optimizer), batch = start(), batch_of(range(40))
    layer.load_state_dict(stored["layer"])
    optimizer.load_state_dict(stored["optimizer"])
    pickled, served = pickle.loads(stored["pickle"]), pickle.loads(stored["portable pickle"])
    for delta in stored["deltas"]:
        layer.apply_delta(delta, optimizer), pickled.apply_delta(delta), served.apply_delta(delta)
    hashed = batch | {"tags": mx.fingerprint(batch["tags"])}
    for vectors in (layer.eval()(batch), pickled.eval()(batch), served(hashed)):
        assert vectors.equal(stored["vectors"])
    assert optimizer.state[layer.weight]["sum"].equal(stored["sums"])


if __name__ == "__main__":
    layer, optimizer = start()
    train(layer, optimizer, range(5))
    stored = copy.deepcopy({"layer": layer.state_dict(), "optimizer": optimizer.state_dict()})
    stored["pickle"], stored["deltas"] = pickle.dumps(layer), []
    stored["portable pickle"] = pickle.dumps(mx.portable(layer, hash_strings=True))
    for first in (5, 15):
        train(layer, optimizer, range(first, first + 10))
        stored["deltas"].append(layer.delta(optimizer))
    stored["vectors"] = layer.eval()(batch_of(range(40))).detach()
    stored["sums"] = optimizer.state[layer.weight]["sum"]
    torch.save(stored, Path(sys.argv[1]) / "deltas.pt")
