"""A value does not change on its way into a table."""

import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchmx as mx
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup

BIG = 2**53 + 1
COLUMNS = {
    "arrow": pa.array,
    "chunked": lambda items: pa.chunked_array([pa.array(items)[:1], pa.array(items)[1:]]),
    "dictionary": lambda items: pa.chunked_array([pa.array(items).dictionary_encode()]),
    "null in the dictionary": lambda items: pa.array(items).dictionary_encode("encode"),
    "arrow table": lambda items: pa.table({"a": items}),
    "nullable": lambda items: pd.Series(items, dtype="Int64"),
    "index": lambda items: pd.Index(items, dtype="Int64"),
    "pandas on arrow": lambda items: pd.Series(pa.array(items), dtype="int64[pyarrow]"),
    "categorical": lambda items: pd.Series(items, dtype="Int64").astype("category"),
    "frame": lambda items: pd.DataFrame({"a": pd.array(items, dtype="Int64")}),
    "masked": lambda items: np.ma.masked_equal([x or 0 for x in items], 0),
}


def counting_table():
    return mx.MutableHashTable(torch.int64, torch.int64, -1)


def keys_for(column):
    return torch.arange(3).view(np.shape(column) if hasattr(column, "columns") else 3)


ENTRANCES = {
    "keys": lambda column: mx.TensorInitializer(column, keys_for(column)).keys,
    "values": lambda column: mx.TensorInitializer(keys_for(column), column).values,
    "queries": lambda column: mx.HashTable(mx.TensorInitializer([20, BIG, 10], [20, BIG, 10]), 0)(
        column
    ),
    "defaults": lambda column: counting_table()(keys_for(column), column),
    "vocabulary": lambda column: torch.tensor(IntegerLookup(column).get_vocabulary()[1:]),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("kind", COLUMNS)
def test_integers_arrive_exactly_and_a_null_is_named(kind, entrance):
    assert ENTRANCES[entrance](COLUMNS[kind]([20, BIG, 10])).flatten().tolist() == [20, BIG, 10]
    with_null = COLUMNS[kind]([20, None, BIG])
    if entrance == "queries":
        assert ENTRANCES[entrance](with_null).flatten().tolist() == [20, 0, BIG]
        return
    with pytest.raises(ValueError, match=r"\[1(, 0)?\] is null"):
        ENTRANCES[entrance](with_null)


@pytest.mark.parametrize("kind", ["arrow", "dictionary", "nullable", "masked"])
def test_among_float_values_a_null_is_nan(kind):
    table = mx.MutableHashTable(torch.int64, torch.float64, 0)
    table.insert([0, 1, 2], COLUMNS[kind]([20, None, 10]))
    assert str(table([0, 1, 2]).tolist()) == "[20.0, nan, 10.0]"
    floats = COLUMNS["dictionary"]([2.5, None])
    assert str(mx.TensorInitializer([0, 1], floats).values.tolist()) == "[2.5, nan]"


def test_a_masked_string_is_no_key():
    with pytest.raises(ValueError, match=r"values\[1\] is null"):
        mx.Strings(np.ma.masked_array(["a", "b"], [False, True]))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (torch.float16, 100000),
        (torch.float16, -7e4),
        (torch.float32, 1e39),
        (torch.float8_e4m3fn, 500.0),
        (torch.complex64, 1e39j),
    ],
)
def test_a_number_too_large_for_the_values_is_refused_in_every_form(dtype, number):
    table, keys = mx.MutableHashTable(torch.int64, dtype, 0), torch.arange(2)
    array = np.array([1, number])
    tensor = torch.from_numpy(array)
    compiled = torch.compile(table.insert, fullgraph=True, backend="aot_eager")
    calls = [(table.insert, values) for values in ([1, number], array, pd.Series(array), tensor)]
    for call, values in [*calls, (compiled, tensor), (table.lookup, tensor)]:
        with pytest.raises(ValueError, match=f"values are {dtype}, which cannot hold"):
            call(keys, values)
    assert len(table) == 0


def test_infinities_and_nan_are_values_like_any_other():
    table, values = (
        mx.MutableHashTable(torch.int64, torch.float16, 0),
        [math.inf, math.nan, 65504.0],
    )
    table.insert([0, 1, 2], torch.tensor(values))
    assert str(table([0, 1, 2]).tolist()) == str(values)
    assert mx.TensorInitializer([0], [math.inf]).values.tolist() == [math.inf]
    with pytest.raises(ValueError, match=r"cannot hold values\[1\] 1e\+300"):
        mx.TensorInitializer([0, 1], [math.inf, 1e300])


