"""A `HashEmbeddingCollection`, beside a dict of (feature, id) and beside a bag for each feature."""

import pickle
import random

import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import torchmx as mx
from tests.portable.test_strings import with_fingerprint
from tests.support import assert_same
from tests.tables.test_eviction import through_a_file
from torchmx.nn import HashEmbeddingBag, HashEmbeddingCollection

NAMES = ["user", "city", "items", "tags"]
PADDING = {"user": -1, "city": "", "items": 0, "tags": "<pad>"}
POOLS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def batch_of(size, seed=0):
    choice = random.Random(seed)

    def some(options):
        return [choice.choice(options) for _ in range(choice.randrange(4))]

    return {
        "user": [choice.choice([None, -1, 0, 1, 2, 2**63 - 1]) for _ in range(size)],
        "city": [choice.choice([None, "", "1", "Oslo", "Århus" * 20]) for _ in range(size)],
        "items": [some([0, 1, 2, 3, -1, seed]) for _ in range(size)],
        "tags": [some(["<pad>", "Oslo", "", "new", None]) for _ in range(size)],
    }


def by_a_dict(layer, batch, rows, padding):
    """It admits an example's ids before the next one's."""
    vectors = []
    for example in zip(*(batch[name] for name in NAMES), strict=True):
        for name, cell in zip(NAMES, example, strict=True):
            ids = cell if isinstance(cell, list) else [cell]
            ids = [x for x in ids if x not in (None, padding.get(name))]
            found = [rows.setdefault((name, x), len(rows)) for x in ids]
            zeros = layer.weight[0] * 0
            vectors.append(POOLS[layer.mode](layer.weight[found], 0) if found else zeros)
    return torch.stack(vectors).view(-1, len(NAMES), layer.embedding_dim)


@pytest.mark.parametrize("padding", [{}, PADDING], ids=["plain", "padded"])
@pytest.mark.parametrize(("mode", "sparse"), [("sum", True), ("mean", True), ("max", False)])
def test_vectors_and_gradients_equal_those_of_a_dict(mode, sparse, padding, device):
    options = {"mode": mode, "sparse": sparse, "padding_id": padding or None, "device": device}
    layer, rows = HashEmbeddingCollection(NAMES, 99, 3, **options), {}
    nn.init.normal_(layer.weight)
    for seed, size in enumerate([1, 9, 30]):
        batch, pull = batch_of(size, seed), torch.randn(size, 4, 3, device=device)
        results = layer(batch), by_a_dict(layer, batch, rows, padding)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(x, layer.weight, pull)[0].to_dense() for x in results))
    assert layer.stats()["rows_in_use"] == len(rows)
    assert layer(batch_of(0)).shape == (0, 4, 3)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_data_frame_gives_what_its_lists_do(library):
    batch, layer = batch_of(40), HashEmbeddingCollection(NAMES, 99, 3)
    columns = {"unused": [0.5] * 40, **dict(reversed(batch.items()))}
    if library == "pandas":
        columns |= {"user": pd.array(batch["user"], "Int64"), "city": pd.Categorical(batch["city"])}
    module = pytest.importorskip(library)
    frame = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    twin = pickle.loads(pickle.dumps(layer))
    assert_same(layer(frame), twin(batch))


def test_lists_may_be_ragged_jagged_or_padded():
    lists, layer = [[5, 6], [], [7]], HashEmbeddingCollection(["a"], 9, 2, padding_id=0)
    padded = torch.tensor([[5, 6], [0, 0], [0, 7]])
    jagged = torch.nested.nested_tensor_from_jagged(torch.arange(5, 8), torch.tensor([0, 2, 2, 3]))
    holed = torch.nested.narrow(
        torch.tensor([[5, 6], [8, 8], [9, 7]]), 1, torch.tensor([0, 0, 1]), torch.tensor([2, 0, 1]),
        layout=torch.jagged,
    )  # fmt: skip
    for column in (holed, padded, jagged):
        assert_same(layer({"a": column}), layer({"a": lists}))
    assert layer.stats()["admitted"] == 3


