"""How often a `HashEmbedding` in training would wait for a GPU."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.autograd import profiler

from tests.cuda.ptx.device import on_ptx
from tests.support import assert_same
from tests.tables.test_eviction import KINDS, owners
from torchmx import optim
from torchmx._ops.tables import mutable
from torchmx.nn import HashEmbedding

pytestmark = pytest.mark.ptx

# On CUDA, these ops read a value or a size back.
READING_OPS = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select"}
# One calls `nonzero` on the CPU alone, and the other reads a handle, which is never on a GPU.
SILENT_OPS = {"nonzero_static", "store_of"}


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@contextlib.contextmanager
def recording_waits():
    """It gives a list, which has a name for each wait once the block has ended."""
    waits, tolist, tensor = [], torch.Tensor.tolist, torch.tensor

    def read(self):
        waits.append("tolist")
        return tolist(self)

    def upload(*arguments, **options):
        if isinstance(options.get("device"), torch.device):  # That of a table, and not "cpu".
            waits.append("tensor")
        return tensor(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, profiler.profile() as profile:
        patch.setattr(torch.Tensor, "tolist", read)
        patch.setattr(torch, "tensor", upload)
        patch.setattr(mutable, "store_of", profiler.record_function("store_of")(mutable.store_of))
        yield waits

    def reads(event):
        name = event.name.removeprefix("aten::")
        if name in READING_OPS:
            return [name]
        return [] if name in SILENT_OPS else [x for y in event.cpu_children for x in reads(y)]

    waits += [x for event in profile.function_events if not event.cpu_parent for x in reads(event)]


def waits_in_training(layer, steps, new=20):
    """For each step, the waits of its call and of its optimizer. The first ones set things up."""
    optimizer, counts = torch.optim.SGD(layer.parameters()), []
    layer(torch.arange(2600).repeat(layer.min_count)), optimizer.step()
    with on_ptx():
        for step in range(steps + 2):
            # Each new id comes in two calls, and some come twice in one.
            fresh = torch.arange(step * new, (step + 2) * new) + 10**6
            ids = torch.cat([torch.randint(2500, 2600, (30,)), fresh, fresh[:5]])
            optimizer.zero_grad()
            with recording_waits() as of_call:
                vectors = layer(ids)
            vectors.sum().backward()
            with recording_waits() as of_step:
                optimizer.step()
            counts.append((len(of_call), len(of_step)))
    return tuple(zip(*counts[2:], strict=True))


def test_each_kind_of_wait_is_recorded():
    x = torch.arange(4)
    with recording_waits() as waits:
        int(x[0]), bool(x[1]), x[x > 1], x.tolist(), x.unique(), x.equal(x)
        torch.tensor([1], device=x.device)
        torch.nonzero_static(x, size=3), x + 1
    assert len(waits) == 7


def test_a_call_with_known_ids_waits_once():
    assert set(waits_in_training(HashEmbedding(4000, 2), new=0, steps=2)[0]) == {1}


@pytest.mark.parametrize("options", [{}, {"min_count": 2}, {"padding_id": 2550, "min_count": 2}])
def test_a_call_with_new_ids_waits_twice(options):
    layer = HashEmbedding(4000, 2, **options)
    calls, steps = waits_in_training(layer, steps=4)
    assert (set(calls), set(steps)) == ({2}, {0})
    assert len(layer.table) > 2700


@pytest.mark.parametrize("options", [{}, {"padding_id": 2550, "min_count": 2}])
def test_a_call_in_a_group_waits_three_times(options, group):
    layer = HashEmbedding(4000, 2, process_group=group, **options)
    assert set(waits_in_training(layer, steps=4)[0]) == {3}


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_group_that_keeps_repeats_to_spare_a_wait_numbers_ids_alike(kind, min_count, group):
    options, key_of = KINDS[kind]
    options = {**options, "min_count": min_count, "padding_id": key_of(0)}
    alone, replica = (HashEmbedding(60, 1, process_group=x, **options) for x in (None, group))
    for size in (30, 0, 50, 50):
        ids = [key_of(n) for n in torch.randint(50, (size,)).tolist()]
        alone(ids)
        with on_ptx():
            replica(ids)
    assert owners(replica) == owners(alone) and replica.stats() == alone.stats()
    assert_same(*(x.table._store.history.usage for x in (replica, alone)))


def test_an_id_in_a_hole_does_not_come_first_in_a_group(group):
    layer = HashEmbedding(3, 1, process_group=group)
    values, starts, lengths = map(torch.tensor, ([5, 7, 9, 6, 7], [0, 3, 5], [1, 2]))
    with on_ptx():
        layer(torch.nested.nested_tensor_from_jagged(values, starts, lengths))
    assert owners(layer) == {5: 0, 6: 1, 7: 2}


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize(("free", "at_a_step"), [(0, 0), (0.02, 1)])
def test_evicting_waits_once_more(policy, free, at_a_step):
    layer = HashEmbedding(2600, 2, sparse=True)
    layer.auto_evict(free=free, policy=policy)
    calls, steps = waits_in_training(layer, steps=30)
    assert (set(calls), set(steps)) == ({3}, {at_a_step})
    assert layer.stats()["evicted"] > 600


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.SparseAdam])
def test_a_sparse_gradient_waits_once_and_its_step_twice(kind):
    layer = HashEmbedding(9, 2, sparse=True)
    optimizer, loss = kind(layer.parameters()), layer([5, 7, 5]).sum()
    with on_ptx():
        with recording_waits() as of_backward:
            loss.backward()
        with recording_waits() as of_step:
            optimizer.step()
    # Adagrad also reads its count of steps, which is on the host.
    assert (len(of_backward), len(of_step) - (kind is optim.Adagrad)) == (1, 2)
