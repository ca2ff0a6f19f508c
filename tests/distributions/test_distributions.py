"""`torchmx.distributions` works wherever torch's does, and is right where that is not."""

import math
import pickle

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as theirs
from torch.testing import assert_close

from tests import oracles
from tests.support import FLOATS
from torchmx import distributions as ours
from torchmx.random import key, split

KINDS = ["probs", "logits", "rate"]
SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def make(module, kind, values):
    return (module.Poisson if kind == "rate" else module.Categorical)(**{kind: values})


@given(kind=st.sampled_from(KINDS), batch=SHAPES, draws=SHAPES, dtype=st.sampled_from(FLOATS))
def test_results_have_the_shapes_dtypes_and_values_of_torchs(
    real_device, kind, batch, draws, dtype
):
    values = torch.tensor([1, 2, 4, 1], dtype=dtype, device=real_device).expand(*batch, 4)
    pair = [make(module, kind, values) for module in (ours, theirs)]
    tolerance = {"rtol": 16 * torch.finfo(dtype).eps, "atol": 16 * torch.finfo(dtype).eps}
    for a, b in [pair, [x.expand((2, *x.batch_shape)) for x in pair]]:
        assert isinstance(a, type(b)) and type(a) is type(pair[0])
        sample, expected = a.sample(draws), b.sample(draws)
        assert (sample.shape, sample.dtype) == (expected.shape, expected.dtype)
        assert_close(a.log_prob(sample), b.log_prob(sample), **tolerance)
        for name in ["mean", "mode", "variance", *a.arg_constraints]:
            assert_close(getattr(a, name), getattr(b, name), equal_nan=True, **tolerance)
        if kind == "rate":
            assert a.log_prob(sample.long()).dtype == b.log_prob(sample.long()).dtype
        else:
            assert_close(a.entropy(), b.entropy(), **tolerance)
            assert_close(a.enumerate_support(), b.enumerate_support())


@pytest.mark.parametrize("kind", KINDS)
def test_kl_independent_and_mixtures(kind):
    p, q, mix = torch.rand(3, 2, 5, 4, dtype=torch.float64)

    def results(module, other):
        first, second = make(module, kind, p), make(other, kind, q)
        joint = theirs.Independent(first, 1)
        chooser = module.Categorical(mix if kind == "rate" else mix[..., 0])
        mixture = theirs.MixtureSameFamily(chooser, first)
        value = torch.ones(mixture.batch_shape)
        return [
            theirs.kl_divergence(first, second),
            joint.log_prob(value.unsqueeze(-1).expand(first.batch_shape)),
            mixture.expand((3, *mixture.batch_shape)).log_prob(value),
            [x.sample((6,)).shape for x in (joint, mixture)],
        ]

    for modules in [(ours, ours), (ours, theirs), (theirs, ours)]:
        assert_close(results(*modules), results(theirs, theirs))


@pytest.mark.parametrize("kind", KINDS)
def test_each_batch_entry_has_its_distribution_and_its_key(kind, device):
    values = torch.tensor([[1.0, 2, 3], [4, 1, 0.5]], device=device)
    keys = split(key(1))
    samples = pickle.loads(pickle.dumps(make(ours, kind, values))).sample((300, 100), key=keys)
    for i in range(2):
        assert torch.equal(
            samples[:, :, i], make(ours, kind, values[i]).sample((300, 100), key=keys[i])
        )
        own = samples[:, :, i].cpu().long().numpy()
        if kind == "rate":
            pvalue = oracles.poisson_pvalue(own[..., 1].flatten(), values[i, 1].item())
        else:
            probs = make(theirs, kind, values[i]).probs.cpu()
            pvalue = oracles.chi_square_pvalue(np.bincount(own.flatten()), probs)
        assert pvalue > oracles.FALSE_ALARM


def test_log_probabilities_are_not_clamped():
    probs = torch.tensor([1, 1e-10, 0], requires_grad=True)
    log_probs = ours.Categorical(probs).log_prob(torch.tensor([1, 2]))
    assert log_probs.tolist() == pytest.approx([math.log(1e-10), -math.inf])
    log_probs[0].backward()
    assert probs.grad.tolist() == pytest.approx([-1, 1e10, -1])


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_half_precision_is_rounded_once(kind):
    uniform = make(ours, kind, torch.full((1000,), 100, dtype=torch.bfloat16))
    expected = torch.tensor(math.log(1000), dtype=torch.bfloat16)
    assert -uniform.log_prob(torch.tensor(3)) == uniform.entropy() == expected


