import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FLOATS, SIGNED, UNSIGNED, assert_same, layouts_of
from torchmx import HashTable, TensorInitializer


def table_of(keys, values, default=-1, device="cpu"):
    return HashTable(TensorInitializer(torch.as_tensor(keys, device=device), values), default)


def integers_of(dtype):
    info = torch.iinfo(dtype)
    extremes = st.sampled_from([0, 1, info.min, info.max, info.max - 1, max(-1, info.min)])
    return st.one_of(extremes, st.integers(0, 40), st.integers(info.min, info.max))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint64])
@given(data=st.data())
def test_a_table_equals_a_dict(dtype, device, data):
    entries = data.draw(st.dictionaries(integers_of(dtype), integers_of(torch.int64), max_size=90))
    keys = list(entries) + list(entries)[::3]
    queries = data.draw(st.lists(integers_of(dtype))) + keys
    table = table_of(torch.tensor(keys, dtype=dtype), [entries[k] for k in keys], -7, device)
    asked = torch.tensor(queries, dtype=dtype, device=device)
    assert table.lookup(asked).tolist() == [entries.get(k, -7) for k in queries]
    assert table(queries).tolist() == [entries.get(k, -7) for k in queries]
    assert table.contains(asked).tolist() == [k in entries for k in queries]
    assert len(table) == table.size().item() == len(entries)
    found_keys, found_values = table.export()
    assert found_keys.dtype == dtype
    assert list(zip(found_keys.tolist(), found_values.tolist(), strict=True)) == sorted(
        entries.items()
    )