def test_it_trains_as_a_bag_for_each_feature_does():
    layer = HashEmbeddingCollection(NAMES, 99, 2, min_count=2, sparse=True)
    kinds = [torch.int64, str] * 2
    bags = nn.ModuleList(HashEmbeddingBag(99, 2, key_dtype=x, min_count=2) for x in kinds)

    def by_bags(batch):
        lists = ([x if isinstance(x, list) else [x] for x in batch[name]] for name in NAMES)
        lists = ([[x for x in cell if x is not None] for cell in column] for column in lists)
        return torch.stack([bag(x) for bag, x in zip(bags, lists, strict=True)], 1)

    results = []
    for module, call, kind in ((layer, layer, mx.optim), (bags, by_bags, torch.optim)):
        optimizer = kind.Adagrad([nn.init.zeros_(x) for x in module.parameters()], 0.1, eps=0.01)
        for seed in range(9):
            optimizer.zero_grad()
            (call(batch_of(3, seed)) - seed % 3).square().sum().backward()
            optimizer.step()
        module.eval()
        results.append(call(batch_of(50, 99)))
    assert_close(*results)


def test_a_null_gives_zeros_whatever_else_is_in_its_batch():
    layer = HashEmbeddingCollection(["tags"], 9, 2)
    oak = layer({"tags": ["oak"]})
    nn.init.normal_(layer.weight[9:])
    for column in ([None], [None, "oak"], [None, ["oak"]], [[None], ["oak", None]]):
        assert not layer({"tags": column})[0].any()
    served, word = mx.portable(layer, hash_strings=True), int(mx.fingerprint("oak"))
    assert_same(
        served({"tags": torch.tensor([[word, 0], [0, 0]])}), torch.cat([oak, 0 * oak.abs()])
    )
    with pytest.raises(TypeError, match="64-bit fingerprints"):
        served({"tags": torch.tensor([word]).int()})


@pytest.mark.slow
def test_inductor_keeps_the_ids_of_lists_with_their_examples():
    def batch(size):
        return {"a": torch.arange(size), "b": torch.arange(5 * size).view(size, 5)}

    layer = HashEmbeddingCollection(["a", "b"], 999, 8)
    layer(batch(100))
    for module in (layer.eval(), mx.portable(layer)):
        compiled = torch.compile(module, dynamic=True, fullgraph=True)
        for size in (9, 2, 13, 100):
            assert_close(compiled(batch(size)), layer(batch(size)))


def test_each_feature_has_its_own_shared_rows():
    layer = HashEmbeddingCollection(["a", "b", "c"], 10, 1, num_oov_buckets=7).eval()
    ids = {"a": list(range(0, 49_000, 7)), "b": [f"w{i}" for i in range(7000)], "c": [None, 5]}
    rows = layer.rows(ids)
    for name, first in (("a", 10), ("b", 17)):
        assert (rows[name] - first).bincount().tolist() == pytest.approx([1000] * 7, rel=0.15)
    assert rows["c"][0] == -1
    assert 24 <= rows["c"][1] < len(layer.weight) == 31


def test_strings_with_one_fingerprint_are_two_ids_which_cannot_be_served():
    words = mx.Strings(["oak", with_fingerprint(int(mx.fingerprint("oak")))])
    layer = HashEmbeddingCollection(["tree"], 9, 1)
    served = mx.portable(layer, hash_strings=True)
    layer({"tree": words})
    assert layer.rows({"tree": words})["tree"].tolist() == [0, 1]
    with pytest.raises(ValueError, match="fingerprint"):
        mx.portable(layer, hash_strings=True)
    with pytest.raises(ValueError, match="fingerprint"):
        served.apply_delta(layer.delta())


