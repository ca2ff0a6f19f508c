"""`padding_id` and `HashEmbeddingBag`, against sums of rows."""

import pickle

import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.export import Dim, export

import torchmx as mx
from tests.support import assert_same
from torchmx.nn import HashEmbedding, HashEmbeddingBag

pl = pytest.importorskip("polars")

BAGS = [[7, 0, 9], [], [9, 9, 0, 4], [0], [5]]
WEIGHTS = [[1.0, 2.0, 3.0], [], [4.0, 5.0, 6.0, 7.0], [8.0], [9.0]]
POOLS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def flat(lists):
    return torch.tensor([x for row in lists for x in row])


def jagged(lists):
    return torch.nested.nested_tensor_from_jagged(flat(lists), torch.tensor([0, 3, 3, 7, 8, 9]))


def with_holes(lists):
    padded = torch.tensor([[88, *row] + [99] * (4 - len(row)) for row in lists])
    lengths = torch.tensor(list(map(len, lists)))
    return torch.nested.narrow(padded, 1, torch.ones_like(lengths), lengths, torch.jagged)


FORMS = {
    "lists": lambda lists: lists,
    "arrow": pa.array,
    "polars": pl.Series,
    "pandas": pd.Series,
    "jagged": jagged,
    "holes": with_holes,
    "offsets": flat,
}


def pooled(weight, rows, mode, padding_id, factors):
    results = []
    for bag, own in zip(BAGS, factors, strict=True):
        parts = [weight[rows[x]] * y for x, y in zip(bag, own, strict=True) if x != padding_id]
        results.append(POOLS[mode](torch.stack(parts), 0) if parts else torch.zeros(3))
    return torch.stack(results)


@pytest.mark.parametrize("padding_id", [None, 0])
@pytest.mark.parametrize("mode", [*POOLS, "weighted", "sparse"])
@pytest.mark.parametrize("form", FORMS)
def test_a_bag_pools_its_rows(form, mode, padding_id):
    pool = mode if mode in POOLS else "sum"
    layer = HashEmbeddingBag(9, 3, mode=pool, padding_id=padding_id, sparse=mode == "sparse")
    offsets = [0, 3, 3, 7, 8] if form == "offsets" else None
    weights = FORMS[form](WEIGHTS) if mode == "weighted" else None
    found = layer(FORMS[form](BAGS), offsets, weights)
    ids = [x for x in dict.fromkeys(flat(BAGS).tolist()) if x != padding_id]
    assert layer.rows(ids).tolist() == list(range(len(layer.table)))
    factors = WEIGHTS if mode == "weighted" else [[1] * len(bag) for bag in BAGS]
    expected = pooled(layer.weight, {x: i for i, x in enumerate(ids)}, pool, padding_id, factors)
    torch.testing.assert_close(found, expected)
    ours, theirs = (
        torch.autograd.grad(x.square().sum(), layer.weight)[0] for x in (found, expected)
    )
    torch.testing.assert_close(ours.to_dense(), theirs)
    if mode == "sparse":
        assert ours._nnz() == len(set(flat(BAGS).tolist()) - {padding_id})


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("options", "ids", "padding_id"),
    [
        ({}, [[2**64 - 1, 5], [5, 2**64 - 1]], -1),
        ({"key_dtype": str}, [["", "a"], ["a", ""]], ""),
        ({"key_dtype": str}, [["[PAD]", "[PAd]"], ["[PAd]", "[PAD]"]], "[PAD]"),
        ({"key_shape": (2,)}, [[[0, 0], [0, 1]], [[0, 1], [0, 0]]], (0, 0)),
        ({"key_shape": (2,)}, [[[1, 2], [2, 1]], [[2, 1], [1, 2]]], (1, 2)),
    ],
)
def test_padding_gives_zeros_and_no_gradient(options, ids, padding_id, sparse, real_device):
    options = {**options, "padding_id": padding_id, "sparse": sparse, "device": real_device}
    layer, bag = HashEmbedding(3, 2, **options), HashEmbeddingBag(3, 2, **options)
    vectors, row = layer(ids), layer.weight.detach()[0]
    assert_same(vectors.detach().flatten(0, 1), torch.stack([row, row, row, row]).where(
        torch.tensor([[False], [True], [True], [False]], device=real_device), 0
    ))  # fmt: skip
    assert_same(bag(ids).detach(), bag.weight.detach()[[0, 0]])
    assert layer.rows(ids).tolist() == [[-1, 0], [0, -1]]
    assert layer.stats() == bag.stats() == {"rows_in_use": 1, "admitted": 1, "evicted": 0, "oov": 0}
    vectors.sum().backward()
    assert layer.weight.grad.to_dense().tolist() == [[2, 2], [0, 0], [0, 0], [0, 0]]


