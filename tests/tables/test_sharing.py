"""Shared tables, deferred initialization, the Scala spellings, and structured keys."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchmx import HashTable, TensorInitializer, reset_container


@pytest.fixture(autouse=True)
def empty_container():
    yield
    reset_container()


def shared(values=(10, 20), default=-1, **options):
    return HashTable(TensorInitializer([1, 2], values), default, shared_name="s", **options)


def test_loading_reaches_every_sharer_but_no_copy():
    first, second = shared(), shared(default=-2, initialize=False)
    private = [copy.deepcopy(first), pickle.loads(pickle.dumps(first)), shared().to("meta")]
    assert first.handle == second.handle
    assert len({table.handle for table in [first, *private]}) == 4
    second.load_state_dict(HashTable(TensorInitializer([3], [30]), 0).state_dict())
    assert (first([1, 3]).tolist(), second([1, 3]).tolist()) == ([-1, 30], [-2, 30])
    assert private[0]([1, 3]).tolist() == private[1]([1, 3]).tolist() == [10, -1]


def test_a_deferred_table_waits_for_its_own_initializer_also_after_a_pickle():
    table = pickle.loads(pickle.dumps(shared(initialize=False)))
    table.load_state_dict(table.state_dict())
    assert table.size() == len(table) == 0
    with pytest.raises(ValueError, match="not initialized"):
        table([1])
    for _ in range(2):
        table.initialize()
    assert table([1]) == 10


def test_a_construction_that_fails_does_not_hold_the_name():
    with pytest.raises(ValueError, match="two values"):
        HashTable(TensorInitializer(["a", "a"], [1, 2]), 0, shared_name="s")
    assert shared()([2]) == 20
    with pytest.raises(ValueError, match="already initialized, with other entries"):
        shared((10, 21))
    assert shared(initialize=False)([2]) == 20


def test_a_reset_empties_the_tables_that_were_sharing():
    old = shared()
    reset_container("localhost")
    assert shared((1.5, 2.5))([1]) == 1.5
    assert len(old) == 0


def test_of_racing_threads_one_initializes_and_all_share():
    start = threading.Barrier(6)

    def attempt(i):
        table = shared((i, i), initialize=False)
        start.wait()
        try:
            table.initialize()
        except ValueError:
            return table, False
        return table, True

    with ThreadPoolExecutor(6) as pool:
        tables, won = zip(*pool.map(attempt, range(6)), strict=True)
    assert sum(won) == 1
    assert {table([1]).item() for table in tables} == {won.index(True)}


def test_arguments_are_attributes_in_both_spellings():
    initializer = TensorInitializer(["a"], [1.5])
    table = HashTable(initializer, 2, "box", "", False, "mine")
    assert (table.initializer, table.container, table.name) == (initializer, "box", "mine")
    assert (table.keysDataType, table.valuesDataType, table.defaultValue) == (str, torch.float32, 2)
    assert (table.sharedName, table.useNodeNameSharing) == ("", False)
    table.checkDataTypes(str, torch.float32)
    with pytest.raises(TypeError, match=r"maps str to torch\.float32, not str to torch\.float64"):
        table.check_data_types(str, torch.float64)
    del initializer
    assert table.initializer.keys.tolist() == ["a"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_and_jagged_keys_keep_their_structure(device):
    table = HashTable(TensorInitializer([1, 2], [[1.0, 2], [3, 4]]), 9).to(device)
    keys = torch.tensor([[0, 2], [0, 0], [7, 1]], device=device)
    expected = table(keys) * (keys != 0)[..., None]
    for sparse in (keys.to_sparse(), keys.to_sparse_csr()):
        assert table(sparse).layout == sparse.layout
        assert torch.equal(table(sparse).to_dense(), expected)
    assert table(keys.to_sparse(1)).to_dense()[:, 0, 0].tolist() == [9, 0, 9]
    repeated = torch.sparse_coo_tensor([[0, 0]], [1, 1], (2,), device=device, check_invariants=True)
    assert table(repeated)._values().tolist() == [[1, 2], [1, 2]]
    jagged = torch.nested.nested_tensor([keys[0], keys[1, :0], keys[2, 1:]], layout=torch.jagged)
    assert [row.tolist() for row in table(jagged).unbind()] == [[[9, 9], [3, 4]], [], [[1, 2]]]
    assert table.contains(jagged).shape == jagged.shape