def test_ids_of_several_integers():
    layer = HashEmbeddingCollection(["a", "b"], 9, 1, key_shape=(2,), padding_id=(0, 0))
    batch = {"a": torch.tensor([[1, 2], [0, 0]]), "b": torch.tensor([[[1, 2], [2, 1]]] * 2)}
    assert layer(batch).shape == (2, 2, 1)
    rows = layer.rows(batch)
    assert (rows["a"].tolist(), rows["b"].tolist()) == ([0, -1], [[1, 2]] * 2)


def test_it_evicts_grows_averages_and_resumes():
    layer = HashEmbeddingCollection(["a", "b"], 4, 1, sparse=True)
    optimizer, average = mx.optim.Adagrad(layer.parameters()), AveragedModel(layer)
    layer.auto_evict()
    for n in range(3):
        optimizer.zero_grad()
        layer({"a": [n, None], "b": [str(n), None]}).sum().backward()
        optimizer.step()
        average.update_parameters(layer)
    layer.evict({"b": ["1", "9", None]})
    shared = layer.weight[4:].clone()
    layer.resize(6)
    resumed = HashEmbeddingCollection(["a", "b"], 6, 1)
    resumed.load_state_dict(through_a_file(layer.state_dict()))
    for each in (layer, resumed, average.module):
        rows = each.rows({"a": [0, 1, 2], "b": ["0", "1", "2"]})
        assert (rows["a"].tolist(), rows["b"].tolist()) == ([6, 2, 0], [7, 7, 1])
    assert_same(resumed.weight[6:].detach(), shared.detach())
    with pytest.raises(ValueError, match="features"):
        HashEmbeddingCollection(["b", "a"], 6, 1).load_state_dict(layer.state_dict())
    with pytest.raises(TypeError, match="'b' is given integers, but its ids so far are strings"):
        resumed({"a": [1], "b": [1]})


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_whole_and_exports():
    layer = HashEmbeddingCollection(["a", "b", "c"], 99, 2, padding_id=0)
    twin = pickle.loads(pickle.dumps(layer))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def batch(size):
        words = mx.Strings([f"w{i % 3}" for i in range(size)])
        return {"a": torch.arange(size), "b": words, "c": torch.arange(3 * size).view(size, 3) % 5}

    for size in (4, 7, 1):
        assert_same(compiled(batch(size)), twin(batch(size)))
    program = torch.export.export(layer.eval(), (batch(9),))
    assert_same(program.module()(batch(9)), twin.eval()(batch(9)))


BAD_BATCHES = {
    "no column for \\['b'\\]": {"a": [1]},
    "none of its features": {"x": [1]},
    "'b' has 2 and 'a' has 1": {"a": [1], "b": [1, 2]},
    "feature 'b'": {"a": [1], "b": [0.5]},
    "feature 'b'.*shape \\(1, 1, 1\\)": {"a": [1], "b": torch.ones(1, 1, 1, dtype=torch.int64)},
    "two columns of that name": pd.DataFrame([[1, 2, 3]], columns=["a", "b", "b"]),
    "mapping from features": torch.ones(1, 2, dtype=torch.int64),
}


@pytest.mark.parametrize("message", BAD_BATCHES)
def test_a_bad_batch_is_named_and_admits_nothing(message):
    layer = HashEmbeddingCollection(["a", "b"], 9, 1)
    with pytest.raises((TypeError, ValueError), match=f"^HashEmbeddingCollection.*{message}"):
        layer(BAD_BATCHES[message])
    assert not layer.stats()["admitted"]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("ab", {}, "list of names"),
        ({"a", "b"}, {}, "list of names"),
        ([], {}, "1 to 65536"),
        (["a", "a"], {}, "'a' twice"),
        (["a"], {"padding_id": {"b": 0}}, "names 'b'"),
        (["a"], {"padding_idx": 0}, "padding_id"),
    ],
)
def test_bad_arguments_are_named(features, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^HashEmbeddingCollection.*{message}"):
        HashEmbeddingCollection(features, 9, 1, **options)
