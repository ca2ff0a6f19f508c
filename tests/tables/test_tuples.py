"""Tables whose keys are rows of integers, and `add`, against a dict."""

import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchmx as mx
from tests.support import FLOATS, SIGNED, UNSIGNED, assert_same
from torchmx._backend import kernels

pl = pytest.importorskip("polars")

PAIRS = {(1, 2): 10, (2, 1): 20, (-1, 0): 30}


def contents(table):
    keys, values = (column.tolist() for column in table.export())
    return dict(zip(map(tuple, keys), values, strict=True))


def static(**options):
    return mx.HashTable(mx.TensorInitializer(PAIRS, key_shape=(2,), **options), -1)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.int32, 3), (torch.int64, 1), (torch.int64, 5), (torch.uint64, 2)]
)
def test_random_programs_equal_a_dict(dtype, width, device):
    info, choice, expected = torch.iinfo(dtype), random.Random(width), {}
    table = mx.MutableHashTable(dtype, torch.int64, 7, key_shape=(width,), device=device)
    for step in ["add", "insert", "add", "remove", "reload"] * 3:
        keys = [tuple(choice.choices([info.min, info.max, 1, 2], k=width)) for _ in range(40)]
        values = choice.choices(range(99), k=40)
        if step == "insert":
            table.insert(keys, values)
            expected.update(zip(keys, values, strict=True))
        elif step == "add":
            table.add(keys, values)
            for key, value in zip(keys, values, strict=True):
                expected[key] = expected.get(key, 7) + value
        elif step == "remove":
            table.remove(keys[:9])
            expected = {key: x for key, x in expected.items() if key not in keys[:9]}
        else:
            table = pickle.loads(pickle.dumps(table))
        assert table(keys).tolist() == [expected.get(key, 7) for key in keys]
        assert list(contents(table).items()) == sorted(expected.items())
    frozen = table.freeze()
    assert (frozen.key_shape, frozen.export()[0].dtype) == ((width,), dtype)
    assert contents(frozen) == expected


def test_keys_that_share_a_hash_stay_apart(device, monkeypatch):
    """Under seed 0, a first integer that equals the hash's salt hides the second."""
    seeds, salt = iter([0, 1, 2]), 0x2545F4914F6CDD1D
    monkeypatch.setattr(kernels, "new_seed", lambda: next(seeds))
    table = mx.MutableHashTable(torch.int64, torch.int64, -1, key_shape=(2,), device=device)
    table.insert([[salt, 1]], 5)
    assert table._store.entries.seed == 0 and table([[salt, 2], [salt, 1]]).tolist() == [-1, 5]
    table.add([[salt, 2]], 9)
    assert contents(table) == {(salt, 1): 5, (salt, 2): 8}


@pytest.mark.parametrize(
    "queries",
    [
        [(2, 1), None, (1, None), (1, 2)],
        pd.Series([(2, 1), None, (1, None), (1, 2)]),
        pd.DataFrame({"a": [2, None, 1, 1], "b": [1, None, None, 2]}, dtype="Int64"),
        pl.DataFrame({"a": [2, None, 1, 1], "b": [1, None, None, 2]}),
        pa.array([[2, 1], None, [1, None], [1, 2]]),
        pa.array([[2, 1], None, [1, None], [1, 2]], pa.list_(pa.int8(), 2)),
    ],
    ids=lambda queries: type(queries).__module__,
)
def test_a_key_with_a_null_is_absent_and_cannot_be_stored(queries):
    assert static()(queries).tolist() == [20, -1, -1, 10]
    with pytest.raises(ValueError, match=r"keys\[1\] is null"):
        mx.MutableHashTable(torch.int64, torch.int64, 0, key_shape=(2,)).add(queries, 1)


def test_every_arrangement_of_queries():
    table, rows = static(), torch.tensor([[1, 2], [9, 9], [2, 1]])
    assert (1, 2) in table and (2, 2) not in table and table[2, 1] == 20
    assert table([]).shape == (0,) and table(rows.int().expand(4, 3, 2)).shape == (4, 3)
    assert table(pd.MultiIndex.from_tuples(PAIRS)).tolist() == [10, 20, 30]
    assert table(rows, torch.arange(3)).tolist() == [10, 1, 20]
    ragged = [[(1, 2), (9, 9)], [], [(2, 1)]]
    jagged = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 2, 3]))
    for queries in (ragged, pa.array(ragged), jagged):
        assert [x.tolist() for x in table(queries).unbind()] == [[10, -1], [], [20]]
    sparse = torch.sparse_coo_tensor([[0, 2, 3]], rows, (5, 2), check_invariants=True)
    assert table(sparse).to_dense().tolist() == [10, 0, -1, 20, 0]


