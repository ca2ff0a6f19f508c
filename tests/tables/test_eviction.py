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
from torchmx.nn._embedding import allocator, queue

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
    "our Adagrad": (True, lambda x: mx.optim.Adagrad(x, 0.1)),
    "row-wise Adagrad": (True, lambda x: mx.optim.Adagrad(x, 0.1, rowwise=True)),
    "our SparseAdam": (True, lambda x: mx.optim.SparseAdam(x, 0.1)),
}


def owners(layer):
    keys, rows = (column.tolist() for column in layer.table.export())
    return {tuple(x) if isinstance(x, list) else x: row for x, row in zip(keys, rows, strict=True)}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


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
    if state is None:
        layer.auto_evict(optimizer, free=0.2)
    else:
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
    assert whole.stats()["evicted"] > 20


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


def test_a_second_auto_evict_replaces_the_first_and_a_handle_ends_it():
    layer = HashEmbedding(100, 1)
    optimizer = optim.SGD(layer.parameters(), 0)
    layer(range(100)), optimizer.step()
    layer.auto_evict(optimizer, free=0.5)
    handle = layer.auto_evict(optimizer, free=0.05)
    layer([100]), optimizer.step()
    assert len(layer.table) == 95
    handle.remove(), layer(range(200, 300)), optimizer.step()
    assert len(layer.table) == 100 and layer.stats()["evicted"] == 6


def test_uses_stop_at_their_limit(device):
    layer = HashEmbedding(3, 1, device=device)
    layer([5, 6])
    usage = layer.table._store.history.usage
    usage[0] = (MOST_USES - 40) << 32
    layer([5] * 100 + [6] * 70)
    assert (usage >> 32).tolist() == [MOST_USES, 71, -1]


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_the_work_of_eviction_does_not_grow_with_the_layer_nor_its_memory_past_24_bytes(
    policy, monkeypatch
):
    """Work is counted as the rows that a queue handles, and walks through the whole table."""
    handled, repeats = [], queue.columns.repeats
    counting = lambda keys, **more: handled.append(len(keys)) or repeats(keys, **more)  # noqa: E731
    layer = HashEmbedding(200_000, 1)
    layer.auto_evict(optimizer := optim.SGD(layer.parameters(), 0), policy=policy)
    layer(torch.arange(200_000)), optimizer.step()
    for step in range(60):
        if step == 10:
            monkeypatch.setattr(queue.columns, "repeats", counting)
            monkeypatch.delattr(allocator.Entries, "ids")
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
        (lambda x, _: x(mx.Strings(["a"])), "key_dtype=str"),
        (lambda *_: HashEmbedding(1, 1, key_dtype=str)([1]), "leave key_dtype out"),
        (lambda *_: HashEmbedding(1, 1, key_dtype=str)(torch.tensor([1])), "leave key_dtype out"),
        (lambda *_: HashEmbeddingBag(1, 1, key_dtype=str)([[1], []]), "leave key_dtype out"),
        (lambda *_: HashEmbedding(1, 1, padding_idx=0), "^HashEmbedding: .* as padding_id"),
        (lambda *_: HashEmbeddingBag(1, 1, padding_idx=0), "^HashEmbeddingBag: .* as padding_id"),
        (lambda *_: HashEmbedding(1, 1, max_norm=1), "^HashEmbedding: .* no argument max_norm"),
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


def test_ids_that_fit_lose_nothing_to_a_plain_embedding():
    for batch_size in (1000, 50):
        torch.manual_seed(0)
        layer, plain, ids = HashEmbedding(1000, 2), nn.Embedding(1000, 2), torch.arange(1000) << 33
        plain.weight.data.copy_(layer.weight[:1000])
        optimizer = optim.Adam([layer.weight, plain.weight], 0.1)
        layer.auto_evict(optimizer)
        layer(ids)
        for _ in range(30):
            rows = torch.randperm(1000)[:batch_size]
            optimizer.zero_grad()
            sum(
                (x - rows[:, None]).square().sum() for x in (layer(ids[rows]), plain(rows))
            ).backward()
            optimizer.step()
        torch.testing.assert_close(layer(ids), plain.weight)
        assert layer.stats()["evicted"] == 0


def step_on(layer, optimizer, ids):
    optimizer.zero_grad()
    (layer(ids) - 1).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("free", [0, 0.2])
def test_ids_that_were_never_trained_go_first(free):
    layer = HashEmbedding(10, 1)
    layer.auto_evict(optimizer := optim.SGD(layer.parameters(), 0.1), free=free)
    step_on(layer, optimizer, range(5))
    with torch.no_grad():
        layer(range(100, 120))
    step_on(layer, optimizer, [7, 8, 9])
    assert layer.table.contains([*range(5), 7, 8, 9]).all()


def test_steps_before_auto_evict_count():
    layer = HashEmbedding(4, 1)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    for ids in ([1, 2] * 9, [3], [4]):
        step_on(layer, optimizer, ids)
    layer.auto_evict(optimizer)
    step_on(layer, optimizer, [5, 6])
    assert sorted(owners(layer)) == [3, 4, 5, 6]


