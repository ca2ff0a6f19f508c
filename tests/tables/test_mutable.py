import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support import assert_same
from tests.tables.marks import slow_except
from torchmx import MutableHashTable, Strings
from torchmx.tables._keys.tensors import TensorKind
from torchmx.tables._storage import store as _store

NUMBERS = st.lists(st.integers(-3, 30) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=30) | (
    st.builds(lambda start, n: [*range(start, start + n)], st.integers(0, 300), st.integers(0, 400))
)
# How a number stands for a key or a value of each kind.
KINDS = {
    "int": (torch.int64, lambda n: n),
    "vector": (torch.float64, lambda n: [float(n), 1.0]),
    "str": (str, lambda n: str(n) * (n % 9 + 1)),
}


def machine(key_kind, value_kind, device, wrap=lambda function: function):
    (key_dtype, key_of), (value_dtype, value_of) = KINDS[key_kind], KINDS[value_kind]

    def packed(dtype, convert, numbers):
        items = [*map(convert, numbers)]
        if dtype is str:
            return Strings(items).to(device)
        shape = (len(items), *torch.tensor(convert(0)).shape)
        return torch.tensor(items, dtype=dtype, device=device).view(shape)

    @wrap
    def read_change_read(table, added, values, removed):
        before = table(added)
        table.insert(added, values)
        between = table(removed)
        table.remove(removed)
        return before, between, table(added), table.size()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.table, self.entries, self.clock = self.new_table(), {}, 0

        def new_table(self):
            return MutableHashTable(key_dtype, value_dtype, value_of(-1), device=device)

        def values_for(self, numbers):
            return [value_of(self.entries.get(n, -1)) for n in numbers]

        @rule(added=NUMBERS, removed=NUMBERS)
        def change(self, added, removed):
            stamps = range(self.clock, self.clock + len(added))
            self.clock += len(added)
            *found, size = read_change_read(
                self.table,
                packed(key_dtype, key_of, added),
                packed(value_dtype, value_of, stamps),
                packed(key_dtype, key_of, removed),
            )
            assert found[0].tolist() == self.values_for(added)
            self.entries.update(zip(added, stamps, strict=True))
            assert found[1].tolist() == self.values_for(removed)
            self.entries = {n: v for n, v in self.entries.items() if n not in set(removed)}
            assert (found[2].tolist(), size) == (self.values_for(added), len(self.entries))

        @rule(how=st.sampled_from(["state", "pickle", "frozen", "reserve", "clear"]))
        def upkeep(self, how):
            if how == "pickle":
                self.table = pickle.loads(pickle.dumps(self.table))
            elif how == "reserve":
                self.table.reserve(500)
            elif how == "clear":
                self.table.clear()
                self.entries = {}
            else:
                state = (self.table if how == "state" else self.table.freeze()).state_dict()
                self.table = self.new_table()
                self.table.load_state_dict(state)

        @invariant()
        def holds_the_same(self):
            keys, values = (part.tolist() for part in self.table.export())
            expected = sorted((key_of(n), value_of(v)) for n, v in self.entries.items())
            assert list(zip(keys, values, strict=True)) == expected

    return Machine


@pytest.mark.parametrize("value_kind", slow_except(KINDS, "vector"))
@pytest.mark.parametrize("key_kind", ["int", "str"])
def test_it_equals_a_dict(key_kind, value_kind, device):
    steps = settings(max_examples=12, stateful_step_count=25)
    run_state_machine_as_test(machine(key_kind, value_kind, device), settings=steps)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("key_kind", ["int", "str"])
