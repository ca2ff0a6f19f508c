"""What `sample_poisson` accepts, returns and refuses."""

import math

import pytest
import torch

from tests.support import FLOATS, SIGNED, UNSIGNED, assert_same
from torchmx import sample_poisson
from torchmx.random import key


@pytest.mark.parametrize("dtype", FLOATS + SIGNED + UNSIGNED)
def test_any_input_dtype_gives_the_counts_of_its_values(dtype, device):
    lam = (torch.rand(3000, device=device) ** 4 * 127).to(dtype)
    counts = sample_poisson(lam, 2, key=key(1, device))
    assert counts.dtype == torch.float32
    assert_same(counts, sample_poisson(lam.double(), 2, key=key(1, device)))


def test_every_finite_half_is_read_right(device):
    for dtype in (torch.float16, torch.bfloat16):
        lam = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
        lam = torch.stack([lam, lam], 1)[:, 0]
        counts = sample_poisson(lam, key=key(1, device), check=False)
        assert_same(
            counts, sample_poisson(lam.double(), (), "float32", key=key(1, device), check=False)
        )


@pytest.mark.parametrize("dtype", FLOATS + SIGNED + UNSIGNED)
def test_any_output_dtype_holds_the_rounded_count(dtype, device):
    limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    lam = min(limit / 2, 1e15) ** torch.rand(4000, dtype=torch.float64, device=device)
    exact = sample_poisson(lam, dtype=torch.int64, key=key(2, device)).double()
    expected = exact
    if dtype.is_floating_point:
        # Rounded once. torch's own cast to half precision goes through float32 and rounds twice.
        exponent = torch.frexp(exact).exponent + round(math.log2(torch.finfo(dtype).eps)) - 1
        unit = torch.tensor([2.0**e for e in exponent.tolist()], dtype=torch.float64, device=device)
        expected = (exact / unit).round() * unit
    counts = sample_poisson(lam, dtype=dtype, key=key(2, device))
    assert counts.dtype == dtype
    assert_same(counts.double(), expected)


def test_a_bfloat16_rate_gives_odd_counts_too(device):
    counts = sample_poisson(torch.tensor(1000, dtype=torch.bfloat16, device=device), 5000)
    assert set(range(980, 1020)) <= set(counts.tolist())


def test_a_zero_rate_gives_zero(device):
    lam = torch.tensor([0.0, -0.0, 1e-45], device=device)
    assert not sample_poisson(lam, 3).any()
    assert not sample_poisson(lam, 3000).any()


def test_counts_carry_no_gradient(device):
    lam = torch.ones(3, device=device, requires_grad=True)
    assert not sample_poisson(lam).requires_grad
    assert not torch.ops.torchmx.sample_poisson(lam).requires_grad


BAD_RATES = [(math.inf, "inf"), (1e19, "1e\\+19"), (math.nan, "nan"), (-1e-7, "-1e-07")]


@pytest.mark.parametrize(("rate", "shown"), BAD_RATES)
@pytest.mark.parametrize("shape", [(), 0, 3, 700])
def test_the_first_bad_rate_is_named_with_its_place(rate, shown, shape, device):
    image = torch.rand(3, 8, 9, device=device) * 30
    image[1, 7, 2], image[2, 5, 5] = rate, -1
    with pytest.raises(ValueError, match=rf"lam\[1, 7, 2\] is {shown}"):
        sample_poisson(image, shape)


@pytest.mark.parametrize(
    ("rate", "dtype"), [(-1e-300, torch.float64), (1.0000001e18, torch.float64), (-1, torch.int8)]
)
def test_barely_bad_rates_are_refused(rate, dtype, device):
    with pytest.raises(ValueError, match="between 0 and 1e18, but lam is"):
        sample_poisson(torch.tensor(rate, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", FLOATS + SIGNED)
def test_unchecked_bad_rates_mark_only_their_own_counts(dtype, device):
    lam = torch.rand(2000, device=device) * 50
    expected = sample_poisson(lam, 2, dtype, key=key(3, device))
    bad = [0, 7, 1000, 1999]
    lam[bad] = torch.tensor([rate for rate, _ in BAD_RATES], device=device)
    expected[bad] = math.nan if dtype.is_floating_point else -1
    assert_same(sample_poisson(lam, 2, dtype, key=key(3, device), check=False), expected)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.int8, 127), (torch.float16, 65504), (torch.int32, 2**31 - 1)]
)
@pytest.mark.parametrize("draws", [100, 5000])
def test_a_count_past_the_range_of_the_dtype_is_bad(dtype, largest, draws, device):
    lam = torch.tensor([1.0, largest], device=device)
    with pytest.raises(ValueError, match=rf"lam\[1\] is .* past the range of {dtype}"):
        sample_poisson(lam, draws, dtype)
    exact = sample_poisson(lam, draws, torch.int64, key=key(4, device))
    marked = sample_poisson(lam, draws, dtype, key=key(4, device), check=False)
    assert_same(~(marked >= 0), exact > largest)


def test_out_supplies_the_dtype(device):
    lam, out = torch.ones(5, device=device), torch.empty(5, dtype=torch.int16, device=device)
    assert sample_poisson(lam, out=out, key=key(5, device)) is out
    assert_same(out, sample_poisson(lam, dtype="int16", key=key(5, device)))


def test_noise_in_place_is_right_and_a_refusal_loses_nothing(device):
    image = torch.rand(5000, device=device) * 300
    expected = sample_poisson(image, key=key(6, device))
    assert_same(sample_poisson(image, out=image, key=key(6, device)), expected)
    image[-1] = expected[-1] = -1
    with pytest.raises(ValueError, match=r"lam\[4999\] is -1"):
        sample_poisson(image, out=image)
    assert_same(image, expected)