@pytest.mark.parametrize("given", [False, True])
def test_a_saved_policy_goes_on_unless_another_was_given(given):
    saved, layer = HashEmbedding(2, 1), HashEmbedding(2, 1)
    saved.auto_evict(optimizer := optim.SGD(saved.parameters(), 0.1), policy="lfu")
    step_on(saved, optimizer, [1, 1, 1]), step_on(saved, optimizer, [2])
    if given:
        layer.auto_evict(policy="lru")
    layer.load_state_dict(through_a_file(saved.state_dict()))
    layer([3])
    assert sorted(owners(layer)) == [2 if given else 1, 3]


FUSED = {
    "AdamW": lambda x: optim.AdamW(x, 0.1, fused=True),
    "Adagrad": lambda x: optim.Adagrad(x, 0.1, initial_accumulator_value=1, fused=True),
    "SGD": lambda x: optim.SGD(x, 0.1, momentum=0.9, fused=True),
    "Adafactor": lambda x: optim.Adafactor(x, 0.1),
}


@pytest.mark.parametrize("when", ["stepped", "made", "loaded", "saved before"])
@pytest.mark.parametrize("name", FUSED)
def test_an_optimizer_that_resize_was_not_given_grows_too(name, when):
    def run(is_given):
        torch.manual_seed(0)
        layer = HashEmbedding(4, 3, num_oov_buckets=2)
        optimizer = FUSED[name](layer.parameters())
        if when != "made":
            step_on(layer, optimizer, range(9))
        state = copy.deepcopy(optimizer.state_dict())
        if when == "loaded":
            layer = copy.deepcopy(layer)
            optimizer = FUSED[name](layer.parameters())
            optimizer.load_state_dict(state)
        layer.resize(10_000, optimizer if is_given else None)
        if when == "saved before" and not is_given:
            optimizer.load_state_dict(state)
        step_on(layer, optimizer, range(20))
        return layer.weight.detach()

    assert_same(run(False), run(True))


def test_an_optimizers_state_of_a_larger_layer_is_refused():
    large, small = HashEmbedding(9, 2), HashEmbedding(4, 2)
    step_on(large, saved := optim.Adam(large.parameters()), [1])
    optimizer = optim.Adam(small.parameters(), fused=True)
    optimizer.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="exp_avg has 10 rows, but the weight has 5"):
        step_on(small, optimizer, [1])


def compiled(layer):
    return torch.compile(layer, backend="aot_eager", fullgraph=True)


PASSES = {
    "plain": (HashEmbedding, {}, lambda layer: layer),
    "sparse": (HashEmbedding, {"sparse": True}, lambda layer: layer),
    "padded": (HashEmbedding, {"padding_id": 0}, lambda layer: layer),
    "bag": (HashEmbeddingBag, {"mode": "max"}, lambda layer: layer),
    "checkpointed": (HashEmbedding, {}, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)),
    "compiled": (HashEmbedding, {}, compiled),
    "compiled and padded": (HashEmbedding, {"padding_id": 0}, compiled),
    "compiled bag": (HashEmbeddingBag, {"padding_id": 0}, compiled),
    "inductor": (HashEmbedding, {}, torch.compile),
    "inductor and padded": (HashEmbedding, {"padding_id": 0}, torch.compile),
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", slow_except(PASSES, *list(PASSES)[:7]))
def test_a_pending_gradient_does_not_reach_a_rows_next_owner(name):
    kind, options, wrap = PASSES[name]
    layer, ids = kind(3, 2, **options), torch.tensor([[5, 6]])
    optimizer = optim.SGD(layer.parameters(), 1, momentum=0.9)
    layer(ids)
    loss = wrap(layer)(ids).square().sum()
    layer.evict([5, 6])
    with pytest.raises(ValueError, match=rf"^{kind.__name__}: row 1 cannot change owner for id 9"):
        layer.table.insert([9], [1])
    layer([[7, 8]])
    assert layer.rows([7, 8]).tolist() == [2, 3]
    loss.backward(), optimizer.step()
    layer([[8, 9]])
    assert layer.rows([8, 9]).tolist() == [0, 1]
    before = layer.weight.detach().clone()
    optimizer.step()
    assert layer.weight[:2].abs().max() < 0.06 and torch.equal(layer.weight, before)


def test_a_pass_from_before_a_resize_trains_its_own_rows():
    layer = HashEmbedding(1, 1)
    optimizer = optim.SGD(layer.parameters(), 1, momentum=0.9, fused=True)
    loss = layer([5, 6, 6]).sum()
    layer.resize(3)
    before = layer.weight.detach().clone()
    loss.backward(), optimizer.step()
    assert (before - layer.weight).flatten().tolist() == pytest.approx([1, 0, 0, 2])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", [[1, 1], [2], [1, 2, 1]], ids=str)
