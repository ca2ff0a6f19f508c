"""`out=` fills sharded parameters, and `permutation` shards, as one process would."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import torchmx
from tests.distributed.ranks import on_ranks
from tests.distributed.test_sampling import mesh_of, spread
from tests.support import assert_same
from torchmx.random import fold_in, key, split

FILLS = [
    lambda out: torchmx.sample_truncated_normal(0, 0.02, -0.04, 0.04, out=out, key=key(1)),
    lambda out: torchmx.sample_uniform(-1, 1, out.shape, out=out, key=key(1)),
    lambda out: torchmx.sample_normal(torch.arange(5.0), 1, (7, 3), out=out, key=key(1)),
    lambda out: torchmx.sample_poisson(9, out=out, key=split(key(1), 5)),
    lambda out: torchmx.sample_bernoulli(
        torch.linspace(0, 1, 3).expand(5, 7, 3), out=out, key=key(1)
    ),
]


@on_ranks(1, 2, 3)
def test_each_rank_draws_its_own_part_with_no_communication():
    for fill in FILLS:
        for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
            out = spread(torch.zeros(5, 7, 3), placement)
            with CommDebugMode() as communication:
                assert fill(out) is out
            assert communication.get_total_counts() == 0 and out.placements == (placement,)
            assert_same(out.full_tensor(), fill(torch.zeros(5, 7, 3)))


@on_ranks(4)
def test_two_mesh_dimensions_as_under_fsdp_with_tensor_parallelism():
    expected = torchmx.sample_normal(0, 1, (8, 6), key=key(1))
    for placements in ([Shard(0), Shard(1)], [_StridedShard(0, split_factor=2), Shard(0)]):
        local = torch.zeros(spread(expected, *placements, mesh=mesh_of(2, 2)).to_local().shape)
        out = DTensor.from_local(local, mesh_of(2, 2), placements)
        torchmx.sample_normal(0, 1, out=out, key=key(1))
        assert_same(out.full_tensor(), expected)


@on_ranks(2)
def test_rows_of_categories_fill_a_dtensor_too():
    out, alpha = spread(torch.zeros(5, 3), Shard(0)), torch.ones(5, 3)
    torchmx.sample_dirichlet(alpha, out=out, key=key(1))
    assert_same(out.full_tensor(), torchmx.sample_dirichlet(alpha, key=key(1)))
    with pytest.raises(TypeError, match="the result is a DTensor, so out must be one too"):
        torchmx.sample_normal(out, 1, out=alpha)
    with pytest.raises(ValueError, match=r"out has shape \(5, 3\)"):
        torchmx.sample_normal(0, 1, (3, 5), out=out)


@on_ranks(3)
def test_a_model_built_on_the_meta_device_gets_the_unsharded_values():
    def initialized(shard):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 1))
        shard(model).to_empty(device="cpu")
        with pytest.raises(ValueError, match=r"Fill it under torch.no_grad\(\)"):
            torchmx.sample_normal(0, 1, out=model[0].weight)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                torchmx.sample_normal(0, 1, out=weight, key=fold_in(key(0), name))
        return model

    sharded = initialized(lambda model: fully_shard(model, mesh=mesh_of()))
    assert_same(sharded(torch.ones(7)), initialized(lambda model: model)(torch.ones(7)))


@on_ranks(2)
def test_ranks_with_other_seeds_agree_on_replicas_and_on_a_permutation():
    torch.manual_seed(dist.get_rank())
    out = torchmx.sample_normal(0, 1, out=spread(torch.zeros(9), Replicate()))
    first, second = DTensor.from_local(out.to_local()[None], mesh_of(), [Shard(0)]).full_tensor()
    assert_same(first, second)
    order = torchmx.permutation(99, index=spread(torch.arange(99), Shard(0))).full_tensor()
    assert_same(order.sort().values, torch.arange(99))


@on_ranks(1, 3)
def test_a_permutation_is_sharded_by_its_index_or_its_keys():
    keys, index = split(key(1), 5), torch.arange(35).view(5, 7)
    by_index = torchmx.permutation(2000, index=spread(index, Shard(1)), key=keys[0])
    assert_same(by_index.full_tensor(), torchmx.permutation(2000, key=keys[0])[index])
    by_key = torchmx.permutation(9, key=spread(keys, Shard(0)))
    assert_same(by_key.full_tensor(), torchmx.permutation(9, key=keys))
    with pytest.raises(TypeError, match="Pass each rank's own offsets"):
        torchmx.sample_segments(spread(index[0], Shard(0)), 2)


@on_ranks(2)
def test_gradients_of_shards_are_the_unsharded_ones():
    def gradient(x):
        draws = torchmx.sample_truncated_normal(x.requires_grad_(), 1, 0, 2, 3, key=key(1))
        return torch.autograd.grad(torchmx.dropout(draws, key=key(2)).sum(), x)[0]

    x = torch.randn(5, 7)
    for dim in (0, 1):
        torch.testing.assert_close(
            gradient(spread(x.detach(), Shard(dim))).full_tensor(), gradient(x)
        )
