"""`unique` and `isin`, against dicts and sets."""

import collections

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchmx as mx
from tests.support import SIGNED, UNSIGNED, assert_same
from torchmx._backend import kernels
from torchmx._ops.tables import sets

ALL = {"return_index": True, "return_inverse": True, "return_counts": True}


def by_dict(items):
    counts, index = collections.Counter(items), {}
    for i, item in enumerate(items):
        index.setdefault(item, i)
    number = {item: i for i, item in enumerate(counts)}
    return [list(counts), list(index.values()), [number[x] for x in items], list(counts.values())]


def listed(results):
    return [x.tolist() for x in results]


# The CPU changes its method past 32,768 distinct keys of 98,304, and shares out 16,384 at a time.
@pytest.mark.parametrize(
    ("size", "kinds"),
    [(0, 1), (1, 1), (1025, 3), (5000, 4000), (70_001, 200), (98_304, 2**62), (110_001, 10**6)],
)
def test_unique_equals_a_dict(size, kinds, device, set_threads):
    ids = (torch.randint(kinds, (size,)) - 1) * 0x2545F4914F6CDD1D
    expected = by_dict(ids.tolist())
    for threads in (1, 3):
        set_threads(threads)
        assert listed(mx.unique(ids.to(device), **ALL)) == expected
    assert mx.unique(ids.to(device)).tolist() == expected[0]
    assert listed(mx.unique(ids.to(device), return_counts=True)) == expected[::3]


def test_one_common_key_among_many_rare_ones(real_device):
    ids = torch.randint(2**62, (200_000,)).where(torch.rand(200_000) < 0.3, 0)
    assert listed(mx.unique(ids.to(real_device), **ALL)) == by_dict(ids.tolist())


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED])
def test_every_integer_dtype_and_any_strides(dtype, real_device):
    ids = torch.randint(-9, 9, (7, 20)).to(real_device, dtype).T[::2]
    values, inverse = mx.unique(ids, return_inverse=True)
    assert (values.dtype, inverse.shape) == (dtype, ids.shape)
    assert listed([values, inverse.flatten()]) == by_dict(ids.flatten().tolist())[::2]


