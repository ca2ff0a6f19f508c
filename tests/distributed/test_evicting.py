"""Admission and eviction under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import on_ranks, run
from tests.distributed.support import contents, from_all, place
from torchmx.nn import HashEmbedding, HashEmbeddingBag

STEPS = 14


def batch_of(step):
    ids = torch.randint(30, (6, 3), generator=torch.Generator().manual_seed(step)) + step
    return [[f"id {n}" for n in row[: 1 + i % 3]] for i, row in enumerate(ids.tolist())]


def train(how, steps=range(STEPS), load=None, save=None):
    torch.manual_seed(0)
    group, (rank, ranks) = (None, (0, 1)) if how == "alone" else (dist.group.WORLD, place())
    options = {"key_dtype": str, "min_count": 2, "padding_id": "id 20", "sparse": how == "sparse"}
    layer = model = HashEmbeddingBag(11, 3, num_oov_buckets=2, process_group=group, **options)
    if how == "fully_shard":
        fully_shard(layer, mesh=init_device_mesh("cpu", (ranks,)))
    elif how != "alone":
        model = DistributedDataParallel(layer)
    optimizer = torch.optim.Adagrad(layer.parameters(), lr=0.1)
    if not load:
        layer.auto_evict(optimizer)
    else:
        state = dict(zip(("model", "optim"), get_state_dict(layer, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(
            layer, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    for step in steps:
        optimizer.zero_grad()
        own = batch_of(step)[6 // ranks * rank : 6 // ranks * (rank + 1)]
        (model(own) - 1).square().mean().backward()
        optimizer.step()
        if step == 9:
            layer.evict([x for bag in own for x in bag], optimizer)
    if save:
        state = dict(zip(("model", "optim"), get_state_dict(layer, optimizer), strict=True))
        dcp.save(state, checkpoint_id=save)
    weight = getattr(layer.weight, "full_tensor", layer.weight.detach)()
    return weight.detach(), layer.table.state_dict()["_extra_state"].tolist(), layer.stats()


@pytest.mark.filterwarnings("ignore:.*rows are taken")
@pytest.mark.parametrize(("how", "ranks"), [("ddp", 3), ("sparse", 2), ("fully_shard", 3)])
def test_replicas_equal_one_process_on_the_whole_batch(how, ranks):
    weight, *rest = train("alone")
    assert rest[1]["evicted"] > 10
    for their_weight, *their_rest in run(ranks, train, how):
        assert their_rest == rest
        torch.testing.assert_close(their_weight, weight)


@pytest.mark.parametrize("how", ["ddp", "fully_shard"])
def test_a_run_resumes_exactly_from_a_distributed_checkpoint(how, tmp_path):
    run(2, train, how, range(7), None, tmp_path)
    resumed, whole = run(2, train, how, range(7, STEPS), tmp_path)[1], run(2, train, how)[0]
    assert torch.equal(resumed[0], whole[0]) and resumed[1:] == whole[1:]


@on_ranks(2)
def test_an_empty_replica_takes_rank_0s_counts_and_one_that_evicts_alone_is_refused():
    first, layer = (HashEmbedding(4, 1, min_count=3, process_group=dist.group.WORLD) for _ in "ab")
    first([8, 9, 9])
    if dist.get_rank() == 0:
        layer.load_state_dict(first.state_dict())
    layer([8] if dist.get_rank() else [])
    assert from_all(contents(layer.table)) == [{9: 0, 8: 1}] * 2
    optimizer = torch.optim.SGD(layer.parameters())
    if dist.get_rank():
        layer.auto_evict(optimizer)
    optimizer.step()
    with pytest.raises(ValueError, match="the replicas differ"):
        layer([8])


@on_ranks(2)
def test_fully_shard_refuses_what_would_be_lost():
    layer = HashEmbedding(4, 1, process_group=dist.group.WORLD)
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="resize before fully_shard"):
        layer.resize(9)
    layer.unshard()
    with pytest.raises(ValueError, match=r"Call reshard\(\) first"):
        layer.evict([1])


@on_ranks(2)
def test_replicas_refuse_to_evict_an_id_whose_gradient_is_pending_on_any_rank():
    layer = HashEmbedding(4, 1, process_group=dist.group.WORLD)
    loss = layer([dist.get_rank()]).sum()
    with pytest.raises(ValueError, match="row 1 cannot change owner for id 1"):
        layer.evict([1])
    loss.backward(), layer.evict([1])
    assert contents(layer.table) == {0: 0}


@on_ranks(2)
def test_a_step_counts_once_under_a_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layer = HashEmbedding(4, 1, process_group=dist.group.WORLD)
    model = DistributedDataParallel(layer)
    optimizer = ZeroRedundancyOptimizer(layer.parameters(), torch.optim.Adam)
    layer.auto_evict()
    for step in range(5):
        model([2 * step + dist.get_rank()]).sum().backward()
        optimizer.step()
    assert sorted(contents(layer.table)) == [6, 7, 8, 9]