def test_adapt_counts_many_short_lists_of_every_length_of_word():
    """Enough to be counted in several pieces. A list with a null is read in another way."""
    words = ["é" * (n % 3 == 0) + "x" * (n % 19) + str(n) * (n % 7 > 0) for n in range(200_000)]
    picks = (torch.rand(25_000, 16) ** 3 * len(words)).long().tolist()
    batches = [[words[i] for i in row] + [None] * (row[0] % 999 == 7) for row in picks]
    counts = Counter(words[i] for row in picks for i in row)
    layer = StringLookup()
    layer.adapt(batches)
    expected = sorted(counts, key=lambda word: (counts[word], word.encode()), reverse=True)
    assert layer.get_vocabulary()[1:] == expected


def test_adapt_names_the_batch_of_a_bad_token():
    with pytest.raises(TypeError, match=r"data\[1\]\[2\] is 1"):
        mx.nn.StringLookup().adapt([["a", "b"], ["c", "d", 1]])


def test_adapt_uses_the_counts_of_a_mapping():
    words, layer = ["a", "a", "a", "b", "c", "c"], StringLookup(max_tokens=3)
    for data in (Counter(words), dict(Counter(words)), [Counter(words[:4]), words[4:]]):
        layer.adapt(data)
        assert layer.get_vocabulary() == ["[UNK]", "a", "c"]
    with pytest.raises(ValueError, match="'a' maps to 'many'"):
        layer.adapt({"a": "many"})


def with_holes():
    ids = torch.tensor([[1, 2, 91], [92, 3, 93]])
    return torch.nested.narrow(ids, 1, torch.tensor([0, 1]), torch.tensor([2, 1]), torch.jagged)


def in_rows(jagged):
    starts, lengths = jagged.offsets().tolist(), (2, 1)
    return torch.cat(
        [jagged.values()[start:][:n] for start, n in zip(starts, lengths, strict=False)]
    )


def with_spare_ends():
    ids = torch.tensor([91, 1, 2, 3, 92])
    return torch.nested.nested_tensor_from_jagged(ids, torch.tensor([1, 3, 4]))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("make", [with_holes, with_spare_ends])
def test_the_holes_of_a_jagged_tensor_hold_no_ids(make):
    # torch cannot compile a function of a jagged tensor that has lengths.
    for compiled in (False, True) if make is with_spare_ends else (False,):
        layer = HashEmbedding(9, 1)
        found = torch.compile(layer, fullgraph=True, backend="aot_eager", disable=not compiled)(
            make()
        )
        assert [column.tolist() for column in layer.table.export()] == [[1, 2, 3], [0, 1, 2]]
        assert torch.equal(in_rows(found), layer.weight[:3])
    lookup = IntegerLookup(num_oov_indices=0)
    lookup.adapt(make())
    assert lookup.get_vocabulary() == [3, 2, 1]
    assert in_rows(lookup(make())).tolist() == [2, 1, 0]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("content", [{"_": 0, "x": 1}, ["a", "b"], dict.fromkeys(range(10**4), 0)])
def test_a_json_file_is_no_vocabulary(content, indent, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(content, indent=indent))
    for load in (mx.index_table_from_file, StringLookup):
        with pytest.raises(ValueError, match=r"line 1: the file is JSON.*json\.load"):
            load(tmp_path / "vocab.json")


@pytest.mark.parametrize("text", ['{\n"\n}\n', '[\n"\n]\n', '{"a": 1}\n{"b": 2}\n[PAD]\n'])
def test_a_vocabulary_may_start_as_json_does(text, tmp_path):
    (tmp_path / "vocab.txt").write_text(text)
    assert len(mx.index_table_from_file(tmp_path / "vocab.txt")) == 3


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    for call in (
        mx.Strings,
        counting_table().lookup,
        lambda values: counting_table().insert([1, 2], values),
        lambda default: mx.MutableHashTable(torch.int64, torch.int64, default),
        StringLookup().adapt,
    ):
        with pytest.raises(ValueError, match="contains itself"):
            call(loop)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (np.int32, torch.int32),
        (np.dtype("uint64"), torch.uint64),
        (np.str_, str),
        (np.array(["word"]).dtype, str),
    ],
)
def test_a_dtype_may_be_numpys(given, meant, tmp_path):
    (tmp_path / "numbers.txt").write_text("4\t5\n")
    default = "" if meant is str else 0
    file = mx.TextFileInitializer(tmp_path / "numbers.txt", given, given, 0, 1)
    for table in (mx.MutableHashTable(given, given, default), mx.HashTable(file, default)):
        assert (table.key_dtype, table.value_dtype) == (meant, meant)
        table.check_data_types(given, given)
    with pytest.raises(TypeError, match="value_dtype must be a torch"):
        mx.MutableHashTable(given, np.datetime64, 0)


