"""What cannot record a table says so, and points to `portable`."""

import io

import pytest
import torch
from torch import nn

import torchmx as mx
from tests.portable.support import Model, table_of, vocabulary_of
from tests.support import jit_script
from torchmx.nn import HashEmbedding, HashEmbeddingBag, IntegerLookup

IDS = torch.tensor([[5, 7], [9, 9]])
MODULES = {
    "table": lambda: table_of([5], [1]),
    "mutable": lambda: mx.MutableHashTable(torch.int64, torch.int64, 0),
    "vocabulary": lambda: vocabulary_of([5], 3),
    "lookup": lambda: IntegerLookup([5]),
    "embedding": lambda: HashEmbedding(3, 2).eval(),
    "training": lambda: HashEmbedding(3, 2),
    "bags": lambda: HashEmbeddingBag(3, 2).eval(),
}


def onnx(model):
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, (IDS,), verbose=False)


def onnx_by_tracing(model):
    try:
        torch.onnx.export(model, (IDS,), io.BytesIO(), dynamo=False)
    finally:  # If it fails, it leaves this off, and compiled tests that use threads then recompile.
        torch.set_autocast_cache_enabled(True)


RECORDERS = [
    pytest.param(onnx, marks=pytest.mark.slow),
    onnx_by_tracing,
    jit_script,
    torch.fx.symbolic_trace,
]


@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("kind", MODULES)
def test_the_error_points_to_portable(kind, record):
    with pytest.raises(Exception, match=r"torchmx\.portable\(model\)"):
        record(nn.Sequential(MODULES[kind]()))


@pytest.mark.slow
def test_so_does_that_for_a_program_which_was_exported_first():
    with pytest.raises(Exception, match=r"torchmx\.portable\(model\)"):
        onnx(torch.export.export(MODULES["table"](), (IDS,)))


@pytest.mark.parametrize("record", RECORDERS[1:])
@pytest.mark.parametrize("kind", ["table", "embedding"])
def test_a_portable_copy_names_the_exporters_that_take_it(kind, record):
    with pytest.raises(TypeError, match="dynamo=True"):
        record(nn.Sequential(mx.portable(MODULES[kind]())))


@pytest.mark.parametrize(
    "ask", [len, lambda x: x.size(), lambda x: x([5]), lambda x: x.add([5], 1)]
)
def test_fx_does_not_take_a_mutable_table_for_a_constant(ask):
    model = Model(lambda model, ids: (ids, ask(model.table)), table=MODULES["mutable"]())
    with pytest.raises(TypeError, match=r"torchmx\.portable"):
        torch.fx.symbolic_trace(nn.Sequential(model))
