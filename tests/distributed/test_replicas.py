"""Data-parallel training of models that hold tables."""

import copy
import functools
import pickle
import re
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torchmx as mx
from tests.distributed.ranks import on_ranks, run
from tests.distributed.support import bytes_sent, collectives_in, contents, from_all, place
from tests.support import ROOT, run_on_ranks, run_python
from torchmx.distributed import ShardedHashTable

STEPS, BATCH = 5, 12


class Model(nn.Module):
    """The embeddings run out of rows during the training."""

    def __init__(self, group, sparse=False, table_type=mx.MutableHashTable):
        super().__init__()
        ids = torch.arange(0, 60, 2) << 33
        self.users, self.items = (
            mx.nn.HashEmbedding(rows, 3, num_oov_buckets=2, sparse=sparse, process_group=group)
            for rows in (25, 10)
        )
        self.static = nn.Sequential(mx.nn.IntegerLookup(ids), nn.Embedding(31, 3))
        self.features = table_type(torch.int64, torch.float32, [0, 0, 0])
        self.features.insert(ids, torch.randn(30, 3))

    def forward(self, ids):
        return (self.users(ids) * self.items(ids * 7) + self.static(ids) * self.features(ids)).sum(
            1
        )


def train(model, rank, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(1)
    for batch in torch.randint(60, (STEPS, BATCH), generator=generator) << 33:
        optimizer.zero_grad()
        (model(batch.chunk(ranks)[rank]) - 1).square().mean().backward()
        optimizer.step()


def outcome(model):
    weights = [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]
    return weights, contents(model.users.table), contents(model.items.table)


def train_in_parallel(how):
    model = wrapped = Model(dist.group.WORLD, how == "sparse", ShardedHashTable)
    if how == "fully_shard":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (model.users, model):
            fully_shard(module, mesh=mesh)
    elif how == "compiled":
        wrapped = DistributedDataParallel(torch.compile(model, fullgraph=True))
    else:
        if how == "recomputed":
            model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)
        wrapped = DistributedDataParallel(model)
    train(wrapped, *place())
    return outcome(model)


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        ("ddp", 1),
        ("ddp", 2),
        ("ddp", 3),
        ("fully_shard", 2),
        ("fully_shard", 3),
        ("sparse", 2),
        ("recomputed", 2),
        pytest.param("compiled", 2, marks=pytest.mark.slow),
    ],
)
def test_training_equals_one_process_on_the_whole_batch(how, ranks):
    model = Model(None)
    train(model, 0, 1)
    weights, *tables = outcome(model)
    assert list(map(len, tables)) == [25, 10]
    for their_weights, *their_tables in run(ranks, train_in_parallel, how):
        assert their_tables == tables
        torch.testing.assert_close(their_weights, weights)


@on_ranks(2)
def test_a_static_table_sends_no_more_than_a_buffer_of_16_bytes():
    keys = torch.arange(10**4)

    def traffic(first):
        def steps():
            model = DistributedDataParallel(nn.Sequential(first, nn.Embedding(10**4, 2)))
            for _ in range(3):
                model(keys[:5]).sum().backward()

        return collectives_in(steps)

    with_buffer = nn.Identity()
    with_buffer.register_buffer("digest", torch.zeros(16, dtype=torch.uint8))
    assert traffic(mx.HashTable(mx.TensorInitializer(keys, keys), 0)) == traffic(with_buffer)


def shared_layer(rows=6):
    return mx.nn.HashEmbedding(rows, 2, process_group=dist.group.WORLD)


@on_ranks(3)
def test_ids_are_admitted_in_rank_order_and_each_is_sent_once():
    rank, layer = dist.get_rank(), shared_layer()
    for batches in ([[9, 8, 9], [], [7, 8]], [[7], [5, 4, 5], [4, 3, 2, 1]]):
        layer(torch.tensor(batches[rank], dtype=torch.int64))
        with bytes_sent() as sizes:
            layer(torch.tensor(batches[rank] * 100, dtype=torch.int64))
        assert sizes == [2 * 72, 2 * 16 * len(set(batches[rank])), 2 * 72]
    assert contents(layer.table) == {9: 0, 8: 1, 7: 2, 5: 3, 4: 4, 3: 5}


