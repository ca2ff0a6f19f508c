"""The training run that tests/data/format-*/run.pt holds, stopped halfway.

`python tests/tables/stored_run.py FOLDER` writes it with whichever release is on the path. Never
rewrite an old one.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchmx as mx

EARLIER, LATER = range(25), range(25, 50)


def start():
    torch.manual_seed(0)
    users = mx.nn.HashEmbedding(60, 3, num_oov_buckets=2)
    tags = mx.nn.HashEmbeddingBag(40, 3, key_dtype=str, min_count=2, mode="sum")
    model = nn.ModuleDict({"users": users, "tags": tags, "head": nn.Linear(3, 1)})
    return model, torch.optim.Adam(model.parameters(), 0.05)


def evict_automatically(model, optimizer):
    model.users.auto_evict(optimizer, free=0.25)
    model.tags.auto_evict(optimizer, free=0.4, std=0.1)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.randint(20, (6,), generator=torch.Generator().manual_seed(step)) + 3 * step
        bags = [[f"tag {n}", f"tag {n - n % 4}"] for n in ids.tolist()]
        optimizer.zero_grad()
        scores = model.head(model.users(ids << 33) + model.tags(bags))
        (scores[:, 0] - ids % 3).square().mean().backward()
        optimizer.step()


def outcome(model):
    ids, layers = torch.arange(200), (model.users, model.tags)
    rows = [model.users.rows(ids << 33), model.tags.rows([f"tag {n}" for n in ids.tolist()])]
    counts = [torch.tensor(list(layer.stats().values())) for layer in layers]
    return [*rows, *counts, *(x.detach().clone() for x in model.parameters())]


if __name__ == "__main__":
    import copy

    import torch.distributed.checkpoint as dcp

    folder, (model, optimizer) = Path(sys.argv[1]), start()
    evict_automatically(model, optimizer)
    train(model, optimizer, EARLIER)
    assert min(model.users.stats()["evicted"], model.tags.stats()["evicted"]) > 0
    served = mx.portable(copy.deepcopy(model.users))
    stored = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    stored["pickle"] = pickle.dumps((model, optimizer))
    stored |= {"portable state": served.state_dict(), "portable pickle": pickle.dumps(served)}
    with tempfile.TemporaryDirectory() as checkpoint:
        dcp.save({"model": model}, checkpoint_id=checkpoint)
        shutil.make_archive(
            str(folder / "run-dcp"), "xztar", checkpoint, owner="root", group="root"
        )
    train(model, optimizer, LATER)
    torch.save({**stored, "outcome": outcome(model)}, folder / "run.pt")
