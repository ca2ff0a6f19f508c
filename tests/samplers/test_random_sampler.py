"""`RandomSampler`: its order, its ranks, and resuming on any number of them."""

import copy
import itertools
import json
import pickle
import random
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader

from tests.distributed import ranks as processes
from tests.support import run_on_ranks
from torchmx import RandomSampler, WeightedRandomSampler
from torchmx.random import fold_in, key
from torchmx.shuffling import permutation


def make(n=50, ranks=None, rank=None, **options):
    return RandomSampler(range(n), num_replicas=ranks, rank=rank, **{"key": key(1), **options})


def order(epoch, n=50):
    return permutation(n, key=fold_in(key(1), epoch)).tolist()


def saved(holder):
    return json.loads(json.dumps(holder.state_dict()))


def state_after(taken, sampler):
    list(itertools.islice(sampler, taken))
    return saved(sampler)


def in_turn(shares):
    return [index for step in zip(*shares, strict=True) for index in step]


# The long ones take several chunks on each rank.
@pytest.mark.parametrize(("n", "ranks"), [(0, 1), (1, 1), (2, 3), (50, 3), (40000, 1), (70001, 2)])
def test_ranks_take_turns_through_each_epochs_permutation(n, ranks):
    samplers, before = [make(n, ranks, rank) for rank in range(ranks)], torch.get_rng_state()
    assert {len(sampler) for sampler in samplers} == {n // ranks}
    for epoch in (0, 1):
        assert in_turn(samplers) == order(epoch, n)[: n - n % ranks]
    for sampler in samplers:
        sampler.set_epoch(7)
    assert in_turn(samplers) == order(7, n)[: n - n % ranks]
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_key_passes_follow_the_generator():
    def passes(seed=None):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        sampler = RandomSampler(range(50), generator=generator)
        return list(sampler), list(sampler)

    first, second = passes(3)
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert passes(3) == (first, second) != passes(4)
    unseeded = passes()
    torch.manual_seed(0)
    assert passes() == unseeded != passes()


def test_a_huge_pass_starts_and_resumes_anywhere_in_little_memory():
    n, root = 2**60, fold_in(key(1), 0)
    tracemalloc.start()
    try:
        state = state_after(5, make(n, 3, 1))
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    sampler = make(n, 2, 1)
    sampler.load_state_dict({**state, "position": n // 3 - 2})  # It leaves 7 places.
    rest = list(iter(sampler))  # Given the sampler, `list` would make room for a whole pass.
    assert rest == permutation(n, index=n - torch.tensor([6, 4, 2]), key=root).tolist()


def test_each_pass_reads_the_length_afresh_on_any_default_device():
    data = [0] * 5
    sampler = RandomSampler(data, key=key(1))
    with torch.device("meta"):
        first = list(sampler)
    data += [0] * 4
    assert (first, len(sampler), list(sampler)) == (order(0, 5), 9, order(1, 9))


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_goes_on_over_any_numbers_of_ranks(seed):
    choose, n, seen = random.Random(seed), 101, []
    first = make(n)
    first.set_epoch(2)
    state = saved(first)
    for is_last in [False] * 5 + [True]:
        ranks = choose.randint(1, 6)
        steps = None if is_last else choose.randint(0, min(8, (n - len(seen)) // ranks))
        samplers = [make(n, ranks, rank, key=key(9)) for rank in range(ranks)]
        for sampler in samplers:
            sampler.load_state_dict(state)
            if seed % 2:
                sampler.set_epoch(2)
        seen += in_turn(itertools.islice(sampler, steps) for sampler in samplers)
        state = saved(samplers[0])
        assert all(saved(pickle.loads(pickle.dumps(x))) == state for x in samplers)
    assert seen == order(2, n)[: len(seen)] and n - len(seen) < ranks
    assert in_turn(samplers) == order(3, n)[: n - n % ranks]
    following = make(n)
    following.load_state_dict(state)
    assert list(following) == order(3, n)


def test_ranks_finish_a_keyless_pass_and_then_use_their_own_key():
    alone = make(key=None)
    indices = iter(alone)
    list(itertools.islice(indices, 10))
    samplers = [make(50, 2, rank) for rank in range(2)]
    for sampler in samplers:
        sampler.load_state_dict(saved(alone))
    assert in_turn(samplers) == list(indices)
    assert in_turn(samplers) == order(1)


def test_a_data_loader_goes_through_the_epochs():
    loader = DataLoader(range(50), 8, sampler=make())
    assert [torch.cat([*loader]).tolist() for _ in range(2)] == [order(0), order(1)]


def train(ranks, rank, first_epoch, state, sets_epoch, **options):
    """After each batch and each loop: the epoch to go on with, the state and the indices so far."""
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    sampler, seen, saves = make(23, ranks, rank), [], []
    loader = loaders.StatefulDataLoader(range(23), sampler=sampler, **options)
    loader.load_state_dict(copy.deepcopy(state))
    for epoch in range(first_epoch, 2):
        if sets_epoch:
            sampler.set_epoch(epoch)
        for batch in loader:
            seen += torch.as_tensor(batch).flatten().tolist()
            saves.append((epoch, copy.deepcopy(loader.state_dict()), len(seen)))
        saves.append((epoch + 1, copy.deepcopy(loader.state_dict()), len(seen)))
    return seen, saves


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(("before", "after"), [(4, 4), (4, 1), (4, 2), (3, 4)])
def test_a_stateful_data_loader_resumes_from_every_place(
    before, after, batch_size, workers, sets_epoch
):
    options = {"sets_epoch": sets_epoch, "batch_size": batch_size, "num_workers": workers}
    _, saves = train(before, before - 1, 0, {}, **options)
    rank = after - 1
    for epoch, state, done in saves[: len(saves) // 2]:
        rest = [] if epoch else order(0, 23)[done * before :]
        expected = [x for part in (rest, order(1, 23)) for x in part[rank::after]]
        assert train(after, rank, epoch, state, **options)[0] == expected


def passes_on_a_rank(made_before_the_group):
    with pytest.raises(ValueError, match=r"2 ranks need a key.*num_replicas=1"):
        make(key=None)
    with pytest.raises(ValueError, match="num_replicas is 4, but the process group has 2 ranks"):
        make(ranks=4)
    assert list(make(ranks=1)) == order(0) and len(list(make(ranks=1, key=None))) == 50
    keyed, keyless = made_before_the_group
    with pytest.raises(ValueError, match="2 ranks need a key"):
        list(keyless)
    assert len(keyed) == 25
    return list(make()), list(keyed)


def test_the_ranks_are_those_of_the_process_group():
    try:
        found = processes.run(2, passes_on_a_rank, (make(), make(key=None)))
    finally:
        processes.close_pools()
    assert found == [(order(0)[rank::2],) * 2 for rank in range(2)]


LIGHTNING = """
import lightning.pytorch as lightning, torch, torchmx
from torchmx.shuffling import permutation

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

key, model = torchmx.random.key(1), Model()
sampler = torchmx.RandomSampler(range(20), key=key)
loader = torch.utils.data.DataLoader(range(20), 5, sampler=sampler)
quiet = dict(enable_checkpointing=False, enable_progress_bar=False, logger=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
trainer.fit(model, loader)
passes = [permutation(20, key=torchmx.random.fold_in(key, epoch)) for epoch in range(2)]
assert model.seen == torch.cat(passes)[trainer.global_rank :: 2].tolist()
"""


@pytest.mark.slow
def test_lightning_does_not_share_a_ranks_indices_out_again(tmp_path):
    pytest.importorskip("lightning.pytorch")
    (tmp_path / "program.py").write_text(LIGHTNING)
    run_on_ranks("program.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RandomSampler(50), TypeError, r"has type int.*range\(n\)"),
        (lambda: make(50, 2, 0, key=None), ValueError, r"need a key.*Pass key="),
        (lambda: make(50, 0), ValueError, "num_replicas must be at least 1, but is 0"),
        (lambda: make(50, 2), ValueError, "no process group.*Pass rank="),
        (lambda: make(50, None, 1), ValueError, "rank must be under num_replicas, 1: 1"),
        (lambda: make(generator=torch.Generator()), ValueError, "not both"),
        (lambda: list(make(key=None, generator=3)), TypeError, "generator must be"),
        (lambda: make(key=1), TypeError, "key must be a tensor"),
        (lambda: make().load_state_dict({}), ValueError, "lacks"),
        (
            lambda: make(60).load_state_dict(state_after(3, make())),
            ValueError,
            r"len\(data_source\) is 50, not 60.*set_epoch\(1\)",
        ),
        (
            lambda: make().load_state_dict(saved(WeightedRandomSampler([1] * 50, 50))),
            ValueError,
            "other data",
        ),
        (
            lambda: make().load_state_dict({**state_after(3, make()), "start": 48}),
            ValueError,
            "at index 3, but a pass has 2",
        ),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=f"^RandomSampler: .*{message}"):
        call()
