"""The behaviour that every sampler shares: shapes, keys, generators, strides and `out`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FLOATS, assert_same, layouts_of
from torchmx import sample_multinomial, sample_poisson
from torchmx.random import key, split


@pytest.fixture(params=[sample_poisson, sample_multinomial], ids=lambda f: f.__name__)
def sample(request):
    return request.param


def input_for(sample, batch, device, categories=11):
    shape = tuple(batch) if sample is sample_poisson else (*batch, categories)
    return 0.01 + 30 * torch.rand(shape, device=device)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize(
    ("shape", "added"),
    [((), ()), (1, (1,)), (0, (0,)), ([4, 5], (4, 5)), (torch.Size([2]), (2,)), (np.int8(3), (3,))],
)
def test_shape_is_appended_to_the_batch_shape(sample, batch, shape, added, device):
    assert sample(input_for(sample, batch, device), shape).shape == batch + added


@given(
    batch=st.lists(st.sampled_from([1, 2, 3, 5]), min_size=1, max_size=3),
    draws=st.sampled_from([1, 2, 3, 13, 40, 701]),
    categories=st.sampled_from([1, 6, 300]),
    data=st.data(),
)
def test_each_row_follows_its_own_key(sample, device, batch, draws, categories, data):
    keyed = batch[: data.draw(st.integers(1, len(batch)))]
    keys = split(key(7, device), int(np.prod(keyed))).view(*keyed, 2)
    inputs = input_for(sample, batch, device, categories)
    together = sample(inputs, draws, key=keys)
    for place in list(np.ndindex(*keyed))[-4:]:
        assert_same(together[place], sample(inputs[place], draws, key=keys[place]))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32])
@pytest.mark.parametrize(("categories", "draws"), [(5, 1), (1100, 2), (300, 600)])
def test_strides_do_not_change_the_samples(sample, dtype, categories, draws, device):
    inputs = (1 + input_for(sample, (3, 7) if draws > 1 else (3, 37, 11), device, categories)).to(
        dtype
    )
    expected = sample(inputs, draws, key=key(8, device))
    for other in layouts_of(inputs):
        assert_same(sample(other, draws, key=key(8, device)), expected)
    repeated = inputs[:1].expand_as(inputs)
    assert_same(
        sample(repeated, draws, key=key(8, device)),
        sample(repeated.contiguous(), draws, key=key(8, device)),
    )


def test_many_dimensions_strided_keys_and_lazy_negation(sample, device):
    inputs = input_for(sample, (2,) * 17, device, 2)
    keys = split(key(9, device))
    expected = sample(inputs, key=keys)
    assert_same(sample(next(layouts_of(inputs)), key=next(layouts_of(keys))), expected)
    assert_same(sample(torch.complex(inputs, -inputs).conj().imag, key=keys), expected)


def test_without_a_key_torchs_generators_decide(sample, device):
    inputs = input_for(sample, (200,), device)
    torch.manual_seed(1)
    first, second = sample(inputs), sample(inputs)
    torch.manual_seed(1)
    assert_same(getattr(torch.ops.torchmx, sample.__name__)(inputs)[0].flatten()[0], first[0])
    assert_same(sample(inputs), second)
    assert not torch.equal(first, second)

    state = torch.get_rng_state()
    private = [sample(inputs, generator=torch.Generator().manual_seed(seed)) for seed in (5, 5, 6)]
    sample(inputs, key=key(1))
    assert torch.equal(private[0], private[1])
    assert not torch.equal(private[0], private[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_successive_calls_are_uncorrelated(sample, device):
    inputs = input_for(sample, (), device)
    pair = torch.stack([sample(inputs, 40000), sample(inputs, 40000)]).double()
    assert abs(torch.corrcoef(pair)[0, 1]) < 5 / 40000**0.5


def test_out_of_any_strides_is_filled_and_returned(sample, device):
    inputs = input_for(sample, (4, 5), device)
    expected = sample(inputs, 3, key=key(10, device))
    for out in [torch.zeros_like(expected), *layouts_of(torch.zeros_like(expected))]:
        version = out._version
        assert sample(inputs, 3, key=key(10, device), out=out) is out
        assert_same(out, expected)
        assert out._version > version


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": (2, -2)}, ValueError, r"shape must not be negative, but is \(2, -2\)"),
        ({"shape": 2.0}, TypeError, "shape.* must be an integer, but is 2.0"),
        ({"shape": 2**70}, ValueError, "does not fit in 64 bits"),
        ({"dtype": "float33"}, TypeError, "dtype must be .* 'float33'"),
        ({"dtype": torch.bool}, TypeError, "dtype must be .*torch.bool"),
        ({"dtype": torch.uint8, "check": False}, ValueError, "torch.uint8 cannot hold"),
        ({"key": 7}, TypeError, "key must be a tensor, but has type int"),
        ({"key": torch.zeros(2)}, TypeError, "key must be int64"),
        ({"key": torch.arange(3)}, ValueError, r"key must have shape \(\.\.\., 2\), not \(3,\)"),
        ({"key": split(key(0), 4)}, ValueError, r"key has shape \(4, 2\).*\(3,\)"),
        ({"key": split(split(key(0), 3), 11)}, ValueError, r"key has shape \(3, 11, 2\)"),
        ({"key": key(0), "generator": torch.Generator()}, ValueError, "not both"),
        ({"out": torch.zeros(4).int()}, ValueError, r"out has shape \(4,\)"),
        ({"out": torch.zeros(3), "dtype": "int32"}, TypeError, "out is torch.float32"),
        ({"out": torch.zeros(3, device="meta").int()}, ValueError, "on meta"),
        ({"out": [1, 2]}, TypeError, "out must be a tensor"),
    ],
)
def test_bad_arguments_are_named(sample, options, error, message, device):
    with pytest.raises(error, match=f"{sample.__name__}: .*{message}"):
        sample(input_for(sample, (3,), device), **options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([1.0, 2.0], "must be a tensor.*, but has type list"),
        (torch.ones(2, dtype=torch.bool), "not torch.bool"),
        (torch.ones(2, dtype=torch.complex64), "not torch.complex64"),
        (torch.ones(2).to_sparse(), "must be a dense tensor"),
    ],
)
def test_inputs_of_the_wrong_kind_are_refused(sample, inputs, message):
    with pytest.raises(TypeError, match=message):
        sample(inputs)