@pytest.mark.parametrize(
    ("kind", "mask"), [("logits", -math.inf), ("logits", torch.finfo().min), ("probs", 0)]
)
def test_a_mask_changes_no_entropy_divergence_or_gradient(kind, mask):
    def results(module, values):
        values = torch.tensor(values, requires_grad=True)
        p, q = make(module, kind, values), make(module, kind, values[[1, 0, 2][: len(values)]])
        loss = 5 * p.entropy() + theirs.kl_divergence(p, q)
        return loss, torch.autograd.grad(loss, values)[0]

    (loss, gradient), expected = results(ours, [1.0, 2, mask]), results(theirs, [1.0, 2])
    assert_close((loss, gradient[:2]), expected)
    assert gradient.isfinite().all()


def test_a_divergence_from_a_masked_category_is_infinite():
    p, q = ours.Categorical(torch.ones(2)), ours.Categorical(torch.tensor([1.0, 0]))
    assert theirs.kl_divergence(p, q) == math.inf


def test_bad_parameters_are_refused():
    for arguments in [{}, {"probs": torch.tensor(1.0)}, {"probs": torch.tensor([2.0, -1])}]:
        with pytest.raises(ValueError, match="probs"):
            # Any earlier use of torch.compile turns validation off by default.
            ours.Categorical(**arguments, validate_args=True)
    with pytest.raises(ValueError, match=r"logits\[1\] is nan"):
        ours.Categorical(logits=torch.tensor([0, math.nan]), validate_args=False).sample()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rate", [1e-30, 0.3, 26, 49.5, 99, 1e5, 1e6, 1e7, 1e12, 1e18])
def test_poisson_log_probabilities_and_gradients_at_any_rate(rate, dtype):
    near = [max(0, round(rate + z * rate**0.5)) for z in (-5, 0, 0.7, 5)]
    counts = torch.tensor([0, 1, 49, 50, int(3 * rate), *near], dtype=dtype)
    rates = torch.full_like(counts, rate, requires_grad=True)
    log_probs = ours.Poisson(rates).log_prob(counts)
    log_probs.sum().backward()
    with mpmath.workdps(60):
        lam, ks = mpmath.mpf(rates[0].item()), [mpmath.mpf(k) for k in counts.tolist()]
        expected = [float(k * mpmath.log(lam) - lam - mpmath.loggamma(k + 1)) for k in ks]
        slopes = [float(k / lam - 1) for k in ks]
    precision = 6e-7 if dtype is torch.float32 else 2e-7 if rate > 1e7 else 1e-12
    assert log_probs.tolist() == pytest.approx(expected, rel=precision, abs=0)
    assert rates.grad.tolist() == pytest.approx(slopes, rel=1e-6, abs=1e-14)


def test_poisson_at_rate_zero():
    rate = torch.zeros(2, requires_grad=True)
    log_probs = ours.Poisson(rate).log_prob(torch.tensor([0, 1]))
    assert log_probs.tolist() == [0, -math.inf]
    log_probs.sum().backward()
    assert rate.grad[0] == -1


@pytest.mark.parametrize("first", [ours, theirs])
@pytest.mark.parametrize("second", [ours, theirs])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_divergence_is_not_misled_by_torchs_clamped_logits(first, second, shape):
    p, q = (module.Categorical(torch.tensor([0.5, 0.5, 0])) for module in (first, second))
    assert p.logits[0] == q.logits[0]  # Once it has both tensors, torch's expand prefers logits.
    assert not theirs.kl_divergence(p.expand(shape), q.expand(shape)).any()


@pytest.mark.parametrize("modules", [(ours, ours), (ours, theirs), (theirs, ours)])
def test_the_divergence_of_close_large_rates(modules):
    p, q = modules[0].Poisson(1e7), modules[1].Poisson(1e7 + 1000)
    assert theirs.kl_divergence(p, q).item() == pytest.approx(1000 - 1e7 * math.log1p(1e-4))


