"""What samplers.pickle and sampler-states.pt in tests/data/format-3 hold.

For a new format, `python -m tests.distributions.stored_samplers FOLDER` writes them. Never rewrite
old ones.
"""

import itertools
import pickle
import sys
from pathlib import Path

import torch

from torchmx import WeightedRandomSampler
from torchmx import distributions as ours
from torchmx.random import key

# Each weighted sampler's options, and how many indices it had given when it was saved.
OPTIONS = {
    "keyed": ({"key": key(3)}, 5),
    "no key": ({}, 5),
    "no replacement": ({"key": key(3), "replacement": False}, 5),
    "second rank": ({"key": key(3), "num_replicas": 2, "rank": 1}, 2),
    "finished": ({"key": key(3)}, 13),
}


def weighted(name):
    return WeightedRandomSampler(torch.arange(20.0), 12, **OPTIONS[name][0])


def interrupted(name):
    """A sampler that was stopped in its second pass, and the indices that were left of that."""
    sampler = weighted(name)
    list(sampler)
    indices = iter(sampler)
    list(itertools.islice(indices, OPTIONS[name][1]))
    return sampler, indices


def distributions():
    x = torch.arange(1.0, 7.0).view(2, 3) / 8
    changed = ours.Categorical(logits=x.clone())
    changed.logits[:, 0] = -torch.inf
    return [
        *(ours.Normal(-x, x), ours.Gamma(x, 2.0), ours.Beta(x, 2.0), ours.Dirichlet(x)),
        *(ours.Binomial(900, logits=x), ours.NegativeBinomial(70, x), ours.Multinomial(900, x)),
        *(ours.Poisson(50 * x), changed),
    ]


if __name__ == "__main__":
    folder, states = Path(sys.argv[1]), {}
    torch.manual_seed(0)
    for name in OPTIONS:
        sampler, indices = interrupted(name)
        states[name] = {"state": sampler.state_dict(), "pickle": pickle.dumps(sampler)}
        # What the original went on to give. Without a key, only the rest of the pass is fixed.
        passes = [list(indices), [] if sampler.key is None else list(sampler)]
        states[name]["passes"] = [x for x in passes if x]
    torch.save(states, folder / "sampler-states.pt")
    drawn = {type(x).__name__: (x, x.sample(key=key(5)).tolist()) for x in distributions()}
    sampler, indices = interrupted("keyed")
    stored = {
        "distributions": drawn,
        "pass": (weighted("keyed"), sampler.state_dict(), list(indices)),
    }
    (folder / "samplers.pickle").write_bytes(pickle.dumps(stored))
