"""No draw is silently too coarse for what was asked, and no count is rounded past its total."""

import math

import pytest
import torch

import torchmx
from tests.support import assert_same
from torchmx import distributions as ours
from torchmx.random import key

# Parameters that float32 resolves, and others that it does not.
CASES = [
    ("normal", (1e6, 1), (1.7e9, 10)),
    ("normal", (0, 1e-30), (0, 1e-60)),
    ("normal", (1.7e9 + 1, 0), (-1e7, 1)),
    ("uniform", (1e5, 1e5 + 1), (1.7e9, 1.7e9 + 600)),
    ("exponential", (1e30,), (1e50,)),
    ("gamma", (1e11, 1), (1e13, 1)),
    ("gamma", (1e-3, 1), (2, 1e-50)),
    ("log_gamma", (1e8, 1), (1e11, 1)),
    ("beta", (1e-3, 1e-3), (1e7, 1)),
    ("beta", (1, 1e30), (1e13, 1e13)),
    ("poisson", (1.6e7,), (1e9,)),
    ("negative_binomial", (1e6, 0.5), (1e9, 0.5)),
    ("generalized_negative_binomial", (1e6, 0.01), (1e10, 0.01)),
]
each_case = pytest.mark.parametrize(("name", "fine", "coarse"), CASES, ids=str)


def sampler(name, owner=torchmx):
    function = getattr(owner, f"sample_{name.removeprefix('log_')}")
    extra = {"log": True} if name.startswith("log_") else {}
    return lambda *given, **options: function(*given, **extra, **options)


def wide(*rows, device="cpu"):
    return torch.tensor(rows, dtype=torch.float64, device=device).squeeze(0).unbind(-1)


@each_case
def test_a_default_float32_that_is_too_coarse_is_an_error(name, fine, coarse, device):
    sample, options = sampler(name), {"key": key(1, device)}
    with pytest.raises(ValueError, match="dtype"):
        sample(*coarse, **options)
    rows = wide(*[fine] * 1500, coarse, fine, device=device)
    with pytest.raises(ValueError, match=r"\[1500\] is .*torch.float32.*dtype"):
        sample(*rows, **options)
    marked = sample(*rows, check=False, **options)
    assert marked.isnan().nonzero().tolist() == [[1500]]
    rounded = sample(*rows, dtype=torch.float32, **options)
    assert_same(marked[:1500], rounded[:1500])
    assert_same(sample(*rows, out=torch.empty_like(rounded), **options), rounded)


@each_case
def test_the_limit_is_near_where_draws_begin_to_repeat(name, fine, coarse):
    sample = sampler(name)
    spread = sample(*fine, 999, key=key(2)).unique().numel()
    assert spread > 50 or fine[-1] == 0 or fine[0] == 1e-3
    exact = sample(*coarse, 999, torch.float64, key=key(2))
    error = (exact.float() - exact).abs().mean()
    assert error > (1 if "poisson" in name or "binomial" in name else exact.std() / 200)


@pytest.mark.usefixtures("fresh_compiler")
@each_case
def test_ops_and_compiled_code_refuse_the_same(name, fine, coarse):
    compiled = torch.compile(sampler(name), fullgraph=True, backend="aot_eager")
    for sample, as_given in [(sampler(name, torch.ops.torchmx), wide), (compiled, lambda x: x)]:
        expected = sampler(name)(*fine, key=key(3))
        assert_same(sample(*as_given(fine), key=key(3)), expected)
        with pytest.raises(ValueError, match="dtype"):
            sample(*as_given(coarse), key=key(3))


@pytest.mark.usefixtures("fresh_compiler")
def test_float32_parameters_ask_for_no_more_than_float32():
    compiled = torch.compile(torchmx.sample_normal, fullgraph=True, backend="aot_eager")
    for sample in (torchmx.sample_normal, compiled):
        assert sample(torch.tensor(1.7e9), 10) == 1.7e9
    assert torchmx.sample_poisson(torch.tensor(1e9)) > 2**24
    assert ours.Poisson(torch.tensor(1e9)).sample() > 2**24
    assert ours.Binomial(torch.tensor(1e9), torch.tensor(1.0)).sample() == 1e9


def test_a_normal_keeps_a_number_that_float32_would_move_by_many_scales():
    draws = ours.Normal(1.7e9, 10).sample((999,), key=key(6))
    assert draws.dtype is torch.float64 and 9 < draws.std() < 11


def test_wide_integers_and_rows_are_checked_too(device):
    with pytest.raises(ValueError, match="too coarse"):
        torchmx.sample_normal(
            torch.tensor(1700000000, device=device), torch.ones((), device=device)
        )
    rows = torch.tensor([[1, 2], [1e14, 1e14]], dtype=torch.float64, device=device)
    with pytest.raises(ValueError, match=r"alpha\[1, 0\] is 1e\+14, .* dtype=torch.float64"):
        torchmx.sample_dirichlet(rows)
    assert torchmx.sample_dirichlet(rows, check=False).isnan().tolist() == [[False] * 2, [True] * 2]


@pytest.mark.parametrize(
    "model",
    [
        ours.Normal(torch.tensor([1700000000]), torch.tensor([10.0])),
        ours.Normal(torch.tensor([1700000000]), 10.0),
        ours.Gamma(1e14, 1),
        ours.Beta(1e8, 1),
        ours.Poisson(1e9),
        ours.NegativeBinomial(1e9, 0.5),
    ],
    ids=repr,
)
def test_a_class_of_numbers_or_wide_integers_refuses_the_same(model):
    for each in (model, model.expand((2, 1))):
        with pytest.raises(ValueError, match=rf"^{type(model).__name__}: .*a wider dtype"):
            each.sample()


@pytest.mark.parametrize(
    ("dtype", "total"), [(torch.bfloat16, 259), (torch.float16, 2051), (torch.float32, 123456789)]
)
@pytest.mark.parametrize("as_given", [int, torch.tensor])
def test_a_count_is_never_rounded_past_its_total(dtype, total, as_given, device):
    sure, n = torch.tensor(1, dtype=dtype, device=device), as_given(total)
    row, rare = torch.stack([sure, sure * 0]), torch.full_like(sure, 100 / total)
    certain = [ours.Binomial(n, sure), ours.Binomial(n, logits=sure * 99), ours.Multinomial(n, row)]
    for draw in [
        lambda **options: torchmx.sample_binomial(n, sure, (), dtype, **options),
        lambda **options: torchmx.sample_counts(n, row, (), dtype, **options),
        *(model.sample for model in certain),
    ]:
        with pytest.raises(ValueError, match=f"{dtype} holds every count.*wider dtype"):
            draw()
        assert draw(check=False).isnan().any()
    for model in (ours.Binomial(n, rare), ours.Binomial(n, logits=rare.logit())):
        assert 50 < model.sample(key=key(4)) < 150
    assert certain[0].mode.item() <= total
    assert certain[0].log_prob(total) == 0
    assert certain[0].log_prob(torch.tensor(total - 1, device=device)) == -math.inf
    with pytest.raises(ValueError, match="total_count is past"):
        certain[0].enumerate_support()


def test_the_rows_of_a_large_total_may_hold_small_counts(device):
    logits = torch.zeros(500, dtype=torch.bfloat16, device=device)
    model = ours.Multinomial(5001, logits=logits)
    counts = model.sample((3,), key=key(5))
    assert (
        counts.double().sum(-1).tolist() == [5001] * 3 and model.log_prob(counts).isfinite().all()
    )
