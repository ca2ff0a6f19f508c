"""Samplers on DTensors give exactly what one process draws."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import torchmx
from tests.distributed.ranks import on_ranks, run
from torchmx import distributions, sample_categorical, sample_multinomial, sample_poisson
from torchmx.random import fold_in, key, split

# Each takes a tensor of shape (5, 7, 11), and treats at least its first two dimensions as a batch.
SAMPLERS = {
    "poisson": lambda x, **k: sample_poisson(x * 30, **k),
    "poisson, many draws": lambda x, **k: sample_poisson(x * 30, 601, "int32", **k),
    "uniform": lambda x, **k: torchmx.sample_uniform(-torch.arange(11.0), x, 3, **k),
    "uniform from a number": lambda x, **k: torchmx.sample_uniform(x, 2, (), "float64", **k),
    "exponential": lambda x, **k: torchmx.sample_exponential(x + 0.1, **k),
    "normal": lambda x, **k: torchmx.sample_normal(torch.arange(11.0), x, 3, **k),
    "gamma": lambda x, **k: torchmx.sample_gamma(x * 3, 2, 9, log=True, **k),
    "beta": lambda x, **k: torchmx.sample_beta(0.5, x, **k),
    "dirichlet": lambda x, **k: torchmx.sample_dirichlet(x, 2, **k),
    "binomial": lambda x, **k: torchmx.sample_binomial(900, x, 9, **k),
    "negative binomial": lambda x, **k: torchmx.sample_negative_binomial(x * 9, 0.2, 9, **k),
    "counts": lambda x, **k: torchmx.sample_counts(torch.arange(7) * 99, x, 2, **k),
    "bernoulli": lambda x, **k: torchmx.sample_bernoulli(x, 3, **k),
    "integers": lambda x, **k: torchmx.sample_integers(-5, (x * 2**40).long(), **k),
    "truncated normal": lambda x, **k: torchmx.sample_truncated_normal(x * 9, 1, -1, 3, 2, **k),
    "dropout": lambda x, **k: torchmx.dropout(x, 0.3, **k),
    "Gamma": lambda x, **k: distributions.Gamma(x, x + 1, False).sample((2,), **k),
    "Binomial": lambda x, **k: distributions.Binomial(50, None, x - 0.5, False).sample(**k),
    "NegativeBinomial": lambda x, **k: distributions.NegativeBinomial(
        x * 9, x / 2, None, False
    ).sample((2,), **k),
    "Multinomial": lambda x, **k: distributions.Multinomial(50, None, x, False).sample(**k),
    "multinomial": lambda x, **k: sample_multinomial(x, (2, 3), **k),
    "multinomial, many draws": lambda x, **k: sample_multinomial(x, 99, **k),
    "categorical": lambda x, **k: sample_categorical(x * 4, temperature=0.7, **k),
    "categorical, filters": lambda x, **k: sample_categorical(x, 3, top_k=9, top_p=0.8, **k),
    "categorical, no replacement": lambda x, **k: sample_categorical(x, 4, replacement=False, **k),
    "torchmx.poisson": lambda x, **k: torchmx.poisson(x * 1000, **k),
    "torchmx.multinomial": lambda x, **k: torchmx.multinomial(x, 5, **k),
    "PoissonNoise": lambda x, **k: torchmx.nn.PoissonNoise(8)(x, **k),
    "Poisson": lambda x, **k: distributions.Poisson(x * 9, False).sample((2,), **k),
    "Categorical": lambda x, **k: distributions.Categorical(None, x, False).sample(**k),
    "raw op": lambda x, **k: torch.ops.torchmx.sample_multinomial(x, [3], **k)[0],
}


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def spread(tensor, *placements, mesh=None):
    return distribute_tensor(tensor, mesh or mesh_of(), placements, src_data_rank=None)


def assert_as_unsharded(sampler, *placements, keys=None, mesh=None, silent=True):
    keys = key(3) if keys is None else keys
    x = torch.rand(5, 7, 11)
    sharded = spread(x, *placements, mesh=mesh)
    with CommDebugMode() as communication:
        drawn = sampler(sharded, key=keys)
    assert (communication.get_total_counts() == 0) == silent
    whole_keys = keys.full_tensor() if isinstance(keys, DTensor) else keys
    assert torch.equal(drawn.full_tensor(), sampler(x, key=whole_keys))


@pytest.mark.parametrize("name", SAMPLERS)
@on_ranks(1, 2, 3)
def test_uneven_shards_give_the_unsharded_samples_with_no_communication(name):
    row_keys = split(key(4), 5)
    for placement in (Shard(0), Shard(1), Replicate()):
        for keys in (key(3), row_keys, split(row_keys, 7)):
            assert_as_unsharded(SAMPLERS[name], placement, keys=keys)


@on_ranks(2, 3)
def test_rates_may_be_sharded_on_their_last_dimension():
    assert_as_unsharded(SAMPLERS["poisson"], Shard(2))
    assert_as_unsharded(SAMPLERS["poisson"], Shard(2), keys=spread(split(key(4), 5), Replicate()))


@on_ranks(2, 3)
def test_sharded_keys_give_each_rank_the_draws_of_its_own():
    keys = split(key(4), 5)
    for draw in (
        functools.partial(torchmx.sample_uniform, 0, 2),
        lambda **k: sample_poisson(9, **k),
    ):
        drawn = draw(shape=3, key=spread(keys, Shard(0)))
        assert drawn.placements == (Shard(0),)
        assert torch.equal(drawn.full_tensor(), draw(shape=3, key=keys))


@on_ranks(2, 3)
def test_the_gradient_of_a_shared_parameter_counts_every_ranks_draws():
    low = -torch.rand(5, 7)
    highs = [spread(torch.ones(7), Replicate()).requires_grad_(), torch.ones(7, requires_grad=True)]
    torchmx.sample_uniform(spread(low, Shard(0)), highs[0], 2, key=key(1)).sum().backward()
    torchmx.sample_uniform(low, highs[1], 2, key=key(1)).sum().backward()
    torch.testing.assert_close(highs[0].grad.full_tensor(), highs[1].grad)


@on_ranks(3)
def test_count_models_score_their_own_rows():
    logits, totals, observed = torch.randn(5, 7), torch.rand(7) + 1, torch.rand(5, 7).round()

    def results(logits, totals, observed):
        leaves = logits.requires_grad_(), totals.requires_grad_()
        scores = distributions.NegativeBinomial(totals, None, logits, False).log_prob(observed)
        scores = scores + distributions.Poisson(logits.exp(), False).log_prob(observed)
        return scores, *torch.autograd.grad(scores.sum(), leaves)

    shards = spread(logits, Shard(0)), spread(totals, Replicate()), spread(observed, Shard(0))
    found = [x.full_tensor() for x in results(*shards)]
    torch.testing.assert_close(found, list(results(logits, totals, observed)))


MODELS = {
    "Normal": lambda x: distributions.Normal(-x, x, False),
    "Gamma": lambda x: distributions.Gamma(x, x + 1, False),
    "Beta": lambda x: distributions.Beta(x, x + 1, False),
    "Dirichlet": lambda x: distributions.Dirichlet(x, False),
    "Binomial": lambda x: distributions.Binomial(12, None, x, False),
    "Categorical": lambda x: distributions.Categorical(None, x, False),
    "Multinomial": lambda x: distributions.Multinomial(12, None, x, False),
}


def members_of(name):
    build = MODELS[name]

    def drawn(x):
        model = build(x)
        return (model.rsample if model.has_rsample else model.sample)((2,), key=key(1))

    members = {"draws": drawn, "log_prob": lambda x: build(x).log_prob(drawn(x))}
    members["entropy"] = lambda x: build(x).entropy()
    if name != "Categorical":
        members |= {"mean": lambda x: build(x).mean, "stddev": lambda x: build(x).stddev}
    if name != "Multinomial":
        members["mode"] = lambda x: build(x).mode
    if name not in ("Binomial", "Multinomial"):  # torch cannot compare sharded totals either.
        members["kl"] = lambda x: torch.distributions.kl_divergence(build(x), build(x * 2))
    return members


@pytest.mark.parametrize("name", MODELS)
@on_ranks(3)
def test_the_members_of_a_sharded_distribution_and_their_gradients(name):
    x = torch.rand(5, 4) * 3 + 0.1
    for member, function in members_of(name).items():
        leaves = spread(x, Shard(0)).requires_grad_(), x.clone().requires_grad_()
        found, expected = (function(leaf) for leaf in leaves)
        torch.testing.assert_close(found.full_tensor(), expected, msg=member)
        if expected.requires_grad:
            for result in (found, expected):
                result.square().sum().backward()
            torch.testing.assert_close(leaves[0].grad.full_tensor(), leaves[1].grad, msg=member)


@pytest.mark.slow
@on_ranks(4)
def test_a_mesh_of_two_dimensions():
    layouts = [(0, 1), (1, 0), (0, 0), (1, 1)]
    for name in ("poisson", "multinomial", "torchmx.multinomial"):
        for dims in layouts:
            assert_as_unsharded(SAMPLERS[name], *map(Shard, dims), mesh=mesh_of(2, 2))
        assert_as_unsharded(SAMPLERS[name], Replicate(), Shard(1), mesh=mesh_of(2, 2))
        assert_as_unsharded(SAMPLERS[name], Shard(1), mesh=mesh_of(4))


@on_ranks(3)
def test_a_rank_may_have_no_rows():
    x = torch.rand(2, 2, 6)
    for name in ("poisson", "multinomial", "categorical, filters", "torchmx.multinomial"):
        for dim in (0, 1):
            drawn = SAMPLERS[name](spread(x, Shard(dim)), key=key(1))
            assert torch.equal(drawn.full_tensor(), SAMPLERS[name](x, key=key(1)))


@on_ranks(2)
def test_sharded_categories_strided_shards_and_partial_sums_are_gathered():
    assert_as_unsharded(SAMPLERS["categorical"], Shard(2), silent=False)
    strided = _StridedShard(0, split_factor=2)
    rates = DTensor.from_local(torch.rand(4) * 50 + dist.get_rank(), mesh_of(), [strided])
    expected = sample_poisson(rates.full_tensor(), key=key(1))
    assert torch.equal(sample_poisson(rates, key=key(1)).full_tensor(), expected)
    halves = DTensor.from_local(torch.full((9,), 20.0), mesh_of(), [Partial()])
    expected = sample_poisson(torch.full((9,), 40.0), key=key(1))
    assert torch.equal(sample_poisson(halves, key=key(1)).full_tensor(), expected)


@on_ranks(3)
def test_keys_are_derived_and_used_where_their_rows_are():
    requests = torch.arange(100, 105)
    with CommDebugMode() as communication:
        keys = fold_in(key(0), spread(requests, Shard(0)))
        children = split(keys, 7)
        picks = torchmx.AliasSampler([1, 2, 3]).sample(9, key=keys)
    assert communication.get_total_counts() == 0
    whole = fold_in(key(0), requests)
    assert torch.equal(children.full_tensor(), split(whole, 7))
    assert torch.equal(picks.full_tensor(), torchmx.AliasSampler([1, 2, 3]).sample(9, key=whole))
    assert_as_unsharded(SAMPLERS["categorical"], Shard(0), keys=keys)
    assert_as_unsharded(SAMPLERS["poisson"], Shard(0), keys=children)


@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(3)
def test_log_probabilities_and_gradients_equal_the_unsharded_ones(dim):
    def results(logits, top_p, whole):
        logits = logits.requires_grad_()
        temperature = torch.linspace(0.5, 2, 7, requires_grad=True)
        _, first = sample_categorical(
            logits, 2, True, temperature=temperature, top_p=top_p, key=key(1)
        )
        _, second = sample_multinomial(logits.softmax(-1), 2, True, key=key(2))
        (whole(first) * whole(second)).sum().backward()
        return whole(first), whole(second), whole(logits.grad), temperature.grad

    logits, top_p = torch.randn(5, 7, 11), torch.linspace(0.6, 1, 35).view(5, 7)
    sharded = results(spread(logits, Shard(dim)), spread(top_p, Shard(dim)), DTensor.full_tensor)
    torch.testing.assert_close(sharded, results(logits, top_p, torch.clone))


@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(3)
def test_scoring_a_replayed_kept_set_needs_no_communication(dim):
    def results(logits, samples):
        kept = torchmx.categorical_bitmask(logits, top_p=0.8)
        filters = {"temperature": 0.7, "bitmask": kept}
        logits = (logits * 1.5).requires_grad_()
        scores = torchmx.categorical_log_prob(logits, samples, get_entropy=True, **filters)
        table = torchmx.categorical_log_softmax(logits, **filters)
        outputs = [*scores, table]
        gradients = torch.autograd.grad(outputs, logits, [x.detach().exp() for x in outputs])
        return [kept, sample_categorical(logits, key=key(1), **filters), *outputs, *gradients]

    logits, samples = torch.randn(5, 7, 41), torch.randint(41, (5, 7, 2))
    shards = spread(logits, Shard(dim)), spread(samples, Shard(dim))
    with CommDebugMode() as communication:
        sharded = results(*shards)
    assert communication.get_total_counts() == 0
    torch.testing.assert_close([x.full_tensor() for x in sharded], results(logits, samples))


@on_ranks(3)
def test_penalties_change_each_ranks_own_rows():
    logits, history = torch.randn(5, 11), torch.randint(-1, 11, (5, 6))
    options = {"repetition": torch.linspace(1, 2, 5), "frequency": 0.5}
    sharded = torchmx.penalize_(spread(logits, Shard(0)), history, **options)
    assert torch.equal(sharded.full_tensor(), torchmx.penalize_(logits, history, **options))


@on_ranks(3)
def test_without_a_key_shards_are_independent_and_replicas_agree():
    rates = torch.full((3, 40), 100.0)
    drawn = sample_poisson(spread(rates, Shard(0))).full_tensor()
    torch.manual_seed(0)
    assert torch.equal(drawn, sample_poisson(rates))
    torch.manual_seed(dist.get_rank())
    replica = sample_poisson(spread(rates, Replicate())).to_local()
    assert torch.equal(replica, drawn)


@on_ranks(2)
def test_inference_mode_and_out():
    with torch.inference_mode():
        assert_as_unsharded(SAMPLERS["categorical"], Shard(1))
    rates, out = torch.rand(5, 3) * 9, spread(torch.empty(5, 3), Shard(0))
    assert sample_poisson(spread(rates, Shard(0)), out=out, key=key(1)) is out
    assert torch.equal(out.full_tensor(), sample_poisson(rates, key=key(1)))


def compile_in_turn():
    def draw(x, keys):
        return sample_categorical(x, 3, top_k=5, key=keys) + sample_poisson(x[..., :3], key=keys)

    x = torch.rand(4, 6, 11) * 5
    # Shards are even, and one rank waits, so that it meets what the other has cached.
    for turn in range(2):
        if turn == dist.get_rank():
            drawn = torch.compile(draw, fullgraph=True)(spread(x, Shard(1)), key(1))
        dist.barrier()
    assert torch.equal(drawn.full_tensor(), draw(x, key(1)))
    raw = torch.compile(SAMPLERS["raw op"], fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="pass a DTensor to torchmx's function"):
        raw(spread(x, Shard(0)), key=key(1))


@pytest.mark.slow
def test_compiled_ranks_that_share_a_cache_each_draw_their_own_rows():
    run(2, compile_in_turn)


@on_ranks(2)
def test_errors_say_what_is_wrong_and_where():
    rates = torch.ones(4, 3)
    rates[::2, 1] = -1
    start = 2 * dist.get_rank()
    with pytest.raises(ValueError, match=rf"lam\[0, 1\] is -1.*shard, which is at \[{start}, 0\]"):
        sample_poisson(spread(rates, Shard(0)), key=key(0))
    with pytest.raises(ValueError, match=r"key has shape \(2, 2\).*\(4, 3\)"):
        sample_poisson(spread(rates, Shard(0)), key=split(key(0)))
    with pytest.raises(TypeError, match="is a DTensor, so lam must be one too"):
        sample_poisson(rates, key=spread(split(key(0), 4), Shard(0)))
    elsewhere = spread(rates.abs(), Shard(0), mesh=DeviceMesh("cpu", [0]))
    if dist.get_rank():
        with pytest.raises(ValueError, match="not in the DTensor's mesh"):
            sample_poisson(elsewhere)


@pytest.mark.parametrize("skipped", [0, 1, 2, 3, 4, 37])
def test_kernels_start_a_run_at_any_row(skipped, device):
    x, ops = torch.rand(200, 5, device=device), torch.ops.torchmx
    whole = key(9, device)
    placed = torch.cat([whole, whole.new_tensor([skipped])])
    for draw in (
        lambda x, k: ops._poisson(x[:, 0] * 50, k, [], "int64", True),
        lambda x, k: ops._poisson(x[:, 0] * 1e13, k, [3], "int64", True),
        lambda x, k: ops._multinomial(x, k, [3], "int64", False, True),
        lambda x, k: ops._race(x, k, 3, True),
    ):
        assert torch.equal(draw(x[skipped:], placed), draw(x, whole)[skipped:])
