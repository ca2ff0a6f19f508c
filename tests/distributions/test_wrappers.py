"""`Independent` and `TransformedDistribution` pass keys on, and are otherwise torch's."""

import pickle

import pytest
import torch
from torch import distributions as theirs

from tests.distributions.test_keyed_draws import BUILDS
from tests.support import assert_same
from torchmx import distributions as ours
from torchmx.random import key, split

BASES = {
    **BUILDS,
    "Poisson": lambda x, **k: ours.Poisson(50 * x, **k),
    "Categorical": lambda x, **k: ours.Categorical(logits=x, **k),
}
DOUBLED = theirs.AffineTransform(0, 2)  # It is exact, so no layout can change its rounding.
# Each wraps a base whose batch is (..., 2, 4) or (..., 2), and takes the 2 into its events.
WRAPS = {
    "independent": lambda side, base, dims: side.Independent(base, dims),
    "transformed": lambda side, base, dims: side.TransformedDistribution(
        base, theirs.AffineTransform(0, 2, event_dim=dims + len(base.event_shape))
    ),
    "nested": lambda side, base, dims: side.Independent(
        side.TransformedDistribution(side.Independent(base, dims - 1), [DOUBLED, DOUBLED]), 1
    ),
}
each_wrap = pytest.mark.parametrize("wrap", WRAPS)


def build(wrap, x, name="Normal", side=ours, **options):
    base = BASES[name](x, **options)
    return WRAPS[wrap](side, base, len(base.batch_shape) - (x.dim() - 2))


@each_wrap
@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("shape", [(), (5, 1)], ids=str)
def test_a_rows_draws_depend_on_its_own_key_alone(wrap, name, shape, real_device):
    x, keys = torch.rand(3, 2, 4, device=real_device), split(key(1, real_device), 3)
    alone = [build(wrap, x[i], name).sample(shape, key=keys[i]) for i in range(3)]
    assert_same(build(wrap, x, name).sample(shape, key=keys), torch.stack(alone, len(shape)))


@each_wrap
@pytest.mark.parametrize("name", BASES)
def test_with_no_batch_each_key_gets_whole_events(wrap, name):
    # The base would take two keys for one to each row of the single event.
    model, keys = build(wrap, torch.rand(2, 4), name), split(key(2), 2)
    alone = [model.sample((3,), key=own) for own in keys]
    assert_same(model.sample((3,), key=keys), torch.stack(alone, 1))


def test_a_base_that_a_transform_expands_has_a_draw_for_each_element():
    def model(loc):
        return ours.TransformedDistribution(ours.Normal(0.0, 1.0), theirs.AffineTransform(loc, 2))

    loc, keys = torch.zeros(3, 4), split(key(3), 3)
    drawn = model(loc).sample(key=keys)
    assert_same(drawn, 2 * ours.Normal(loc, 1.0).sample(key=keys))
    assert_same(drawn[1], model(loc[1]).sample(key=keys[1]))


@each_wrap
def test_draws_gradients_and_members_are_those_of_torchs_wrapper(wrap):
    x = torch.rand(3, 2, 4, requires_grad=True)

    def results(side):
        torch.manual_seed(1)
        model, other = build(wrap, x, side=side), build(wrap, x / 2, side=theirs)
        plain, drawn = model.sample((2,)), model.rsample((2,))
        assert not plain.requires_grad
        divergences = theirs.kl_divergence(model, other), theirs.kl_divergence(other, model)
        gradient = torch.autograd.grad(drawn.sum(), x)
        return plain, drawn, gradient, model.log_prob(plain), divergences

    assert_same(results(ours), results(theirs))


@each_wrap
def test_every_option_reaches_the_base(wrap):
    x = torch.rand(3, 2, 4, requires_grad=True)
    model, before = build(wrap, x), torch.get_rng_state()
    drawn = model.rsample(key=key(4))
    assert drawn.requires_grad
    assert_same(drawn.detach(), model.sample(key=key(4)))
    assert_same(*(model.sample(generator=torch.Generator().manual_seed(5)) for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), before)
    bad = build(wrap, -x, validate_args=False)
    assert bad.sample(check=False).isnan().all()
    with pytest.raises(ValueError, match=r"^Normal: .*scale"):
        bad.sample()


@each_wrap
def test_expansions_and_pickles_keep_the_class_and_take_keys(wrap):
    x = torch.rand(2, 4)
    expanded = build(wrap, x).expand((3,))
    stored = pickle.dumps(expanded)
    assert b"torchmx.distributions._" not in stored
    whole = build(wrap, x.expand(3, 2, 4))
    for model in (expanded, pickle.loads(stored)):
        assert type(model) is type(whole)
        assert_same(model.sample(key=key(6)), whole.sample(key=key(6)))


@each_wrap
@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize(
    "option", [{"key": key(0)}, {"generator": torch.Generator()}, {"check": False}], ids=list("kgc")
)
def test_a_base_of_torchs_draws_but_refuses_our_options(wrap, method, option):
    draw = getattr(WRAPS[wrap](ours, theirs.Laplace(torch.zeros(2, 4), 1), 2), method)
    assert draw((3,)).shape == (3, 2, 4)
    with pytest.raises(
        TypeError, match=rf"{next(iter(option))}= was given.*Laplace.*torchmx\.distrib"
    ):
        draw(**option)


@each_wrap
def test_a_mistake_is_named(wrap):
    model = build(wrap, torch.rand(3, 2, 4), "Poisson")
    with pytest.raises(ValueError, match=r"key has shape \(3, 2, 2\).*distribution, \(3,\)"):
        model.sample(key=split(split(key(0), 3), 2))
    with pytest.raises(TypeError, match="key must be a tensor"):
        model.sample(key=7)
    with pytest.raises(NotImplementedError, match="Poisson, has no rsample"):
        model.rsample(key=key(0))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@each_wrap
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_compiled_code_gives_the_same_draws(wrap, batch, monkeypatch):
    monkeypatch.setattr(theirs.Distribution, "_validate_args", False)

    def run(x, keys):
        model = build(wrap, x)
        drawn = model.rsample((2,), key=keys)
        return drawn, model.log_prob(drawn), model.expand((3,)).sample(key=keys)

    arguments = torch.rand(*batch, 2, 4, requires_grad=True), split(key(7), 3)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), run(*arguments))
