"""Checkpoints and deltas of sharded layers, between world sizes, and after a rank has died."""

import copy
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

import torchmx as mx
from tests.distributed.layers import (
    LAYERS,
    OPTIMIZERS,
    input_of,
    load,
    loss_of,
    new_layer,
    save,
    seen_by,
    train,
)
from tests.distributed.ranks import Ranks, on_ranks, run
from tests.support import ROOT, assert_same, run_on_ranks
from tests.tables.marks import slow_except
from torchmx.distributed.checkpoint import ResizingLoadPlanner

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def new_run(kind, name="Adagrad", sharded=True, rows=400, **options):
    sparse, make = OPTIMIZERS[name]
    model = nn.Sequential(new_layer(kind, rows, sharded, sparse=sparse, **options))
    if dist.is_initialized() and not sharded:
        model[0].process_group = dist.new_subgroups(1)[0]
    return model, make(model.parameters())


def train_and_save(kind, name, folder):
    model, optimizer = new_run(kind, name, min_count=2)
    train(model, optimizer, kind, range(6))
    save(model, optimizer, folder)
    return seen_by(model, kind), model[0].stats()


def load_and_train(kind, name, folder):
    """Beside an unsharded layer that loads the same checkpoint."""
    runs = [new_run(kind, name, sharded, min_count=2) for sharded in (True, False)]
    for model, optimizer in runs:
        load(model, optimizer, folder)
    loaded = [(seen_by(model, kind), model[0].stats()) for model, _ in runs]
    for joined, (model, optimizer) in enumerate(runs):
        train(model, optimizer, kind, range(6, 15), joined, drift=1)
    assert_close(*(seen_by(model, kind) for model, _ in runs))
    assert runs[0][0][0].stats() == runs[1][0][0].stats()
    return loaded


SIZES = [(2, 1), (1, 2), (2, 2), (2, 3), (4, 3), (3, 4)]
RUNS = list(zip(LAYERS, ["Adagrad", "row-wise", "SparseAdam", "Adam", "row-wise"], strict=True))


@pytest.mark.parametrize("sizes", slow_except(SIZES, (2, 1), (1, 2)), ids=str)
@pytest.mark.parametrize(("kind", "name"), RUNS)
def test_a_checkpoint_loads_at_any_world_size_and_unsharded(kind, name, sizes, tmp_path):
    before, after = sizes
    vectors, stats = run(before, train_and_save, kind, name, tmp_path)[0]
    for found, counts in run(after, load_and_train, kind, name, tmp_path)[-1]:
        assert_same(found, vectors)
        assert counts == stats


def test_a_checkpoint_becomes_a_file_for_one_process(tmp_path):
    vectors, _ = run(2, train_and_save, "strings", "Adagrad", tmp_path / "run")[0]
    dcp_to_torch_save(tmp_path / "run", tmp_path / "run.pt")
    model, _ = new_run("strings", sharded=False, min_count=2)
    model.load_state_dict(torch.load(tmp_path / "run.pt")["m"])
    assert_same(seen_by(model, "strings"), vectors)


@pytest.mark.parametrize("kind", ["strings", "collection"])
@on_ranks(2)
def test_the_state_of_an_unsharded_layer_loads(kind):
    (whole, optimizer), (model, _) = new_run(kind, sharded=False), new_run(kind)
    train(whole, optimizer, kind, range(6), joined=True)
    model.load_state_dict(whole.state_dict())
    assert_same(seen_by(model, kind), seen_by(whole, kind))


def evicting_run(kind, **options):
    model, optimizer = new_run(kind, rows=60, min_count=2, **options)
    model[0].auto_evict(free=0.1)
    return model, optimizer


@pytest.mark.parametrize("kind", slow_except(LAYERS, "collection"))
@on_ranks(*slow_except([2, 3], 2))
def test_an_evicting_run_resumes_exactly_on_as_many_ranks(kind, tmp_path):
    (model, optimizer), (resumed, its_optimizer) = evicting_run(kind), evicting_run(kind)
    train(model, optimizer, kind, range(50), drift=2)
    save(model, optimizer, tmp_path)
    load(resumed, its_optimizer, tmp_path)
    for pair in ((model, optimizer), (resumed, its_optimizer)):
        train(*pair, kind, range(50, 70), drift=2)
    assert_same(resumed[0].weight.full_tensor(), model[0].weight.full_tensor())
    assert_same(seen_by(resumed, kind), seen_by(model, kind))
    assert resumed[0].stats() == model[0].stats()
    assert model[0].stats()["evicted"] > 10


@on_ranks(2)
def test_ids_follow_the_weights_that_dcp_loads_in_place(tmp_path):
    (model, optimizer), (other, _) = new_run("integers"), new_run("integers")
    train(model, optimizer, "integers", range(6))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same(seen_by(other, "integers"), seen_by(model, "integers"))


@on_ranks(2)
def test_long_strings_load_with_the_resizing_planner(tmp_path):
    (model, _), (other, _) = new_run("strings"), new_run("strings")
    model[0].reset_parameters()
    words = [str(i) * 500 for i in range(100)]
    vectors = model(words).detach()
    dcp.save({"m": model}, checkpoint_id=tmp_path)
    dcp.load({"m": other}, checkpoint_id=tmp_path, planner=ResizingLoadPlanner())
    assert_same(other.eval()(words).detach(), vectors)