@on_ranks(2)
def test_a_resized_layer_must_be_wrapped_again():
    layer, ids = shared_layer(), torch.tensor([dist.get_rank()])
    (wrapped := DistributedDataParallel(layer))(ids).sum().backward()
    layer.resize(9)
    with pytest.raises(ValueError, match=r"^HashEmbedding: it was resized.* Wrap the model again"):
        wrapped(ids)
    layer.zero_grad(), (wrapped := DistributedDataParallel(wrapped.module))(ids).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [0.5, 0.5] + [0] * 8


@on_ranks(2)
def test_several_ranks_need_a_group_if_only_of_one():
    layer, ids = mx.nn.HashEmbedding(4, 2), torch.tensor([dist.get_rank()])
    for call in (layer, torch.compile(layer, backend="aot_eager")):
        with pytest.raises(ValueError, match="2 ranks and no process_group"):
            call(ids)
    assert layer.eval()(ids).shape == (1, 2)
    layer.process_group = dist.new_subgroups(1)[0]
    layer.train()(ids)
    assert contents(layer.table) == {dist.get_rank(): 0}


@on_ranks(3)
def test_empty_replicas_follow_rank_0_as_their_weights_do():
    trained, layer = shared_layer(), shared_layer()
    trained(torch.tensor([50, 40]))
    if dist.get_rank() < 2:
        layer.load_state_dict(trained.state_dict())
    rows = DistributedDataParallel(layer)(torch.tensor([40, dist.get_rank()]))
    assert contents(layer.table) == {50: 0, 40: 1, 0: 2, 1: 3, 2: 4}
    assert torch.equal(rows[0], trained.weight[1])


@on_ranks(2)
def test_replicas_that_differ_are_refused():
    rank, ids = dist.get_rank(), torch.tensor([5, 6])
    layer = shared_layer()
    layer(ids)
    if rank:
        layer.table.insert(ids, [1, 0])
    late = shared_layer()
    if rank:
        late.load_state_dict(layer.state_dict())
    for differing in (layer, late):
        before = contents(differing.table)
        with pytest.raises(ValueError, match="the replicas differ"):
            differing(ids + 10)
        assert contents(differing.table) == before
    with pytest.raises(ValueError, match=r"with 6 rows .* rank 1 in training with 7"):
        shared_layer(6 + rank)(ids)


@on_ranks(2)
def test_bad_ids_on_one_rank_raise_on_all():
    layer = shared_layer()
    with pytest.raises(TypeError, match="ids must be integers"):
        layer(torch.tensor([1.5 if dist.get_rank() else 1]))
    assert len(layer.table) == 0


@on_ranks(2)
def test_ranks_may_pass_lists_with_nulls_beside_tensors():
    layer, rank = shared_layer(), dist.get_rank()
    with pytest.raises(TypeError, match=r"ids\[1\] is 'x'"):
        layer([4, "x"] if rank else [4])
    layer([[None, 5], []] if rank else torch.tensor([7]))
    assert layer.rows([7, 5, 4]).tolist()[:2] == [0, 1] and len(layer.table) == 2
    table = ShardedHashTable(str, torch.int64, -1)
    table.insert([f"k{rank}"], [rank])
    assert table(["k0", None] if rank else ["k1", "new"]).tolist() == [1 - rank, -1]


@on_ranks(2)
def test_one_rank_alone_can_copy_evaluate_and_export_the_layer():
    layer, ids = shared_layer(), torch.tensor([11, 10, 3])
    layer(torch.tensor([10 + dist.get_rank()]))
    expected = layer.weight[[1, 0, 6]]
    if dist.get_rank() == 0:
        averaged = torch.optim.swa_utils.AveragedModel(layer).eval()
        unpickled = pickle.loads(pickle.dumps(layer)).eval()
        assert (averaged.module.process_group, unpickled.process_group) == (dist.group.WORLD, None)
        exported = torch.export.export(layer.eval(), (ids,)).module()
        for model in (layer, averaged, unpickled, exported):
            assert torch.equal(model(ids), expected)
        with pytest.raises(ValueError, match="n must be from 0"):  # No other rank is waiting.
            layer.table.reserve(-1)
    clone = copy.deepcopy(layer).train()
    clone(torch.tensor([dist.get_rank()]))
    assert from_all(contents(clone.table)) == [{10: 0, 11: 1, 0: 2, 1: 3}] * 2
    assert len(layer.table) == 2


