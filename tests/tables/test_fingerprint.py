"""`fingerprint`, against Google's FarmHash and the values recorded from TensorFlow."""

import random
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchmx as mx
from tests.portable.support import IDS
from tests.support import SIGNED, UNSIGNED, assert_same, layouts_of
from tests.tables.replay import RECORDED, as_bytes

pl = pytest.importorskip("polars")
ops = torch.ops.torchmx


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def by_library(keys):
    if isinstance(keys, list):
        return [by_library(x) for x in keys]
    text = str(keys) if isinstance(keys, int) else keys
    return 0 if keys is None else signed(pytest.importorskip("farmhash").fingerprint64(text))


def test_it_gives_the_recorded_values(device):
    for record in RECORDED["hashes"]:
        key = record["key"]
        keys = torch.tensor(key) if isinstance(key, int) else mx.Strings(as_bytes(key))
        assert mx.fingerprint(keys.to(device)).item() == signed(int(record["fingerprint64"])), key


# The formula changes after 3, 7, 16, 32 and 64 bytes. Threads share out 4,096 strings at a time.
def test_strings_of_every_length(device):
    draw = random.Random(0)
    texts = [draw.randbytes(n) for n in [*range(300), *range(20), 5000] for _ in range(14)]
    strings, expected = mx.Strings(texts).to(device), by_library(texts)
    assert mx.fingerprint(strings).tolist() == expected
    assert mx.fingerprint(strings[77:99]).tolist() == expected[77:99]
    assert ops.fingerprint(strings.data, strings.offsets.int()).tolist() == expected


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED)
def test_an_integer_is_hashed_as_its_decimal_text(dtype, device):
    ids = IDS[: len(IDS) // 4 * 4].view(4, -1)
    ids = torch.cat([ids, ~ids]).to(dtype)
    expected = torch.tensor(by_library(ids.tolist()))
    assert_same(ops.fingerprint(ids.to(device)), expected)
    for other in layouts_of(ids) if dtype in SIGNED else [ids]:
        assert_same(mx.fingerprint(other.to(device)), expected)


@pytest.mark.parametrize("width", [1, 3, 9])
def test_a_tuple_is_hashed_as_its_bytes(width, device):
    rows = torch.randint(-(2**31), 2**31, (2, 5, width), dtype=torch.int32)
    texts = [[struct.pack(f"<{width}q", *x) for x in part] for part in rows.tolist()]
    assert ops.fingerprint(rows.to(device), tuples=True).tolist() == by_library(texts)


WORDS, NUMBERS = ["naïve", None, "", "oak", "naïve"], [7, None, -(2**63), 0, 7]
COLUMNS = {
    "list": list,
    "objects": lambda x: np.array(x, dtype=object),
    "pandas": lambda x: pd.Series(pd.array(x)),
    "categories": lambda x: pd.Series(pd.array(x)).astype("category"),
    "arrow": pa.array,
    "dictionary": lambda x: pa.array(x).dictionary_encode(),
    "polars": pl.Series,
}


@pytest.mark.parametrize("items", [WORDS, NUMBERS])
@pytest.mark.parametrize("column", COLUMNS)
def test_any_column_with_nulls(column, items):
    assert_same(mx.fingerprint(COLUMNS[column](items)), torch.tensor(by_library(items)))


@pytest.mark.parametrize(
    "keys", ["oak", b"\xff\0", 5, 2**64 - 1, [], [[], []], [["a", "b"], ["c", None]], [2**63, 1]]
)
def test_python_values_keep_their_shape(keys):
    assert_same(mx.fingerprint(keys), torch.tensor(by_library(keys), dtype=torch.int64))


def test_ragged_jagged_and_sparse_keys_keep_their_structure():
    def rows_of(jagged):
        return [row.tolist() for row in jagged.unbind()]

    words, numbers = [WORDS, [], WORDS[:1]], [[1, 2], [], [3]]
    assert rows_of(mx.fingerprint(words)) == rows_of(mx.fingerprint(pa.array(words)))
    assert rows_of(mx.fingerprint(words)) == by_library(words)
    jagged = torch.nested.nested_tensor_from_jagged(torch.arange(1, 4), torch.tensor([0, 2, 2, 3]))
    assert rows_of(mx.fingerprint(jagged)) == by_library(numbers)
    sparse = torch.tensor([[0, 5], [7, 0]]).to_sparse()
    assert mx.fingerprint(sparse).to_dense().tolist() == by_library([[None, 5], [7, None]])


@pytest.mark.parametrize("keys", [torch.ones(2), torch.tensor([True]), [1.5], ["a", 1], [2**64]])
def test_what_is_no_integer_or_string_is_refused(keys):
    with pytest.raises(TypeError, match="fingerprint: "):
        mx.fingerprint(keys)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_reads_lists_and_arrays():
    compiled = torch.compile(lambda keys: ~mx.fingerprint(keys), backend="aot_eager")
    for keys in (WORDS, pa.array(NUMBERS), np.arange(4), [3, 4]):
        assert_same(compiled(keys), ~mx.fingerprint(keys))