def test_a_number_beside_integers_is_not_truncated():
    whole = torch.tensor([3, 8])
    assert ours.Normal(whole, 2.5).stddev.tolist() == [2.5, 2.5]
    assert ours.Gamma(whole, 0.5).mean.tolist() == [6, 16]
    assert ours.Beta(0.5, whole).mean.tolist() == pytest.approx([1 / 7, 1 / 17])
    for build in (ours.Normal, ours.Gamma, ours.Beta, lambda x, _: ours.Dirichlet(x)):
        model, twin = build(whole, whole), build(whole.float(), whole.float())
        draws = model.sample((3,), key=key(1))
        assert torch.equal(draws, twin.sample((3,), key=key(1)))
        assert torch.equal(model.log_prob(draws), twin.log_prob(draws))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "alpha", [[2.0] * 3, [0.01] * 3, [0.5] * 3000], ids=["dense", "sparse", "long"]
)
def test_a_dirichlet_scores_its_own_draws_and_refuses_others(alpha, dtype, real_device):
    alpha = torch.tensor(alpha, device=real_device)
    draws = ours.Dirichlet(alpha.to(dtype)).sample((600,), key=key(2))
    for concentration in (alpha, alpha.to(dtype)):
        model = ours.Dirichlet(concentration, validate_args=True)
        assert model.log_prob(draws).isfinite().all()
        assert model.log_prob(draws.double()).isfinite().all()
        with pytest.raises(ValueError, match="within the support"):
            model.log_prob(draws * 0.98)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ours.Beta(1, -2, False).sample(),
            r"^Beta: concentration1 and concentration0 must",
        ),
        (lambda: ours.Normal(0, -1, False).sample(), r"^Normal: loc and scale .* scale is -1"),
        (lambda: ours.Gamma(-1, 1, False).rsample(), r"^Gamma: .* but concentration is -1"),
        (lambda: ours.Poisson(-1, False).sample(), r"^Poisson: a rate must .* but rate is -1"),
        (
            lambda: ours.Dirichlet(-torch.ones(2), False).sample(),
            r"^Dirichlet: a concentration must .* but concentration\[0\] is -1",
        ),
        (
            lambda: ours.Binomial(3, 2, None, False).sample(),
            r"^Binomial: total_count .* probs is 2",
        ),
        (
            lambda: ours.Categorical(torch.zeros(2), validate_args=False).sample(),
            r"^Categorical: probs has no positive weight",
        ),
    ],
)
def test_draws_are_checked_without_validation_and_errors_use_the_names_given(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("loc", [1_700_000_050, torch.tensor([1_700_000_050])], ids=type)
@pytest.mark.parametrize("scale", [10, 10.0])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_a_timestamp_is_not_rounded_to_float32(loc, scale, dtype):
    model, later = ours.Normal(loc, scale), torch.tensor([1_700_000_080], dtype=dtype)
    assert model.mean.item() == 1_700_000_050
    assert model.log_prob(later).item() == pytest.approx(-4.5 - math.log(10 * math.tau**0.5))
    for value in (later, later.item()):
        assert model.cdf(value).item() == pytest.approx(float(mpmath.ncdf(3)))
    assert theirs.kl_divergence(model, ours.Normal(later, 10)).item() == pytest.approx(4.5)


def test_a_quantile_is_as_fine_as_a_float64_mean():
    model = ours.Normal(torch.tensor(1.7e9, dtype=torch.float64), 10)
    for level in (0.975, torch.tensor([0.975])):
        assert model.icdf(level).item() - 1.7e9 == pytest.approx(19.6, abs=1e-3)


def test_a_probability_that_would_round_to_one_is_refused():
    with pytest.raises(
        ValueError, match=r"probs is 0\.99999999, which .* rounds to 1\. Pass logits"
    ):
        ours.Binomial(10, 1 - 1e-8)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_under_autocast_a_beta_policy_has_an_unbiased_gradient(dtype):
    b = torch.full((2**16,), 0.3125, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype):
        policy = ours.Beta(2, b)
        actions = policy.sample(key=key(3))
        ((actions - 0.5) * policy.log_prob(actions)).sum().backward()
    assert b.grad.double().mean().item() == pytest.approx(-2 / 2.3125**2, rel=0.1)
