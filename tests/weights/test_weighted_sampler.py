"""`WeightedRandomSampler` with a key, with several ranks, and resumed."""

import copy
import functools
import itertools
import json
import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader

from tests.distributed import ranks as processes
from torchmx import WeightedRandomSampler
from torchmx.random import fold_in, key

WEIGHTS = torch.arange(70001.0) % 7 + 1
# By replacement, epochs 0 and 1 of `make(4)` as release 0.2.0 draws them.
RELEASED = {
    True: [[63831, 26848, 69354, 45547], [14656, 29215, 65350, 25941]],
    False: [[5522, 11934, 41023, 17021], [37071, 25429, 54254, 41706]],
}


def make(count=50, replacement=True, **options):
    return WeightedRandomSampler(WEIGHTS, count, replacement, **{"key": key(1), **options})


@functools.cache
def indices_of(epoch, count=50):
    sampler = make(count)
    sampler.set_epoch(epoch)
    return list(sampler)


def state_after(taken, sampler=None):
    sampler = make() if sampler is None else sampler
    list(itertools.islice(sampler, taken))
    return json.loads(json.dumps(sampler.state_dict()))


def as_of_release_0_2(state):
    """A sampler's or a loader's state, without what later releases added."""
    if not isinstance(state, dict):
        return state
    if "pass_key" in state:
        return {x: state[x] for x in ("key", "pass_key", "epoch", "position", "num_replicas")}
    return {x: as_of_release_0_2(y) for x, y in state.items() if x != "sampler_iter_state"}


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(("count", "ranks"), [(50, 1), (50, 3), (2, 3), (70001, 7), (65537, 2)])
def test_ranks_take_turns_through_the_pass_of_one_process(count, ranks, replacement):
    whole = list(make(count, replacement))
    for rank in range(ranks):
        sampler = make(count, replacement, num_replicas=ranks, rank=rank)
        assert list(sampler) == whole[rank::ranks][: count // ranks]
        assert len(sampler) == count // ranks


@pytest.mark.parametrize("replacement", [True, False])
def test_epochs_advance_by_themselves_through_the_indices_of_release_0_2(replacement):
    released = RELEASED[replacement]
    sampler, before = make(4, replacement), torch.get_rng_state()
    assert [list(sampler), list(sampler)] == released
    sampler.set_epoch(0)
    assert [list(sampler), list(sampler)] == released
    assert list(make(4, replacement, key=key(2))) not in released
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pass_that_is_refused_uses_up_no_epoch():
    sampler = make()
    sampler.weights = -WEIGHTS
    with pytest.raises(ValueError, match="weights"):
        list(sampler)
    sampler.weights = WEIGHTS
    assert list(sampler) == indices_of(0)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_follow_a_plain_model(seed):
    """The model is the place where the next pass starts, and the place that a state would hold."""
    count, choose = 5, random.Random(seed)
    build = functools.partial(WeightedRandomSampler, WEIGHTS[:999], count, key=key(1))

    @functools.cache
    def whole(epoch):
        fresh = build()
        fresh.set_epoch(epoch)
        return list(fresh)

    sampler, upcoming, to_save = build(), (0, 0), (0, 0)
    loaded = None  # The place that set_epoch keeps.
    ended = None  # The epoch whose loop has just ended.
    saves = [(sampler.state_dict(), to_save, ended)]
    for _ in range(150):
        action = choose.choice(["pass", "break", "drop", "set", "save", "load", "new", "copy"])
        epoch, position = upcoming
        if action == "pass":
            assert list(sampler) == whole(epoch)[position:]
            upcoming = to_save = epoch + 1, 0
            loaded, ended = None, epoch
        elif action == "break" and position < count:
            end = choose.randint(position + 1, count)
            assert list(itertools.islice(sampler, end - position)) == whole(epoch)[position:end]
            upcoming, to_save, loaded, ended = (epoch + 1, 0), (epoch, end), None, None
        elif action == "drop":
            iter(sampler)
        elif action == "set":
            epoch = max(epoch + choose.randint(-2, 2), 0)
            sampler.set_epoch(epoch)
            loaded = loaded if loaded and loaded[0] == epoch else None
            upcoming = to_save = loaded or (epoch, 0)
            ended = None
        elif action == "save":
            saves.append((json.loads(json.dumps(sampler.state_dict())), to_save, ended))
        elif action in ("load", "new"):
            sampler = build() if action == "new" else sampler
            state, to_save, ended = choose.choice(saves)
            sampler.load_state_dict(state)
            upcoming, loaded = to_save, to_save if ended is None else (ended, count)
        elif action == "copy":
            sampler = choose.choice([copy.copy, copy.deepcopy])(sampler)


@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_a_data_loader_goes_through_the_epochs_from_a_loaded_state(batch_size, workers, persistent):
    sampler = make()
    sampler.load_state_dict(state_after(7))
    options = {"num_workers": workers, "persistent_workers": persistent}
    loader = DataLoader(torch.arange(70001), batch_size, sampler=sampler, **options)
    assert torch.hstack([*loader]).tolist() == indices_of(0)[7:]
    assert next(iter(loader)).flatten()[0] == indices_of(1)[0]
    assert torch.hstack([*loader]).tolist() == indices_of(2)


@pytest.mark.parametrize("options", [{"key": None}, {}, {"num_replicas": 2, "rank": 1}], ids=str)
@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("taken", [1, 32768, 35000])
def test_a_pass_resumes_where_it_stood(options, replacement, taken):
    sampler, loaded = (make(70001, replacement, **options) for _ in range(2))
    sampler.set_epoch(3)
    indices = iter(sampler)
    first = list(itertools.islice(indices, taken))
    loaded.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    loaded.set_epoch(3)
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == loaded.state_dict()
    rest = list(indices)
    assert list(loaded) == rest
    following = list(loaded)
    assert len(following) == len(sampler) and following != first + rest
    assert (following == list(sampler)) == (sampler.key is not None)


def test_another_epoch_starts_from_its_beginning():
    sampler, loaded = make(), make()
    next(iter(sampler))
    loaded.load_state_dict(sampler.state_dict())
    for each in (sampler, loaded):
        each.set_epoch(1)
    assert list(loaded) == list(sampler) and len(list(loaded)) == 50


@pytest.mark.parametrize("resumes", [False, True])
def test_a_pickle_of_release_0_2_goes_on_as_it_would_have(resumes):
    sampler = WeightedRandomSampler.__new__(WeightedRandomSampler)
    progress = [fold_in(key(1), 3), 50, iter(indices_of(3)[7:])]
    sampler.__setstate__({**vars(make()), "epoch": 3, "_progress": progress, "_resumes": resumes})
    assert sampler.state_dict()["position"] == 7
    assert list(sampler) == indices_of(3)[7 * resumes :]


@pytest.mark.parametrize("taken", [0, 7, 50, None])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make(60), "num_samples is 50, not 60"),
        (lambda: make(replacement=False), "replacement is True, not False"),
        (lambda: WeightedRandomSampler(WEIGHTS[1:], 50), r"len\(weights\) is 70001, not 70000"),
    ],
)
def test_a_state_of_other_data_is_refused_and_changes_nothing(taken, other, message):
    sampler = other()
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=f"WeightedRandomSampler: .*{message}"):
        sampler.load_state_dict(state_after(taken))
    assert sampler.state_dict() == before


