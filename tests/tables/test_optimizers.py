"""Sparse gradients and `torchmx.optim`, with torch's layers and optimizers as the oracle."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import assert_same
from tests.tables.marks import slow_except
from tests.tables.test_eviction import owners, through_a_file
from torchmx import optim
from torchmx.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:.*rows are taken")

NAMES = ["Adagrad", "SparseAdam"]
Rowwise = functools.partial(optim.Adagrad, rowwise=True)
KINDS = {"Adagrad": optim.Adagrad, "rowwise": Rowwise, "SparseAdam": optim.SparseAdam}


def batches(count, device="cpu", size=60):
    """Of the rows under 30, where the low ones repeat often."""
    generator = torch.Generator().manual_seed(1)
    return list((torch.rand(count, size, generator=generator) ** 3 * 30).long().to(device))


def loss_of(layer, batch):
    return (layer(batch) - 0.5).square().sum()


def train(layer, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        loss_of(layer, batch).backward()
        optimizer.step()


def twins(width=5, device="cpu", dtype=torch.float64):
    """Ours, whose ids are their rows, and torch's with the same weights."""
    ours = HashEmbedding(30, width, sparse=True, device=device, dtype=dtype)
    ours(range(30))
    weight = ours.weight.detach().clone()
    return ours, nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)


def outcome(optimizer):
    weights = [x.detach() for group in optimizer.param_groups for x in group["params"]]
    return weights, optimizer.state_dict()["state"]


def sparse(rows, values, size):
    return torch.sparse_coo_tensor(rows[None], values, (size, *values.shape[1:]))


# Gradients.


@pytest.mark.parametrize("padding_id", [None, 1])
@pytest.mark.parametrize("mode", [None, "mean", "sum"])
def test_a_sparse_gradient_has_each_row_once_and_equals_the_dense_one(mode, padding_id, device):
    ids, gradients = batches(1, device)[0].view(6, 10), []
    for is_sparse in (False, True):
        torch.manual_seed(0)
        kind = functools.partial(HashEmbeddingBag, mode=mode) if mode else HashEmbedding
        layer = kind(12, 3, sparse=is_sparse, padding_id=padding_id, device=device)
        factors = torch.rand(ids.shape, device=device, requires_grad=True)
        vectors = layer(ids, per_sample_weights=factors) if mode == "sum" else layer(ids)
        vectors.sin().sum().backward()
        gradients.append((layer.weight.grad.to_dense(), factors.grad))
    assert_close(*gradients)
    used = set(layer.rows(ids).flatten().tolist()) - {-1}
    assert sorted(layer.weight.grad._indices()[0].tolist()) == sorted(used)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_frequent_id_loses_none_of_its_gradient_in_half_precision(dtype, device):
    layer = HashEmbedding(1, 2, sparse=True, device=device, dtype=dtype)
    layer(torch.zeros(4096, dtype=torch.int64, device=device)).sum().backward()
    assert layer.weight.grad.to_dense()[0].tolist() == [4096, 4096]


def test_a_sparse_gradient_can_be_differentiated_again():
    results = []
    for layer in twins():
        scale = torch.ones((), requires_grad=True)
        loss = (layer(batches(1)[0]) * scale).square().sum()
        (gradient,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
        results.append(torch.autograd.grad(gradient.to_dense().sum(), scale))
    assert_close(*results)


# Steps.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 5, 16, 43])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 2, "eps": 1, "maximize": True}),
        ("SparseAdam", {}),
        ("SparseAdam", {"betas": (0.5, 0.8), "eps": 0.5, "maximize": True}),
    ],
)
def test_steps_equal_torchs(name, options, width, dtype, device):
    ours, theirs = twins(width, device, dtype)
    outcomes = []
    for layer, module in [(theirs, torch.optim), (copy.deepcopy(theirs), optim), (ours, optim)]:
        optimizer = getattr(module, name)(layer.parameters(), 0.1, **options)
        train(layer, optimizer, [*batches(3, device), *batches(1, device, 0), *batches(1, device)])
        outcomes.append(outcome(optimizer))
    assert_close(outcomes[1:], outcomes[:1] * 2)


