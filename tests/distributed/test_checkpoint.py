"""Tables in `torch.distributed.checkpoint`, as its users call it."""

import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchmx as mx
from tests.distributed.ranks import Ranks, on_ranks, run
from tests.distributed.support import contents, from_all
from tests.support import DATA, assert_same
from tests.tables import fixtures
from tests.tables.test_state import with_arrays
from torchmx.distributed import ShardedHashTable
from torchmx.distributed.checkpoint import ResizingLoadPlanner
from torchmx.tables._saving import sharded_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WORDS = {f"word {i}": "é" * (i % 4) for i in range(1000)}
NUMBERS = {(i << 40) - 5: [i, 0.5] for i in range(3000)}
WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "compiled": torch.compile,
    "fully_shard": lambda model: fully_shard(model, mesh=mesh()),
}


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def few_parts(count=6):
    """Each of the 256 parts costs a millisecond or two, which most tests need not pay."""
    return mock.patch.object(sharded_state, "PARTS", count)


def sharded(entries=None, *, like=NUMBERS, **options):
    arguments = (str, str, "?") if like is WORDS else (torch.int64, torch.float32, [0, 0])
    table = ShardedHashTable(*arguments, **options)
    if entries:
        table.insert(list(entries), list(entries.values()))
    return table


def local_model(filled):
    torch.manual_seed(filled)
    with mock.patch.object(dist, "is_initialized", lambda: False):  # As if in one process.
        model = fixtures.model(filled)
        model["tags"] = mx.nn.HashEmbedding(2, 1, key_dtype=str)
        model.tags(["oak", "elm"] if filled else ["ash"])
    whole = nn.Module()  # `fully_shard` refuses a ModuleDict.
    for name, part in {**model, "sampler": mx.AliasSampler([0, 0, 1] if filled else [1])}.items():
        whole.add_module(name, part)
    return whole


def check_local(model):
    fixtures.check(model)
    assert model.sampler.sample() == 2
    assert model.tags.rows(["elm", "ash"]).tolist() == [1, 2]


def whole_model(filled):
    model = local_model(filled)
    model.words = sharded(WORDS if filled else {"stale": "entry"}, like=WORDS)
    return model


def check_whole(model):
    check_local(model)
    assert contents(model.words) == WORDS


def test_one_process_loads_its_tables_at_any_size(tmp_path):
    dcp.save({"model": local_model(True).state_dict()}, checkpoint_id=tmp_path)
    model = local_model(False)
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    model.load_state_dict(state["model"])
    check_local(model)


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize("key_shape", [(), (2,)])
def test_an_embedding_of_integers_is_loaded_in_place_with_its_weights(
    key_shape, min_count, tmp_path
):
    """The state is the largest there can be: every row has changed owner, and 2,048 ids wait."""
    saved, layer, other = (
        mx.nn.HashEmbeddingBag(500, 2, key_shape=key_shape, mode=x, min_count=min_count)
        for x in ("sum", "sum", "max")
    )
    averaged, ids = (
        torch.optim.swa_utils.AveragedModel(saved),
        torch.randint(2**62, (3048, *key_shape)),
    )
    with torch.no_grad():
        saved(ids[:500].expand(2, 500, *key_shape))
    saved.evict(ids[:500])
    saved(ids[500:1000].expand(2, 500, *key_shape))
    if min_count > 1:
        saved(ids[None, 1000:])
    saved.auto_evict()
    averaged.update_parameters(saved)
    saved = averaged.module
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_same(layer.state_dict(), saved.state_dict())
    with pytest.raises(dcp.CheckpointException, match="saved with mode='sum'"):
        dcp.load({**other.state_dict()}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize("length", [48, 500])
def test_an_embedding_of_strings_is_loaded_in_place_or_not_at_all(length, min_count, tmp_path):
    saved, layer = (
        mx.nn.HashEmbedding(500, 2, key_dtype=str, min_count=min_count).eval() for _ in range(2)
    )
    ids = [str(i).zfill(length) for i in range(2548)]
    saved.train()(ids[:500] * 2 + ids[500:] * (min_count - 1))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    if length > 48:
        before = layer.weight.detach().clone()
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .*_extra_state"):
            dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
        assert_same(layer.weight.detach(), before)
    planner = ResizingLoadPlanner() if length > 48 else None
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path, planner=planner)
    assert_same(layer(ids[:500]), saved.weight[:500])


@on_ranks(1)
def test_an_embedding_that_async_save_staged_is_loaded_in_place(tmp_path):
    saved, layer = (mx.nn.HashEmbedding(5, 2, key_dtype=str) for _ in range(2))
    expected = saved(["oak", "elm"])
    dcp.async_save(saved.state_dict(), checkpoint_id=tmp_path).result()
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_same(layer.eval()(["oak", "elm"]), expected)