@on_ranks(2)
def test_a_held_state_never_has_new_weights_and_old_ids(tmp_path):
    (model, optimizer), (other, _) = new_run("integers"), new_run("integers")
    train(model, optimizer, "integers", range(2))
    held, vectors = model.state_dict(), seen_by(model, "integers")
    kept = copy.deepcopy(held)
    train(model, optimizer, "integers", range(2, 6))
    with pytest.raises((ValueError, RuntimeError), match="out of date"):
        other.load_state_dict(held)
    with pytest.raises(BaseException, match="out of date"):
        dcp.save(held, checkpoint_id=tmp_path)
    other.load_state_dict(kept)
    assert_same(seen_by(other, "integers"), vectors)


@on_ranks(2)
def test_each_rank_can_save_its_own_state_as_a_file(tmp_path):
    (model, optimizer), (other, _) = new_run("strings"), new_run("strings")
    train(model, optimizer, "strings", range(2))
    torch.save(model.state_dict(), path := tmp_path / f"{dist.get_rank()}.pt")
    other.load_state_dict(torch.load(path, weights_only=True))
    assert_same(seen_by(other, "strings"), seen_by(model, "strings"))


@on_ranks(2)
def test_an_asynchronous_save_has_the_moment_of_its_call(tmp_path):
    (model, optimizer), (other, _) = new_run("strings"), new_run("strings")
    train(model, optimizer, "strings", range(2))
    vectors, group = seen_by(model, "strings"), dist.new_group(backend="gloo")
    saving = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path, process_group=group)
    train(model, optimizer, "strings", range(2, 9))
    saving.result()
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same(seen_by(other, "strings"), vectors)


# Deltas.


def make_deltas(kind, folder, resumes):
    model, optimizer = evicting_run(kind)
    first = 30 * resumes
    load(model, optimizer, folder) if resumes else None
    deltas = []
    for step in range(first, first + 30, 6):
        train(model, optimizer, kind, range(step, step + 6), drift=3)
        deltas.append((model[0].delta(optimizer), seen_by(model, kind)))
    None if resumes else save(model, optimizer, folder)
    return deltas, model[0].weight.full_tensor(), model[0].stats()


def follow(kind, deltas, sharded):
    model, optimizer = evicting_run(kind, sharded=sharded)
    for delta, vectors in deltas:
        model[0].apply_delta(delta, optimizer)
        assert_same(seen_by(model, kind), vectors)
    if dist.is_initialized():
        train(model, optimizer, kind, range(60, 64), drift=3)
    return model[0].stats()


@pytest.mark.parametrize("after", slow_except([1, 3], 1))
@pytest.mark.parametrize("kind", slow_except(LAYERS, "collection"))
def test_deltas_go_on_across_a_resume_and_suit_any_receiver(kind, after, tmp_path):
    deltas = run(2, make_deltas, kind, tmp_path, False)[1][0]
    later, _, stats = run(after, make_deltas, kind, tmp_path, True)[0]
    assert stats["evicted"] > 10
    assert follow(kind, deltas + later, False) == stats
    assert run(2, follow, kind, deltas + later, True)[0]["admitted"] > stats["admitted"]
    if kind in ("integers", "bag"):
        served = mx.portable(evicting_run(kind, sharded=False)[0][0])
        for delta, vectors in deltas + later:
            served.apply_delta(delta)
            assert_same(served(torch.as_tensor(input_of(kind, list(range(200))))), vectors)


# A rank dies.


def until_killed(moment, folder):
    model, optimizer = new_run("strings", min_count=2)
    load(model, optimizer, folder / "whole")
    train(model, optimizer, "strings", range(6, 8))

    def die(*arguments):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    class DyingWriter(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            die()
            return super().write_data(plan, planner)

    if moment == "save":
        dcp.save(model.state_dict(), storage_writer=DyingWriter(folder / "cut"))
    loss = loss_of(model, "strings", [1, 2, 3])
    loss.register_hook(die)
    loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["step", "save"])
def test_the_others_fail_when_a_rank_is_killed_and_the_last_checkpoint_loads(moment, tmp_path):
    vectors, _ = run(2, train_and_save, "strings", "Adagrad", tmp_path / "whole")[0]
    ranks = Ranks(3, timeout=20)
    try:
        ends = {
            rank: (failure, time.monotonic())
            for rank, failure, _ in ranks.outcomes(until_killed, moment, tmp_path)
        }
    finally:
        ranks.close()
    assert ends[1][0] == "It died."
    assert all("in until_killed" in ends[rank][0] for rank in (0, 2))
    assert not (tmp_path / "cut" / ".metadata").exists()
    assert_same(run(2, load_and_train, "strings", "Adagrad", tmp_path / "whole")[0][0][0], vectors)


@pytest.mark.slow
def test_the_example_serves_equal_scores_and_resumes_on_three_ranks(tmp_path):
    example = ROOT / "docs" / "examples" / "sharded_recommender.py"
    printed = "".join(run_on_ranks(example, tmp_path, ranks) for ranks in (2, 3))
    days = re.findall(r"Day (\d): accuracy ([\d.]+), (\d+) ids .* equal: True", printed)
    assert [int(day) for day, _, _ in days] == [1, 2, 3, 4, 5, 6]
    assert all(float(accuracy) > 0.75 for _, accuracy, _ in days)
    assert 0 < int(days[2][2]) < int(days[5][2])