@pytest.mark.parametrize("shape", [(1,), (3,), (8,), (15,), (43,), (2, 3)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_rowwise_accumulates_the_mean_square_of_each_row(is_sparse, shape, device):
    weight = nn.Parameter(torch.randn(30, *shape, device=device))
    expected, sums = weight.detach().double().flatten(1), 0.5
    decay = 0 if is_sparse else 0.25
    optimizer = Rowwise([weight], 0.1, 0.5, decay, 0.5, 0.01, maximize=True)
    for step, rows in enumerate(batches(3, device)):
        gradient = sparse(rows, torch.randn(len(rows), *shape, device=device), 30)
        weight.grad = gradient if is_sparse else gradient.to_dense()
        optimizer.step()
        pull = decay * expected - gradient.to_dense().double().flatten(1)
        sums = sums + pull.square().mean(1, keepdim=True)
        expected = expected - 0.1 / (1 + step / 2) * pull / (sums.sqrt() + 0.01)
    assert_close(weight.detach().flatten(1), expected.float())
    assert_close(optimizer.state[weight]["sum"], sums.float().view(30, *[1] * len(shape)))


def test_rowwise_never_allocates_a_sum_of_the_weights_size():
    weight = nn.Parameter(torch.zeros(1000, 64))
    with torch.profiler.profile(profile_memory=True) as profile:
        Rowwise([weight])
    assert max(event.cpu_memory_usage for event in profile.events()) == 4000


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_half_precision_step_is_that_of_float32_rounded_once(kind, dtype, device):
    rows = batches(1, device)[0]
    start, values = (torch.randn(n, 11, device=device).to(dtype) for n in (30, len(rows)))
    outcomes = []
    for own in (dtype, torch.float32):
        weight = nn.Parameter(start.to(own, copy=True))
        weight.grad = sparse(rows, values.to(own), 30)
        (optimizer := KINDS[kind]([weight], 0.1, eps=0.5)).step()
        states = [x for name, x in optimizer.state[weight].items() if name != "step"]
        outcomes.append([x.detach().to(dtype) for x in (weight, *states)])
    assert_close(*outcomes, rtol=0, atol=2**-24)


@pytest.mark.parametrize("kind", KINDS)
def test_small_gradients_in_float16_take_small_steps(kind, device):
    weight = nn.Parameter(torch.zeros(1, 2, device=device, dtype=torch.float16))
    optimizer = KINDS[kind]([weight], 0.01)
    for size in (0, 1e-3, 0):  # Its share of Adam's second moment is under the least float16.
        weight.grad = sparse(weight.new_zeros(1).long(), torch.full_like(weight, size), 1)
        optimizer.step()
    assert -0.02 < weight.min() <= weight.max() < 0


@pytest.mark.parametrize("width", [16, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_threads_do_not_change_the_result(kind, width, set_threads):
    rows, outcomes = (torch.rand(20000) ** 3 * 9000).long(), []
    gradient = sparse(rows, torch.randn(len(rows), width), 9000)
    for threads in (1, 3):
        set_threads(threads)
        weight = nn.Parameter(torch.zeros(9000, width))
        weight.grad = gradient
        (optimizer := KINDS[kind]([weight])).step()
        outcomes.append(outcome(optimizer))
    assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["vector", "transposed", "by element", "three dimensions"])
@pytest.mark.parametrize("name", NAMES)
def test_any_layout_of_a_weight_and_of_its_gradient(name, layout, real_device):
    shape = {"vector": (9,), "three dimensions": (9, 2, 3)}.get(layout, (9, 4))
    start, *pulls = torch.randn(3, *shape, device=real_device).relu()
    start = start.T.contiguous().T if layout == "transposed" else start
    outcomes = []
    for module in (optim, torch.optim):
        optimizer = getattr(module, name)([weight := nn.Parameter(start.clone())], 0.1)
        for pull in pulls:
            weight.grad = pull.to_sparse(2 if layout == "by element" else 1)
            optimizer.step()
        outcomes.append(outcome(optimizer))
    assert_close(*outcomes)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_dense_parameters_go_as_in_torch(options):
    models = [copy.deepcopy(x) for x in [nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 2))] * 2]
    outcomes = []
    for model, module in zip(models, (optim, torch.optim), strict=True):
        optimizer = module.Adagrad(model.named_parameters(), 0.1, 0.2, 0.3, 0.4, **options)
        train(model, optimizer, batches(3))
        outcomes.append(outcome(optimizer))
    assert_close(*outcomes, rtol=0, atol=0)


# With torch's other tools.


@pytest.mark.parametrize(
    ("name", "options"), [("Adagrad", {}), ("Adagrad", {"fused": True}), ("SparseAdam", {})]
)
@pytest.mark.parametrize("clips", [False, True])
def test_scaled_accumulated_and_clipped_gradients(clips, name, options, real_device):
    def clip(parameters):
        """As docs/reference/embeddings.md says."""
        gradients = [x.grad for x in parameters if x.grad is not None]
        norm = nn.utils.get_total_norm(
            [x.coalesce().values() if x.is_sparse else x for x in gradients]
        )
        nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)

    ours, theirs = twins(device=real_device, dtype=torch.float32)
    optimizer = getattr(optim, name)(ours.parameters(), 0.1, eps=0.1, **options)
    oracle = getattr(torch.optim, name)(theirs.parameters(), 0.1, eps=0.1)
    scaler = torch.amp.GradScaler(real_device.type)
    for step, batch in enumerate(batches(4, real_device)):
        optimizer.zero_grad(set_to_none=step < 3), oracle.zero_grad()
        for part in batch.chunk(3):
            with torch.autocast(real_device.type):
                loss = loss_of(ours, part) * (torch.inf if step == 1 else 1)
            scaler.scale(loss).backward()
        loss_of(theirs, batch).backward()
        if clips:
            scaler.unscale_(optimizer), clip([ours.weight])
            theirs.weight.grad /= theirs.weight.grad.to_dense().norm()
        scaler.step(optimizer), scaler.update()
        if step != 1:
            oracle.step()
    assert_close(outcome(optimizer), outcome(oracle), check_device=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_step_runs_its_closure_hooks_and_schedule_as_torchs_does(name):
    outcomes = []
    for layer, module in zip(twins()[::-1], (torch.optim, optim), strict=True):
        optimizer, calls = getattr(module, name)(layer.parameters(), torch.tensor(0.1)), []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(len(calls)))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in batches(3):
            with torch.no_grad():
                calls.append(optimizer.step(lambda x=layer, y=batch: loss_of(x, y).backward() or 7))
            optimizer.zero_grad(), schedule.step()
        outcomes.append((outcome(optimizer), calls))
    assert_close(*outcomes, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_autograd_sees_that_a_step_has_changed_the_weight(kind):
    layer = twins()[0]
    stale = layer.weight.square().sum()
    train(layer, KINDS[kind](layer.parameters()), batches(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", slow_except(["aot_eager", "inductor"], "aot_eager"))
@pytest.mark.parametrize(
    ("kind", "name"), [(HashEmbedding, "rowwise"), (HashEmbeddingBag, "SparseAdam")]
)
def test_a_compiled_model_and_step_equal_eager(kind, name, backend, real_device):
    outcomes = []
    for compile in (lambda x: x, functools.partial(torch.compile, backend=backend)):
        torch.manual_seed(0)
        layer = kind(12, 3, sparse=True, padding_id=1, device=real_device)
        layer.auto_evict()
        optimizer = KINDS[name](layer.parameters(), 0.1)
        loss, step = compile(lambda x, f=layer: loss_of(f, x * 3 + 1)), compile(optimizer.step)
        for batch in batches(6, real_device, 10):
            optimizer.zero_grad(), loss(batch.view(2, 5)).backward(), step()
        outcomes.append((outcome(optimizer), owners(layer)))
    assert_close(*outcomes)
    assert layer.stats()["evicted"]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", [HashEmbedding, HashEmbeddingBag])
def test_only_training_breaks_the_graph_and_says_why(kind):
    layer, ids = kind(3, 2, sparse=True), torch.tensor([[5, 7]])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_same(compiled(ids), layer(ids))
    with pytest.raises(RuntimeError, match="sparse=True breaks the graph"):
        compiled(ids)


# State.


@pytest.mark.parametrize("name", NAMES)
def test_a_state_moves_to_torchs_class_and_back(name):
    ours, theirs = twins()
    train(theirs, oracle := getattr(torch.optim, name)(theirs.parameters(), 0.1), batches(4))
    optimizer = getattr(optim, name)(ours.parameters(), 0.1)
    for module, batch in zip([optim, torch.optim] * 2, batches(4), strict=True):
        state = through_a_file(optimizer.state_dict())
        (optimizer := getattr(module, name)(ours.parameters())).load_state_dict(state)
        train(ours, optimizer, [batch])
    assert_close(outcome(optimizer), outcome(oracle))


def test_rowwise_converts_torchs_sums_and_is_itself_saved():
    layer = twins()[0]
    train(layer, theirs := torch.optim.Adagrad(layer.parameters()), batches(2))
    expected = theirs.state[layer.weight]["sum"].mean(1, keepdim=True)
    (first := Rowwise(layer.parameters())).load_state_dict(theirs.state_dict())
    (second := optim.Adagrad(layer.parameters())).load_state_dict(first.state_dict())
    for optimizer in (first, second, pickle.loads(pickle.dumps(first))):
        assert optimizer.param_groups[0]["rowwise"]
        assert_same(outcome(optimizer)[1][0]["sum"], expected)


def test_a_rowwise_sum_starts_from_its_initial_value_in_freed_and_added_rows():
    layer = HashEmbedding(2, 4, sparse=True)
    optimizer = optim.Adagrad([nn.Parameter(torch.zeros(1))], initial_accumulator_value=3)
    optimizer.add_param_group({"params": layer.weight, "rowwise": True})
    layer([5, 6, 7, 7]).sum().backward(), optimizer.step()
    layer.evict([5]), layer.resize(3)
    assert optimizer.state[layer.weight]["sum"].tolist() == [[3], [4], [3], [7]]


# Refusals.


@pytest.mark.parametrize("row", [-1, 4, 2**40])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_out_of_range_changes_nothing(kind, row, device):
    weight = nn.Parameter(torch.zeros(4, 2, device=device))
    rows, values = torch.tensor([[0, row, 3]], device=device), weight.new_ones(3, 2)
    weight.grad = torch.sparse_coo_tensor(rows, values, (4, 2), check_invariants=False)
    with pytest.raises(ValueError, match=f"is for row {row}, but the weight has 4"):
        (optimizer := KINDS[kind]([weight])).step()
    assert not any(torch.as_tensor(x).any() for x in (weight, *optimizer.state[weight].values()))


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_of_another_weight_is_refused(kind):
    small, large = (nn.Embedding(n, 2, sparse=True) for n in (30, 40))
    train(small, first := KINDS[kind](small.parameters()), batches(1))
    (second := KINDS[kind](large.parameters())).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"state of shape \(30, .\) does not fit"):
        train(large, second, batches(1))


@pytest.mark.parametrize(
    ("name", "last", "said"),
    [("Adagrad", True, "weight_decay=0"), ("SparseAdam", False, "does not support dense")],
)
def test_what_torch_refuses_is_refused_before_any_step(name, last, said):
    layers = [nn.Embedding(30, 2, sparse=x) for x in (True, last)]
    groups = [{"params": x.weight, "weight_decay": i} for i, x in enumerate(layers)]
    before = layers[0].weight.detach().clone()
    with pytest.raises(RuntimeError, match=said):
        train(lambda x: layers[0](x) + layers[1](x), getattr(optim, name)(groups), batches(1))
    assert_same(layers[0].weight.detach(), before)


def test_rowwise_refuses_what_it_has_no_rule_for():
    with pytest.raises(ValueError, match="rowwise does not go with"):
        Rowwise([torch.zeros(2, 2)], differentiable=True)
    with pytest.raises(ValueError, match="rowwise does not go with"):
        Rowwise([torch.zeros(2, 2, dtype=torch.complex64)])