def test_checkpointed_calls_on_a_waiting_id_get_the_gradients_of_plain_ones(calls, reentrant):
    def gradient(through):
        torch.manual_seed(0)
        layer, x = HashEmbedding(4, 2, min_count=sum(calls)), torch.ones(2, requires_grad=True)
        nn.init.normal_(layer.weight)

        def block(x, count):
            for _ in range(count):
                x = (x * layer(torch.tensor(7))).sin()
            return x

        for count in calls:
            x = through(block, x, count)
        x.sum().backward()
        return layer.weight.grad, layer.stats()

    expected = gradient(lambda function, *arguments: function(*arguments))
    assert expected[0].any(1).tolist() == [True, False, False, False, True]
    torch.testing.assert_close(
        gradient(lambda *x: checkpoint(*x, use_reentrant=reentrant)), expected
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [lambda layer: layer, compiled])
@pytest.mark.parametrize("kind", [HashEmbedding, HashEmbeddingBag])
def test_a_backward_pass_through_a_layer_that_never_trained_is_refused(kind, wrap):
    layer, ids = kind(10, 2).eval(), torch.tensor([[7]])
    with pytest.raises(ValueError, match=f"{kind.__name__}: it has only ever been in eval mode"):
        wrap(layer)(ids).sum().backward()
    assert layer.weight.grad is None
    layer(ids), layer.train()(ids).sum().backward()
    layer.eval()(ids).sum().backward()  # As for a saliency map.


def test_training_an_evicting_layer_in_eval_mode_is_refused():
    layer = HashEmbedding(10, 2)
    layer.auto_evict(optimizer := optim.SGD(layer.parameters(), 0.1))
    step_on(layer, optimizer, [7])
    with pytest.raises(ValueError, match=r"trained in eval mode.* auto_evict\(\).remove\(\)"):
        step_on(layer.eval(), optimizer, [8])
    layer.auto_evict().remove()
    step_on(layer, optimizer, [7])


def test_oov_rows_start_at_zero(device):
    layer = HashEmbedding(3, 4, num_oov_buckets=2, device=device).eval()
    for _ in range(2):
        assert layer.weight.any(1).tolist() == [True] * 3 + [False] * 2
        nn.init.ones_(layer.weight), layer.reset_parameters()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_of_oov_rows_of_zeros_is_refused(norm):
    with pytest.raises(ValueError, match=r"weight_norm makes NaN. Call nn.init.normal_"):
        norm(HashEmbedding(1, 2))([7])
    nn.init.normal_((layer := HashEmbedding(1, 2)).weight)
    expected = layer.weight.detach().clone()
    torch.testing.assert_close(norm(layer)([7, 8]), expected)


def test_padding_is_a_whole_key():
    with pytest.raises(TypeError, match=r"^HashEmbeddingBag: padding_id .* such as \(0, 0\)"):
        HashEmbeddingBag(4, 1, key_shape=(2,), padding_id=0)


def test_inserting_into_a_layers_table_does_not_walk_it(monkeypatch):
    layer = HashEmbedding(100_000, 1)
    layer.table.reserve(100_000)
    layer(torch.arange(50_000))
    for name in ("ids", "copy"):
        monkeypatch.delattr(allocator.Entries, name)
    layer.table.insert([-1, 5, 6], [99_999, 6, 5])
    assert layer.rows([-1, 5, 6]).tolist() == [99_999, 6, 5]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x([[1.5]]),
        lambda x: x.evict(["a"]),
        lambda x: x.resize(1),
        lambda x: x.auto_evict(policy="fifo"),
        lambda x: x.table.insert([1], [9]),
        lambda x: x.table.insert(["a"], [0]),
        lambda x: type(x)(-1, 1),
        lambda x: type(x)(1, 1, key_shape=(0,)),
        lambda x: type(x).from_pretrained(x.weight),
    ],
)
def test_errors_name_the_class_that_was_called(call):
    class Tags(HashEmbeddingBag):
        pass

    with pytest.raises((TypeError, ValueError), match=r"^Tags[:.]"):
        call(Tags(3, 1))


def evicting_layer(kind, rows):
    layer = kind(rows, 1)
    layer.auto_evict()
    optimizer = optim.SGD(layer.parameters(), 0.1)

    def step(ids):
        optimizer.zero_grad()
        layer(torch.tensor([ids])).sum().backward()
        optimizer.step()

    return layer, step


@pytest.mark.parametrize("kind", [HashEmbedding, HashEmbeddingBag])
def test_a_validation_loss_that_keeps_its_graph_does_not_stop_eviction(kind):
    (layer, step), total = evicting_layer(kind, 8), 0
    for first in range(0, 40, 2):
        step([first, first + 1])
        total = total + layer.eval()(torch.tensor([[first, first + 1]])).sum()
        layer.train()
    assert layer.stats() == {"rows_in_use": 8, "admitted": 40, "evicted": 32, "oov": 0}
    with pytest.raises(ValueError, match="made in eval mode before the last optimizer step"):
        total.backward()


@pytest.mark.parametrize("kind", [HashEmbedding, HashEmbeddingBag])
def test_a_frozen_layer_evicts_nobody(kind):
    layer, step = evicting_layer(kind, 2)
    step([1, 2])
    before = layer.weight.detach().clone()
    layer.requires_grad_(False)(torch.tensor([[3, 4]]))
    assert layer.rows([1, 2, 3, 4]).tolist() == [0, 1, 2, 2]
    assert_same(layer.weight.detach(), before)
