"""A rank that runs out of memory at any point of a call leaves no other waiting, or changed."""

import itertools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import torchmx as mx
from tests.distributed.ranks import on_ranks
from tests.distributed.support import contents, from_all
from tests.support import run_on_ranks
from tests.tables.marks import slow_except
from torchmx.distributed import ShardedHashTable, _channel
from torchmx.tables._saving import sharded_state


class RunsOut(TorchDispatchMode):
    """The allocation of this number fails, if it comes before the call's closing meeting ends."""

    def __init__(self, number, channel):
        super().__init__()
        self.left, self.channel = number, channel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        allocates = op.namespace != "c10d" and not op.is_view and not op._schema.is_mutable
        if allocates and self.channel.awaited:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("planted")
        if op.namespace == "torchmx" and op._schema.is_mutable:
            with self:  # A mutable table's op is made of others, which must be counted too.
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        return op(*args, **kwargs or {})


def table_of(value):
    table = ShardedHashTable(torch.int64, str if isinstance(value, str) else torch.int64, value)
    table.insert(range(8), [value] * 8)
    return table, table


def embedding():
    layer = mx.nn.HashEmbedding(50, 1, process_group=dist.group.WORLD)
    layer(torch.arange(3))
    return layer, layer.table


KEYS = torch.arange(4, 24)
CALLS = {
    "lookup": (lambda: table_of([1, 2]), lambda table: table(KEYS)),
    "lookup of strings": (lambda: table_of("a"), lambda table: table(KEYS)),
    "contains": (lambda: table_of(1), lambda table: table.contains(KEYS)),
    "insert": (lambda: table_of([1, 2]), lambda table: table.insert(KEYS, KEYS.outer(KEYS[:2]))),
    "remove": (lambda: table_of(1), lambda table: table.remove(KEYS)),
    "reserve": (lambda: table_of(1), lambda table: table.reserve(999)),
    "clear": (lambda: table_of(1), lambda table: table.clear()),
    "export": (lambda: table_of(1), lambda table: table.export()),
    "load": (lambda: table_of(1), lambda table: table.load_state_dict(STATE)),
    "admit": (embedding, lambda layer: layer(KEYS + dist.get_rank())),
}
STATE = mx.HashTable(mx.TensorInitializer(KEYS, KEYS), 0).state_dict()


@pytest.mark.parametrize("small", slow_except([0, _channel.SMALL], 0), ids=["large", "small"])
@pytest.mark.parametrize("name", slow_except(CALLS, "insert", "admit"))
@on_ranks(2)
def test_all_ranks_raise_and_nothing_changes(name, small):
    make, call = CALLS[name]
    module, table = make()
    before = contents(table)
    with mock.patch.object(_channel, "SMALL", small), mock.patch.object(sharded_state, "PARTS", 2):
        for number in itertools.count():
            try:
                with RunsOut(number if dist.get_rank() else -1, table._store.channel):
                    call(module)
                break
            except torch.OutOfMemoryError as error:
                assert str(error) == ["On rank 1: planted", "planted"][dist.get_rank()]
                assert contents(table) == before
    assert from_all(number) == [number] * 2
    assert number > 3


@on_ranks(1)
def test_the_default_device_is_one_that_the_group_can_send_from():
    channel = _channel.Channel("test", None)
    for config, device in [("cpu:gloo,cuda:nccl", "cpu"), ("cuda:nccl", "cuda")]:
        with mock.patch.object(dist, "get_backend_config", return_value=config):
            assert channel.default_device() == torch.device(device)
    with mock.patch.object(dist, "get_backend_config", return_value="meta:other"):
        assert ShardedHashTable(torch.int64, torch.int64, 0).default_value.is_meta


# With a long switch interval and one core, gloo's threads get the GIL only when it is given up.
# Half of such processes aborted.
ENDS_IN_A_COLLECTIVE = """
import os, sys, torch, torch.distributed as dist, torchmx
sys.setswitchinterval(5)
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})
dist.init_process_group("gloo")
layer = torchmx.nn.HashEmbedding(100, 8, process_group=dist.group.WORLD)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters())
layer.auto_evict()
model(torch.tensor([dist.get_rank()])).sum().backward()
optimizer.step()
dist.destroy_process_group()
print("done")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it pins each rank to a core")
def test_a_program_that_ends_in_a_collective_exits_cleanly(tmp_path):
    (tmp_path / "program.py").write_text(ENDS_IN_A_COLLECTIVE)
    for _ in range(2):
        assert run_on_ranks("program.py", cwd=tmp_path).count("done") == 2
