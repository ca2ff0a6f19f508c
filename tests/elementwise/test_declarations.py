"""What a declaration gives every elementwise sampler: broadcasting, keys, errors and gradients."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import torchmx
from tests.support import assert_same, layouts_of
from torchmx import NumpyScope, sample_exponential, sample_poisson, sample_uniform
from torchmx.random import key, split

OF_NUMBERS = {
    "poisson": lambda *rest, **k: sample_poisson(4, *rest, **k),
    "exponential": lambda *rest, **k: sample_exponential(np.float32(0.5), *rest, **k),
    "uniform": lambda *rest, **k: sample_uniform(-1, 2.5, *rest, **k),
    "normal": lambda *rest, **k: torchmx.sample_normal(-1, 2.5, *rest, **k),
    "gamma": lambda *rest, **k: torchmx.sample_gamma(0.5, 2, *rest, **k),
    "negative_binomial": lambda *rest, **k: torchmx.sample_negative_binomial(2, 0.1, *rest, **k),
}


@given(
    shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=7),
    shape=st.sampled_from([(), (1,), (3,), (2, 0), (70,)]),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]),
)
def test_parameters_broadcast(shapes, shape, dtype, device):
    low, high = (torch.rand(s, device=device) + i * 2 for i, s in enumerate(shapes.input_shapes))
    whole = [x.expand(shapes.result_shape).contiguous() for x in (low, high)]
    expected = sample_uniform(*whole, shape, dtype, key=key(1))
    assert expected.shape == shapes.result_shape + shape
    assert_same(sample_uniform(low, high, shape, dtype, key=key(1)), expected)
    assert_same(torch.ops.torchmx.sample_uniform(low, high, shape, dtype, key=key(1)), expected)


def test_strides_and_more_dimensions_than_a_kernel_takes_change_nothing(device):
    low, high = -torch.rand((2, 1) * 9, device=device), torch.rand((1, 2) * 9, device=device)
    whole = [x.contiguous() for x in torch.broadcast_tensors(low, high)]
    expected = sample_uniform(*whole, key=key(2))
    for other in (low, *layouts_of(low)):
        assert_same(sample_uniform(other, high, key=key(2)), expected)


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_with_numbers_each_key_gives_its_own_draws(name, device):
    draw, keys = OF_NUMBERS[name], split(split(key(3, device), 2), 3)
    together = draw((4, 5), key=keys)
    assert (together.shape, together.device) == ((2, 3, 4, 5), keys.device)
    assert_same(together[1, 2], draw((4, 5), key=keys[1, 2]))
    assert_same(torch.vmap(lambda own: draw((4, 5), key=own))(keys), together)
    assert draw().shape == () and draw(key=keys[:0]).shape == (0, 3)
    with torch.device("meta"):
        assert draw(3).is_meta


def test_a_number_a_0_dim_tensor_and_a_full_one_give_the_same_draws(device):
    rate = torch.tensor(1e9 + 0.1, dtype=torch.float64, device=device)
    for sample in (sample_poisson, sample_exponential):
        expected = sample(rate.expand(1100), dtype=np.float64, key=key(4, device))
        for lam in (rate, rate.item()):
            assert_same(sample(lam, 1100, np.dtype("float64"), key=key(4, device)), expected)


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_the_legacy_scope_has_no_0_dim_result(name):
    with NumpyScope.disableNumpyShape():
        assert OF_NUMBERS[name]().shape == (1,) and OF_NUMBERS[name]((2, 2)).shape == (2, 2)
        with pytest.raises(ValueError, match=r"sample_uniform: high has shape \(\)"):
            sample_uniform(0, torch.tensor(1.0))


def test_out_gives_the_dtype_and_may_be_a_parameter(device):
    high = torch.rand(2000, dtype=torch.float64, device=device)
    expected = sample_uniform(0, high, dtype="float64", key=key(5))
    assert_same(sample_uniform(0, high, out=torch.empty_like(high), key=key(5)), expected)
    assert_same(sample_uniform(0, high, out=high, key=key(5)), expected)


def test_one_trial_too_many_is_not_rounded_away(device):
    for n in (2**53 + 1, torch.tensor([5, 2**53 + 1], device=device)):
        with pytest.raises(ValueError, match="is 9007199254740993"):
            torchmx.sample_binomial(n, 0.5)
        with pytest.raises(ValueError, match="is 9007199254740993"):
            torchmx.sample_counts(n, torch.ones(2, device=device))


def test_the_builders():
    low, high, options = torch.zeros(2), torch.ones(2), {"key": key(6)}
    built = torchmx.sample_uniformParam(low, high).setShape(3).setDtype("float64")
    assert built.getLow() is low and built.getHigh() is high
    assert_same(built.invoke(**options), sample_uniform(low, high, 3, "float64", **options))
    built = torchmx.sample_exponentialParam(high).setShape(3)
    assert built.getLam() is high
    assert_same(built.invoke(**options), sample_exponential(high, 3, **options))


@pytest.mark.parametrize(
    ("sample", "parameters", "dtype", "message"),
    [
        (sample_exponential, [[1, 0]], None, r"must be positive and finite, but lam\[1\] is 0"),
        (sample_exponential, [[1, math.inf]], None, r"but lam\[1\] is inf"),
        (sample_exponential, [[1, -1e-300]], None, r"but lam\[1\] is -1e-300"),
        (sample_exponential, [[1, 1e-12]], "float16", r"1e-12, and a draw .* torch.float16"),
        (sample_exponential, [[1, 5e-324]], "float64", r"and a draw .* torch.float64"),
        (sample_uniform, [[0, 2], 1], None, r"low <= high, but low\[1\] is 2 and high is 1\."),
        (sample_uniform, [0, [1, math.nan]], None, r"low is 0 and high\[1\] is nan"),
        (sample_uniform, [[0, -math.inf], [1]], None, r"low\[1\] is -inf and high\[0\] is 1"),
        (sample_uniform, [[0, 1 + 1e-12], 1], None, r"is 1.000000000001 and high is 1\b"),
        (
            sample_uniform,
            [[0, 1.0001], 1.0002],
            "float16",
            "torch.float16 has no number in that range",
        ),
        (sample_uniform, [0, [1, 1e60]], None, "is past them all"),
        (torchmx.sample_normal, [0, [1, -1]], None, r"mu is 0 and sigma\[1\] is -1"),
        (torchmx.sample_normal, [[0, 1e6], 1], "float16", "past the range of torch.float16"),
        (torchmx.sample_gamma, [[1, 0], 1], None, r"positive and finite, but alpha\[1\] is 0"),
        (torchmx.sample_gamma, [9, [1, 1e40]], None, "Use a wider dtype, or log=True"),
        (torchmx.sample_beta, [1, [1, math.inf]], None, r"b\[1\] is inf"),
        (torchmx.sample_binomial, [[3, 2.5], 0.5], "float32", r"whole number .* n\[1\] is 2.5"),
        (torchmx.sample_binomial, [3, [1, 1 + 1e-12]], "float32", r"p\[1\] is 1.000000000001"),
        (torchmx.sample_binomial, [[3, 1e6], 0.5], "float16", "every count, which ends at 2048"),
        (torchmx.sample_negative_binomial, [1, [1, 0]], None, r"above 0 .* p\[1\] is 0"),
        (torchmx.sample_negative_binomial, [50, [1, 1e-30]], None, "its mean is past 1e18"),
        (torchmx.sample_generalized_negative_binomial, [1, [0, -1]], None, r"alpha\[1\] is -1"),
        (torchmx.sample_dirichlet, [[[1, 1], [1, -1]]], None, r"but alpha\[1, 1\] is -1"),
        (torchmx.sample_dirichlet, [[[1, 1], [0, 0]]], None, r"alpha\[1\] has no positive conc"),
        (torchmx.sample_counts, [[1, -1], [1, 1]], "float32", r"but total\[1\] is -1"),
        (torchmx.sample_counts, [1, [[1, 1], [1, -1]]], "float32", r"weights\[1, 1\] is -1"),
        (torchmx.sample_counts, [1, [[1, 1], [0, 0]]], "float32", "no positive weight"),
        (torchmx.sample_counts, [1, [[1, 1], [1e308, 1e308]]], "float32", "Scale it down"),
        (torchmx.sample_counts, [[1, 1e6], [1, 1]], "float16", "every count, which ends at 2048"),
    ],
)
def test_a_bad_value_is_named_or_marked(sample, parameters, dtype, message, device):
    parameters = [
        torch.tensor(x, dtype=torch.float64, device=device) if type(x) is list else x
        for x in parameters
    ]
    with pytest.raises(ValueError, match=f"{sample.__name__}: .*{message}"):
        sample(*parameters, 50, dtype)
    marked = sample(*parameters, 50, dtype, check=False).isnan()
    assert not marked[0].any() and marked[1].all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sample_uniform(torch.ones(2), torch.ones(3)), ValueError, r"high has shape \(3,"),
        (lambda: sample_uniform(0, 1, dtype="int32"), TypeError, "must be a float.*torch.int32"),
        (lambda: sample_uniform(0, "1"), TypeError, "high must be a tensor or a number"),
        (lambda: sample_uniform(False, 1), TypeError, "low must be .* type bool"),
        (lambda: sample_uniform(0, 10**400), ValueError, "does not fit in 64 bits"),
        (lambda: sample_uniform(0, torch.ones(1) * 1j), TypeError, "high must hold .*complex64"),
        (lambda: sample_uniform(1, 0, 0), ValueError, "low is 1 and high is 0"),
        (lambda: sample_uniform(0, 1, dtype=np.floating), TypeError, "or a NumPy dtype"),
        (
            lambda: sample_uniform(torch.ones(2), torch.ones(2, device="meta")),
            ValueError,
            "high is on meta, but low is on cpu",
        ),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=f"sample_uniform: .*{message}"):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_gradients_are_those_of_the_inverse_and_change_no_draw(dtype, device):
    low = torch.tensor([[1000.0], [-2]], device=device, requires_grad=True)
    high = torch.tensor([1000.0, 1004, 5e4], device=device, requires_grad=True)
    drawn = sample_uniform(low, high, 500, dtype, key=key(7))
    assert_same(drawn.detach(), sample_uniform(low.detach(), high.detach(), 500, dtype, key=key(7)))
    drawn.sum().backward()
    u = sample_uniform(0, 1, (2, 3, 500), key=key(7, device))
    torch.testing.assert_close(low.grad[:, 0], (1 - u).sum((1, 2)))
    torch.testing.assert_close(high.grad, u.sum((0, 2)))

    waits = sample_exponential(high, 500, dtype, key=key(7))
    assert_same(waits.detach(), sample_exponential(high.detach(), 500, dtype, key=key(7)))
    (slope,) = torch.autograd.grad(waits.sum(), high)
    unrounded = sample_exponential(high, 500, key=key(7))
    torch.testing.assert_close(slope, -unrounded.sum(1) / high, rtol=1e-5, atol=0)


def test_a_0_dim_parameter_gets_the_gradient_of_every_keys_draws():
    high, keys = torch.tensor(2.0, requires_grad=True), split(key(8), 5)
    drawn = sample_uniform(0, high, 3, key=keys)
    drawn.sum().backward()
    torch.testing.assert_close(high.grad, drawn.detach().sum() / 2)


def test_the_second_derivative_and_forward_mode():
    def draw(low, lam):
        options = {"shape": 2, "dtype": "float64", "key": key(9)}
        return sample_uniform(low, lam + 2, **options) * sample_exponential(lam, **options)

    inputs = [(torch.rand(s, dtype=torch.float64) + 0.5).requires_grad_() for s in [(2, 1), (3,)]]
    assert torch.autograd.gradcheck(draw, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(draw, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("bad", [-1.0, 0.0, float("inf")])
def test_a_marked_draw_leaves_a_shared_gradient_alone(bad):
    shift = torch.zeros((), requires_grad=True)
    rates = torch.tensor([1.0, bad, 2.0])
    draws = sample_exponential(shift + rates, 2, check=False)
    assert draws.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
    draws[::2].sum().backward()
    torch.testing.assert_close(shift.grad, -(draws.detach()[::2] / rates[::2, None]).sum())