@pytest.mark.slow
def test_the_recommender_beats_the_modulo_each_day_alone_and_under_torchrun(tmp_path):
    example = ROOT / "docs" / "examples" / "recommender.py"
    alone, together = (
        torch.tensor([list(map(float, x.split())) for x in re.findall("by day:(.*)", printed)])
        for printed in (run(example, cwd=tmp_path) for run in (run_python, run_on_ranks))
    )
    assert alone.shape == (2, 10) and (alone[0] > alone[1] + 0.02).all()
    torch.testing.assert_close(together, alone, atol=0.015, rtol=0)
    assert (tmp_path / "build" / "recommender.png").exists()


def mutable_table(ids):
    table = mx.MutableHashTable(torch.int64, torch.int64, 0)
    table.insert(ids, range(len(ids)))
    return table


NUMBERINGS = {
    "static": lambda ids: mx.HashTable(mx.TensorInitializer(ids, range(len(ids))), 0),
    "vocabulary": lambda ids: mx.VocabularyTable(mx.TensorInitializer(ids, range(len(ids))), 1),
    "lookup": mx.nn.IntegerLookup,
    "mutable": mutable_table,
}


@pytest.mark.parametrize("name", NUMBERINGS)
@on_ranks(2)
def test_ddp_refuses_a_table_that_differs_from_rank_0s(name):
    ids, rank = torch.tensor([5, 6]), dist.get_rank()
    model = nn.Sequential(NUMBERINGS[name](ids.roll(rank)), nn.Embedding(3, 1))
    state, wrapped = from_all(model.state_dict())[0], DistributedDataParallel(model)
    with (
        torch.no_grad(),
        pytest.raises(ValueError, match="other entries") if rank else nullcontext(),
    ):
        wrapped(ids)
    model.load_state_dict(state)
    wrapped = DistributedDataParallel(model)
    for _ in range(2):
        (result := wrapped(ids)).sum().backward()
    assert from_all(result.tolist()) == [result.tolist()] * 2


@on_ranks(2)
def test_ranks_may_have_tables_of_their_own_if_buffers_are_not_broadcast():
    ids = torch.tensor([5, 6])
    model = nn.Sequential(mutable_table(ids.roll(dist.get_rank())), nn.Embedding(3, 1))
    DistributedDataParallel(model, broadcast_buffers=False)(ids).sum().backward()


@on_ranks(2)
def test_an_empty_replica_cannot_be_evaluated_with_rank_0s_weights():
    trained, layer = shared_layer(), shared_layer()
    trained([5])
    if dist.get_rank() == 0:
        layer.load_state_dict(trained.state_dict())
    DistributedDataParallel(layer.eval())
    with pytest.raises(ValueError, match="on every rank") if dist.get_rank() else nullcontext():
        layer([5])


@on_ranks(2)
def test_a_layer_does_not_keep_its_group_alive():
    group = dist.new_group()
    layer, held = mx.nn.HashEmbedding(4, 1, process_group=group), weakref.ref(group)
    table = ShardedHashTable(torch.int64, torch.int64, 0, group=group)
    layer([1]), table.insert([1], 1)
    dist.destroy_process_group(group)
    del group
    assert held() is None and layer.process_group is None
    with pytest.raises(ValueError, match="HashEmbedding: its process group has been destroyed"):
        layer([2])
    assert copy.deepcopy(layer).eval().rows([1]) == 0


@on_ranks(2)
def test_replicas_fill_a_freed_row_alike_though_only_one_has_reloaded():
    layer = shared_layer()
    layer(torch.tensor([1, 2, 3]))
    layer.table.remove([1])
    for step in range(3):
        layer(torch.tensor([10 + step]))
        if dist.get_rank():
            layer.load_state_dict(layer.state_dict())
    assert contents(layer.table) == {10: 0, 2: 1, 3: 2, 11: 3, 12: 4}