@pytest.mark.parametrize("size", [300, 50_000, 120_000])
def test_rows_and_strings_are_compared_whole(size, real_device):
    rows = torch.randint(size // 300 + 2, (size, 3)).to(real_device)
    values, *others = listed(mx.unique(rows, dim=0, **ALL))
    assert [list(map(tuple, values)), *others] == by_dict(list(map(tuple, rows.tolist())))
    words = [
        "\0" * (x % 3) + str(y) * (z % 11) for x, y, z in torch.randint(size, (size, 3)).tolist()
    ]
    assert listed(mx.unique(mx.Strings(words).to(real_device), **ALL)) == by_dict(words)


def test_rows_that_share_a_hash_stay_apart(device, monkeypatch):
    """Under seed 0, a first integer that equals the hash's salt hides the second."""
    seeds, salt = iter([0, 1]), 0x2545F4914F6CDD1D
    monkeypatch.setattr(kernels, "new_seed", lambda: next(seeds))
    rows = torch.tensor([[salt, 1], [salt, 2], [salt, 1]], device=device)
    slots = torch.ops.torchmx.hash_table_build(rows[:0, 0], None, 0)
    assert len(set(torch.ops.torchmx.hash_table_identify_tuples(slots, rows).tolist())) == 1
    assert mx.unique(rows, dim=0, return_inverse=True)[1].tolist() == [0, 1, 0]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_slices_along_any_dimension(dim):
    array = torch.randint(2, (9, 2, 8)) * torch.tensor([0, 1] * 4)
    _, index, counts = np.unique(array.numpy(), return_index=True, return_counts=True, axis=dim)
    values, *others = mx.unique(array, dim=dim, return_index=True, return_counts=True)
    assert listed(others) == [sorted(index), counts[index.argsort()].tolist()]
    assert_same(values, array.index_select(dim, others[0]))
    assert (
        mx.unique(array.numpy().astype(str), dim=dim).tolist()
        == values.numpy().astype(str).tolist()
    )
    assert mx.unique(array[:, :0], dim=0).shape == (1, 0, 8)


def test_columns_and_ragged_lists():
    column = pd.Series(pd.Categorical(["b", "c", "b"], categories=["a", "c", "b"]))
    assert listed(mx.unique(column, **ALL)) == by_dict(["b", "c", "b"])
    assert mx.unique(pd.DataFrame({"x": [1, 2, 1], "y": [3, 3, 3]}), dim=0).tolist() == [
        [1, 3],
        [2, 3],
    ]
    values, inverse = mx.unique([[5, 6], [], [6]], return_inverse=True)
    assert listed([values, *inverse.unbind()]) == [[5, 6], [0, 1], [], [1]]
    assert mx.unique([2**64 - 1, 1, 2**64 - 1]).tolist() == [2**64 - 1, 1]
    found = mx.isin(pa.array([["a", None], ["b"]]), column)
    assert listed(found.unbind()) == [[False, False], [True]]
    assert mx.isin(["a"], []).tolist() == mx.isin([1], mx.Strings([])).tolist() == [False]
    assert mx.isin([1, 2], {2, 3}).tolist() == [False, True]


@pytest.mark.parametrize("count", [0, 1, 3, 4, 500])
def test_isin_equals_a_set(count, device):
    elements, tests = torch.randint(-400, 400, (40, 50)), torch.randint(-400, 400, (count,))
    expected = torch.isin(elements, tests)
    assert_same(mx.isin(elements.to(device), tests.to(device)), expected)
    words = (
        mx.Strings(x.numpy().astype(str).astype(object) * 3).to(device) for x in (elements, tests)
    )
    assert_same(mx.isin(*words), expected)


@pytest.mark.parametrize(
    "form", [list, set, pa.array, pd.Categorical, lambda x: pd.Series(x, dtype=object)]
)
@pytest.mark.parametrize(("a", "b"), [("elm", "oak"), (7, 0), ("elm", "")])
def test_a_null_on_either_side_of_isin_equals_nothing(form, a, b):
    assert mx.isin([a, b, None], form([a, None])).tolist() == [True, False, False]
    assert mx.isin([a, None], form([None])).tolist() == [False, False]
    assert mx.isin(form([None]), [a, None]).tolist() == [False]
    assert mx.isin([a, b], [[None, b], None]).tolist() == [False, True]


def test_isin_compares_by_value():
    signed, unsigned = torch.tensor([-1, 5]), torch.tensor([2**64 - 1, 5], dtype=torch.uint64)
    for pair in [(signed, unsigned), (unsigned, signed.char()), (signed.char(), signed % 256)]:
        assert mx.isin(*pair).tolist() == [False, True]
    assert mx.isin(unsigned, unsigned[:1]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.unique(torch.rand(3)), "must hold integers"),
        (lambda: mx.unique(["a", None]), r"input\[1\] is null"),
        (lambda: mx.unique([1], dim=1), "dim is 1"),
        (lambda: mx.unique([[1], [2, 3]], dim=0), "equal lengths"),
        (lambda: mx.unique(torch.zeros(1).long().expand(2**32)), "up to 4,294,967,294 keys"),
        (lambda: mx.unique(torch.empty(3, device="meta").long()), "meta tensors"),
        (lambda: torch.vmap(mx.unique)(torch.eye(2).long()), "vmap needs results of one size"),
        (lambda: mx.isin([1], ["a"]), "both be integers, or both strings"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(("size", "ranks"), [(1, 2), (3000, 5), (40_000, 3), (300, 1000)])
def test_routing_gives_each_distinct_key_to_one_rank_whatever_its_batch(size, ranks, device):
    def owners_in(ids):
        found = sets.distinct(ids.to(device), None, False, True, ranks)
        assert_same(ids[found.firsts[found.inverse].cpu()], ids)
        _, index, _, counts = by_dict(ids.tolist())
        pairs = zip(found.firsts.tolist(), found.counts.tolist(), strict=True)
        assert dict(pairs) == dict(zip(index, counts, strict=True))
        owners = torch.arange(ranks).repeat_interleave(torch.tensor(found.sizes))
        return owners[found.inverse.cpu()]

    ids = torch.randint(size, (size,))
    owners = owners_in(ids)
    assert_same(owners_in(ids[size // 2 :]), owners[size // 2 :])
    assert size < 3000 or owners.bincount().max() < 1.2 * size / ranks


def test_categories_that_repeat_or_go_unused_count_as_their_items():
    column = pa.DictionaryArray.from_arrays([3, 2, 0, 2, 3], ["b", "unused", "a", "b"])
    assert listed(mx.unique(column, **ALL)) == by_dict(["b", "a", "b", "a", "b"])