def test_the_rest_of_a_pass_needs_the_weights_that_it_began_with():
    sampler, loaded, swapped = make(), make(), WEIGHTS.clone()
    swapped[[0, 1]] = swapped[[1, 0]]
    next(iter(sampler))
    sampler.weights = loaded.weights = swapped
    with pytest.raises(ValueError, match="index 1 of a pass over other weights"):
        loaded.load_state_dict(sampler.state_dict())
    loaded.weights = WEIGHTS.half().repeat_interleave(2)[::2]  # The same numbers.
    loaded.load_state_dict(sampler.state_dict())
    loaded.weights = swapped
    with pytest.raises(ValueError, match="other weights"):
        list(loaded)
    loaded.weights = WEIGHTS
    assert list(loaded) == indices_of(0)[1:]


def test_weights_may_change_between_passes():
    sampler, loaded = make(), make()
    state = state_after(None, sampler)
    sampler.weights = loaded.weights = WEIGHTS.flip(0)
    loaded.load_state_dict(state)
    assert list(loaded) == list(sampler) != indices_of(1)


def stateful_loader(sampler, **options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(torch.arange(70001), sampler=sampler, **options)


def train(first_epoch, state, sets_epoch, count=10, **options):
    """Each batch, and for each place the epoch to go on with, the state and the batches so far."""
    sampler, batches, saves = make(count), [], []
    loader = stateful_loader(sampler, **options)
    loader.load_state_dict(state)
    for epoch in range(first_epoch, 3):
        if sets_epoch:
            sampler.set_epoch(epoch)
        for batch in loader:
            batches.append(batch.tolist())
            saves.append((epoch, copy.deepcopy(loader.state_dict()), len(batches)))
        saves.append((epoch + 1, copy.deepcopy(loader.state_dict()), len(batches)))
    return batches, saves


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 2},
    ],
    ids=["none", "one", "persistent"],
)
@pytest.mark.parametrize(
    "batching",
    [
        {"batch_size": 5},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None, "count": 3},
    ],
    ids=["even", "short", "dropped", "unbatched"],
)
def test_a_stateful_data_loader_resumes_from_every_place(sets_epoch, workers, batching):
    batches, saves = train(0, {}, sets_epoch, **workers, **batching)
    assert batches == train(0, {}, True, **batching)[0]
    for epoch, state, done in saves[len(saves) // 3 : 2 * len(saves) // 3]:
        assert train(epoch, state, sets_epoch, **workers, **batching)[0] == batches[done:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "drop_last": True}], ids=str)