def test_a_static_table_saves_and_keeps_its_initializer():
    table, other = static(), mx.HashTable(mx.TensorInitializer({}, key_shape=(2,)), -1)
    other.load_state_dict(table.state_dict())
    again = mx.HashTable(pickle.loads(pickle.dumps(table.initializer)), 0)
    assert contents(other) == contents(again) == PAIRS
    assert "key_shape=(2,)" in repr(table)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: static()(torch.arange(3)), "last dimension of keys must have length 2"),
        (lambda: static()([[1, 2], [3]]), r"keys\[1\] has 1"),
        (
            lambda: static()(torch.eye(2).long().to_sparse()),
            "last dimension of the keys must be dense",
        ),
        (lambda: static()([[1.0, 2.0]]), "these are torch.float"),
        (lambda: mx.TensorInitializer([1, 2, 3], [1], key_shape=(2,)), "must have length 2"),
        (lambda: mx.TensorInitializer([["a", "b"]], [1], key_shape=(2,)), "for integer keys"),
        (lambda: mx.TensorInitializer([[1]], [1], key_shape=2), "key_shape must be"),
        (lambda: mx.MutableHashTable("int64", "int64", 0, key_shape=(0,)), "key_shape"),
        (
            lambda: mx.HashTable(mx.TensorInitializer([[1, 2]] * 2, [1, 2], key_shape=[2]), 0),
            r"the key \[1, 2\] is given two values",
        ),
        (
            lambda: mx.MutableHashTable("int64", "int64", 0).load_state_dict(static().state_dict()),
            r"the state maps torch.int64 with key_shape=\(2,\)",
        ),
        (
            lambda: mx.MutableHashTable("int32", "int64", 0, key_shape=(2,)).add([[1, 2**40]], 1),
            r"keys\[0, 1\] is 1099511627776",
        ),
        (lambda: mx.MutableHashTable("int64", str, "").add([1], "a"), "cannot be added"),
        (lambda: mx.MutableHashTable("int64", torch.bool, 0).add([1], True), "cannot be added"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", [*FLOATS, *SIGNED, *UNSIGNED, torch.complex64], ids=str)
def test_add_rounds_and_wraps_as_one_addition_after_another_does(dtype, shape, device):
    keys = torch.randint(4, (60,))
    is_whole = dtype in (*SIGNED, *UNSIGNED)
    values = (torch.rand(60, *shape) * (120 if is_whole else 8000)).to(dtype)  # float16 overflows.
    expected = torch.ones(4, *shape, dtype=torch.int64 if is_whole else dtype)
    for key, value in zip(keys, values, strict=True):
        expected[key] += value.to(expected.dtype)
    table = mx.MutableHashTable(torch.int64, dtype, torch.ones(shape, dtype=dtype), device=device)
    for part in (slice(25), slice(25, None)):
        table.add(keys[part].to(device), values[part].to(device))
    assert_same(table(range(4)), expected.to(dtype))


def test_one_value_serves_all_keys():
    vectors, names = (
        mx.MutableHashTable(str, "float32", [0, 0]),
        mx.MutableHashTable("int64", str, ""),
    )
    vectors.insert(["a", "b"], [1, 2]), vectors.add(np.array([["a", "c"], ["a", "a"]]), 1)
    assert vectors(["a", "b", "c"]).tolist() == [[4, 5], [1, 2], [1, 1]]
    names.insert([[1, 2]], "x"), names.insert([], "y"), vectors.add([], 1)
    assert names([1, 2, 3]).tolist() == ["x", "x", ""]


@pytest.mark.parametrize("default", [0.0, float("nan")])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_stored_value_that_equals_the_default_is_not_taken_for_absent(default, shape):
    table = mx.MutableHashTable(torch.int64, torch.float32, default, key_shape=shape)
    keys = torch.arange(12000).view(-1, *shape)
    values = torch.tensor([0.0, -0.0, float("nan"), 1.0]).repeat(len(keys) // 8)
    table.insert(keys[::2], values)
    found = table.lookup(keys.view(2, -1, *shape), torch.full((2, len(keys) // 2), 7.0)).flatten()
    assert_same(found[::2], values)
    assert (found[1::2] == 7).all()