def test_the_planner_loads_tables_that_were_saved_as_tensors(tmp_path):
    torch.save({"model": local_model(True).state_dict()}, tmp_path / "model.pt")
    torch_save_to_dcp(tmp_path / "model.pt", tmp_path / "dcp")
    model = local_model(False)
    dcp.load({"model": model}, checkpoint_id=tmp_path / "dcp", planner=ResizingLoadPlanner())
    check_local(model)


class OnAGpu(torch.Tensor):
    """Stands for a tensor that a host without that GPU could not unpickle."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol):
        raise AssertionError("it was saved with its device")


def test_a_table_is_saved_from_the_cpu_so_that_it_loads_anywhere(tmp_path):
    saved, table = (mx.HashTable(mx.TensorInitializer([key], [5]), 0) for key in (1, 2))
    with mock.patch.object(saved, "_packed", return_value=saved._packed().as_subclass(OnAGpu)):
        dcp.save({"table": saved}, checkpoint_id=tmp_path)
    dcp.load({"table": table}, checkpoint_id=tmp_path)
    assert contents(table) == {1: 5}


class Training:
    """A Stateful, as in torch's recipes."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters())

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states)


def save_training(wrapper, folder):
    with few_parts():
        dcp.save({"run": Training(WRAPPERS[wrapper](whole_model(True)))}, checkpoint_id=folder)


def load_training(wrapper, folder):
    model = whole_model(False)
    with few_parts():
        dcp.load({"run": Training(WRAPPERS[wrapper](model))}, checkpoint_id=folder)
    check_whole(model)
    weight = model.embedding.weight
    assert_same(
        getattr(weight, "full_tensor", lambda: weight)(), local_model(True).embedding.weight
    )


