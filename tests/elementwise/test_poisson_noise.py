"""`torchmx.nn.PoissonNoise`."""

import math
import operator

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests import oracles
from tests.support import FLOATS, assert_same
from torchmx import sample_poisson
from torchmx.nn import PoissonNoise
from torchmx.random import key, split


def test_the_result_is_counts_over_the_peak(device):
    x = torch.rand(100_000, dtype=torch.float64, device=device)
    counts = (PoissonNoise(32)(x, key(1)) * 32).cpu().numpy()
    assert (counts == counts.round()).all()
    assert oracles.mixed_poisson_pvalue(counts, x.cpu().numpy() * 32) > oracles.FALSE_ALARM


@pytest.mark.parametrize("dtype", FLOATS)
def test_channels_last_is_kept_and_changes_no_value(dtype, device):
    x, layer, keys = (
        torch.rand(2, 3, 8, 5, device=device).to(dtype),
        PoissonNoise(1e5),
        split(key(2)),
    )
    noisy = layer(x.contiguous(memory_format=torch.channels_last), keys)
    assert noisy.is_contiguous(memory_format=torch.channels_last) and noisy.dtype == dtype
    assert_same(noisy, layer(x, keys))
    assert_same(noisy[1], layer(x[1], keys[1]))
    torch.testing.assert_close(noisy, x, rtol=0, atol=0.03)


def test_the_gradient_passes_straight_through_and_eval_mode_adds_nothing():
    x, layer = torch.rand(9, requires_grad=True), PoissonNoise(3)
    layer(x).backward(torch.arange(9.0))
    assert_same(x.grad, torch.arange(9.0))
    assert layer.eval()(x) is x


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16, torch.int64])
def test_an_integer_image_is_refused(dtype):
    with pytest.raises(TypeError, match=rf"PoissonNoise: .*{dtype}\. Pass x / 255"):
        PoissonNoise(10)(torch.ones(3, 4, 4, dtype=dtype))


class DividingAsCuda(TorchFunctionMode):
    """torch's CUDA kernel multiplies by the reciprocal of a divisor that is a Python number."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("div", "__truediv__") and isinstance(arguments[1], float):
            return arguments[0] * (1 / arguments[1])
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("peak", [30.0, 77.7])
def test_the_division_by_the_peak_is_rounded_as_the_cpus(peak, dtype, real_device):
    x = torch.rand(999, dtype=dtype)
    counts = sample_poisson(x * peak, dtype=dtype, key=key(1))
    with DividingAsCuda():
        noisy, rough = PoissonNoise(peak)(x.to(real_device), key(1)), counts / peak
    assert_same(noisy, counts / peak)
    assert not torch.equal(rough, counts / peak)


def test_code_compiled_for_a_gpu_divides_by_a_float64_tensor():
    """Triton's float32 division is approximate. Inductor makes one by a number a product."""
    divisors = []

    def backend(graph, inputs):
        divisors.extend(x.args[1] for x in graph.graph.nodes if x.target is operator.truediv)
        return graph

    torch.compile(PoissonNoise(30), backend=backend, fullgraph=True)(torch.ones(3, device="meta"))
    assert [x.meta["example_value"].dtype for x in divisors] == [torch.float64]


def test_bad_values_are_named():
    for peak in (0, -1, math.inf, math.nan):
        with pytest.raises(ValueError, match=f"peak must be positive and finite, but is {peak}"):
            PoissonNoise(peak)
    with pytest.raises(ValueError, match=r"PoissonNoise: .*\(x \* peak\)\[0, 1\] is -2e-07"):
        PoissonNoise(2)(torch.tensor([[0, -1e-7]]))


@pytest.mark.parametrize("shape", [(2**19 + 5,), (3, 2, 300, 1000), (700, 3, 9, 31)], ids=str)
@pytest.mark.parametrize("keyed", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_input_gets_the_noise_of_the_formula(shape, keyed, dtype):
    x = (torch.rand(shape) * 3).to(dtype)
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    keys, peaks = split(key(3), len(x)) if keyed else key(3), torch.rand(len(x)) * 9 + 1
    for given, peak in [(None, 7.0), (peaks, peaks.view(-1, *[1] * (x.dim() - 1)))]:
        noisy = PoissonNoise(7)(x, keys, peak=given)
        expected = sample_poisson(x.float() * peak, key=keys) / peak
        assert_same(noisy, expected.to(dtype))
        assert noisy.stride() == x.stride()


@pytest.mark.parametrize("size", [9, 2**18])
def test_clamping_stops_at_one_and_keeps_the_gradient(size):
    x, pull = torch.rand(3, size, requires_grad=True), torch.randn(3, size)
    noisy = PoissonNoise(2, clamp=True)(x, key(4))
    assert_same(noisy.detach(), PoissonNoise(2)(x.detach(), key(4)).clamp(max=1))
    assert_same(torch.autograd.grad(noisy, x, pull)[0], pull)


def test_a_bad_pixel_of_a_large_input_is_named():
    x = torch.ones(3, 2**19)
    x[2, 77] = -1
    with pytest.raises(ValueError, match=r"PoissonNoise: .*\(x \* peak\)\[2, 77\] is -4"):
        PoissonNoise(4)(x)


@pytest.mark.parametrize(
    ("peak", "message"),
    [([1, 0], r"peak\[1\] is 0"), ([math.inf, 1], r"peak\[0\] is inf"), ([1, 1, 1], "leading")],
)
def test_a_bad_peak_of_an_image_is_named(peak, message):
    with pytest.raises(ValueError, match=f"PoissonNoise: .*{message}"):
        PoissonNoise()(torch.zeros(2, 3), peak=torch.tensor(peak))


def test_common_mistakes_are_told_the_way_out():
    noise, images = PoissonNoise(9), torch.ones(3, 4, 4)
    with pytest.raises(TypeError, match="Pass peaks as peak="):
        noise(images, torch.tensor([1.0, 2, 3]))
    with pytest.raises(ValueError, match=r"is -9\. Add noise before normalizing"):
        noise(-images)
