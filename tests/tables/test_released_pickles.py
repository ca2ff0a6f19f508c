"""Pickles made by releases 0.1.0 and 0.2.0 still load.

tests/data/format-1/model.pickle has the tables and layers, and test_state.py opens it. What it
lacks is rebuilt here from the class names and states that the release gave to `pickle`.
"""

import pickle
import pkgutil

import pytest
import torch

import torchmx as mx
from tests.support import DATA, run_python

# Every class of ours that such a pickle can name. None names a function of ours.
CLASSES = {
    "torchmx.strings:Strings": mx.Strings,
    "torchmx.tables.initializers:TensorInitializer": mx.TensorInitializer,
    "torchmx.tables.text_file:TextFileInitializer": mx.TextFileInitializer,
    "torchmx.tables.hash_table:HashTable": mx.HashTable,
    "torchmx.tables.mutable:MutableHashTable": mx.MutableHashTable,
    "torchmx.tables.vocabulary:VocabularyTable": mx.VocabularyTable,
    "torchmx.nn.embedding:HashEmbedding": mx.nn.HashEmbedding,
    "torchmx.nn.embedding:_RowTable": type(mx.nn.HashEmbedding(1, 1).table),
    "torchmx.nn.lookup:IntegerLookup": mx.nn.IntegerLookup,
    "torchmx.nn.lookup:StringLookup": mx.nn.StringLookup,
    "torchmx.nn.poisson_noise:PoissonNoise": mx.nn.PoissonNoise,
}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_where_pickles_seek_it(name):
    assert pkgutil.resolve_name(name) is CLASSES[name]


def unpickled(kind, state):
    """What `pickle.loads` does with a class and a state."""
    made = kind.__new__(kind)
    getattr(made, "__setstate__", vars(made).update)(state)
    return made


def test_strings_and_a_tensor_initializer():
    data = torch.tensor(list(b"abc"), dtype=torch.uint8)
    words = unpickled(
        mx.Strings, {"data": data, "offsets": torch.tensor([0, 1, 3]), "_dims": (-1,)}
    )
    values = (torch.tensor([1, 2]).view(torch.uint8), torch.int64, (2,))
    initializer = unpickled(mx.TensorInitializer, [words, values])
    assert words.tolist() == ["a", "bc"]
    assert mx.HashTable(initializer, 0)(["bc", "b", "a"]).tolist() == [2, 0, 1]


def test_a_text_file_initializer(tmp_path):
    (tmp_path / "words.txt").write_text("a\nbc\n")
    state = {
        "filename": str(tmp_path / "words.txt"),
        "key_dtype": str,
        "value_dtype": torch.int64,
        "key_index": -2,
        "value_index": -1,
        "vocab_size": None,
        "skip_rows": 0,
        "value_index_offset": 0,
        "delimiter": "\t",
        "quotechar": None,
        "encoding": "utf-8-sig",
    }
    table = mx.HashTable(unpickled(mx.TextFileInitializer, state), -1)
    assert table(["bc", "b", "a"]).tolist() == [1, -1, 0]


def test_a_weighted_sampler_and_a_noise_layer():
    assert pkgutil.resolve_name("torchmx.alias:WeightedRandomSampler") is mx.WeightedRandomSampler
    weights = torch.tensor([0.0, 1.0], dtype=torch.float64)
    state = {"weights": weights, "num_samples": 3, "replacement": True, "generator": None}
    sampler = unpickled(mx.WeightedRandomSampler, state)
    assert (len(sampler), list(sampler), sampler.state_dict()["position"]) == (3, [1, 1, 1], 3)
    noise = unpickled(mx.nn.PoissonNoise, {**vars(torch.nn.Module()), "peak": 4.0})
    assert noise(torch.tensor([0.0, 1.0]), key=mx.random.key(0)).tolist() == [0, 1.25]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["_core.averaging\nUpdateWithTables", "nn._rows\nRowTable"])
def test_a_moved_name_is_found_before_torchmx_is_imported(name):
    pickled = f"ctorchmx.{name}\n.".encode()
    assert "<class 'torchmx." in run_python("-c", f"import pickle; print(pickle.loads({pickled}))")


def test_an_averaged_model_of_format_2_opens_and_goes_on_averaging():
    """Release 0.2.0 pickled it with the ids 70 and 90 in rows of 0, 1, 2, ..., after one update."""
    layer, averaged = pickle.loads((DATA / "format-2" / "averaged.pickle").read_bytes())
    with torch.no_grad():
        layer.weight += 2
    averaged.update_parameters(layer)
    assert averaged.eval()(torch.tensor([70, 90])).tolist() == [[1, 2], [3, 4]]
