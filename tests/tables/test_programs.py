"""Random programs on a `HashEmbedding`, beside a plain model.

After each action every id has its own vector, or the action has raised and changed nothing.
"""

import copy
import itertools
import pickle
import random
import statistics

import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from tests.cuda.ptx.device import on_ptx
from tests.support import assert_same
from tests.tables import embedding_model
from tests.tables.embedding_model import DECAY, EPS, LEARNING_RATE, MOMENTUM, EmbeddingModel
from tests.tables.marks import slow_except
from tests.tables.test_eviction import KINDS, owners, through_a_file
from torchmx import fingerprint, optim, portable
from torchmx.nn import HashEmbedding
from torchmx.nn._embedding import queue

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are taken")

ACTIONS = {"train": 25, "step": 25, "start_a_pass": 3, "end_a_pass": 5, "checkpointed": 6}
ACTIONS |= {"without_gradients": 4, "evaluate": 2, "evict": 5, "remove": 2, "insert": 3}
ACTIONS |= {"resize": 1, "average": 6, "hold_a_state": 1, "snapshot": 1, "resume": 3}
ACTIONS |= {"send_a_delta": 6, "follow_from_here": 1}

# By whether the layer is sparse: the model's rule for each of two optimizers.
RULES = {
    False: [embedding_model.sgd] * 2,
    True: [embedding_model.adagrad, embedding_model.sparse_adam],
}


