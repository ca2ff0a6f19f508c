"""`dropout` and `nn.Dropout`, beside torch's and beside the documented mask."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchmx
from tests import oracles
from tests.support import FLOATS, assert_same, layouts_of
from torchmx import dropout, sample_bernoulli
from torchmx.random import key, split

KEY = key(29)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [0.1, 0.5, 0.999, 1])
def test_it_zeroes_the_documented_elements_and_scales_the_rest(p, dtype, device):
    x = torch.randn(3, 5, 7, 41).to(device, dtype)
    kept = torch.tensor([u >= p for u in oracles.bernoulli_uniforms(KEY, x.numel())]).view(x.shape)
    wide = x.cpu().to(torch.promote_types(dtype, torch.float32))
    expected = (wide * kept * (1 / (1 - p) if p < 1 else 0)).to(dtype)
    assert_same(sample_bernoulli(p, x.shape, key=KEY), ~kept)
    for layout in (x, x.to(memory_format=torch.channels_last), *layouts_of(x)):
        found = dropout(layout, p, key=KEY)
        assert_same(found, expected)
        assert_same(found.signbit(), expected.signbit())
        assert found.stride() == torch.empty_like(layout).stride()
        changed = layout.clone()
        assert dropout(changed, p, inplace=True, key=KEY) is changed
        assert_same(changed, expected)


def test_an_overflow_stays_visible_as_in_torch(device):
    x = torch.tensor([math.inf, math.nan, 60000] * 30, dtype=torch.float16, device=device)
    found = dropout(x, 0.5, key=KEY).view(-1, 3)
    assert not found[:, :2].isfinite().any() and set(found[:, 2].tolist()) == {0, math.inf}


@pytest.mark.parametrize("width", [1, 3, 16, 17, 32, 33, 4000])
def test_an_examples_mask_does_not_depend_on_its_batch(width, device):
    rows = min(9000 // width + 7, 1100)
    x, keys = torch.randn(rows, width, device=device), split(KEY, rows).to(device)
    alone = [dropout(row, 0.3, key=own) for row, own in zip(x, keys, strict=True)]
    assert_same(dropout(x, 0.3, key=keys), torch.stack(alone))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("keyed", [False, True])
def test_the_backward_pass_draws_the_mask_again_and_keeps_only_the_key(keyed, inplace, device):
    x, own, saved = torch.ones(99, 99, device=device, requires_grad=True), key(1, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = dropout(x.clone(), 0.4, inplace=inplace, key=own if keyed else None)
    own += 1
    dropout(x, 0.4)  # Another call draws a key meanwhile.
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert [t.shape for t in saved] == [(2,)]


def two_layers(x, drop):
    return drop(drop(x, 0.3).square(), 0.3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_no_key_it_is_right_under_checkpointing(reentrant, real_device):
    x = torch.ones(2000, device=real_device, requires_grad=True)
    y = checkpoint(two_layers, x, dropout, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_with_no_key_it_is_right_when_compiled(checkpointed, real_device):
    @torch.compile(fullgraph=True)
    def run(x):
        if checkpointed:
            return checkpoint(two_layers, x, dropout, use_reentrant=False)
        return two_layers(x, dropout)

    x = torch.ones(2000, device=real_device, requires_grad=True)
    y = run(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert 0.4 < (y != 0).float().mean() < 0.6  # With one mask for both, it would be 0.7.


def test_the_layer_replaces_torchs(real_device):
    layer, x = torchmx.nn.Dropout(0.25), torch.ones(10**5, device=real_device)
    assert isinstance(layer, torch.nn.Dropout) and repr(layer) == repr(torch.nn.Dropout(0.25))
    assert_same(layer(x).unique(), functional.dropout(x, 0.25).unique())
    assert_same(layer(x, KEY), dropout(x, 0.25, key=KEY))
    assert_same(layer(x, KEY), dropout(x, torch.tensor(0.25), key=KEY))
    assert not torch.equal(layer(x), layer(x))
    assert layer.eval()(x, KEY) is x and dropout(x, 0) is x
    assert dropout(x[:0]).shape == (0,) and dropout(x[0]).shape == ()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (
            (torch.ones(3), 1.5),
            {"training": False},
            ValueError,
            "p must be from 0 to 1, but is 1.5",
        ),
        ((torch.ones(3), math.nan), {}, ValueError, "p must be from 0 to 1"),
        ((torch.ones(3), "0.5"), {}, TypeError, "p must be a number"),
        ((torch.ones(3), 0.5, KEY), {}, TypeError, "training must be True or False"),
        ((torch.ones(3).long(),), {}, TypeError, "input must hold floats"),
        ((torch.ones(3).to_sparse(),), {}, TypeError, "input must be a dense tensor"),
        (([1.0],), {}, TypeError, "input must be a tensor"),
        ((torch.ones(3, 4),), {"key": split(KEY, 4)}, ValueError, r"key has shape \(4, 2\)"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, words):
    with pytest.raises(error, match=f"dropout: {words}"):
        dropout(*arguments, **options)
