"""`ShardedHashTable` against a dict, and its errors."""

import copy
import datetime
import os
import pickle
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tests.distributed.ranks import on_ranks
from tests.distributed.support import bytes_sent, contents, from_all, place
from tests.support import FLOATS, SIGNED, UNSIGNED, assert_same
from tests.tables.marks import slow_except
from torchmx import HashTable, MutableHashTable, Strings
from torchmx.distributed import ShardedHashTable
from torchmx.tables._saving import sharded_state

KEYS = {
    "int32": [-(2**31), 2**31 - 1, *range(-20, 20)],
    "int64": [-(2**63), 2**63 - 1, *range(-9, 9), *(i << 40 for i in range(1, 20))],
    "uint64": [2**63, 2**64 - 1, *range(40)],
    "str": ["", "\0", "naïve", *(f"{i}" * i for i in range(1, 40))],
}
VALUES = {
    "number": ("int64", -1, lambda n: n),
    "row": ("float64", [0.5, 1.5, 2.5], lambda n: [n, -n, 0]),
    "nothing": ("int8", [], lambda n: []),
    "text": ("str", "none", lambda n: "é" * (n % 5)),
}


def counting_table(count=100, **options):
    table = ShardedHashTable(torch.int64, torch.int64, -1, **options)
    table.insert(torch.arange(count), torch.arange(count) * 2)
    return table


@pytest.mark.parametrize("value_kind", slow_except(VALUES, "row"))
@pytest.mark.parametrize("key_dtype", slow_except(KEYS, "str"))
@on_ranks(1, 2, 3)
def test_random_programs_equal_a_dict(key_dtype, value_kind):
    (rank, ranks), (value_dtype, default, value_of) = place(), VALUES[value_kind]
    table, expected = ShardedHashTable(key_dtype, value_dtype, default), {}
    choice = random.Random(ranks)  # Every rank works out the batches of all.
    for step in ["remove", *["insert", "insert", "remove"] * 2, "clear", "reserve", "insert"]:
        sizes = [choice.choice([0, 1, 9, 30]) for _ in range(ranks)]
        batches = [choice.choices(KEYS[key_dtype], k=size) for size in sizes]
        values = [[value_of(choice.randrange(999)) for _ in batch] for batch in batches]
        if step == "insert":
            nothing = torch.empty(0, len(default)).char() if isinstance(default, list) else []
            table.insert(batches[rank], values[rank] or nothing)
            for batch in zip(batches, values, strict=True):
                expected.update(zip(*batch, strict=True))
        elif step == "remove":
            table.remove(batches[rank])
            expected = {k: v for k, v in expected.items() if not any(k in b for b in batches)}
        elif step == "clear":
            table.clear()
            expected = {}
        else:
            table.reserve(1000 * rank)
        queries = batches[rank - 1] + batches[rank]
        assert table(queries).tolist() == [expected.get(key, default) for key in queries]
        assert table.contains(queries).tolist() == [key in expected for key in queries]
        assert table.size() == len(table) == sum(from_all(table.local_size())) == len(expected)
        assert contents(table) == expected
    frozen = table.freeze()
    assert type(frozen) is HashTable and contents(frozen) == expected
    assert table.export()[0].tolist() == frozen.export()[0].tolist()


@on_ranks(2)
def test_values_of_every_dtype_travel_bit_for_bit():
    others = [torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn]
    for dtype in [*FLOATS, *SIGNED, *UNSIGNED, *others]:
        for shape in [(), (3, 1)]:
            size = (21, torch.Size(shape).numel() * dtype.itemsize)
            bits = torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8)
            values = bits.view(dtype).view(21, *shape)
            table = ShardedHashTable(torch.int64, dtype, values[20])
            own = slice(dist.get_rank(), 20, 2)
            table.insert(torch.arange(20)[own], values[own])
            assert_same(table(torch.arange(21)).view(21, -1).view(torch.uint8), bits)


@on_ranks(3)
def test_each_rank_brings_its_own_shape_width_structure_and_default():
    rank, table = dist.get_rank(), counting_table()
    keys = torch.tensor([[1, 120, 3], [-5, 3, 99]])
    found, doubled = (keys >= 0) & (keys < 100), keys * 2
    jagged = torch.nested.nested_tensor_from_jagged(keys.flatten(), torch.tensor([0, 1, 6]))
    calls = [
        (lambda: table(keys.char().T), doubled.where(found, -1).T),
        (lambda: table(keys, default_value=rank), doubled.where(found, rank)),
        (lambda: table(keys, default_value=-keys), doubled.where(found, -keys)),
        (lambda: table(keys.to_sparse()).to_dense(), doubled.where(found, -1)),
        (lambda: table(jagged).values(), doubled.where(found, -1).flatten()),
        (lambda: table(torch.tensor(7)), torch.tensor(14)),
        (lambda: table(keys[:, :0]), keys[:, :0]),
    ]
    for call, expected in calls[rank:] + calls[:rank]:
        assert_same(call(), expected)
    words = ShardedHashTable(str, str, f"rank {rank}")
    words.insert([["a"], ["b"]], [["1"], ["2"]])
    assert words(Strings([["b", "c"]] * 2)).tolist() == [["2", f"rank {rank}"]] * 2
    assert words("a").tolist() == "1"


