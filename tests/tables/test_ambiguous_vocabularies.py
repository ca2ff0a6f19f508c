"""What would give tokens the wrong ids is an error, whose ways out give the right ones."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch.utils.data import DataLoader

import torchmx as mx
from torchmx.nn import IntegerLookup, StringLookup

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BERT = ["[PAD]", "red", "[UNK]", "blue"]


@pytest.fixture(params=["list", "file"])
def given(request, tmp_path):
    def given(tokens):
        (tmp_path / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens))
        return tokens if request.param == "list" else tmp_path / "vocab.txt"

    return given


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    ("kind", "tokens", "options", "at", "name"),
    [
        (StringLookup, BERT, {}, 2, "oov_token"),
        (StringLookup, BERT, {"mask_token": "[PAD]"}, 0, "mask_token"),
        (StringLookup, ["a", "[PAD]"], {"mask_token": "[PAD]", "num_oov_indices": 0}, 1, "mask"),
        (StringLookup, ["[UNK]", "a"], {"num_oov_indices": 2}, 0, "oov_token"),
        (StringLookup, ["[UNK]", "[PAD]", "a"], {"mask_token": "[PAD]"}, 0, "oov_token"),
        (IntegerLookup, [5, 6, -1], {}, 2, "oov_token"),
        (IntegerLookup, [5, 0, 6], {"mask_token": 0}, 1, "mask_token"),
    ],
)
def test_a_special_token_out_of_place_is_an_error(given, kind, tokens, options, at, name, invert):
    place = rf"(vocabulary\[{at}\]|line {at + 1} of .*vocab\.txt)"
    with pytest.raises(ValueError, match=rf"Lookup: {place} is the {name}.*position.*Keras"):
        kind(given(tokens), invert=invert, **options)


def test_each_numbering_can_be_had_as_the_error_says(given):
    with pytest.raises(ValueError, match=r"pass num_oov_indices=0.*an oov_token that is not in"):
        StringLookup(given(BERT))
    assert StringLookup(given(BERT), num_oov_indices=0)(BERT).tolist() == [0, 1, 2, 3]
    assert StringLookup(given(BERT), oov_token="?")([*BERT, "new"]).tolist() == [1, 2, 3, 4, 0]
    short = ["[PAD]", "[UNK]", "red"]
    with pytest.raises(ValueError, match=r"pass mask_token='\[PAD\]'"):
        StringLookup(given(short))
    assert StringLookup(short, mask_token="[PAD]")(["red", "new"]).tolist() == [2, 1]


def test_a_file_that_starts_with_the_oov_token_is_numbered_as_asked(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("[UNK]\nred\n")
    with pytest.raises(ValueError, match=r"line 1 .*skip_rows=1.*as Keras does, pass an oov_token"):
        StringLookup(path)
    (layer := StringLookup()).set_vocabulary(path, skip_rows=1)
    assert (layer("red"), StringLookup(path, oov_token="?")("red")) == (1, 2)


def test_a_saved_numbering_with_the_oov_token_inside_is_not_ambiguous():
    layer = StringLookup()
    layer.load_state_dict(StringLookup(BERT, oov_token="?").state_dict())
    assert layer(BERT).tolist() == [1, 2, 3, 4]
    assert StringLookup(layer.get_vocabulary())(BERT).tolist() == [1, 2, 3, 4]


def test_known_ids_among_the_buckets_are_an_error(tmp_path):
    from_one = {"a": 1, "b": 2, "c": 3}
    with pytest.raises(ValueError, match=r"from 3 to 4, but a known key has id 3 too.*'\[PAD\]'"):
        mx.VocabularyTable(mx.TensorInitializer(from_one), 2)
    table = mx.VocabularyTable(mx.TensorInitializer({"[PAD]": 0, **from_one}), 1)
    assert table(["a", "c", "new"]).tolist() == [1, 3, 4]
    (tmp_path / "words").write_text("a\nb\n")
    with pytest.raises(ValueError, match="a known key has id 2 too"):
        mx.index_table_from_file(tmp_path / "words", num_oov_buckets=1, value_index_offset=1)
    assert mx.VocabularyTable(mx.TensorInitializer(list("abc"), [0, 0, 9]), 2)("c") == 9


def test_a_state_with_known_ids_among_the_buckets_is_refused():
    table = mx.VocabularyTable(mx.TensorInitializer({"x": 0}), 1)
    saved = mx.HashTable(mx.TensorInitializer({"a": 1, "b": 2}), -1).state_dict()["_extra_state"]
    with pytest.raises(ValueError, match="a known key has id 2 too"):
        table.load_state_dict({"table._extra_state": saved})
    assert table(["x", "a"]).tolist() == [0, 1]


def through_a_state(layer):
    other = type(layer)()
    other.load_state_dict(layer.state_dict())
    return other


LOADS = [
    through_a_state,
    lambda layer: pickle.loads(pickle.dumps(layer)),
    lambda layer: copy.deepcopy(through_a_state(layer)),
]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(("kind", "token"), [(IntegerLookup, int), (StringLookup, str)])
def test_adapt_does_not_renumber_a_loaded_vocabulary(kind, token, load):
    a, b, c, d = map(token, (4, 5, 6, 7))
    layer = load(kind([a, b]))
    for data, lost in [([b, b, a], f"1 from {a!r}"), ([a], f"2 from {b!r}")]:
        with pytest.raises(ValueError, match=rf"index {lost}.*set_vocabulary\(\[\]\)"):
            layer.adapt(data)
    assert layer([a, b]).tolist() == [1, 2]
    layer.adapt({a: 3, b: 2, c: 1})  # It only adds, and the loaded tokens stay protected.
    with pytest.raises(ValueError, match="that was loaded"):
        layer.adapt([c])
    layer.set_vocabulary([*layer.get_vocabulary(), d])
    assert layer([a, b, c, d]).tolist() == [1, 2, 3, 4]
    layer = load(layer)
    layer.set_vocabulary([])
    layer.adapt([c])
    assert layer([a, c]).tolist() == [0, 1]


def test_adapt_replaces_a_vocabulary_that_was_not_loaded():
    unfilled = pickle.loads(pickle.dumps(StringLookup()))
    for layer in (StringLookup(["a"]), copy.deepcopy(StringLookup(["a"])), unfilled):
        layer.adapt(["b"])
        layer.adapt(["c"])
        assert layer.get_vocabulary() == ["[UNK]", "c"]


PAIRS = [("good", "yes"), ("bad", "no")]


@pytest.mark.parametrize(
    "batches",
    [
        DataLoader(PAIRS, 2),
        DataLoader([("good", 1), ("bad", 0)], 2),
        DataLoader([(["good"], "yes"), (["bad"], "no")], 2),
        DataLoader(PAIRS, 2, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True))),
        [(["good", "bad"], ["yes", "no"])],
        [(np.array(["good", "bad"]), np.array(["yes", "no"]))],
        [(mx.Strings(["good", "bad"]), mx.Strings(["yes", "no"]))],
    ],
)
def test_adapt_refuses_batches_of_text_and_labels(batches):
    layer = StringLookup()
    with pytest.raises(ValueError, match=r"tokens and labels.*batch\[0\] for batch in loader"):
        layer.adapt(batches)
    layer.adapt(batch[0] for batch in batches)
    assert layer.get_vocabulary() == ["[UNK]", "good", "bad"]


@pytest.mark.parametrize(
    "counts",
    [
        pl.DataFrame({"id": [7, 7]}).group_by("id").len(),
        pd.DataFrame({"id": [7, 7]}).groupby("id", as_index=False).size(),
        pd.DataFrame({"id": [7], "id_count": [2]}),
    ],
)
def test_adapt_refuses_the_sizes_of_groups(counts):
    layer = IntegerLookup()
    with pytest.raises(ValueError, match=r"a mapping from its 'id' to its.*numpy\.asarray"):
        layer.adapt(counts)
    layer.adapt(np.asarray(counts))
    assert layer(torch.tensor([7, 2])).tolist() == [1, 2]
