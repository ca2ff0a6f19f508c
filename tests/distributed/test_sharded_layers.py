"""A layer that `shard` has spread over ranks, beside one process on the joined batches."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchmx as mx
from tests.cuda.ptx.device import on_ptx
from tests.distributed.layers import (
    LAYERS,
    OPTIMIZERS,
    WIDTH,
    input_of,
    loss_of,
    new_layer,
    seen_by,
    shares_of,
    train,
)
from tests.distributed.ranks import on_ranks
from tests.distributed.support import collectives_in, from_all, place
from tests.tables.marks import slow_except
from torchmx.distributed import shard
from torchmx.nn import HashEmbedding, HashEmbeddingCollection


def assert_trains_alike(kind, name, wrap=lambda layer: layer, **options):
    sparse, make = OPTIMIZERS[name]
    ours, whole = (new_layer(kind, sharded=x, sparse=sparse, **options) for x in (True, False))
    whole.process_group = dist.new_subgroups(1)[0]
    train(wrap(ours), make(ours.parameters()), kind, range(9))
    train(whole, make(whole.parameters()), kind, range(9), joined=True)
    assert_close(seen_by(ours, kind), seen_by(whole, kind))
    assert seen_by(ours, kind).unique().numel() > 20
    assert ours.stats() == whole.stats()


@pytest.mark.parametrize("kind", LAYERS)
@on_ranks(*slow_except([1, 2, 3, 4], 2))
def test_training_equals_that_of_one_process(kind):
    assert_trains_alike(kind, "Adagrad")
    assert_trains_alike(kind, "Adagrad", min_count=2)


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(*slow_except([2, 3], 2))
def test_every_optimizer_steps_it(name):
    assert_trains_alike("integers", name)


@pytest.mark.ptx
@on_ranks(2)
def test_training_on_the_ptx_runner():
    with on_ptx():
        assert_trains_alike("collection", "row-wise")


@pytest.mark.parametrize("how", slow_except(["checkpointed", "reentrant", "compiled"], "reentrant"))
@on_ranks(2)
def test_a_pass_that_is_recomputed_or_compiled(how):
    def wrap(layer):
        if how == "compiled":
            return torch.compile(lambda ids: layer(ids) * 1, backend="aot_eager")
        one = torch.ones((), requires_grad=True)
        return lambda ids: checkpoint(lambda x: layer(ids) * x, one, use_reentrant=how[0] == "r")

    assert_trains_alike("bag", "Adagrad", wrap, min_count=2)


@pytest.mark.parametrize("wrapper", ["DDP", "fully_shard"])
@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
@on_ranks(*slow_except([2, 3], 2))
def test_a_wrapped_model_leaves_the_shards_alone(wrapper, name):
    def model_of(sharded):
        layer = new_layer("collection", sharded=sharded, sparse=OPTIMIZERS[name][0])
        torch.manual_seed(1)
        return nn.Sequential(layer, nn.Linear(WIDTH, 2, dtype=torch.float64))

    ours, whole, make = model_of(True), model_of(False), OPTIMIZERS[name][1]
    whole[0].process_group, weight = dist.new_subgroups(1)[0], ours[0].weight
    if wrapper == "DDP":
        wrapped = DistributedDataParallel(ours)
    else:
        wrapped = fully_shard(ours, mesh=init_device_mesh("cpu", (place()[1],)))
    train(wrapped, make(ours.parameters()), "collection", range(9))
    train(whole, make(whole.parameters()), "collection", range(9), joined=True)
    assert ours[0].weight is weight
    assert_close(seen_by(ours, "collection"), seen_by(whole, "collection"))


@on_ranks(2)
def test_accumulation_clipping_and_a_scaler():
    (rank, size), results = place(), []
    for sharded in (True, False):
        layer = new_layer("integers", sharded=sharded, dtype=torch.float32)
        if not sharded:
            layer.process_group = dist.new_subgroups(1)[0]
        optimizer = mx.optim.Adagrad(layer.parameters(), 0.1, eps=0.1)
        scaler = torch.amp.GradScaler("cpu", 16.0)
        for step in range(3):
            optimizer.zero_grad()
            for part in (4 * step, 4 * step + 1):
                for i, numbers in enumerate(shares_of(part, size)):
                    if i == rank or not sharded:  # In step 1, one id on one rank overflows.
                        loss = loss_of(layer, "integers", numbers) / (1 if sharded else size)
                        spike = torch.inf if (step, i) == (1, 0) else 1
                        scaler.scale(
                            loss + layer([5]).sum() * spike / (1, size)[not sharded]
                        ).backward()
            scaler.unscale_(optimizer)
            squares = layer.weight.grad.coalesce().values().square().sum()
            if sharded:
                dist.all_reduce(squares)
            nn.utils.clip_grads_with_norm_(layer.parameters(), 0.5, squares.sqrt())
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 8
        results.append(seen_by(layer, "integers"))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*rows of this rank are taken")
@pytest.mark.parametrize("free", [0, 0.2])
@on_ranks(*slow_except([1, 2, 3, 4], 2))
def test_under_eviction_each_id_has_its_own_vector(free):
    """A step adds an id's number to its vector, so a vector counts its owner's steps."""
    (rank, size), layer = place(), new_layer("integers", 60, True)
    layer.auto_evict(free=free, std=0)
    optimizer = torch.optim.SGD(layer.parameters(), size, maximize=True)
    steps, everyone = {}, torch.arange(1, 400)
    for step in range(60):
        shares = [[n + 1 for n in share] for share in shares_of(step, size, drift=5)]
        ids = torch.tensor(shares[rank], dtype=torch.int64)
        optimizer.zero_grad()
        (layer(ids) * ids[:, None]).sum().backward()
        optimizer.step()
        if step % 7 == 0:
            layer.evict(ids[:1], std=0)
        for n in (n for share in shares for n in share):
            steps[n] = steps.get(n, 0) + 1
        rows = layer.rows(everyone)
        owners = everyone[rows < 60]
        steps = {n: steps[n] for n in owners.tolist()}
        assert len(rows[rows < 60].unique()) == len(steps) == layer.stats()["rows_in_use"]
        vectors = layer.weight.full_tensor()[rows[rows < 60], 0]
        assert vectors.tolist() == pytest.approx([n * count for n, count in steps.items()])
    assert layer.stats()["evicted"] > 100


@on_ranks(*slow_except([2, 4], 2))
def test_a_rank_holds_its_share_of_a_layer_from_the_meta_device():
    size = place()[1]
    with torch.device("meta"):
        layer = shard(HashEmbedding(1000, 8, sparse=True))
    with pytest.raises(ValueError, match="to_empty"):
        layer(torch.arange(3))
    layer.to_empty(device="cpu").reset_parameters()
    layer(torch.arange(300) + 300 * (dist.get_rank() % 2))
    assert layer.weight.to_local().untyped_storage().nbytes() <= (1001 // size + 1) * 32
    assert sum(from_all(len(layer.table))) == 600
    assert len(layer.table) < 1.2 * 600 / size
    whole = layer.weight.full_tensor()
    assert len(whole[:1000].unique(dim=0)) == 1000
    assert abs(whole.std() - 1) < 0.05
    assert not whole[1000].any()


@on_ranks(4)
@pytest.mark.slow
def test_groups_have_layers_of_their_own():
    group = dist.new_subgroups(2)[0]
    layer = shard(HashEmbedding(50, 2), group)
    layer([dist.get_rank()])
    assert (layer.rows(range(4)) < 50).tolist() == [
        i // 2 == dist.get_rank() // 2 for i in range(4)
    ]


@on_ranks(2)
def test_a_collection_takes_as_many_collectives_as_one_layer():
    names, ids = [f"f{i}" for i in range(26)], torch.randint(999, (8, 26))
    one, many = shard(HashEmbedding(9999, 2)), shard(HashEmbeddingCollection(names, 9999, 2))
    batch = dict(zip(names, ids.unbind(1), strict=True))
    counts = [
        len(collectives_in(lambda x=x, y=y: x(y).sum().backward()))
        for x, y in [(one, ids), (many, batch)] * 2
    ]
    assert counts[2] == counts[3] <= 9


@on_ranks(2)
def test_bad_input_or_another_call_on_one_rank_raises_on_all():
    rank, layer = dist.get_rank(), new_layer("integers", sharded=True)
    layer([1, 2])
    with pytest.raises(TypeError, match="HashEmbedding" if rank else "^On rank 1: HashEmbedding"):
        layer([0.5] if rank else [3])
    with pytest.raises(ValueError, match="every rank must make the same calls"):
        layer.train(bool(rank))([4])
    with pytest.raises(ValueError, match="every rank must make the same calls"):
        layer.evict([1]) if rank else layer.stats()
    assert layer.stats()["admitted"] == 2
    assert layer.train()(input_of("integers", [rank])).shape == (1, WIDTH)


@on_ranks(2)
def test_ranks_must_agree_on_the_features_and_on_their_kinds():
    rank = dist.get_rank()
    for names, options in [(["a", "b"][:: 1 - 2 * rank], {}), (["a", "b"], {"padding_id": rank})]:
        with pytest.raises(ValueError, match="every rank must make the same calls"):
            shard(HashEmbeddingCollection(names, 99, 2, **options))({"a": [5], "b": [6]})
    layer = shard(HashEmbeddingCollection(["a", "b"], 99, 2))
    layer({"a": [1], "b": [None]})
    with pytest.raises(TypeError, match="'b' has integers on one rank and strings on another"):
        layer({"a": [2], "b": ["1" if rank else 1]})
    layer({"a": [1], "b": [None if rank else 1]})
    with pytest.raises(TypeError, match="'b' is given strings, but its ids so far are integers"):
        layer({"a": [2], "b": ["1" if rank else None]})
    assert layer.stats()["admitted"] == 2


@on_ranks(2)
def test_what_cannot_be_sharded_or_done_to_shards_is_refused():
    used, stepped = HashEmbedding(9, 2, process_group=dist.group.WORLD), HashEmbedding(9, 2)
    used([1])
    optimizer = torch.optim.SGD(stepped.parameters())
    optimizer.step()
    layer = shard(HashEmbedding(9, 2, sparse=True))
    for unfit, cause in [(used, "has ids"), (stepped, "has an optimizer"), (layer, "already")]:
        with pytest.raises(ValueError, match=f"^shard: this HashEmbedding.*{cause}"):
            shard(unfit)
    wrapper = DistributedDataParallel(HashEmbedding(9, 2))
    with pytest.raises(ValueError, match="wrapped in DistributedDataParallel"):
        shard(wrapper.module)
    with pytest.raises(TypeError, match="not a Sequential"):
        shard(nn.Sequential(layer))
    layer([1]).sum().backward()
    refused = {
        "cannot grow": lambda: layer.resize(20),
        "only this rank's share": lambda: copy.deepcopy(layer),
        "pickle": lambda: pickle.dumps(layer),
        "changed by hand": lambda: layer.table.insert([5], [5]),
        "one rank's share of": lambda: HashEmbedding(9, 2).load_state_dict(layer.state_dict()),
        "sharded": lambda: mx.portable(layer),
        "torchmx.optim.SparseAdam": lambda: torch.optim.SparseAdam(layer.parameters()).step(),
    }
    for message, call in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@on_ranks(2)
def test_an_optimizer_from_before_shard_cannot_train_nothing_in_silence():
    layer = HashEmbedding(9, 2, sparse=True)
    optimizer = mx.optim.Adagrad(layer.parameters())
    shard(layer)([1]).sum().backward()
    with pytest.raises(ValueError, match="made before shard"):
        optimizer.step()