class Program:
    def __init__(self, kind, policy, min_count, free, seed, device, sparse):
        self.choice, self.time = random.Random(f"{kind} {policy} {seed}"), 0
        options, self.key_of = KINDS[kind]
        self.options = {**options, "min_count": min_count, "device": device, "dtype": torch.float64}
        self.options["sparse"] = sparse
        self.layer = HashEmbedding(40, 1, **self.options)
        self.layer.auto_evict(free=free, policy=policy, std=0)
        self.model = EmbeddingModel(40, min_count, policy, free, self.vectors(self.layer))
        self.optimizers, self.snapshots = self.new_optimizers(), []
        self.start_afresh()
        self.follow_from_here()

    def new_optimizers(self):
        if self.layer.sparse:
            return [
                optim.Adagrad(self.layer.parameters(), LEARNING_RATE, eps=EPS),
                optim.SparseAdam(self.layer.parameters(), LEARNING_RATE, (MOMENTUM, DECAY), EPS),
            ]
        return [torch.optim.SGD(self.layer.parameters(), LEARNING_RATE, MOMENTUM) for _ in range(2)]

    def start_afresh(self):
        self.passes, self.model.pending, self.held = [], [], []
        self.unmet = {0, 1}
        self.averaged = AveragedModel(self.layer)
        self.model.samples = {key: [] for key in self.model.rows}
        for row in self.model.weight:
            row.gradient, row.is_touched = 0.0, False
        self.layer.weight.grad = None

    @staticmethod
    def vectors(layer):
        return layer.weight.detach().flatten().tolist()

    def ids(self):
        size = self.choice.choice([0, 1, 4, 12])
        return [
            self.key_of(self.time // 3 + int(self.choice.expovariate(1 / 25))) for _ in range(size)
        ]

    def start_a_pass(self, through=lambda function, factor: function(factor), ids=None):
        ids, factor = ids or self.ids(), self.choice.choice([-1.0, 0.5, 2.0])
        scale = self.layer.weight.new_tensor(factor).requires_grad_()
        loss = through(lambda x: (self.layer(ids) * x).sum(), scale)
        rows = self.model.call(ids)
        assert loss.item() == pytest.approx(factor * sum(self.model.weight[i].vector for i in rows))
        self.passes.append((loss, factor))
        self.model.pending.append(rows)

    def end_a_pass(self, which=0):
        if self.passes:
            loss, factor = self.passes.pop(which)
            loss.backward()
            self.model.backward(self.model.pending.pop(which), factor)

    def train(self):
        self.start_a_pass()
        self.end_a_pass(-1)

    def checkpointed(self):
        """Two calls on the same ids, and one backward pass."""
        ids, reentrant = self.ids(), self.choice.random() < 0.5
        for _ in range(2):
            self.start_a_pass(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), ids)
        both = [self.passes.pop() for _ in range(2)]
        (both[0][0] + both[1][0]).backward()
        for _, factor in both:
            self.model.backward(self.model.pending.pop(), factor)

    def without_gradients(self):
        with self.choice.choice([torch.no_grad, torch.inference_mode])():
            self.layer(ids := self.ids())
        self.model.call(ids, learns=False)

    def evaluate(self):
        with torch.no_grad():
            found = self.layer.eval()(ids := self.ids()).flatten().tolist()
        assert found == pytest.approx([self.model.weight[i].vector for i in self.model.find(ids)])
        self.layer.train()

    def step(self, which=None):
        which = self.choice.randrange(2) if which is None else which
        self.unmet.discard(which)
        if self.layer.weight.grad is None:
            zeros = torch.zeros_like(self.layer.weight)
            self.layer.weight.grad = zeros.to_sparse(1) if self.layer.sparse else zeros
        self.optimizers[which].step()
        self.optimizers[which].zero_grad()
        self.model.step(which, RULES[self.layer.sparse][which])

    def evict(self):
        self.layer.evict(ids := self.ids(), std=0)
        self.model.evict(ids)

    def remove(self):
        self.layer.table.remove(ids := self.ids())
        self.model.remove(ids)

    def insert(self):
        model, key = self.model, self.key_of(self.time // 3 + self.choice.randrange(30))
        free = sorted(set(range(model.size)) - set(model.rows.values()))
        row = self.choice.choice([*free, self.choice.randrange(model.size)])
        if model.rows.get(key) != row and (row not in free or row in model.pending_rows()):
            with pytest.raises(ValueError, match=r"^HashEmbedding.*(still to come|share row)"):
                self.layer.table.insert([key], [row])
        else:
            self.layer.table.insert([key], [row])
            model.insert(key, row)

    def resize(self):
        while self.passes:
            self.end_a_pass()
        self.layer.resize(self.model.size + 3)
        if self.held:  # The weight has moved, and a held state stays behind whole.
            self.snapshots.append((self.held.pop(), copy.deepcopy(self.model)))
        self.model.grow(self.vectors(self.layer)[-4:-1])

    def average(self):
        self.averaged.update_parameters(self.layer)
        self.model.update_average()

    def hold_a_state(self):
        self.held = [self.layer.state_dict()]

    def snapshot(self):
        self.snapshots = [
            *self.snapshots[-2:],
            (copy.deepcopy(self.layer), copy.deepcopy(self.model)),
        ]

    def loaded(self, state):
        layer = HashEmbedding(len(state["weight"]) - 1, 1, **self.options)
        layer.load_state_dict(through_a_file(state))
        return layer

    def follow_from_here(self):
        self.follower = self.loaded(self.layer.state_dict())
        self.served = portable(self.layer, hash_strings=True)

    def send_a_delta(self):
        delta = through_a_file(self.layer.delta())
        self.follower.apply_delta(delta)
        self.compare(self.follower, self.model)
        assert_same(self.follower.weight, self.layer.weight)
        if self.served.num_embeddings < self.model.size:  # Its shapes cannot follow a resize.
            with pytest.raises(ValueError, match="num_embeddings"):
                self.served.apply_delta(delta)
            self.served = portable(self.layer, hash_strings=True)
            return
        self.served.apply_delta(delta)
        ids = [self.key_of(n) for n in range(200)]
        given = fingerprint(ids) if self.layer.table.key_dtype is str else torch.tensor(ids)
        vectors = self.served(given.to(self.served.weight.device))
        assert_same(vectors, self.layer.weight.detach()[self.model.find(ids)])

    def resume(self):
        for which in sorted(self.unmet) * (len(self.unmet) == 1):  # A state cannot say which it is.
            self.step(which)
        self.send_a_delta()  # The next has only what changes after the load.
        how = self.choice.choice(["state", "state", "pickle", "copy"])
        if how == "state":
            states = through_a_file([x.state_dict() for x in self.optimizers])
            self.layer = self.loaded(self.layer.state_dict())
            self.optimizers = self.new_optimizers()
            for optimizer, state in zip(self.optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        else:
            clone = copy.deepcopy if how == "copy" else lambda x: pickle.loads(pickle.dumps(x))
            self.layer, self.optimizers = clone((self.layer, self.optimizers))
        self.start_afresh()

    def compare(self, layer, model):
        layer = self.loaded(layer) if isinstance(layer, dict) else layer
        assert (owners(layer), layer.stats()) == (model.rows, model.stats())
        assert self.vectors(layer) == pytest.approx([row.vector for row in model.weight])

    def check(self):
        self.compare(self.layer, self.model)
        assert owners(self.averaged.module) == self.model.rows
        averages = self.vectors(self.averaged.module)
        for key, row in self.model.rows.items():
            if samples := self.model.samples[key]:
                assert averages[row] == pytest.approx(statistics.fmean(samples), abs=1e-9)
        if self.time % 25 == 0:
            for pair in self.snapshots + [(x, self.model) for x in self.held]:
                self.compare(*pair)


SETTINGS = [("lru", 1, 0), ("lru", 3, 0.1), ("lfu", 1, 0.1), ("lfu", 2, 0)]


@pytest.mark.parametrize("sparse", RULES, ids=["dense", "sparse"])
@pytest.mark.parametrize("seed", slow_except(range(3), 0))
@pytest.mark.parametrize(("policy", "min_count", "free"), SETTINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_equal_the_model(
    kind, policy, min_count, free, seed, sparse, real_device, monkeypatch
):
    run(Program(kind, policy, min_count, free, seed, real_device, sparse), monkeypatch)


@pytest.mark.ptx
@pytest.mark.parametrize(("kind", "settings"), list(zip(itertools.cycle(KINDS), SETTINGS)))
def test_random_programs_equal_the_model_on_the_ptx_runner(kind, settings, monkeypatch):
    with on_ptx():
        run(Program(kind, *settings, 0, "cpu", sparse=settings[0] == "lfu"), monkeypatch)


def run(program, monkeypatch):
    monkeypatch.setattr(queue, "SMALL", 2)  # So that this layer's queues have many buckets.
    for action in program.choice.choices(list(ACTIONS), list(ACTIONS.values()), k=300):
        program.time += 1
        getattr(program, action)()
        program.check()
    assert program.model.stats()["evicted"] > 30