def test_a_null_id_gets_the_first_shared_row_and_a_null_list_is_empty(real_device):
    layer = HashEmbeddingBag(3, 2, num_oov_buckets=5, key_dtype=str, mode="sum", device=real_device)
    found, weight = layer(pa.array([["a", None], None, [None]])), layer.weight
    torch.testing.assert_close(
        found, torch.stack([weight[0] + weight[3], 0 * weight[0], weight[3]])
    )
    assert layer.stats()["oov"] == 0


def test_dense_ids_of_any_rank_and_no_ids_at_all(real_device):
    layer = HashEmbeddingBag(30, 2, key_shape=(2,), device=real_device)
    ids = torch.randint(3, (4, 5, 6, 2), device=real_device)
    torch.testing.assert_close(layer(ids), layer.weight[layer.rows(ids)].mean(-2))
    assert layer(ids[:0]).shape == (0, 5, 2) and not layer(ids[:, :, :0]).any()
    for options in ({}, {"key_dtype": str}, {"key_shape": (2,)}, {"padding_id": 0}):
        empty = HashEmbeddingBag(3, 2, device=real_device, **options)
        assert empty([[], []]).tolist() == empty(pl.Series([[], None])).tolist() == [[0, 0]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "a vector with offsets"),
        (([[1], [2]], [0, 1]), "offsets go with a vector"),
        (([1, 2], [1]), r"offsets\[0\] is 1"),
        (([1, 2], [0, 3]), r"offsets\[1\] is 3"),
        (([1, 2], [0, 2, 1]), r"offsets\[2\] is 1"),
        (([1, 2], [0.0]), "offsets"),
        (([1, 2], [0], [1.0]), "a number for each id"),
        (([[1, 2], [3]], None, [[1.0], [2.0, 3.0]]), "as long as those of the ids"),
        (([[1, 2], [3]], None, [[1.0, None], [3.0]]), r"weights\[0, 1\] is null"),
    ],
)
def test_bad_bags_are_refused_before_any_id_is_admitted(arguments, message):
    layer = HashEmbeddingBag(3, 2, mode="sum")
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*arguments)
    assert len(layer.table) == 0


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("padding_id", [None, 0])
@pytest.mark.parametrize("mode", POOLS)
def test_a_last_offset_ends_the_last_bag_as_torchs_does(mode, padding_id, compiled):
    layer = HashEmbeddingBag(9, 3, mode=mode, padding_id=padding_id, include_last_offset=True)
    layer.double()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    ids = flat(BAGS)
    for offsets in map(torch.tensor, ([0, 3, 3, 7, 8], [0, 3, 3, 7, 8, 9], [0, 9, 9])):
        end = int(offsets[-1])
        weights = flat(WEIGHTS).double() if mode == "sum" else None
        found = call(ids, offsets, weights)
        assert (5 in layer.table) == (end == 9)  # It is the last id.
        expected = torch.nn.functional.embedding_bag(
            layer.rows(ids[:end]) % 10,
            layer.weight,
            offsets,
            mode=mode,
            per_sample_weights=None if weights is None else weights[:end],
            include_last_offset=True,
            padding_idx=9,
        )
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.square().sum(), layer.weight) for x in (found, expected))
        )
    assert_same(layer(BAGS), layer(ids, [0, 3, 3, 7, 8, 9]))
    assert_same(layer(ids.view(3, 3)), layer(ids, [0, 3, 6, 9]))


