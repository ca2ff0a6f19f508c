"""Admission, eviction and resizing, against a plain model and with torch's optimizers."""

import copy
import io
import pickle
import random
import warnings

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import torchmx as mx
from tests.support import assert_same
from tests.tables.embedding_model import EmbeddingModel, bookkeeping_bytes
from tests.tables.marks import slow_except
from torchmx._native.constants import MOST_USES
from torchmx.nn import HashEmbedding, HashEmbeddingBag
from torchmx.nn._embedding import numbering, queue

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are taken")

KINDS = {
    "integers": ({}, lambda n: n * 2**40 - 7),
    "strings": ({"key_dtype": str}, lambda n: f"{n:x}" * (1 + n % 7)),
    "pairs": ({"key_shape": (2,)}, lambda n: (n % 5, n // 5)),
}
OPTIMIZERS = {
    "SGD": (False, lambda x: optim.SGD(x, 0.1, momentum=0.9)),
    "sparse SGD": (True, lambda x: optim.SGD(x, 0.1, momentum=0.9)),
    "Adam": (False, lambda x: optim.Adam(x, 0.1, amsgrad=True)),
    "Adagrad": (False, lambda x: optim.Adagrad(x, 0.1)),
    "sparse Adagrad": (True, lambda x: optim.Adagrad(x, 0.1)),
    "SparseAdam": (True, lambda x: optim.SparseAdam(x, 0.1)),
}


def owners(layer):
    keys, rows = (column.tolist() for column in layer.table.export())
    return {tuple(x) if isinstance(x, list) else x: row for x, row in zip(keys, rows, strict=True)}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("policy", "min_count"), [("lru", 1), ("lru", 3), ("lfu", 1), ("lfu", 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_equal_the_model(kind, policy, min_count, real_device, monkeypatch):
    monkeypatch.setattr(queue, "SMALL", 2)  # So that this layer's queues have many buckets.
    choice, (options, key_of) = random.Random(kind + policy), KINDS[kind]
    model = EmbeddingModel(90, min_count)

    def new_layer():
        return HashEmbedding(model.size, 2, min_count=min_count, device=real_device, **options)

    def attach():
        optimizer = optim.SGD(layer.parameters(), 0)
        layer.auto_evict(optimizer, free=0.05, policy=policy)
        return optimizer

    layer = new_layer()
    optimizer = attach()
    actions = {"call": 40, "step": 30, "evict": 4, "remove": 1, "eval": 2, "resize": 0.5}
    actions |= {"load": 1, "pickle": 1, "copy": 1}
    for time, action in enumerate(choice.choices(list(actions), list(actions.values()), k=350)):
        size = choice.choice([0, 1, 7, 30])
        ids = [key_of(time // 2 + int(choice.expovariate(1 / 60))) for _ in range(size)]
        layer.weight.data += 1  # So that a row differs from its first value.
        before, freed = layer.weight.detach().clone(), []
        if action == "call":
            rows = [model.size if row is None else row for row in model.call(ids)]
            assert_same(layer(ids).detach(), before[rows])
        elif action == "step":
            optimizer.step()
            freed = model.step(0.05, policy)
        elif action == "evict":
            layer.evict(ids, optimizer)
            freed = model.evict(ids)
        elif action == "remove":
            layer.table.remove(ids)
            model.evict(ids)
        elif action == "eval":
            layer.eval()(ids)
            layer.train()
        elif action == "resize":
            model.size += 9
            layer.resize(model.size, optimizer)
            before = torch.cat([before[:-1], layer.weight.detach()[-10:-1], before[-1:]])
        else:
            if action == "load":
                state, layer = through_a_file(layer.state_dict()), new_layer()
                layer.load_state_dict(state)
            else:
                layer = (
                    copy.deepcopy(layer) if action == "copy" else pickle.loads(pickle.dumps(layer))
                )
            optimizer = attach()
        assert (layer.weight != before).any(1).nonzero().flatten().tolist() == freed
        assert (owners(layer), layer.stats()) == (model.rows, model.stats())
    assert model.stats()["evicted"] > 100


def test_counts_are_kept_for_the_ids_seen_last_and_admission_is_never_early(real_device):
    layer, model = HashEmbedding(900, 1, min_count=3, device=real_device), EmbeddingModel(900, 3)
    choice = random.Random(0)
    for call in range(14):
        ids = [choice.randrange(6000) for _ in range(2500 if call == 5 else 600)]
        layer(ids), model.call(ids)
        assert owners(layer) == model.rows
        if call % 5 == 0:
            layer = pickle.loads(pickle.dumps(layer))
    assert 100 < len(model.rows) < 900
    small = HashEmbedding(1, 1, min_count=2, device=real_device)
    for ids in (range(-5000, 0), range(1024), [0]):
        small(list(ids))
    assert owners(small) == {0: 0}


def batches(count, device):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randint(25, (2, 8), generator=generator) + i).to(device) for i in range(count)]


def trained(name, device, data, state=None, compile=lambda layer: layer):
    """Each step has the gradients of two calls."""
    sparse, make = OPTIMIZERS[name]
    layer = HashEmbedding(20, 3, num_oov_buckets=2, min_count=2, sparse=sparse, device=device)
    optimizer, forward = make(layer.parameters()), compile(layer)
    layer.auto_evict(optimizer, free=0.2)
    if state is not None:
        layer.load_state_dict(state[0]), optimizer.load_state_dict(state[1])
    for batch in data:
        optimizer.zero_grad()
        for part in batch:
            (forward(part) - 1).square().sum().backward()
        optimizer.step()
    return layer, optimizer


def state_by_row(optimizer):
    (state,) = optimizer.state.values()
    return [x.to_dense() for x in state.values() if torch.is_tensor(x) and x.dim()]


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_equals_one_that_never_stopped(name, real_device):
    data = batches(30, real_device)
    torch.manual_seed(0)
    whole, whole_optimizer = trained(name, real_device, data)
    torch.manual_seed(0)
    state = through_a_file([x.state_dict() for x in trained(name, real_device, data[:17])])
    torch.manual_seed(5)  # torch's generator has no part in it.
    resumed, optimizer = trained(name, real_device, data[17:], state)
    assert_same(list(resumed.state_dict().values()), list(whole.state_dict().values()))
    assert_same(state_by_row(optimizer), state_by_row(whole_optimizer))
    assert whole.stats()["evicted"] > 20 and whole.stats()["rows_in_use"] <= 16


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", slow_except(["aot_eager", "inductor"], "aot_eager"))
def test_compiled_training_equals_eager(backend, real_device):
    outcomes = []
    for compile in (lambda x: x, lambda x: torch.compile(x, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        outcomes.append(trained("Adam", real_device, batches(20, real_device), None, compile)[0])
    eager, compiled = outcomes
    assert (owners(compiled), compiled.stats()) == (owners(eager), eager.stats())
    torch.testing.assert_close(compiled.weight, eager.weight)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_freed_row_keeps_nothing_of_its_owner_and_the_others_keep_all(name, real_device):
    layer, optimizer = trained(name, real_device, batches(5, real_device))
    ids, rows = (column[:3] for column in layer.table.export())
    before = [x.clone() for x in (layer.weight.grad.to_dense(), *state_by_row(optimizer))]
    assert all(x[rows].any() for x in before[1:])
    layer.evict(ids, optimizer, std=0)
    assert not layer.weight[rows].any()
    after = [layer.weight.grad.to_dense(), *state_by_row(optimizer)]
    assert_same(after, [x.index_fill(0, rows, 0) for x in before])


def test_a_freed_vector_is_normal_and_depends_on_its_row_and_the_step_alone(real_device):
    def freed(ids, steps=0, device=real_device):
        layer = HashEmbedding(400, 50, device=device)
        layer.auto_evict(optimizer := optim.SGD(layer.parameters(), 0), free=0)
        layer(ids)
        for _ in range(steps):
            optimizer.step()
        layer.evict(ids[::-1], std=3)
        return layer.weight.detach().cpu()[: len(ids)]

    vectors = freed(range(400))
    # Six standard errors of 20,000 draws.
    assert abs(vectors.mean()) < 0.13 and abs(vectors.std() - 3) < 0.09
    assert_same(freed(range(900, 905), device="cpu"), vectors[:5])
    assert (freed(range(5), steps=1) != vectors[:5]).all()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_through_a_resize_as_if_there_had_been_none(name, real_device):
    def run(size):
        torch.manual_seed(0)
        layer = HashEmbedding(4, 3, num_oov_buckets=2, sparse=OPTIMIZERS[name][0]).to(real_device)
        optimizer = OPTIMIZERS[name][1](layer.parameters())
        for step in range(4):
            loss = layer(range(4 if step > 1 else 9)).square().sum()  # Its graph stays alive.
            loss.backward()
            if step == 1:
                layer.resize(size, optimizer)
            optimizer.step()
        assert len(layer.weight) == size + 2
        return layer.eval()(range(9)).detach()

    assert_same(run(7), run(4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_call_once(reentrant):
    layer = HashEmbedding(4, 2, min_count=2)
    scale = torch.ones((), requires_grad=True)
    checkpoint(lambda x: layer([7]) * x, scale, use_reentrant=reentrant).sum().backward()
    assert layer.stats() == {"rows_in_use": 0, "admitted": 0, "evicted": 0, "oov": 1}
    assert layer.weight.grad.any(1).tolist() == [False] * 4 + [True]


def test_it_warns_once_when_rows_run_out_and_again_after_a_resize():
    layer = HashEmbedding(2, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer([1, 2]), HashEmbedding(0, 1)([1])
        assert not caught
        layer([3]), layer([4]), layer.resize(3), layer([5]), layer([6]), layer([7])
    assert [str(x.message)[:25] for x in caught] == [f"HashEmbedding: all {n} rows" for n in (2, 3)]
    assert caught[0].filename == __file__


def test_a_second_auto_evict_replaces_the_first_and_a_handle_ends_it():
    layer = HashEmbedding(100, 1)
    optimizer = optim.SGD(layer.parameters(), 0)
    layer(range(100))
    layer.auto_evict(optimizer, free=0.5)
    handle = layer.auto_evict(optimizer)
    optimizer.step()
    assert len(layer.table) == 95
    handle.remove(), layer(range(100)), optimizer.step()
    assert len(layer.table) == 100


def test_uses_stop_at_their_limit(device):
    layer = HashEmbedding(3, 1, device=device)
    layer([5, 6])
    usage = layer.table._store.history.usage
    usage[0] = (MOST_USES - 40) << 32
    layer([5] * 100 + [6] * 70)
    assert (usage >> 32).tolist() == [MOST_USES, 71, 0]


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_the_work_of_eviction_does_not_grow_with_the_layer_nor_its_memory_past_24_bytes(
    policy, monkeypatch
):
    """Work is counted as the rows that a queue handles, and walks through the whole table."""
    handled, distinct = [], queue.columns.distinct
    counting = lambda keys, **more: handled.append(len(keys)) or distinct(keys, **more)  # noqa: E731
    layer = HashEmbedding(200_000, 1)
    layer.auto_evict(optimizer := optim.SGD(layer.parameters(), 0), policy=policy)
    layer(torch.arange(200_000))
    for step in range(60):
        if step == 10:
            monkeypatch.setattr(queue.columns, "distinct", counting)
            monkeypatch.delattr(numbering.Entries, "ids")
        layer(torch.cat([torch.randint(200_000, (50,)), torch.arange(20) - 20 * step - 20]))
        layer.evict(torch.randint(200_000, (2,)))
        optimizer.step()
    assert sum(handled) < 50 * 3000
    assert bookkeeping_bytes(layer) <= 24 * 200_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, _: x.auto_evict(optim.SGD(nn.Linear(1, 1).parameters())), "does not train"),
        (lambda x, _: x.evict([1], "adam"), "must be a torch.optim.Optimizer"),
        (lambda x, o: x.auto_evict(o, free=1), "free is a share"),
        (lambda x, o: x.auto_evict(o, free=float("nan")), "free is a share"),
        (lambda x, o: x.auto_evict(o, policy="fifo"), "policy"),
        (lambda x, _: x.evict([1], std=-1), "std must be"),
        (lambda x, _: x.evict([1.5]), "ids"),
        (lambda x, _: x.resize(2), "only grows"),
        (lambda x, _: x(["a"]), "key_dtype=str"),
        (lambda x, _: x.table.add([1], 1), "cannot be added to"),
        (lambda *_: HashEmbedding(1, 1, min_count=0), "min_count"),
        (lambda *_: HashEmbedding(1, 1, min_count=2**21), "min_count must be at most"),
        (lambda *_: HashEmbedding(1, 1, dtype=torch.int64), "that of the vectors"),
        (lambda *_: HashEmbedding(1, 1, key_dtype=str, padding_id=0), "padding_id must be one id"),
        (lambda *_: HashEmbedding(1, 1, key_shape=(2,), padding_id=[0]), "padding_id must be"),
        (lambda *_: HashEmbeddingBag(1, 1, mode="max", sparse=True), "no sparse gradient"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    layer = HashEmbedding(3, 1)
    layer([1])
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        call(layer, optim.SGD(layer.parameters()))
    assert_same(list(layer.state_dict().values()), list(before.values()))


@pytest.mark.parametrize("kind", KINDS)
def test_unknown_ids_get_the_buckets_of_a_vocabulary_table_in_every_mode(kind, device):
    options, key_of = KINDS[kind]
    ids, shape = [key_of(n) for n in range(-20, 50)], options.get("key_shape", ())
    layer = HashEmbedding(3, 1, num_oov_buckets=1000, device=device, **options)
    table = mx.VocabularyTable(mx.TensorInitializer(ids[:3], range(3), key_shape=shape), 1000)
    assert_same(layer(ids).detach(), layer.weight.detach()[table(ids)])
    assert_same(layer.rows(ids), table(ids))


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: optim.Adagrad(weights, 0.1, initial_accumulator_value=0.1, eps=0),
        lambda weights: optim.Rprop(weights, 0.02),
        lambda weights: optim.RMSprop(weights, momentum=0.9),
    ],
)
def test_a_freed_or_added_row_trains_as_an_untouched_one_does(make):
    layer = HashEmbedding(2, 1, dtype=torch.float64)
    optimizer = make(layer.parameters())
    layer.auto_evict(optimizer, free=0)

    def step(ids):
        optimizer.zero_grad()
        vectors = layer(ids)
        (vectors.sum() * 1e-3).backward()
        optimizer.step()
        return (layer(ids) - vectors).flatten().tolist()

    step([1]), step([1])
    layer.evict([1]), layer.resize(3)  # Both find the optimizer by themselves.
    freed, untouched, added = step([2, 3, 4])
    assert freed == pytest.approx(untouched) == added and freed < 0


@pytest.mark.filterwarnings("error")
def test_training_in_eval_mode_warns_unless_the_layer_is_left_out():
    layer = HashEmbedding(10, 2).eval()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    layer.auto_evict(optimizer)
    optimizer.step()
    layer(torch.tensor([7])).sum().backward()
    with pytest.warns(UserWarning, match="trained in eval mode"):
        optimizer.step()
    layer.train()
    optimizer.step()
