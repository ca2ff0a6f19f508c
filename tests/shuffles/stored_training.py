"""What training.pt and training.pt2 in tests/data/format-3 hold.

For a new format, `python -m tests.shuffles.stored_training FOLDER` writes them. Never rewrite old
ones.
"""

import itertools
import pickle
import sys
from pathlib import Path

import torch

import torchmx as mx
from torchmx.random import fold_in, key

INPUTS = torch.arange(1.0, 13.0).view(3, 4) / 16, key(5)


class Draws(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = mx.nn.Dropout(0.25)

    def forward(self, x, key):
        return [
            self.drop(x, fold_in(key, "dropout")),
            mx.sample_bernoulli(x, key=key),
            mx.sample_integers(0, (x * 2**40).long(), key=key),
            mx.sample_truncated_normal(x, 1, 0, 2, 2, key=key),
            mx.permutation(2000, key=key),
            *mx.sample_segments(torch.arange(4) * 4, 2, x.flatten(), key=key),
        ]


def sampler(ranks):
    return mx.RandomSampler(range(1100), key=key(3), num_replicas=ranks, rank=1)


def wrapped():
    normal = mx.distributions.Independent(mx.distributions.Normal(INPUTS[0], 1.0), 1)
    return mx.distributions.TransformedDistribution(
        normal, torch.distributions.AffineTransform(1, 2)
    )


if __name__ == "__main__":
    folder, first, second = Path(sys.argv[1]), sampler(2), sampler(3)
    list(itertools.islice(first, 400))
    second.load_state_dict(first.state_dict())
    next(indices := iter(second))
    stored = {
        "state": second.state_dict(),
        "pickle": pickle.dumps((second, Draws().drop, wrapped())),
    }
    stored |= {"rest": list(indices), "draws": Draws()(*INPUTS)}
    torch.save(stored | {"wrapped": wrapped().sample(key=key(5))}, folder / "training.pt")
    program = torch.export.export(Draws(), INPUTS).run_decompositions()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of whoever ran this.
    torch.export.save(program, folder / "training.pt2")