PATTERNS = {
    "random": lambda i: torch.randint(-(2**63), 2**63 - 1, i.shape),
    "consecutive": lambda i: i - 5,
    "multiples of 2^32": lambda i: i << 32,
    "top bits only": lambda i: i << 46,
    "equal halves": lambda i: i << 32 | i,
    "a grid": lambda i: (i // 400) << 20 | i % 400,
    "multiples of a Fibonacci number": lambda i: i * 1134903170,
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("threads", [1, 3])
def test_patterned_keys_equal_a_dict_and_spread_evenly(pattern, threads, set_threads, device):
    set_threads(threads)
    queries = PATTERNS[pattern](torch.arange(200000))
    keys = queries[::2]
    table = table_of(keys, torch.arange(len(keys)), device=device)
    entries = {k: i for i, k in enumerate(keys.tolist())}
    assert table(queries.to(device)).tolist() == [entries.get(k, -1) for k in queries.tolist()]
    # With a random hash, 9% of the buckets are full. Clustering would fill many more.
    assert (table._entries.slots[1:, 3] != 0).float().mean() < 0.12


def test_the_keys_that_a_seed_turns_into_markers_equal_a_dict(device):
    seed = -123456789
    queries = torch.tensor([seed, seed ^ 1, seed ^ 2, 0], device=device)
    default = torch.tensor(-1, device=device)
    for stored in ([], [0], [1], [0, 1, 0, 2, 3]):
        slots = torch.ops.torchmx.hash_table_build(queries[stored], None, seed)
        found = torch.ops.torchmx.hash_table_lookup(slots, queries, default)
        assert found.tolist() == [stored.index(i) if i in stored else -1 for i in range(4)]
        assert slots[0, 2] == len(set(stored))


def test_those_keys_are_exported_too(monkeypatch, device):
    monkeypatch.setattr("secrets.randbits", lambda bits: 2**63 + 6)
    assert table_of([7, 6, 5], [1, 2, 3], device=device).export()[1].tolist() == [3, 2, 1]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_first_of_equal_keys_wins_on_any_thread_count(threads, set_threads, device):
    set_threads(threads)
    keys = torch.randint(100000, (140000,))
    _, first, inverse = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    for seed in range(3):
        slots = torch.ops.torchmx.hash_table_build(keys.to(device), None, seed)
        found = torch.ops.torchmx.hash_table_lookup(slots, keys.to(device), slots.new_zeros(()))
        assert found.tolist() == first[inverse].tolist()


def test_each_table_has_its_own_seed_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    first, second = (table_of(range(100), range(100))._entries.slots for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


VALUE_DTYPES = [*FLOATS, *SIGNED, *UNSIGNED, torch.bool, torch.complex64, torch.complex128]


@pytest.mark.parametrize("dtype", [*VALUE_DTYPES, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (0,)])
def test_values_of_any_dtype_and_shape(dtype, shape, device):
    numbers = torch.randint(9, (50, *shape))
    repeated = torch.cat([numbers, numbers[:2]]).to(dtype)
    table = table_of([*range(0, 100, 2), 0, 2], repeated, 1, device)
    found = table(torch.arange(100, device=device).view(50, 2))
    assert (found.dtype, found.shape) == (dtype, (50, 2, *shape))
    assert found[:, 0].tolist() == numbers.to(dtype).tolist()
    assert found[:, 1].tolist() == torch.ones_like(numbers).to(dtype).tolist()
    assert table.export()[1].tolist() == numbers.to(dtype).tolist()


def test_keys_of_any_shape_strides_and_narrower_dtype(device):
    keys = torch.arange(-60, 60, device=device).view(4, 5, 6)
    for stored in layouts_of(keys):
        table = table_of(stored, next(layouts_of(keys * 10)), device=device)
        for dtype in SIGNED:
            for asked in layouts_of(keys.to(dtype)):
                assert_same(table(asked), keys * 10)
    assert table(torch.tensor([200, 3], dtype=torch.uint8, device=device)).tolist() == [-1, 30]
    assert table(keys[0, 0, 0]).shape == ()
    assert table(keys[:, :0]).shape == (4, 0, 6)


def test_integers_of_other_widths_are_compared_by_value(device):
    narrow = table_of(torch.tensor([5, -1], dtype=torch.int32), [1, 2], 0, device)
    assert narrow(torch.tensor([5, 5 + 2**32, -1, 2**32 - 1], device=device)).tolist() == [
        1,
        0,
        2,
        0,
    ]
    unsigned = HashTable(TensorInitializer([5, 2**64 - 1], [1, 2]), 0).to(device)
    asked = torch.tensor([5, -1], dtype=torch.int32, device=device)
    assert unsigned.key_dtype == torch.uint64
    assert unsigned(asked).tolist() == [1, 0]
    assert unsigned.contains(asked).tolist() == [True, False]


def test_arrays_and_lists_are_copied():
    keys, values = np.arange(6)[::-2], np.arange(6.0).reshape(3, 2)
    keys.flags.writeable = False
    table = HashTable(TensorInitializer(keys, values), [0.5, 1.5])
    values[:] = 0
    assert table(np.array([1, 2], np.int16)).tolist() == [[4, 5], [0.5, 1.5]]


def test_an_empty_table_is_fine_and_truthy(device):
    table = HashTable(TensorInitializer([], []), -1).to(device)
    assert table
    assert len(table) == 0
    assert table([0, 1]).tolist() == [-1, -1]
    assert [tensor.tolist() for tensor in table.export()] == [[], []]


def test_a_default_for_one_call(device):
    table = table_of([1], [[10, 20]], device=device)
    keys = torch.tensor([1, 2, 3], device=device)
    assert table(keys, 0).tolist() == [[10, 20], [0, 0], [0, 0]]
    assert table(keys, [4, 5]).tolist() == [[10, 20], [4, 5], [4, 5]]
    assert table(keys, torch.arange(6).view(3, 2)).tolist() == [[10, 20], [2, 3], [4, 5]]
    assert table(keys).tolist() == [[10, 20], [-1, -1], [-1, -1]]


def test_a_repeated_key_needs_equal_values(device):
    table = table_of([1, 2, 1, 2], [-0.0, math.nan, 0.0, math.nan], device=device)
    assert str(table([1, 2]).tolist()) == "[-0.0, nan]"
    message = r"key 8 is given two values: 2 at keys\[0, 1\] and 5 at keys\[1, 2\]"
    with pytest.raises(ValueError, match=message):
        table_of([[7, 8, 9], [7, 6, 8]], [[1, 2, 3], [1, 4, 5]], device=device)


def test_results_carry_no_gradient(device):
    table = table_of([1], torch.ones(1, 2, requires_grad=True), device=device)
    assert not table([1]).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TensorInitializer([1.5], [1]), TypeError, "keys must hold integers"),
        (lambda: TensorInitializer([1, 2], [1]), ValueError, r"values, \(1,\), must start.*\(2,\)"),
        (lambda: TensorInitializer([-1, 2**63], [1, 2]), TypeError, "keys must be .* one dtype"),
        (lambda: TensorInitializer([2**64], [1]), TypeError, "keys must be"),
        (lambda: TensorInitializer([1, 2], [[1], [2, 3]]), TypeError, "equal lengths"),
        (lambda: HashTable({1: 2}, 0), TypeError, "initializer must be .* but has type dict"),
        (lambda: table_of([1], [1], 1.5), ValueError, "cannot hold default_value 1.5"),
        (lambda: table_of([1], [1], math.nan), ValueError, "cannot hold default_value nan"),
        (lambda: table_of([1], [1], None), TypeError, "default_value is null"),
        (lambda: table_of([1], np.uint8([1]), -1), ValueError, "uint8, which cannot hold"),
        (
            lambda: table_of([1], [1], torch.tensor(1.0)),
            TypeError,
            "default_value is torch.float32",
        ),
        (lambda: table_of([1], [1], [0]), ValueError, r"default_value .* has shape \(1,\)"),
        (lambda: table_of([1], [1])([1, 2], [0] * 3), ValueError, r"has shape \(3,\)"),
        (lambda: table_of([1], [1])(torch.ones(1)), TypeError, "these are torch.float32"),
        (lambda: table_of([1], [1])(torch.ones(1).bool()), TypeError, "these are torch.bool"),
        (lambda: table_of([1], [1])(np.uint64([1])), TypeError, "top bit"),
        (lambda: table_of([1], [1])(torch.arange(2, device="meta")), ValueError, "keys is on meta"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "keys", [range(9, -9, -4), range(2**62, 0, -(2**61)), range(2**64 - 3, 2**64)]
)
def test_a_range_is_the_list_of_its_numbers(keys):
    table = HashTable(TensorInitializer(keys, range(len(keys))), -1)
    assert table(list(keys)).tolist() == list(range(len(keys)))
