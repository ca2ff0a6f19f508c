"""Every container, at every entry point, gives what a plain list of its items gives."""

import math
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pytest
import torch

import torchmx as mx
from tests.support import run_python
from torchmx.nn import HashEmbedding, IntegerLookup, StringLookup

pl = pytest.importorskip("polars")

BIG = 2**53 + 1
# Known keys, and then one that is not.
KEYS = {int: [7, BIG, -3, 0, 99], str: ["elm", "a longer name\0", "", "né", "new"]}
ARROW = {int: pa.int64(), str: pa.string()}


class Capsule:
    """It has nothing but Arrow's interface."""

    def __init__(self, array):
        self.__arrow_c_array__ = array.__arrow_c_array__


class Stream:
    def __init__(self, chunked):
        self.__arrow_c_stream__ = chunked.__arrow_c_stream__


def in_chunks(array):
    return pa.chunked_array([array[:0], array[:1], array[1:]])


def sliced(items, kind):
    return pa.array([*items[::-1], *items, *items], kind)[len(items) : 2 * len(items)]


def objects(items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


def encoded(items, kind):
    """With a category that is not used, and a dictionary for each chunk."""
    whole = pa.array([KEYS[kind][-2], *items], ARROW[kind])
    return pa.chunked_array([whole[:2].dictionary_encode()[1:], whole[2:].dictionary_encode()])


def nullable(items, kind):
    return pd.array(items, "Int64" if kind is int else "string[python]")


def of_polars(items, kind):
    return pl.Series(items, dtype=pl.Int64 if kind is int else pl.String)


FLAT = {
    "list": lambda items, kind: items,
    "tuple": lambda items, kind: tuple(items),
    "list with NaN": lambda items, kind: [math.nan if x is None else x for x in items],
    "list with NA": lambda items, kind: [pd.NA if x is None else x for x in items],
    "scalars": lambda items, kind: list(pa.array(items, ARROW[kind])),
    "dict values": lambda items, kind: dict(enumerate(items)).values(),
    "objects": lambda items, kind: objects(items),
    "masked": lambda items, kind: np.ma.masked_array(
        np.array([kind() if x is None else x for x in items], ">i8" if kind is int else object),
        [x is None for x in items],
    ),
    "series": lambda items, kind: pd.Series(items, range(len(items), 0, -1), object),
    "nullable": lambda items, kind: pd.Series(nullable(items, kind), range(len(items), 0, -1)),
    "extension array": nullable,
    "index": lambda items, kind: pd.Index(nullable(items, kind)),
    "categorical": lambda items, kind: pd.Categorical(objects(items), KEYS[kind][::-1]),
    "sliced categorical": lambda items, kind: pd.Series(
        pd.Categorical(objects(items), [*KEYS[kind], *map(kind, range(100, 150))])
    ),
    "pandas on arrow": lambda items, kind: pd.Series(items, dtype=pd.ArrowDtype(ARROW[kind])),
    "arrow": lambda items, kind: pa.array(items, ARROW[kind]),
    "slice": lambda items, kind: sliced(items, ARROW[kind]),
    "chunks": lambda items, kind: in_chunks(sliced(items, ARROW[kind])),
    "dictionary": encoded,
    "null category": lambda items, kind: in_chunks(
        pa.array(items, ARROW[kind]).dictionary_encode("encode")
    ),
    "run ends": lambda items, kind: pa.compute.run_end_encode(pa.array(items, ARROW[kind])),
    "capsule": lambda items, kind: Capsule(sliced(items, ARROW[kind])),
    "stream": lambda items, kind: Stream(in_chunks(pa.array(items, ARROW[kind]))),
    "polars": of_polars,
    "polars chunks": lambda items, kind: pl.concat(
        [of_polars(items[:1], kind), of_polars(items[1:], kind)], rechunk=False
    ),
    "polars categorical": lambda items, kind: of_polars(items, kind).cast(
        pl.Int64 if kind is int else pl.Categorical
    ),
}
RAGGED = {
    "list": lambda rows, kind: rows,
    "arrays": lambda rows, kind: [row and objects(row) for row in rows],
    "objects": lambda rows, kind: objects(rows),
    "series": lambda rows, kind: pd.Series(objects(rows)),
    "arrow": lambda rows, kind: sliced(rows, pa.list_(ARROW[kind])),
    "large": lambda rows, kind: in_chunks(sliced(rows, pa.large_list(ARROW[kind]))),
    "view": lambda rows, kind: pa.array(rows, pa.list_view(ARROW[kind])),
    "of categories": lambda rows, kind: pa.array(
        rows, pa.list_(pa.dictionary(pa.int8(), ARROW[kind]))
    ),
    "polars": lambda rows, kind: pl.Series(rows, dtype=pl.List(of_polars([], kind).dtype)),
}
DENSE = {
    "list": lambda rows, kind: rows,
    "objects": lambda rows, kind: np.array(rows, object),
    "fixed": lambda rows, kind: sliced(rows, pa.list_(ARROW[kind], 2)),
    "polars array": lambda rows, kind: pl.Series(
        rows, dtype=pl.Array(of_polars([], kind).dtype, 2)
    ),
    "frame": lambda rows, kind: pd.DataFrame(
        {i: nullable([row[i] for row in rows], kind) for i in range(2)}
    ),
    "table": lambda rows, kind: pa.table(
        {str(i): pa.array([row[i] for row in rows], ARROW[kind]) for i in range(2)}
    ),
    "polars frame": lambda rows, kind: pl.DataFrame(
        {str(i): of_polars([row[i] for row in rows], kind) for i in range(2)}
    ),
}
each_kind = pytest.mark.parametrize("kind", KEYS)


def pick(kind, places):
    if isinstance(places, list):
        return [pick(kind, place) for place in places]
    return None if places is None else KEYS[kind][places]


def entry_points(kind):
    """Each with its answers for the keys in order, and for a null."""
    known = KEYS[kind][:4]
    table = mx.HashTable(mx.TensorInitializer(known, [10, 11, 12, 13]), -1)
    mutable = mx.MutableHashTable(table.key_dtype, torch.uint16, [8, 9])
    mutable.insert(known, [[i, i] for i in range(4)])
    buckets = mx.VocabularyTable(mx.TensorInitializer(known, range(4)), 50)
    layer = (IntegerLookup if kind is int else StringLookup)(
        known[1:], mask_token=known[0], num_oov_indices=9
    )
    yield table.__getitem__, [10, 11, 12, 13, -1], -1
    yield lambda keys: table(keys, 5), [10, 11, 12, 13, 5], 5
    yield table.contains, [True] * 4 + [False], False
    yield mutable, [[0, 0], [1, 1], [2, 2], [3, 3], [8, 9]], [8, 9]
    yield buckets, [0, 1, 2, 3, int(buckets(KEYS[kind][4]))], 4
    yield layer, [0, 10, 11, 12, int(layer(KEYS[kind][4]))], 1
    if kind is int:
        embedding = HashEmbedding(4, 1, num_oov_buckets=50)
        embedding.weight.data[:, 0] = torch.arange(54)
        embedding(torch.tensor(known))
        rows = [0, 1, 2, 3, int(embedding.rows(torch.tensor(99)))]
        yield embedding.rows, rows, 4
        yield embedding, [[row] for row in rows], [4]


def answers_for(places, answers, for_null):
    if isinstance(places, list):
        return [answers_for(place, answers, for_null) for place in places]
    return for_null if places is None else answers[places]


def flat(places):
    return [x for place in places for x in (flat(place) if isinstance(place, list) else [place])]


def assert_counted_and_removed(make, kind, places):
    present = [x for x in pick(kind, flat(places)) if x is not None]
    counts, layer = Counter(present), IntegerLookup() if kind is int else StringLookup()
    layer.adapt([make(), make()])
    assert layer.get_vocabulary()[1:] == sorted(counts, key=lambda x: (counts[x], x), reverse=True)
    table = mx.MutableHashTable(layer.table.key_dtype, torch.int64, 0)
    table.insert(KEYS[kind], range(5))
    table.remove(make())
    assert set(table.export()[0].tolist()) == set(KEYS[kind]) - set(present)
    if kind is int:
        embedding = HashEmbedding(9, 1)
        embedding(make())
        assert embedding.rows(list(counts)).tolist() == list(range(len(embedding.table)))


@each_kind
@pytest.mark.parametrize("container", FLAT)
def test_a_column_of_queries(container, kind):
    for places in ([1, 4, 0, 1, 2, 1], [None, 3, None, 1, 4, 3], [None, None], [2], []):
        make = lambda places=places: FLAT[container](pick(kind, places), kind)  # noqa: E731
        for call, answers, for_null in entry_points(kind):
            assert call(make()).tolist() == answers_for(places, answers, for_null), places
        assert_counted_and_removed(make, kind, places)


@each_kind
@pytest.mark.parametrize("container", RAGGED)
def test_ragged_queries_give_a_jagged_tensor(container, kind):
    cases = [[[1, 4, 0], [], [None, 1]], [[], [3]], [None, [2, 2], None]]
    for places in cases + [[[0, 1], [1, 4]], [[], []]] * (container not in ("list", "arrays")):
        make = lambda places=places: RAGGED[container](pick(kind, places), kind)  # noqa: E731
        for call, answers, for_null in entry_points(kind):
            found, rows = call(make()), [row or [] for row in places]
            assert found.layout is torch.jagged
            assert [x.tolist() for x in found.unbind()] == answers_for(rows, answers, for_null)
        assert_counted_and_removed(make, kind, places)


@each_kind
@pytest.mark.parametrize("container", DENSE)
def test_rows_of_one_size_give_a_dense_tensor(container, kind):
    for places in ([[1, 4], [0, 1], [3, 2]], [[None, 1], [4, None]], [[None, 0]]):
        make = lambda places=places: DENSE[container](pick(kind, places), kind)  # noqa: E731
        for call, answers, for_null in entry_points(kind):
            assert call(make()).tolist() == answers_for(places, answers, for_null)
        assert_counted_and_removed(make, kind, places)


@each_kind
@pytest.mark.parametrize("container", FLAT)
def test_a_column_to_store(container, kind):
    def inserted(keys, values):
        table = mx.MutableHashTable(*[torch.int64 if kind is int else str] * 2, kind())
        table.insert(keys, values)
        return table(items)

    items, layer = pick(kind, [3, 0, 1]), IntegerLookup if kind is int else StringLookup
    entrances = [
        lambda column: mx.TensorInitializer(column, items).keys.tolist(),
        lambda column: inserted(column, items).tolist(),
        lambda column: layer(column).get_vocabulary()[1:],
    ]
    if container != "list with NaN" or kind is str:  # Among values, NaN is a float.
        entrances.append(lambda column: mx.TensorInitializer(items, column).values.tolist())
        entrances.append(lambda column: inserted(items, column).tolist())
    if kind is str:
        entrances.append(lambda column: mx.Strings(column).tolist())
    for entrance in entrances:
        assert entrance(FLAT[container](items, kind)) == items
        with pytest.raises(ValueError, match=r"(keys|values|vocabulary)\[1\] is null"):
            entrance(FLAT[container](pick(kind, [3, None, 1]), kind))


@pytest.mark.parametrize("container", FLAT)
def test_weights_are_read_by_position(container):
    key = mx.random.key(0)
    samplers = [
        lambda weights: mx.AliasSampler(weights).sample(50, key=key).tolist(),
        lambda weights: list(mx.WeightedRandomSampler(weights, 50, key=key)),
    ]
    if not isinstance(FLAT[container]([7], int), (list, tuple, type({}.values()))):
        samplers.append(lambda weights: mx.sample_multinomial(weights, 50, key=key).tolist())
        samplers.append(lambda weights: mx.multinomial(weights, 2, key=key).tolist())
        samplers.append(lambda weights: mx.sample_counts(50, weights, key=key).tolist())
        samplers.append(lambda seeds: mx.random.keys(seeds).tolist())
    for sample in samplers:
        assert sample(FLAT[container]([7, 0, 99, 7], int)) == sample(torch.tensor([7, 0, 99, 7]))
        with pytest.raises(ValueError, match=r"\[1\] is (null|nan)"):
            sample(FLAT[container]([7, None, 99], int))


@pytest.mark.parametrize("container", [*RAGGED, "fixed"])
def test_lists_of_one_length_are_vectors_to_store(container):
    rows = [[1, 2], [3, BIG]]
    column = (RAGGED.get(container) or DENSE[container])(rows, int)
    assert mx.TensorInitializer([5, 6], column).values.tolist() == rows
    table = mx.MutableHashTable(torch.int64, torch.int64, [0, 0])
    table.insert([5, 6], column)
    assert table([5, 6]).tolist() == rows


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint32", "uint64", "float32", "bool"])
def test_values_keep_their_dtype(name):
    array = np.array([1, 0, 1], name)
    for column in (array, pa.array(array), pl.Series(array), pd.Series(array, dtype="category")):
        values = mx.TensorInitializer([4, 5, 6], column).values
        assert (values.dtype, values.tolist()) == (getattr(torch, name), [1, 0, 1])


def test_a_null_list_of_fixed_size_is_a_row_of_nulls():
    table = mx.HashTable(mx.TensorInitializer({1: 5, 2: 6}), -1)
    column = pa.array([[1, 2], None, [2, None]], pa.list_(pa.int8(), 2))
    assert table(column).tolist() == [[5, 6], [-1, -1], [6, -1]]
    pairs = table(pa.ListArray.from_arrays([0, 2, 3], column))
    assert [x.tolist() for x in pairs.unbind()] == [[[5, 6], [-1, -1]], [[6, -1]]]


def test_nulls_take_the_default_of_their_place_and_string_defaults(device):
    table = mx.HashTable(mx.TensorInitializer({"a": 1}), -1).to(device)
    assert table(pd.Categorical(["a", None, "b", "b"]), [5, 6, 7, 8]).tolist() == [1, 6, 7, 8]
    names = mx.HashTable(mx.TensorInitializer({1: "one"}), "?").to(device)
    assert names([[None, 1]]).tolist() == [["?", "one"]]
    assert names([None, 1], "none").tolist() == ["none", "one"]
    with pytest.raises(TypeError, match="jagged tensor cannot hold strings"):
        names([[1], [1, 1]])


def test_a_jagged_result_pads_and_pools():
    indices = StringLookup(["a", "b"], mask_token="")([["a"], [], ["b", "new"]])
    assert indices.to_padded_tensor(0).tolist() == [[2, 0], [0, 0], [3, 1]]
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum")
    assert bag(indices.values(), indices.offsets()[:-1]).flatten().tolist() == [2, 0, 4]


def test_with_no_oov_slot_only_the_categories_in_use_count():
    layer = StringLookup(["a"], num_oov_indices=0)
    assert layer(pd.Categorical(["a", "a", "a"], ["z", "a"])).tolist() == [0, 0, 0]
    for inputs, found in [
        ([["a"], ["a", "z"]], r"\[1, 1\] is 'z'"),
        (["a", None], r"\[1\] is null"),
    ]:
        with pytest.raises(ValueError, match=f"inputs{found}"):
            layer(inputs)


def test_signed_queries_get_buckets_beside_uint64_keys():
    table = mx.VocabularyTable(mx.TensorInitializer([2**64 - 1, 5], [0, 1]), 1)
    assert table(torch.tensor([-1, 5, 6], dtype=torch.int32)).tolist() == [2, 1, 2]


def test_a_table_answers_as_a_mapping_does_but_is_not_iterable():
    table = mx.HashTable(mx.TensorInitializer({"a": 0.1}, value_dtype=torch.float64), 0)
    assert (table["a"].item(), "a" in table, "b" in table, None in table) == (
        0.1,
        True,
        False,
        False,
    )
    with pytest.raises(TypeError, match="call contains"):
        ["a"] in table  # noqa: B015
    with pytest.raises(TypeError, match="not iterable"):
        list(table)


@pytest.mark.parametrize(("choice", "expected"), [("first", [1, 2]), ("last", [3, 2])])
@pytest.mark.parametrize("keys", [[7, 8, 7], ["a longer name", "b", "a longer name"]])
def test_an_initializer_keeps_the_chosen_duplicate(keys, choice, expected):
    initializer = pickle.loads(
        pickle.dumps(mx.TensorInitializer(keys, [1, 2, 3], duplicates=choice))
    )
    assert mx.HashTable(initializer, 0)(keys[:2]).tolist() == expected
    with pytest.raises(ValueError, match="pass duplicates='first' or 'last'"):
        mx.HashTable(mx.TensorInitializer(keys, [1, 2, 3]), 0)


def test_value_dtype_converts_only_what_fits():
    values = mx.TensorInitializer([1], torch.tensor([200]), value_dtype=torch.uint8).values
    assert (values.dtype, values.tolist()) == (torch.uint8, [200])
    for given in (torch.tensor([300]), pd.Series([300]), [1.5]):
        with pytest.raises(ValueError, match="cannot hold"):
            mx.TensorInitializer([1], given, value_dtype=torch.uint8)


def test_one_long_string_does_not_widen_the_others():
    words = mx.Strings(pl.Series(["ab"] * 1000 + ["x" * 1000]))
    assert words.data.untyped_storage().nbytes() < 4000


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_takes_lists_and_arrays_of_integers():
    table = mx.HashTable(mx.TensorInitializer({7: 1, 9: 2}), 0)
    compiled = torch.compile(lambda keys: table[keys], fullgraph=True, backend="aot_eager")
    for keys in ([9, 8], (9, 8), np.array([9, 8])):
        assert compiled(keys).tolist() == [2, 0]
    assert compiled([[7], [9]]).tolist() == [[1], [2]]
    assert compiled(7) == 1


WITHOUT_PYARROW = """
import sys
sys.modules["pyarrow"] = None
import numpy as np, pandas as pd, polars as pl, torchmx as mx
table = mx.HashTable(mx.TensorInitializer(pd.Series(["a", "b"]), pl.Series([1, 2])), 0)
for column in (pd.Series, pd.Categorical, pl.Series, np.array):
    assert table(column(["b", None])).tolist() == [2, 0]
assert table(pl.Series([["a"], ["b"]])).is_nested
"""


@pytest.mark.slow
def test_numpy_pandas_and_polars_need_no_pyarrow():
    run_python("-c", WITHOUT_PYARROW)


def test_a_pandas_index_that_arrow_kept_is_no_column():
    frame = pa.table(pd.DataFrame({"id": [70, 80, 90, 60]}).iloc[[0, 1, 3]])
    assert mx.TensorInitializer(frame, frame).keys.tolist() == [[70], [80], [60]]


def test_an_empty_column_of_vectors_inserts_nothing():
    table, frame = (
        mx.MutableHashTable(torch.int64, torch.float32, [0, 0]),
        pl.DataFrame({"k": [1], "v": [[1.0, 2.0]]}),
    )
    table.insert(frame["k"][:0], frame["v"][:0])
    assert len(table) == 0
