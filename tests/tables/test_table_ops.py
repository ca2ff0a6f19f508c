"""The public ops of tables and sets, beside a dict."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchmx as mx
from tests.support import assert_same, run_python

ops = torch.ops.torchmx


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float32, torch.complex64])
def test_a_static_table_keeps_the_first_value_of_each_key(dtype, device):
    keys, queries = torch.randint(-50, 50, (2, 7, 40)), torch.arange(-60, 60)
    values = torch.randint(2, 99, keys.shape).to(dtype)
    expected = dict(
        reversed([*zip(keys.flatten().tolist(), values.flatten().tolist(), strict=True)])
    )
    slots = ops.hash_table_build(keys.to(device), values.to(device))
    found = ops.hash_table_lookup(slots, queries.to(device), values.new_zeros(()).to(device))
    assert found.tolist() == [expected.get(key, 0) for key in queries.tolist()]


def test_a_default_of_another_dtype_than_the_values_is_refused():
    keys = torch.arange(3)
    slots = ops.hash_table_build(keys, keys / 2)
    with pytest.raises(TypeError, match=r"values are torch.float32, but default is torch.int64"):
        ops.hash_table_lookup(slots, keys, torch.tensor(-1))
    with pytest.raises(TypeError, match="must be int64 to number rows"):
        ops.hash_table_lookup(slots, keys, torch.zeros(2), torch.zeros(3, 2))


def test_strings_need_the_stored_ones():
    slots, words = ops.hash_table_build(torch.arange(3)), mx.Strings(["oak"])
    with pytest.raises(ValueError, match="needs the table's own as stored"):
        ops.hash_table_contains(slots, words.data, words.offsets)
    with pytest.raises(ValueError, match="stored strings need offsets"):
        ops.hash_table_contains(slots, words.data, words.offsets, words.data)


@pytest.mark.parametrize("dim", [None, 0, -1])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint64])
def test_the_op_unique_agrees_with_the_function_on_lists(dim, dtype, device):
    ids, names = torch.randint(2, (9, 3)), ("return_index", "return_inverse", "return_counts")
    for flags in itertools.product([False, True], repeat=3):
        options = dict(zip(names, flags, strict=True), dim=dim)
        expected = mx.unique(ids.tolist(), **options)
        found = ops.unique(ids.to(device, dtype), **options)
        assert found[0].dtype is dtype
        assert [x.tolist() for x in found] == [
            x.tolist() for x in (expected if any(flags) else [expected])
        ]


def test_the_ops_of_a_handle_keep_their_order_when_compiled(fresh_compiler):
    def count(handle, ids, zero):
        before = ops.mutable_table_lookup(handle, ids, zero)
        ops.mutable_table_add(handle, ids, torch.ones_like(ids), zero)
        return before, ops.mutable_table_lookup(handle, ids, zero), ops.mutable_table_size(handle)

    table = mx.MutableHashTable(torch.int64, torch.int64, 0)
    compiled = torch.compile(count, fullgraph=True, backend="aot_eager")
    results = compiled(table.handle, torch.tensor([7, 8, 7]), table.default_value)
    assert [x.tolist() for x in results] == [[0, 0, 0], [2, 1, 2], 2]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("op", ["lookup", "insert", "size"])
def test_the_ops_of_a_handle_refuse_to_be_exported(op, is_input, strict, fresh_compiler):
    table, ids = mx.MutableHashTable(torch.int64, torch.int64, 0), torch.tensor([7, 8])
    own, zero = table.handle, table.default_value

    class Model(torch.nn.Module):
        def forward(self, ids, handle=own):
            arguments = {"lookup": (ids, zero), "insert": (ids, ids), "size": ()}[op]
            return ids + 1, getattr(ops, f"mutable_table_{op}")(handle, *arguments)

    # Strict export wraps the error in its own.
    with pytest.raises((ValueError, RuntimeError), match=rf"{op}: an exported program.*freeze"):
        torch.export.export(Model(), (ids, own) if is_input else (ids,), strict=strict)
    assert len(table) == 0


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("words", [[], [""], ["elm", "", "quaking aspen", b"oak", "ash"]])
def test_a_list_of_words_gets_the_same_indices_whoever_watches(words, device):
    layer = mx.nn.StringLookup(["oak", "quaking aspen", "elm"], mask_token="").to(device)
    numbers = {"": 0, b"oak": 2, "quaking aspen": 3, "elm": 4}
    expected = torch.tensor([numbers.get(x, 1) for x in words], dtype=torch.int64, device=device)
    assert_same(layer(words), expected)
    with Watching():
        assert_same(layer(words), expected)


@pytest.mark.slow
def test_tables_need_no_dynamo_and_those_made_before_it_settle_on_one_graph():
    run_python(
        "-c",
        """
import sys, torch, torchmx as mx
tables = [mx.HashTable(mx.TensorInitializer(range(n), range(n)), -1) for n in range(10, 130, 10)]
mx.nn.HashEmbedding(3, 2)(tables[0]([1, 2]))
assert "torch._dynamo" not in sys.modules
graphs = []
look_up = torch.compile(lambda table, keys: table(keys), fullgraph=True,
                        backend=lambda graph, inputs: graphs.append(graph) or graph)
for table in tables:
    assert look_up(table, torch.tensor([5, 999])).tolist() == [5, -1]
assert len(graphs) == 2, len(graphs)
""",
    )


def test_a_packed_dtype_is_stored_by_whole_elements(device):
    keys, bits = torch.arange(9, device=device), torch.arange(9, device=device).byte()
    values = bits.view(torch.float4_e2m1fn_x2)
    found = ops.hash_table_lookup(ops.hash_table_build(keys, values), keys + 1, values[3])
    assert found.view(torch.uint8).tolist() == [*range(1, 9), 3]


def test_more_keys_than_any_memory_holds_are_refused():
    """Five times their number is 4 modulo 2^64."""
    with pytest.raises((RuntimeError, ValueError)):
        ops.hash_table_build(torch.zeros((), dtype=torch.int8).expand(2**64 // 5 + 1))