@on_ranks(2)
def test_integers_are_compared_by_value():
    table = ShardedHashTable(torch.uint64, torch.int64, 0)
    table.insert([2**64 - 1, 1], [5, 6])
    keys = torch.tensor([-1, 1], dtype=torch.int32 if dist.get_rank() else torch.int8)
    assert table(keys).tolist() == [0, 6]
    table.remove(keys)
    assert contents(table) == {2**64 - 1: 5}


@on_ranks(2, 3)
def test_regular_keys_spread_evenly():
    count, (rank, ranks) = 30000, place()
    numbers = torch.arange(count)
    for keys in [numbers, numbers * 6, numbers << 32, numbers << 48, [*map(str, range(count))]]:
        table = ShardedHashTable(str if isinstance(keys, list) else torch.int64, torch.int64, 0)
        table.reserve(count)
        table.insert(keys[rank::ranks], numbers[rank::ranks])
        assert abs(table.local_size() - count / ranks) < 500  # Six standard deviations.
        assert table._store.entries.slots.nbytes < 25 * count / ranks


@on_ranks(2)
def test_a_lookup_is_four_collectives_that_carry_each_distinct_key_once():
    table = counting_table()
    with bytes_sent() as sizes:
        table(torch.arange(50).repeat(1000))
    # Both ranks ask for the same 50 keys, so each key has one asker that is not its owner.
    assert torch.tensor(from_all(sizes)).sum(0).tolist() == [2 * 72, 50 * 8, 50 * (8 + 1), 2 * 72]


def damaged_strings():
    words = Strings(["a", "b"])
    words.offsets = torch.tensor([0, 9, 2])
    return words


BAD_CALLS = [
    ("lookup", ([1.5],), TypeError, "these are torch.float32"),
    ("lookup", ([1], torch.ones(5).long()), ValueError, "default_value must have shape"),
    ("lookup", (torch.ones(1, device="meta").int(),), ValueError, "keys is on meta"),
    ("contains", (["a"],), TypeError, "these are str"),
    ("insert", ([1, 2], [3]), ValueError, "values must have shape"),
    ("insert", ([1, 2**31], [3, 4]), ValueError, r"keys\[1\] is 2147483648"),
    ("remove", ({1},), TypeError, "keys must be a tensor"),
    ("reserve", (-1,), ValueError, "n must be from 0"),
]


@on_ranks(1, 2, 3)
def test_bad_input_on_one_rank_raises_on_all_and_changes_nothing():
    rank, ranks = place()
    table = ShardedHashTable(torch.int32, torch.int64, 0)
    table.insert([1, 2], [10, 20])
    good = {"insert": ([1, 2, 3, 4], [0] * 4), "reserve": (5,)}
    for i, (method, bad, error, message) in enumerate(BAD_CALLS):
        culprit = i % ranks
        with pytest.raises(error, match=message) as raised:
            getattr(table, method)(*(bad if rank == culprit else good.get(method, ([1, 2],))))
        assert (f"On rank {culprit}:" in str(raised.value)) == (rank != culprit)
        assert contents(table) == {1: 10, 2: 20}
    words = ShardedHashTable(str, str, "")
    for bad in [(damaged_strings(), ["1", "2"]), (["a", "b"], damaged_strings())]:
        with pytest.raises(ValueError, match="damaged"):
            words.insert(*(bad if rank == 0 else (["x"], ["y"])))
    assert len(words) == 0


@on_ranks(3)
def test_ranks_in_different_calls_or_tables_are_told_so():
    odd, first, second = dist.get_rank() == 2, counting_table(), counting_table()
    with pytest.raises(ValueError, match=r"rank 0 is in lookup .* and rank 2 in remove"):
        (first.remove if odd else first.lookup)([1])
    with pytest.raises(ValueError, match="same calls on the same tables"):
        (first if odd else second).clear()
    with pytest.raises(ValueError, match=r"to torch.int64 .* rank 2 in size .* to torch.float64"):
        ShardedHashTable(torch.int64, torch.float64 if odd else torch.int64, 0).size()
    assert len(first) == len(second) == 100


@on_ranks(2)
def test_new_tables_first_used_in_another_order_are_found_out():
    if dist.get_rank():
        ShardedHashTable(torch.int64, torch.int64, 0)  # One that is never used does no harm.
    tables = [ShardedHashTable(torch.int64, torch.int64, 0) for _ in range(2)]
    tables[dist.get_rank()].insert([1], [2])
    with pytest.raises(ValueError, match="same calls on the same tables"):
        tables[1 - dist.get_rank()].insert([1], [3])


@on_ranks(3)
def test_a_subgroup_has_a_table_of_its_own():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(TypeError, match="a ProcessGroup of this rank"):
            counting_table(group=group)
        return
    table = counting_table(group=group)
    table.insert([7], [dist.get_rank()])
    assert table([7, 8]).tolist() == [2, 16]
    assert copy.deepcopy(table).group is table.group is group


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        counting_table()