def test_it_equals_a_dict_when_compiled(key_kind, real_device):
    def wrap(function):
        compiled = torch.compile(function, fullgraph=True, dynamic=True)
        # Sizes 0 and 1 would each be compiled apart.
        return lambda t, a, v, r: (compiled if min(len(a), len(r)) > 1 else function)(t, a, v, r)

    steps = settings(max_examples=12, stateful_step_count=25)
    run_state_machine_as_test(machine(key_kind, "int", real_device, wrap), settings=steps)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_last_duplicate_wins_on_any_thread_count(threads, set_threads, device):
    set_threads(threads)
    table, entries = MutableHashTable(torch.int64, torch.int32, -1, device=device), {}
    for _ in range(2):
        keys, values = torch.randint(150000, (250000,)), torch.randperm(250000).int()
        table.insert(keys.to(device), values)
        entries.update(zip(keys.tolist(), values.tolist(), strict=True))
    assert [*zip(*(part.tolist() for part in table.export()), strict=True)] == sorted(
        entries.items()
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(4, 9))))
def test_the_keys_kept_in_the_header_change_like_others(monkeypatch, device, steps):
    monkeypatch.setattr("secrets.randbits", lambda bits: 2**63 + 6 if bits == 64 else 77)
    table, entries = MutableHashTable(torch.int64, torch.int64, -1, device=device), {}
    for i, (adding, key) in enumerate(steps):
        if adding:
            table.insert([key, key], [-5, i])
            entries[key] = i
        else:
            table.remove([key, key])
            entries.pop(key, None)
        assert len(table) == len(entries)
    assert table(range(4, 10)).tolist() == [entries.get(key, -1) for key in range(4, 10)]


def test_a_removed_value_never_comes_back(device):
    table = MutableHashTable(torch.int64, torch.int64, -1, device=device)
    table.insert([8, 16], [1, 2])
    table.remove([8])
    table.insert([16], [3])
    table.remove([16])
    assert (len(table), table([8, 16]).tolist()) == (0, [-1, -1])


def footprint(table):
    entries = table._store.entries
    full = (entries.slots[1:, 3] != 0).float().mean().item()
    return sum(tensor.untyped_storage().nbytes() for tensor in entries.tensors()), full


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (2,)])
def test_ten_million_steps_of_churn_neither_grow_nor_slow_it(shape):
    size, batch = 50000, 5000
    table = MutableHashTable(torch.int64, torch.int64, torch.zeros(shape, dtype=torch.int64))
    seen = []
    for start in range(0, 10**7, batch):
        keys = torch.arange(start, start + batch)
        table.insert(keys, keys[:, None].expand(-1, 2) if shape else keys)
        table.remove(keys - size)
        seen.append(footprint(table))
    assert table.export()[0].tolist() == list(range(10**7 - size, 10**7))
    memory, full = zip(*seen, strict=True)
    assert max(memory[1000:]) <= max(memory[:100]) < size * (110 if shape else 48)
    # A probe goes on only past a full bucket. At the load limit, 41% of them are full.
    assert max(full) < 0.5


def test_memory_is_given_back_unless_it_is_reserved():
    table, keys = MutableHashTable(torch.int64, torch.int64, 0), torch.arange(10**5)
    table.insert(keys, keys)
    table.remove(keys[10:])
    assert footprint(table)[0] < 2000
    table.reserve(10**5)
    slots = table._store.entries.slots
    table.insert(keys, keys)
    table.remove(keys)
    assert table._store.entries.slots is slots


def test_one_tables_export_spreads_evenly_in_another():
    first, second = (MutableHashTable(torch.int64, torch.int64, 0) for _ in range(2))
    first.insert(torch.arange(10**5) << 32, torch.arange(10**5))
    for keys in first._store.entries.unordered()[0].split(5000):
        second.insert(keys, keys)
        assert footprint(second)[1] < 0.5


@pytest.mark.parametrize(
    ("keys", "values", "error", "message"),
    [
        ([5, 6], [[1, 2]], ValueError, r"values must have shape \(2, 2\), or .* \(1, 2\)"),
        ([5, 2**31], [[1, 2]] * 2, ValueError, r"torch.int32, but keys\[1\] is 2147483648"),
        ([5], [[1, 2**63]], ValueError, "cannot hold values 9223372036854775808"),
        ([5], [[1, 2.5]], ValueError, "cannot hold values 2.5"),
        ([5], torch.ones(1, 2), TypeError, "values is torch.float32"),
        (["5"], [[1, 2]], TypeError, "these are str"),
    ],
)
def test_a_refused_insert_changes_nothing(keys, values, error, message, device):
    table = MutableHashTable(torch.int32, torch.int64, [0, 0], device=device)
    table.insert([5], [[7, 8]])
    with pytest.raises(error, match=message):
        table.insert(keys, values)
    assert [part.tolist() for part in table.export()] == [[5], [[7, 8]]]


