"""The layout, keys and errors of the draws of each class."""

import pickle

import pytest
import torch

import torchmx
from tests.distributions import stored_samplers
from tests.support import DATA, assert_same
from torchmx import distributions as ours
from torchmx.random import key, split

# Each takes positive numbers under 1. The last two take rows of them.
BUILDS = {
    "Normal": lambda x, **k: ours.Normal(-x, x, **k),
    "Gamma": lambda x, **k: ours.Gamma(x, 2.0, **k),
    "Beta": lambda x, **k: ours.Beta(x, 2.0, **k),
    "Binomial": lambda x, **k: ours.Binomial(900, x, **k),
    "NegativeBinomial": lambda x, **k: ours.NegativeBinomial(70, x, **k),
    "Dirichlet": lambda x, **k: ours.Dirichlet(x, **k),
    "Multinomial": lambda x, **k: ours.Multinomial(900, x, **k),
}
each_class = pytest.mark.parametrize("name", BUILDS)


@each_class
@pytest.mark.parametrize("shape", [(), (2,), (5, 1), (0,)], ids=str)
def test_a_rows_draws_depend_on_its_own_key_alone(name, shape, device):
    x, keys = torch.rand(3, 2, 4, device=device), split(key(1, device), 3)
    model = BUILDS[name](x)
    together = model.sample(shape, key=keys)
    assert together.shape == (*shape, 3, 2, 4) and together.is_contiguous()
    alone = [BUILDS[name](row).sample(shape, key=own) for row, own in zip(x, keys, strict=True)]
    assert_same(together, torch.stack(alone, len(shape)))


@each_class
def test_one_distribution_gives_each_key_its_draws(name):
    model = BUILDS[name](torch.rand(4 if name in ("Dirichlet", "Multinomial") else ()))
    keys = split(key(2), 3)
    assert_same(model.sample((2,), key=keys)[:, 1], model.sample((2,), key=keys[1]))


def test_the_classes_draw_what_the_functions_do():
    x, options = torch.rand(3, 4), {"key": key(3), "dtype": "float32"}
    expected = {
        "Normal": torchmx.sample_normal(-x, x, **options),
        "Gamma": torchmx.sample_gamma(x, 0.5, **options),
        "Beta": torchmx.sample_beta(x, 2, **options),
        "Binomial": torchmx.sample_binomial(900, x, **options),
        "Dirichlet": torchmx.sample_dirichlet(x, **options),
        "Multinomial": torchmx.sample_counts(900, x, **options),
    }
    assert_same({name: BUILDS[name](x).sample(key=key(3)) for name in expected}, expected)


@each_class
def test_only_rsample_has_a_gradient(name):
    x = torch.rand(3, 4, requires_grad=True)
    model = BUILDS[name](x)
    drawn = model.sample((2,), key=key(4))
    assert not drawn.requires_grad
    if model.has_rsample:
        again = model.rsample((2,), key=key(4))
        assert_same(again.detach(), drawn)
        assert torch.autograd.grad(again.square().sum(), x)[0].all()


@each_class
def test_a_bad_parameter_is_named_or_marked(name):
    x = torch.tensor([[0.5, 0.5], [0.5, -1]])
    model = BUILDS[name](x, validate_args=False)
    assert model.sample((3,), check=False).isnan()[:, :, 1].tolist() == [[False, True]] * 3
    with pytest.raises(
        ValueError, match=rf"^{name}: .*(scale|concentration1?|probs|mean)\[1, 1\] is -"
    ):
        model.sample((3,))


@each_class
def test_a_pickle_names_only_the_public_module(name):
    model = BUILDS[name](torch.rand(3, 4))
    stored = pickle.dumps(model)
    assert b"torchmx.distributions._" not in stored
    assert_same(pickle.loads(stored).sample(key=key(5)), model.sample(key=key(5)))


@pytest.mark.parametrize(
    ("folder", "names"), [("format-2", BUILDS), ("format-3", [*BUILDS, "Categorical", "Poisson"])]
)
def test_stored_distributions_and_a_stored_pass_keep_their_draws(folder, names):
    stored = pickle.loads((DATA / folder / "samplers.pickle").read_bytes())
    assert set(stored["distributions"]) == set(names)
    for model, draws in stored["distributions"].values():
        assert model.sample(key=key(5)).tolist() == draws
    sampler, state, rest = stored["pass"]
    sampler.load_state_dict(state)
    assert list(sampler) == rest


@pytest.mark.parametrize("name", stored_samplers.OPTIONS)
def test_a_sampler_of_format_3_resumes_from_its_state_and_from_its_pickle(name):
    stored = torch.load(DATA / "format-3" / "sampler-states.pt", weights_only=True)[name]
    loaded = stored_samplers.weighted(name)
    loaded.load_state_dict(stored["state"])
    for sampler in (loaded, pickle.loads(stored["pickle"])):
        if sampler is not loaded:  # A pickle starts a pass of its own unless it is given a state.
            sampler.load_state_dict(sampler.state_dict())
        assert [list(sampler) for _ in stored["passes"]] == stored["passes"]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_follows_a_derived_tensor_that_was_changed():
    def run(logits, change):
        model = ours.Binomial(30, logits=logits, validate_args=False)
        model.probs.mul_(change)
        counts = model.sample(key=key(6))
        return counts, model.log_prob(counts)

    compiled, logits = torch.compile(run, fullgraph=True, backend="aot_eager"), torch.randn(9)
    for change in torch.tensor([1, 0.5]):
        torch.testing.assert_close(compiled(logits, change), run(logits, change))


def test_a_key_in_the_place_of_a_shape_is_refused():
    for each in stored_samplers.distributions():
        for given in (key(7), split(key(7), 3)):
            with pytest.raises(TypeError, match="Pass a key as key="):
                each.sample(given)
