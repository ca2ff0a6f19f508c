"""`pad` gives a dense result for rows of any lengths."""

import random

import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchmx as mx
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup

IDS = {7: 1, 8: 2, 9: 3}


def mutable():
    table = mx.MutableHashTable(torch.int64, torch.int64, 0)
    table.insert(list(IDS), list(IDS.values()))
    return table


# Each has what it gives an unknown key.
LOOKUPS = {
    "table": (lambda: mx.HashTable(mx.TensorInitializer(IDS), 0), 0),
    "mutable": (mutable, 0),
    "vocabulary": (lambda: mx.VocabularyTable(mx.TensorInitializer({6: 0, **IDS}), 1), 4),
    "layer": (lambda: IntegerLookup(list(IDS)), 0),
    "portable": (lambda: mx.portable(IntegerLookup(list(IDS))), 0),
}


def jagged(rows, device="cpu"):
    values = torch.tensor([key for row in rows for key in row], dtype=torch.int64, device=device)
    offsets = torch.tensor([0, *map(len, rows)], device=device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


@pytest.mark.parametrize("name", LOOKUPS)
def test_rows_of_any_lengths_give_a_dense_tensor(name, device):
    make, unknown = LOOKUPS[name]
    lookup, choose = make().to(device), random.Random(0)
    for lengths in ([2, 0, 3], [2, 2], [1], [0, 0], [0, 4], [0]):
        rows = [choose.choices([7, 8, 9, 50], k=length) for length in lengths]
        ids = [[IDS.get(key, unknown) for key in row] for row in rows]
        expected = [row + [-5] * (max(lengths) - len(row)) for row in ids]
        column = pa.array(rows, pa.list_(pa.int64()))
        for keys in (rows, column, pd.Series(rows), jagged(rows, device)):
            found = lookup(keys, pad=-5)
            assert (found.layout, found.dtype) == (torch.strided, torch.int64)
            assert found.tolist() == expected


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("form", [list, jagged])
@pytest.mark.parametrize("rows", [[[7, 8], [], [7]], [[7], [8], [7]]], ids=str)
def test_an_embedding_pads_its_vectors(rows, form, sparse):
    layer = HashEmbedding(3, 1, sparse=sparse)
    layer.weight.data[:] = torch.tensor([[70.0], [80], [1], [2]])
    longest = max(map(len, rows))
    expected = [[[10 * key] for key in row] + [[-5]] * (longest - len(row)) for row in rows]
    (vectors := layer(form(rows), pad=-5)).sum().backward()
    assert vectors.tolist() == expected == mx.portable(layer)(form(rows), pad=-5).tolist()
    assert layer.weight.grad.to_dense().flatten().tolist() == [2, 1, 0, 0]
    assert layer.stats() == {"rows_in_use": 2, "admitted": 2, "evicted": 0, "oov": 0}


def test_sentences_are_padded_and_read_back():
    words, sentences = ["oak", "elm"], [["oak"], None, ["elm", None, "yew"]]
    ids = StringLookup(words, mask_token="")(sentences, pad=0)
    assert ids.tolist() == [[2, 0, 0], [0, 0, 0], [3, 1, 1]]
    strict = StringLookup(words, num_oov_indices=0)
    assert strict([["elm"], ["oak", "elm"]], pad=-1).tolist() == [[1, -1], [0, 1]]
    for indices in ([[1], [2, 0]], jagged([[1], [2, 0]])):
        text = StringLookup(words, invert=True)(indices, pad="-")
        assert text.tolist() == [["oak", "-"], ["elm", "[UNK]"]]


def test_vectors_tuples_and_inner_dimensions_are_padded():
    vectors = mx.HashTable(mx.TensorInitializer({7: [1.0, 2.0]}), 0)
    assert vectors.lookup([[7], []], pad=9).tolist() == [[[1, 2]], [[9, 9]]]
    assert vectors.lookup([[], [8]], 4, pad=[5, 6]).tolist() == [[[5, 6]], [[4, 4]]]
    pairs = mx.HashTable(mx.TensorInitializer([[7, 8]], [1], key_shape=(2,)), 0)
    rows = [[[7, 8], [8, 7]], [[7, 8]]]
    table = mx.HashTable(mx.TensorInitializer(IDS), 0)
    for keys in (rows, jagged(rows)):
        assert pairs(keys, pad=-1).tolist() == [[1, 0], [1, -1]]
        assert table(keys, pad=-1).tolist() == [[[1, 2], [2, 1]], [[1, 2], [-1, -1]]]
    assert table(keys.transpose(1, 2), pad=-1).equal(table(keys, pad=-1).transpose(1, 2))


def test_the_holes_of_a_jagged_tensor_are_left_out():
    keys = torch.nested.nested_tensor_from_jagged(
        torch.tensor([7, 50, 8, 9]), torch.tensor([0, 2, 4]), torch.tensor([1, 2])
    )
    assert IntegerLookup(list(IDS), num_oov_indices=0)(keys, pad=-1).tolist() == [[0, -1], [1, 2]]


@pytest.mark.parametrize(
    ("keys", "pad", "message"),
    [
        ([[7], [8]], 0.5, "cannot hold pad 0.5"),  # Also for a batch that needs no padding.
        ([[7], []], "", "pad holds ''"),
        ([[7], []], [0, 0], r"pad must be a scalar.*has shape \(2,\)"),
        (torch.tensor([[7, 0]]).to_sparse(), 0, "pad is for lists and jagged tensors"),
    ],
)
@pytest.mark.parametrize("name", ["table", "layer"])
def test_a_bad_pad_is_named(name, keys, pad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LOOKUPS[name][0]()(keys, pad=pad)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["table", "layer"])
def test_compiled_code_pads(name):
    lookup = LOOKUPS[name][0]()
    compiled = torch.compile(lambda keys: lookup(keys, pad=-1), backend="aot_eager")
    for keys in ([[7], [8, 9]], jagged([[7], [8, 9]])):
        assert compiled(keys).tolist() == [[1, -1], [2, 3]]
    compiled = torch.compile(lambda x: lookup(x, pad=-1), fullgraph=True, backend="aot_eager")
    assert compiled(jagged([[7, 7, 7], [9]])).tolist() == [[1, 1, 1], [3, -1, -1]]