@on_ranks(2)
def test_it_is_copied_moved_and_shown_without_the_other_ranks():
    table = counting_table()
    with bytes_sent() as sizes:
        model = copy.deepcopy(nn.Sequential(table)).half().to("cpu")
        assert f"{int(table.local_size())} entries on rank {dist.get_rank()} of 2" in repr(model)
        with pytest.raises(TypeError, match="only this rank's entries"):
            pickle.dumps(model)
        assert table and not sizes
    table.clear()
    assert model([4, 99]).tolist() == [8, 198]
    assert model.to("meta")(torch.zeros(3, device="meta").long()).shape == (3,)


@on_ranks(2)
def test_autocast_inference_mode_and_a_default_device_change_nothing():
    values, keys = torch.tensor([[0.1], [0.0]]).half(), torch.tensor([5, 6])
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        table = ShardedHashTable(torch.int64, torch.float16, [0])
        with mode, mock.patch.object(sharded_state, "PARTS", 4):
            table.insert(keys[:1], values[:1])
            table.load_state_dict(table.state_dict())
            found = table(keys), table.freeze()(keys)
        assert_same((*found, table(keys)), [values] * 3)


@on_ranks(2)
def test_export_and_vmap_point_to_freeze():
    table, keys = counting_table(), torch.arange(3)
    for call in (lambda: torch.export.export(table, (keys,)), lambda: torch.vmap(table)(keys)):
        with pytest.raises(ValueError, match=r"freeze\(\)"):
            call()
    assert len(table) == 100


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_that_never_comes_fails_the_call_at_the_groups_timeout():
    dist.barrier()
    table = counting_table(group=dist.new_group(timeout=datetime.timedelta(seconds=3)))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            table([1])
    dist.barrier()


@on_ranks(1)
def test_a_forked_process_is_refused():
    table = counting_table()
    if (child := os.fork()) == 0:
        try:
            table([1])
        except RuntimeError as error:
            os._exit(7 * ("forked" in str(error)))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def latest_first(graph, inputs):
    """A compiler that, on rank 1, runs the last node that is ready first."""
    ordered, waiting = [], [node for node in graph.graph.nodes if node.op == "call_function"]
    while waiting and dist.get_rank() == 1:
        ready = [node for node in waiting if not set(node.all_input_nodes) & set(waiting)]
        ordered.append(waiting.pop(waiting.index(ready[-1])))
    for node in ordered:
        graph.graph.output_node().prepend(node)
    graph.recompile()
    return make_boxed_func(graph)


@pytest.mark.slow
@on_ranks(2)
def test_it_compiles_into_one_graph_that_keeps_the_order_of_calls():
    rank, first, second = dist.get_rank(), counting_table(), counting_table(10)

    @torch.compile(fullgraph=True, backend=aot_autograd(fw_compiler=latest_first))
    def step(keys):
        second.contains(keys)  # Unused here, but another rank may be waiting for its answer.
        before = first(keys)
        first.insert(keys, second(keys, keys))
        return before, first(keys), first.size()

    for keys in (torch.tensor([[5, 200, 20], [0, 0, 0]])[rank, : 3 - 3 * rank], torch.tensor([20])):
        expected = first(keys), second(keys, keys), torch.tensor(101)
        assert_same(step(keys), expected)


@pytest.mark.slow
@on_ranks(2)
def test_bad_input_to_a_compiled_call_raises_on_all():
    table = ShardedHashTable(torch.int32, torch.int64, 0)
    insert = torch.compile(lambda keys: table.insert(keys + 1, keys.long()), backend="aot_eager")
    for bad, error in [(2**40, ValueError), (1.5, TypeError)]:
        with pytest.raises(error, match=r"the table's keys are torch\.int32"):
            insert(torch.tensor([bad if dist.get_rank() else 1]))
    assert len(table) == 0


@on_ranks(1, 3)
def test_add_counts_the_pairs_of_all_ranks_in_rank_order():
    rank, ranks = place()
    table = ShardedHashTable(torch.int32, torch.float32, [0.5, 0], key_shape=(2,))
    alone = MutableHashTable(torch.int32, torch.float32, [0.5, 0], key_shape=(2,))
    generator = torch.Generator().manual_seed(0)
    for sizes in ([300, 0, 200], [0, 0, 0], [1, 90, 5]):
        keys = [torch.randint(5, (size, 2), generator=generator) for size in sizes[:ranks]]
        values = [torch.randn(x.shape, generator=generator) for x in keys]
        table.add(keys[rank], values[rank]), alone.add(torch.cat(keys), torch.cat(values))
        table.remove(keys[rank][:1]), alone.remove(torch.cat([x[:1] for x in keys]))
        table.insert([[9, 9]], 1), alone.insert([[9, 9]], 1)
        assert_same(table(keys[rank]), alone(keys[rank]))
        assert_same(table.export(), alone.export())
    with pytest.raises(ValueError, match="must have length 2"):
        table.add([[1, 2, 3]] if rank == 0 else [], 1)
    again = ShardedHashTable(torch.int32, torch.float32, [0, 0], key_shape=(2,))
    again.load_state_dict(table.state_dict())
    assert_same(again.export(), alone.export())
