"""A state and the deltas after it equal the live layer, and any other delta is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torchmx as mx
from tests.support import ROOT, assert_same
from tests.tables import stored_deltas
from tests.tables.test_eviction import KINDS, OPTIMIZERS, through_a_file
from torchmx.nn import HashEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are taken")
OPTIMIZERS = OPTIMIZERS | {
    "AdamW": (False, lambda x: torch.optim.AdamW(x, 0.1, weight_decay=0.1)),
    "fused Adam": (False, lambda x: torch.optim.Adam(x, 0.1, fused=True)),
    "Adafactor": (False, lambda x: torch.optim.Adafactor(x, 0.1)),
}


class Run:
    def __init__(self, name="our Adagrad", kind="integers", rows=30, seed=0, **options):
        torch.manual_seed(seed)
        (sparse, make), self.key_of = OPTIMIZERS[name], KINDS[kind][1]
        options = {"min_count": 2, "sparse": sparse, **KINDS[kind][0], **options}
        self.layer = HashEmbedding(rows, 3, **options)
        self.layer.auto_evict(free=0.1)
        self.optimizer = make(self.layer.parameters())

    def ids(self, numbers):
        return [self.key_of(n) for n in numbers]

    def train(self, steps):
        for step in steps:
            numbers = torch.randint(12, (12,), generator=torch.Generator().manual_seed(step))
            self.optimizer.zero_grad()
            (self.layer(self.ids((numbers + 2 * step).tolist())) - 1).square().sum().backward()
            self.optimizer.step()
        return self

    def deltas(self, count, length=4):
        steps = (range(length * i, length * (i + 1)) for i in range(count))
        return [self.train(x).layer.delta(self.optimizer) for x in steps]

    def state(self):
        return through_a_file([self.layer.state_dict(), self.optimizer.state_dict()])

    def load(self, state):
        self.layer.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])
        return self


def assert_alike(one, other):
    (first, its_optimizer), (second, other_optimizer) = one.state(), other.state()
    assert_same(first, second)
    states = [
        {name: x.to_dense() if torch.is_tensor(x) else x for name, x in each["state"][0].items()}
        for each in (its_optimizer, other_optimizer)
    ]
    assert_same(*states)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_under_any_optimizer_a_state_and_its_deltas_resume_the_run(name, real_device):
    live = Run(name, device=real_device).train(range(3))
    follower = Run(name, seed=1, device=real_device).load(live.state())
    for start in range(3, 30, 3):
        delta = live.train(range(start, start + 3)).layer.delta(live.optimizer)
        follower.layer.apply_delta(through_a_file(delta), follower.optimizer)
        assert_alike(follower, live)
    assert live.layer.stats()["evicted"] > 10
    assert_alike(follower.train(range(30, 40)), live.train(range(30, 40)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_id_goes_through_safetensors_and_to_a_portable_copy(kind, device):
    safetensors = pytest.importorskip("safetensors.torch")
    live, follower = Run(kind=kind, device=device), Run(kind=kind, device=device)
    served, ids = mx.portable(live.layer, hash_strings=True), live.ids(range(90))
    shapes = {name: x.shape for name, x in served.state_dict().items()}
    given = mx.fingerprint(ids) if kind == "strings" else torch.tensor(ids)
    for start in range(0, 30, 5):
        made = live.train(range(start, start + 5)).layer.delta(live.optimizer)
        delta = safetensors.load(safetensors.save(made))
        follower.layer.apply_delta(delta, follower.optimizer)
        served.apply_delta(delta)
        assert_alike(follower, live)
        assert_same(served(given.to(device)), live.layer.weight.detach()[live.layer.rows(ids)])
    assert {name: x.shape for name, x in served.state_dict().items()} == shapes


def test_a_state_from_any_moment_since_the_last_delta_takes_the_next():
    live = Run()
    live.deltas(2)
    states = [live.state(), *(live.train([step]).state() for step in range(8, 20))]
    delta = live.layer.delta(live.optimizer)
    for state in states:
        follower = Run(seed=1).load(state)
        follower.layer.apply_delta(delta, follower.optimizer)
        assert_alike(follower, live)


CHANGES = {
    "a write": lambda run: run.layer.weight.detach()[5].add_(1),
    "a clamp": lambda run: run.layer.weight.detach().clamp_(-0.5, 0.5),
    "evict": lambda run: run.layer.evict(run.ids(range(20))),
    "clear": lambda run: run.layer.table.clear(),
    "insert": lambda run: run.layer.table.insert([12345], [29]),
    "resize": lambda run: run.layer.resize(40),
    "a pass without gradients": lambda run: torch.no_grad()(run.layer)([7, 7, 8]),
    "nothing": lambda run: None,
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_outside_a_step_are_in_the_delta(change, is_first):
    live = Run().train(range(4))
    is_first or live.layer.delta()
    follower = Run(seed=1).load(live.state())
    CHANGES[change](live)
    follower.layer.apply_delta(live.layer.delta(live.optimizer), follower.optimizer)
    assert_alike(follower, live)


def test_its_size_follows_the_changes():
    def size_at(rows):
        run = Run(rows=rows)
        return [sum(x.nbytes for x in delta.values()) for delta in run.deltas(2)]

    assert size_at(10**5) == pytest.approx(size_at(100), abs=30)
    assert size_at(100)[1] < 2000


def test_a_state_with_vectors_that_were_later_changed_back_takes_the_next_delta():
    layer, follower = (mx.nn.HashEmbedding(9, 2) for _ in range(2))
    layer([1, 2]), layer.delta()
    with torch.no_grad():
        layer.weight.neg_()
        follower.load_state_dict(layer.state_dict())
        served = mx.portable(layer)
        layer.weight.neg_()
    delta = layer.delta()
    for receiver in (follower, served):
        receiver.apply_delta(delta)
        assert_same(receiver.weight.detach(), layer.weight.detach())


def assert_refused(run, delta, message):
    before, served = run.state()[0], mx.portable(run.layer)
    constants = copy.deepcopy(served.state_dict())
    for layer in (run.layer, served):
        with pytest.raises((TypeError, ValueError), match=f"HashEmbedding.*{message}"):
            layer.apply_delta(delta)
    assert_same(run.state()[0], before)
    assert_same(served.state_dict(), constants)


def test_a_cut_or_damaged_delta_is_refused_and_changes_nothing():
    (delta,), follower = Run().deltas(1), Run()
    for name, tensor in delta.items():
        flipped = tensor.clone()
        flipped.view(-1).view(torch.uint8)[-1:] ^= 1
        spoilt = [flipped, tensor.view(-1)[:-1], tensor.half()] if tensor.numel() else []
        for other in spoilt:
            assert_refused(follower, delta | {name: other}, "cut or damaged")
        assert_refused(follower, {x: y for x, y in delta.items() if x != name}, "cut or damaged")
    assert_refused(follower, [delta], "dict of tensors")
    assert_refused(follower, follower.layer.state_dict(), "(cut or damaged|dict of tensors)")
    follower.layer.apply_delta(delta)


def test_a_delta_out_of_order_is_refused():
    deltas, follower = Run().deltas(3), Run()
    for due, delta in enumerate(deltas):
        for other in deltas[:due] + deltas[due + 1 :]:
            assert_refused(follower, other, "out of order")
        follower.layer.apply_delta(delta)


def test_a_missed_delta_is_noticed_though_it_had_no_step():
    live, follower = Run(), Run()
    follower.layer.apply_delta(live.deltas(1)[0])
    CHANGES["a write"](live)
    live.layer.delta()
    assert_refused(follower, live.train([4]).layer.delta(), "out of order")


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"rows": 29}, {"kind": "pairs"}, {"dtype": torch.float64}], ids=str
)
def test_a_delta_of_another_layer_is_refused(other):
    assert_refused(Run(), Run(**other).deltas(1)[0], "another layer")


def test_a_follower_that_trained_by_itself_is_refused():
    (first, second), follower = Run().deltas(2), Run()
    follower.layer.apply_delta(first)
    assert_refused(follower.train([77]), second, "another layer")


def test_an_optimizer_that_cannot_follow_is_refused():
    (first, second), follower = Run().deltas(2), Run()
    for name in ("row-wise Adagrad", "our SparseAdam"):
        other = Run(name)
        with pytest.raises(ValueError, match="another optimizer"):
            other.layer.apply_delta(first, other.optimizer)
    with pytest.raises(ValueError, match="no optimizer's state"):
        follower.layer.apply_delta(Run().train([0]).layer.delta(), follower.optimizer)
    follower.layer.apply_delta(first)
    with pytest.raises(ValueError, match="applied without the optimizer"):
        follower.layer.apply_delta(second, follower.optimizer)


def test_an_optimizers_state_is_refused_after_a_delta_that_left_it_out():
    live = Run()
    state = live.train(range(2)).state()
    first = live.train(range(2, 6)).layer.delta()
    second = live.train(range(6, 9)).layer.delta(live.optimizer)
    follower = Run().load(state)
    follower.layer.apply_delta(first)
    with pytest.raises(ValueError, match="applied without the optimizer"):
        follower.layer.apply_delta(second, follower.optimizer)


def test_a_pickled_copy_goes_on_and_a_server_swaps_its_constants():
    live, ids = Run(min_count=1), torch.tensor(Run().ids(range(70)))
    served = mx.portable(nn.Sequential(live.layer))
    program = torch.export.export(copy.deepcopy(served), (ids,)).module()
    for delta in live.deltas(6):
        served = pickle.loads(pickle.dumps(served))
        served[0].apply_delta(delta)
    program.load_state_dict(served.state_dict())
    assert_same(program(ids), live.layer.eval()(ids).detach())


@pytest.mark.slow
def test_a_package_has_every_constant_that_its_ids_depend_on(tmp_path):
    layer = mx.nn.HashEmbeddingCollection(["n", "word"], 4, 2)
    nn.init.normal_(layer.weight)
    served, batch = mx.portable(layer, hash_strings=True), {"n": [5, 6], "word": ["oak", None]}
    hashed = {"n": torch.tensor(batch["n"]), "word": mx.fingerprint(batch["word"])}
    program, path = torch.export.export(served, (hashed,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    package, wanted = torch._inductor.aoti_load_package(path), layer(batch).detach()
    served.apply_delta(layer.delta())
    state, names = served.state_dict(), package.get_constant_fqns()
    assert set(state) - set(names) == {"table._contents.size"}  # No lookup reads it.
    package.load_constants({name: state[name] for name in names}, check_full_update=True)
    assert_same(package(hashed), wanted)


def test_a_full_portable_copy_takes_thousands_of_new_owners():
    layer = HashEmbedding(2000, 1, sparse=True)
    optimizer, served = torch.optim.SGD(layer.parameters(), 1), mx.portable(layer)
    layer.auto_evict()
    for step in range(30):
        optimizer.zero_grad()
        layer(torch.arange(500 * step, 500 * step + 700) << 20).sum().backward()
        optimizer.step()
        served.apply_delta(layer.delta())
    ids = torch.arange(16_000) << 20
    assert_same(served(ids), layer.eval()(ids).detach())


def test_the_stored_deltas_apply():
    stored_deltas.check(torch.load(ROOT / "tests" / "data" / "format-3" / "deltas.pt"))