TOKENS = pd.Series([70, 70, 70, 50, 90, 90], name="item")


@pytest.mark.parametrize(
    "counts",
    [
        TOKENS.value_counts(),
        TOKENS.rename(None).value_counts(normalize=True).sort_index(),
        TOKENS.to_frame().groupby("item").size(),
    ],
)
def test_adapt_does_not_take_a_series_of_counts_for_tokens(counts):
    layer = IntegerLookup()
    for data in (counts, [counts]):
        with pytest.raises(ValueError, match=r"value_counts\(\).* Pass data.to_dict\(\)"):
            layer.adapt(data)
    with pytest.raises(ValueError, match=r"Pass data.to_dict\(\)"):
        StringLookup().adapt(counts.rename(index=str))
    layer.adapt(counts.to_dict())
    assert layer.get_vocabulary() == [-1, 70, 90, 50]


def test_adapt_tells_a_frame_of_counts_from_columns_of_tokens():
    layer, frame = IntegerLookup(), TOKENS.value_counts().reset_index()
    for counts in (frame, pa.table(frame)):
        with pytest.raises(ValueError, match="a mapping from its 'item' to its 'count'"):
            layer.adapt(counts)
    for tokens in (TOKENS.iloc[[3, 0, 5, 1, 4, 2]], TOKENS.rename("count"), TOKENS.to_frame()):
        layer.adapt(tokens)
        assert layer.get_vocabulary() == [-1, 70, 90, 50]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (pd.Series([BIG, np.int8(3)], dtype=object), [1, -1]),
        (np.array([[BIG], [3]], ">i8"), [[1], [-1]]),
        (pa.scalar(BIG), 1),
        (pd.Series([]), []),
    ],
)
def test_integers_are_read_from_arrays_that_torch_cannot_convert(keys, expected):
    assert mx.HashTable(mx.TensorInitializer([BIG], [1]), -1)(keys).tolist() == expected


def test_an_arrow_scalar_is_one_string():
    assert mx.Strings(pa.scalar("oak")).tolist() == "oak"


@pytest.mark.parametrize(
    ("key_dtype", "keys", "message"),
    [
        (torch.int64, pa.array([{"a": 1}]), r"struct<a: int64>. Pass one of its fields"),
        (torch.int64, pd.Series([1, 2.0], dtype=object), r"keys\[1\] is 2.0"),
        (torch.int64, pd.Series([1, None]), "with NaN for a null.*Int64"),
        (torch.int64, pa.array([1], pa.timestamp("s")), "holds datetime64.* Convert it"),
        (torch.int64, pd.DataFrame(), "no columns"),
        (torch.int64, [1, "2"], r"keys\[1\] is '2'"),
        (torch.int64, [1, [2]], r"keys\[1\] is \[2\]"),
        (torch.int64, [[1], 2], r"holds lists, but keys\[1\] is 2"),
        (torch.int64, [[1], [2, 2**64]], r"keys\[1, 1\] is 18446744073709551616"),
        (torch.int64, [[[1], [2, 3]]], r"keys\[0, 1\] has 2 items"),
        (torch.int64, pa.array([[[1]], [[2, 3]]]), r"keys\[1, 0\] has 2 items"),
        (torch.int64, {1, 2}, r"keys is \{1, 2\}"),
        (torch.int64, pa.table({"a": [[1]]}), "column 0 of keys holds lists"),
        (str, [["a"], ["b", 3]], r"keys\[1, 1\] is 3"),
        (str, pd.Categorical([4, 5]), r"keys\[0\] is 4"),
        (str, pa.array([{"a": "b"}]), r"one of its fields or columns \['a'\]"),
    ],
)
def test_a_column_that_holds_no_keys_is_refused_with_the_reason(key_dtype, keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.MutableHashTable(key_dtype, torch.int64, -1)(keys)