@pytest.mark.parametrize(
    ("saver", "savers", "loader", "loaders"),
    [
        pytest.param("ddp", 3, "fully_shard", 2, marks=pytest.mark.slow),
        ("fully_shard", 2, "ddp", 3),
        pytest.param("plain", 1, "compiled", 2, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_with_other_wrappers_and_ranks(saver, savers, loader, loaders, tmp_path):
    run(savers, save_training, saver, tmp_path)
    run(loaders, load_training, loader, tmp_path)


def save_numbers(folder):
    dcp.save({"table": sharded(NUMBERS)}, checkpoint_id=folder)


def load_numbers(folder):
    table = sharded({1: [2, 3]})
    state = {"table": table.state_dict()}
    dcp.load(state, checkpoint_id=folder)
    table.load_state_dict(state["table"])
    assert contents(table) == NUMBERS
    assert table(list(NUMBERS)).tolist() == list(NUMBERS.values())
    read = sum(part.nbytes for (part,) in state["table"]["_extra_state"]["parts"].values())
    return read, int(table.local_size())


def test_a_table_saved_by_3_ranks_loads_on_2_that_each_read_half(tmp_path):
    run(3, save_numbers, tmp_path)
    for shares in zip(*run(2, load_numbers, tmp_path), strict=True):
        assert max(shares) < 0.55 * sum(shares)


@on_ranks(3)
def test_there_may_be_more_ranks_than_parts(tmp_path):
    with few_parts(2):
        save_numbers(tmp_path)
        load_numbers(tmp_path)


@pytest.mark.parametrize("own_writer", [False, True])
@on_ranks(2)
def test_async_save_keeps_the_state_of_the_call(own_writer, tmp_path):
    saved, model = whole_model(True), whole_model(False)
    options = {"storage_writer": dcp.FileSystemWriter(tmp_path)} if own_writer else {}
    with few_parts():
        saving = dcp.async_save(
            {"model": saved}, checkpoint_id=tmp_path, process_group=dist.new_group(), **options
        )
        saved.words.clear()
        saved.vectors.clear()
        saving.result()
        if own_writer:
            with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .*_extra_state"):
                dcp.load({"model": model}, checkpoint_id=tmp_path)
        planner = ResizingLoadPlanner() if own_writer else None
        dcp.load({"model": model}, checkpoint_id=tmp_path, planner=planner)
    check_whole(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
@on_ranks(2)
def test_a_full_state_goes_from_rank_0_to_all(wrapper):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(WRAPPERS[wrapper](local_model(True)), options=options)
    assert bool(state) == (dist.get_rank() == 0)
    model = local_model(False)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(WRAPPERS[wrapper](model), state, options=options)
    check_local(model)


@on_ranks(2)
def test_one_share_never_passes_for_the_table():
    table = sharded(NUMBERS)
    with few_parts():
        with pytest.raises(ValueError, match=r"dcp\.save without full_state_dict"):
            get_model_state_dict(table, options=StateDictOptions(full_state_dict=True))
        first = from_all(table.state_dict())[0]
        for other in (table, mx.MutableHashTable(torch.int64, torch.float32, [0, 0])):
            with pytest.raises(ValueError, match=r"lacks part 1 .*torch.distributed.checkpoint"):
                other.load_state_dict(first)
        assert contents(table) == NUMBERS


@on_ranks(2)
def test_a_bad_state_on_one_rank_is_refused_on_all():
    rank, table, other = dist.get_rank(), sharded(NUMBERS), sharded({1: [2, 3]})
    with few_parts():
        good, stale = other.state_dict()["_extra_state"], table.state_dict()["_extra_state"]
        cases = [
            (good | {"format_version": 2}, "format version is 2"),
            (good | {"checksums": None}, "damaged"),
            (good | {"parts": stale["parts"]}, "from another save"),
            (stale, "the same calls"),
            (sharded(like=WORDS).state_dict()["_extra_state"], "the state maps str to str"),
        ]
        for bad, message in cases:
            with pytest.raises((ValueError, TypeError), match=message):
                table.load_state_dict({"_extra_state": bad if rank else good})
    wholes = [mx.HashTable(mx.TensorInitializer([key], [[0.0, 0.0]]), 0) for key in range(2)]
    with pytest.raises(ValueError, match="the same calls"):
        table.load_state_dict(wholes[rank].state_dict())
    twice = with_arrays(wholes[0], keys=torch.tensor([1, 1]), values=torch.eye(2))
    with pytest.raises(ValueError, match="keys are repeated"):
        table.load_state_dict({"_extra_state": twice})
    assert contents(table) == NUMBERS


@on_ranks(2)
def test_it_converts_to_and_from_a_one_process_table(tmp_path):
    whole = mx.HashTable(mx.TensorInitializer(list(WORDS), list(WORDS.values())), "?")
    table, back = sharded(like=WORDS), mx.MutableHashTable(str, str, "?")
    table.load_state_dict(whole.state_dict())
    assert table(list(WORDS)).tolist() == list(WORDS.values())
    with few_parts():
        dcp.save(table.state_dict(), checkpoint_id=tmp_path)
        file = tmp_path / f"{dist.get_rank()}.pt"
        dcp_to_torch_save(tmp_path, file)
        for target in (back, sharded(like=WORDS)):
            target.load_state_dict(torch.load(file, weights_only=True))
            assert contents(target) == WORDS


@on_ranks(2)
def test_a_model_built_on_the_meta_device_is_loaded(tmp_path):
    with few_parts():
        dcp.save({"model": nn.Sequential(sharded(NUMBERS))}, checkpoint_id=tmp_path)
        with torch.device("meta"):
            model = nn.Sequential(sharded())
        with pytest.raises(ValueError, match="to_empty"):
            model.load_state_dict(model.state_dict())
        dcp.load({"model": model.to_empty(device="cpu")}, checkpoint_id=tmp_path)
    assert contents(model[0]) == NUMBERS


@on_ranks(3)
def test_equal_tables_in_two_groups_are_saved_as_one(tmp_path):
    group, _ = dist.new_subgroups_by_enumeration([[0], [1], [2]])
    with few_parts():
        dcp.save({"table": sharded(NUMBERS, group=group)}, checkpoint_id=tmp_path)
        load_numbers(tmp_path)


def save_until_killed(folder):
    """Rank 1 is killed as it starts to write, once the others have written their files."""
    table = sharded({key: [-1, -1] for key in NUMBERS})

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            written = None if dist.get_rank() == 1 else super().write_data(plan, planner)
            dist.barrier()
            return written or os.kill(os.getpid(), signal.SIGKILL)

    with few_parts():
        dcp.save({"table": table}, storage_writer=Writer(folder))


def with_few_parts(function, folder):
    with few_parts():
        function(folder)


def load_mixed(folder):
    with pytest.raises(ValueError, match=r"from another save .*a new folder"):
        load_numbers(folder)


@pytest.mark.slow
@pytest.mark.parametrize("same_folder", [False, True])
def test_a_rank_is_killed_during_a_save(same_folder, tmp_path):
    previous = tmp_path / "previous"
    run(3, with_few_parts, save_numbers, previous)
    ranks = Ranks(3, timeout=20)
    try:
        folder = previous if same_folder else tmp_path / "next"
        failures = {rank: text for rank, text, _ in ranks.outcomes(save_until_killed, folder)}
    finally:
        ranks.close()
    assert failures[1] == "It died."
    assert all("in save_until_killed" in failures[rank] for rank in (0, 2))
    run(2, with_few_parts, load_mixed if same_folder else load_numbers, previous)
    assert not (tmp_path / "next" / ".metadata").exists()


def test_the_sharded_checkpoint_of_format_1_still_loads(tmp_path):
    shutil.unpack_archive(DATA / "format-1" / "sharded.tar.xz", tmp_path)
    run(2, load_numbers, tmp_path)


if __name__ == "__main__":
    # For a new format, run this module in an empty folder, with the repository on PYTHONPATH.
    run(3, save_numbers, "sharded")
    shutil.make_archive("sharded", "xztar", "sharded")
