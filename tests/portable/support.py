"""Models and ids for the tests of `portable`, and the ways to run a copy."""

import random

import pytest
import torch
from torch import nn

import torchmx as mx

MIN, MAX = -(2**63), 2**63 - 1
# With this many buckets, a result shows nearly all 64 bits of a fingerprint.
HUGE = 2**63 - 25 - 2**20


def awkward_ids():
    """Both sides of each power of ten and of two, and texts of every length."""
    draw = random.Random(0)
    near = [base**n + step for base in (2, 10) for n in range(64) for step in (-1, 0, 1)]
    drawn = [draw.randrange(10**n, 10 ** (n + 1)) for n in range(19) for _ in range(12)]
    signed = {sign * x for x in near + drawn for sign in (1, -1)}
    return torch.tensor(sorted(x for x in signed if MIN <= x <= MAX))


IDS = awkward_ids()
KNOWN = torch.cat([IDS[:-1:3], IDS[-1:]])
WORDS = mx.Strings(["", "<pad>", *(f"naïve {n}" * (1 + n % 13) for n in range(400))])


def table_of(keys, values, default=0, **options):
    return mx.HashTable(mx.TensorInitializer(keys, values, **options), default)


def vocabulary_of(keys, buckets, **options):
    return mx.VocabularyTable(
        mx.TensorInitializer(keys, torch.arange(len(keys)), **options), buckets
    )


def trained(layer, ids=KNOWN):
    layer(ids[None])
    return layer.eval()


def tuples_of(ids, width):
    return torch.stack([ids.roll(i) for i in range(width)], -1)


class Model(nn.Module):
    """Its forward is `function(self, *inputs)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def dynamic_batches(model, inputs):
    """With every first dimension dynamic."""
    shapes = torch.export.ShapesCollection()
    for tensor in inputs:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return shapes.dynamic_shapes(model, inputs)


def served(inputs):
    """What a server gives a copy in place of the original's inputs."""
    return tuple(mx.fingerprint(x) if isinstance(x, mx.Strings) else x for x in inputs)


def in_eager_mode(model, inputs):
    return mx.portable(model, hash_strings=True)


def in_onnxruntime(model, inputs):
    pytest.importorskip("onnxscript")
    copy = mx.portable(model, hash_strings=True)
    shapes = dynamic_batches(copy, inputs)
    program = torch.onnx.export(copy, inputs, dynamic_shapes=shapes, verbose=False)
    return session_of(program)


def session_of(program):
    runtime = pytest.importorskip("onnxruntime")
    data = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]

    def run(*inputs):
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        # Its uint64 is NumPy's `ulonglong`, which torch knows only under the other name.
        results = [torch.from_numpy(x.view(x.dtype.name)) for x in session.run(None, feed)]
        return results if len(results) > 1 else results[0]

    return run