@pytest.mark.parametrize("failing", range(5))
def test_an_insert_that_runs_out_of_memory_changes_nothing(failing, monkeypatch):
    table = MutableHashTable(str, str, "")
    table.insert(["a", "b"], ["1", "2"])
    before, calls = table.state_dict(), iter(range(99))

    def failing_once(function):
        def wrapper(*arguments):
            if next(calls) == failing:
                raise MemoryError
            return function(*arguments)

        return wrapper

    monkeypatch.setattr(_store, "_rehashed", failing_once(_store._rehashed))
    monkeypatch.setattr(TensorKind, "extended", failing_once(TensorKind.extended))
    with pytest.raises(MemoryError):
        table.insert(["a", "c", "d"] * 500, ["x"] * 1500)
    assert_same(table.state_dict(), before)


def fail_to_allocate():
    torch.empty(2**60, dtype=torch.uint8)


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize("change", ["insert", "remove"])
@pytest.mark.parametrize(
    ("fail", "is_raised"),
    [
        (raising(torch.AcceleratorError("CUDA error: an illegal memory access")), True),
        (raising(RuntimeError("torchmx: cannot run a CUDA kernel: launch failure.")), True),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), False),
        (fail_to_allocate, False),
    ],
)
def test_only_lack_of_memory_is_passed_over_after_a_change(change, fail, is_raised, monkeypatch):
    """A GPU reports a kernel's fault at the next wait, which is that for the new count."""
    table = MutableHashTable(torch.int64, torch.int64, 0)
    table.insert([1, 2], 5)
    with monkeypatch.context() as patch:
        patch.setattr(_store, "_recounted", lambda *_: fail())
        with pytest.raises(RuntimeError, match="CUDA") if is_raised else contextlib.nullcontext():
            table.insert([3], 5) if change == "insert" else table.remove([2])
    assert len(table) == (3 if change == "insert" else 1)


def test_an_impossible_reservation_changes_nothing():
    table = MutableHashTable(torch.int64, torch.int64, 0)
    with pytest.raises(ValueError, match="n must be from 0 to 2"):
        table.reserve(2**60)
    table.insert([1], [2])
    assert table([1]) == 2


def test_lookups_during_inserts_see_whole_batches(real_device):
    table = MutableHashTable(torch.int64, torch.int64, [0, 0], device=real_device)
    keys = torch.arange(200000, device=real_device)
    pairs = torch.stack([keys + 1, -keys], 1)

    def write():
        for part in keys.split(2000):
            table.insert(part, pairs[part])

    with ThreadPoolExecutor() as pool:
        writing, done = pool.submit(write), False
        while not done:
            done, found = writing.done(), table(keys)
            count = int(found[:, 0].count_nonzero())
            assert count % 2000 == 0
            assert torch.equal(found[:count], pairs[:count])
        writing.result()
    assert count == len(keys)


def test_copies_and_frozen_tables_are_apart_from_the_original(device):
    table = MutableHashTable(str, torch.int64, 0, device=device)
    table.insert(["a"], [1])
    others = [copy.deepcopy(table), copy.copy(table), table.freeze()]
    table.insert(["a", "b"], [5, 6])
    assert [other(["a", "b"]).tolist() for other in others] == [[1, 0]] * 3


def test_export_and_vmap_point_to_freeze():
    table, keys = MutableHashTable(torch.int64, torch.int64, 0), torch.arange(3)
    for call in (lambda: torch.export.export(table, (keys,)), lambda: torch.vmap(table)(keys)):
        with pytest.raises(ValueError, match=r"freeze\(\)"):
            call()


def test_meta_keys_do_not_pass_for_real_ones():
    table, keys = MutableHashTable(torch.int64, torch.int64, 0), torch.arange(3, device="meta")
    for call in (table.lookup, table.contains, table.remove):
        with pytest.raises(ValueError, match="keys is on meta, but the table is on cpu"):
            call(keys)


def test_a_handle_of_no_table_is_refused():
    with pytest.raises(ValueError, match="not that of a live table"):
        torch.ops.torchmx.mutable_table_clear(torch.tensor(5))


def test_a_table_changed_in_inference_mode_can_be_changed_outside_it(device):
    with torch.inference_mode():
        table = MutableHashTable(str, torch.float32, [0, 0], device=device)
        for word in "abcde":
            table.insert([word], [[1, 1]])
    table.insert(["f"], [[2, 2]])
    scale = torch.ones((), device=device, requires_grad=True)
    (table(["a", "f"]) * scale).sum().backward()
    assert scale.grad == 6