def test_a_loaders_state_of_release_0_2_resumes_from_every_place(options):
    batches, saves = train(0, {}, True, batch_size=4, **options)
    for epoch, state, done in saves[: len(saves) // 3]:
        resumed, _ = train(epoch, as_of_release_0_2(state), True, batch_size=4, **options)
        assert resumed == batches[done:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [dict, as_of_release_0_2])
@pytest.mark.parametrize("taken", [1, 5, None])
def test_a_loader_starts_a_later_epoch_whole_whatever_the_weights(taken, convert):
    first, sampler, expected = stateful_loader(make(22), batch_size=4), make(20), make(20)
    list(itertools.islice(first, taken))
    loader = stateful_loader(sampler, batch_size=4)
    loader.load_state_dict(convert(first.state_dict()))
    for each in (sampler, expected):
        each.weights = WEIGHTS[:99]
        each.set_epoch(4)
    assert torch.cat([*loader]).tolist() == list(expected)


@pytest.mark.filterwarnings("ignore")
def test_a_loader_refuses_a_state_of_other_weights():
    first, sampler = stateful_loader(make(), batch_size=4), make()
    next(iter(first))
    sampler.weights = WEIGHTS.flip(0)
    loader = stateful_loader(sampler, batch_size=4)
    loader.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other weights"):
        list(loader)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_goes_through_the_epochs_and_resumes(workers, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen += batch.tolist()
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(make_loader, checkpoint=None, callbacks=(), epoch=None):
        model, sampler = Model(), make(20)
        if epoch:
            sampler.set_epoch(epoch)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            logger=False,
        )
        loader = make_loader(sampler, batch_size=5, num_workers=workers)
        trainer.fit(model, loader, ckpt_path=checkpoint and tmp_path / f"{checkpoint}.ckpt")
        return model.seen

    def plain_loader(sampler, **options):
        return DataLoader(torch.arange(70001), sampler=sampler, **options)

    expected = [index for epoch in range(3) for index in indices_of(epoch, 20)]
    saver = functools.partial(lightning.callbacks.ModelCheckpoint, tmp_path, save_top_k=-1)
    assert fit(plain_loader) == expected
    savers = [saver("{step}", every_n_train_steps=1), saver("{epoch}")]
    assert fit(stateful_loader, callbacks=savers) == expected
    # Lightning starts workers before it calls set_epoch, so they cannot resume between epochs.
    ends = {} if workers else {"step=8": 40, "epoch=0": 20}
    for checkpoint, done in {"step=2": 10, "step=5": 25, **ends}.items():
        assert fit(stateful_loader, checkpoint) == expected[done:], checkpoint
    for make_loader in (plain_loader, stateful_loader):
        assert fit(make_loader, "epoch=0", epoch=1) == expected[20:]
    assert fit(stateful_loader, "step=8", epoch=2) == expected[40:]


def two_epochs_on_a_rank():
    with pytest.raises(ValueError, match="num_replicas is 4, but the process group has 2 ranks"):
        make(num_replicas=4)
    assert list(make()) == indices_of(0)
    assert list(make(num_replicas=2, rank=0)) == indices_of(0)[::2]
    sampler = make(num_replicas=2)
    return list(sampler) + list(sampler)


def test_the_rank_is_that_of_the_process_group():
    try:
        found = processes.run(2, two_epochs_on_a_rank)
    finally:
        processes.close_pools()
    assert found == [(indices_of(0) + indices_of(1))[rank::2] for rank in range(2)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(key=None, num_replicas=2), "need a key"),
        (lambda: make(num_replicas=2, rank=2), "rank must be under"),
        (lambda: make(generator=torch.Generator()), "not both"),
        (lambda: make(key=key(1)[None]), "one key"),
        (lambda: make(num_replicas=2), "no process group.*Pass rank="),
        (lambda: make(num_replicas=2, rank=0).load_state_dict(state_after(1)), "of 1 ranks, not 2"),
        (lambda: make().load_state_dict({**make().state_dict(), "position": 51}), "a pass has 50"),
        (lambda: make().load_state_dict({}), "lacks"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=f"WeightedRandomSampler: .*{message}"):
        call()
