"""Binomial, NegativeBinomial and Multinomial at counts that torch's classes get wrong."""

import math

import mpmath
import pytest
import scipy.stats
import torch
from torch import distributions as theirs

from tests.elementwise.test_count_samplers import pvalue
from tests.oracles import FALSE_ALARM
from tests.support import assert_same
from torchmx import distributions as ours
from torchmx.random import key


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """The compiler turns it off for the whole process."""
    monkeypatch.setattr(theirs.Distribution, "_validate_args", True)


def exact_log_prob(is_negative, is_logits, total, x, k):
    p, q = (1 / (1 + mpmath.exp(-x)), 1 / (1 + mpmath.exp(x))) if is_logits else (x, 1 - x)
    failures = total if is_negative else total - k
    shift = 0 if is_negative else 1
    ways = mpmath.loggamma(k + failures + shift) - mpmath.loggamma(failures + shift)
    return ways - mpmath.loggamma(k + 1) + k * mpmath.log(p) + failures * mpmath.log(q)


@pytest.mark.parametrize("kind", [ours.Binomial, ours.NegativeBinomial])
@pytest.mark.parametrize("name", ["probs", "logits"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_probabilities_and_gradients_at_any_count(kind, name, dtype, device):
    is_negative, rows = kind is ours.NegativeBinomial, []
    for total in [1, 7, 300, 1e5, 1e8, 2.0**44] + [1e-6, 0.37] * is_negative:
        for p in (1e-9, 0.03, 0.5, 0.999):
            mean = total * p / (1 - p if is_negative else 1)
            deviation = math.sqrt(mean / (1 - p) if is_negative else mean * (1 - p))
            counts = {0, 1, *(max(round(mean + z * deviation), 0) for z in (-4, 0.5, 6))}
            x = p if name == "probs" else math.log(p / (1 - p))
            rows += [(total, x, k) for k in counts if is_negative or k <= total]
    totals, xs, counts = torch.tensor(rows, dtype=dtype, device=device).T.clone()
    leaves = totals.requires_grad_(), xs.requires_grad_()
    scores = kind(totals, **{name: xs}).log_prob(counts)
    found = torch.stack([scores, *torch.autograd.grad(scores.sum(), leaves)], -1).tolist()
    tolerance = 5e-6 if dtype is torch.float32 else 1e-9
    with mpmath.workdps(70):
        for row, (score, by_total, by_x) in zip(
            torch.stack([*leaves, counts], -1).tolist(), found, strict=True
        ):
            total, x, k = map(mpmath.mpf, row)

            def exact(total, x, k=k):
                return exact_log_prob(is_negative, name == "logits", total, x, k)

            assert abs(score - exact(total, x)) <= tolerance * abs(exact(total, x)), row
            # A slope crosses zero, so its error is judged by the square root of the curvature too.
            for slope, order in [(by_total, (1, 0)), (by_x, (0, 1))]:
                first, second = (
                    mpmath.diff(exact, (total, x), [n * i for i in order]) for n in (1, 2)
                )
                assert (
                    abs(slope - first) <= tolerance * (abs(first) + abs(second) ** 0.5) + 1e-14
                ), row


@pytest.mark.parametrize("total", [5, 10**4, 2**40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_multinomial_log_probabilities_at_any_total(total, dtype, device):
    probs = torch.tensor([0.5, 0, 0.125, 2**-20, 0.375 - 2**-20], dtype=dtype, device=device)
    model = ours.Multinomial(total, probs)
    counts = ours.Multinomial(total, probs.double()).sample((9,), key=key(1)).long()
    with mpmath.workdps(60):
        for row, score in zip(counts.tolist(), model.log_prob(counts).tolist(), strict=True):
            pairs = [(mpmath.mpf(k), p) for k, p in zip(row, probs.tolist(), strict=True) if p]
            exact = sum(k * mpmath.log(p) - mpmath.loggamma(k + 1) for k, p in pairs)
            exact += mpmath.loggamma(sum(k for k, _ in pairs) + 1)
            assert score == pytest.approx(
                float(exact), rel=1e-5 if dtype is torch.float32 else 1e-9
            )


def test_each_row_of_a_multinomial_has_its_own_total():
    totals, logits = torch.tensor([0, 3, 20]), torch.tensor([0.3, -math.inf, 1, -2]).double()
    model = ours.Multinomial(totals, logits=logits)
    counts = model.expand((2, 3)).sample((5,))
    assert counts.shape == (5, 2, 3, 4) and (counts.sum(-1) == totals).all()
    for i, total in enumerate(totals.tolist()[1:], 1):
        law, live = scipy.stats.multinomial(total, logits[[0, 2, 3]].softmax(0).numpy()), [0, 2, 3]
        assert model.entropy()[i].item() == pytest.approx(law.entropy())
        assert model.mean[i, live].tolist() == pytest.approx(law.mean())
        assert model.log_prob(counts)[0, 0, i].item() == pytest.approx(
            law.logpmf(counts[0, 0, i, live].numpy())
        )
    assert model.entropy()[0] == 0
    with pytest.raises(ValueError, match="within the support"):
        model.log_prob(counts.flip(2))


@pytest.mark.parametrize(
    ("model", "law"),
    [
        (ours.Binomial(1e9, torch.tensor(1e-7)), scipy.stats.binom(10**9, 1e-7)),
        (
            ours.Binomial(50, logits=torch.tensor(1.0)),
            scipy.stats.binom(50, 1 / (1 + math.exp(-1))),
        ),
        (ours.NegativeBinomial(2.5, torch.tensor(0.75)), scipy.stats.nbinom(2.5, 0.25)),
        (ours.NegativeBinomial(1e20, torch.tensor(1e-19)), scipy.stats.poisson(10)),
        (
            ours.NegativeBinomial(3, logits=torch.tensor(9.0)),
            scipy.stats.nbinom(3, 1 / (1 + math.exp(9))),
        ),
    ],
)
def test_draws_have_torchs_parameters(model, law):
    assert pvalue(model.sample((2**20,), key=key(2)), law) > FALSE_ALARM


def test_a_large_logit_keeps_its_rare_failures():
    model = ours.Binomial(2.0**52, logits=torch.tensor(37.5, dtype=torch.float64))
    failures = 2**52 - model.sample((2**18,), key=key(3))
    assert pvalue(failures, scipy.stats.poisson(2**52 * math.exp(-37.5))) > FALSE_ALARM


def test_counts_that_miss_the_total_are_impossible():
    probs, counts = torch.tensor([0.25, 0.75]), torch.tensor([[4.0, 6], [4, 8], [4, 9]])
    scores = ours.Multinomial(12, probs, validate_args=False).log_prob(counts)
    assert scores.isneginf().tolist() == [True, False, True]
    with pytest.raises(ValueError, match=r"sum to total_count, 12, .* leave total_count out"):
        ours.Multinomial(12, probs).log_prob(counts[:2])


def test_with_no_total_a_multinomial_scores_any_counts():
    probs, counts = torch.tensor([0.25, 0.75]), torch.tensor([[4.0, 6], [4, 8]])
    expected = [scipy.stats.binom(n, 0.25).logpmf(4) for n in (10, 12)]
    model = ours.Multinomial(probs=probs)
    assert model.expand((2,)).log_prob(counts).tolist() == pytest.approx(expected)
    assert model.total_count == model.sample().sum() == 1


def test_a_number_is_not_truncated_beside_integers():
    totals = torch.tensor([3, 5])
    assert_same(ours.Binomial(totals, 0.25).mean, totals * 0.25)
    assert_same(ours.NegativeBinomial(totals, 0.75).mean, totals * 3.0)


@pytest.mark.parametrize("value", [-1.0, 0.5, math.nan, math.inf, -1, 10])
def test_a_value_outside_the_support_is_refused_as_torch_refuses_it(value):
    values = torch.tensor([1, value])
    for name, arguments in [
        ("Poisson", [2.0]),
        ("Binomial", [9, 0.5]),
        ("NegativeBinomial", [2, 0.5]),
    ]:
        model = getattr(ours, name)(*arguments)
        if getattr(theirs, name)(*arguments).support.check(values).all():
            assert model.log_prob(values).isfinite().all()
            continue
        with pytest.raises(ValueError, match="within the support"):
            model.log_prob(values)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ours.Binomial(2.5, 0.5), "parameter total_count"),
        (lambda: ours.Binomial(2, 1.5), "parameter probs"),
        (lambda: ours.NegativeBinomial(2, logits=math.nan), "parameter logits"),
        (lambda: ours.NegativeBinomial(2, 0.5, 0.5), "either probs or logits"),
        (lambda: ours.Multinomial(2), "Multinomial: pass either"),
        (lambda: ours.Multinomial(torch.tensor([2, -1]), torch.ones(3)), "whole number"),
    ],
)
def test_a_bad_parameter_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