@pytest.mark.parametrize("column", [list, mx.Strings, lambda x: pa.array(x).dictionary_encode()])
def test_ids_after_the_last_offset_are_not_admitted_and_get_no_gradient(column):
    layer = HashEmbeddingBag(3, 2, key_dtype=str, sparse=True, include_last_offset=True)
    words = column(["oak", "elm", "ash", "oak"])
    assert layer(words, [0]).shape == (0, 2) and not len(layer.table)
    layer(words, [0, 1, 2]).sum().backward()
    assert layer.table.export()[0].tolist() == ["elm", "oak"]
    assert layer.weight.grad._nnz() == 2
    for offsets, message in [([], r"pass \[0\]"), ([0, 5], r"offsets\[1\] is 5")]:
        with pytest.raises(ValueError, match=message):
            layer(words, offsets)


def test_a_state_has_include_last_offset_unless_it_is_older(monkeypatch):
    plain, layer = HashEmbeddingBag(3, 2), HashEmbeddingBag(3, 2, include_last_offset=True)
    plain([[7, 9]])
    assert pickle.loads(pickle.dumps(layer)).include_last_offset
    with pytest.raises(Exception, match="saved with include_last_offset=False"):
        layer.load_state_dict(plain.state_dict())
    older = {x: y for x, y in plain._settings().items() if x != "include_last_offset"}
    monkeypatch.setattr(plain, "_settings", lambda: older)
    layer.load_state_dict(plain.state_dict())
    assert_same(layer([9, 7], [0, 1, 2]), plain([9, 7], [0, 1]))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_bag_of_strings_compiles_and_exports():
    layer = HashEmbeddingBag(3, 2, key_dtype=str, padding_id="", num_oov_buckets=4)
    words, offsets = mx.Strings(["oak", "", "a longer one", "oak"]), torch.tensor([0, 1, 1])
    assert_same(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(words, offsets),
        layer(words, offsets),
    )
    shapes = ([{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}], {0: Dim.DYNAMIC})
    program = export(layer.eval(), (words, offsets), dynamic_shapes=shapes).module()
    other = (mx.Strings(["elm", "oak", "", "", "ash"]), torch.tensor([0, 3]))
    assert_same(program(*other), layer(*other))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding", ["", "<pad>"])
def test_an_export_with_padding_takes_a_batch_of_any_size(padding, sparse):
    layer = HashEmbedding(3, 2, key_dtype=str, padding_id=padding, sparse=sparse)
    words = mx.Strings(["oak", padding, "elm", "oak"])
    layer(words)
    program = export(layer.eval(), (words,), dynamic_shapes=([{0: Dim.AUTO}] * 2,)).module()
    for batch in map(mx.Strings, ([], [padding], ["oak"], ["ash", padding, "elm"])):
        assert_same(program(batch), layer(batch))


@pytest.mark.parametrize("kind", [HashEmbedding, HashEmbeddingBag])
def test_compiled_padding_adds_no_row_to_a_sparse_gradient(kind):
    layer = kind(3, 2, padding_id=0, sparse=True)
    layer(torch.tensor([[5, 6, 7]]))
    compiled = torch.compile(layer.eval(), fullgraph=True, backend="aot_eager")
    compiled(torch.tensor([[0, 6], [0, 0]])).sum().backward()
    gradient = layer.weight.grad.coalesce()
    assert (gradient.indices().tolist(), gradient.values().tolist()) == ([[1]], [[1, 1]])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_pandas_batch_of_null_lists_alone_gives_zeros(count):
    layer = HashEmbeddingBag(3, 2, key_dtype=str)
    assert_same(layer(pd.Series([None] * count, dtype=object)).detach(), torch.zeros(count, 2))


@pytest.mark.parametrize("column", [list, pa.array, pd.Series])
def test_a_compiled_model_reads_columns_outside_its_graphs(column):
    torch.compiler.reset()
    bag, lookup = HashEmbeddingBag(9, 2, key_dtype=str), mx.nn.StringLookup(["oak"])
    graphs = []

    def model(bags, words):
        return bag(bags) * 2 + lookup(words)[:, None] + lookup.table.contains(words)[:, None]

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for bags, words in [([["a"], []], ["oak", None]), ([["b", "c"], ["a"]], ["elm", "oak"])]:
        batch = column(bags), column(words)
        assert_same(compiled(*batch), model(*batch))
    assert len(graphs) <= 6  # One after each of three calls, for each batch at worst.
