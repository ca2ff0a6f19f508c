"""`categorical_log_prob` and `categorical_log_softmax`, beside NumPy and torch's autograd."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import oracles
from tests.support import FLOATS, assert_same, layouts_of
from torchmx import (
    categorical_bitmask,
    categorical_log_prob,
    categorical_log_softmax,
    sample_categorical,
)
from torchmx._ops.logits.drawn import COPIED_LOGITS
from torchmx.distributions import Categorical
from torchmx.random import key

INF = math.inf
# On both sides of a row in each lane, of a tile and of a bitmask's word.
WIDTHS = st.sampled_from([1, 2, 31, 32, 33, 64, 65, 1023, 1024, 1025, 2100]) | st.integers(1, 300)


@given(
    rows=st.sampled_from([1, 3, 37]),
    width=WIDTHS,
    draws=st.sampled_from([0, 1, 4, 60, 1025]),
    dtype=st.sampled_from(FLOATS),
    masked=st.booleans(),
    temperature=st.sampled_from([0, 0.1, 1.0, 3.0]),
    top_k=st.sampled_from([None, None, 5, 200]),
    top_p=st.sampled_from([None, None, 0.812347]),
    min_p=st.sampled_from([None, None, 0.03]),
)
def test_results_and_gradients(device, rows, width, draws, dtype, masked, **settings):
    torch.manual_seed(width)
    rows = rows if width < 300 else min(rows, 2)
    logits, samples = (3 * torch.randn(rows, width)).to(dtype), torch.randint(width, (rows, draws))
    allowed = (torch.rand(rows, width) < (0.6 if masked else 1)).index_fill(
        1, torch.tensor(0), True
    )
    logits[:, 2::5], samples[:, 2::3] = -INF, -100
    table = np.stack(
        [oracles.filtered_log_probs(x, **settings) for x in logits.double().where(allowed, -INF)]
    )
    kept, real = torch.from_numpy(table).isfinite(), samples.clamp(min=0)
    given = logits.masked_fill(~allowed, math.nan).to(device).requires_grad_()
    heat = torch.full((rows,), settings["temperature"], dtype=torch.float64, requires_grad=True)
    filters = {**settings, "temperature": heat.to(device)}
    if masked:
        filters["bitmask"] = torch.from_numpy(oracles.pack_bitmask(allowed)).to(device)

    found = [
        *categorical_log_prob(given, samples.to(device), get_entropy=True, **filters),
        categorical_log_softmax(given, **filters),
    ]
    chosen = torch.from_numpy(table).gather(-1, real).where(samples >= 0, 0)
    tolerance = 1e-12 if dtype is torch.float64 else 2e-6
    for x, wanted in zip(
        found, [chosen, scipy.special.entr(np.exp(table)).sum(-1), table], strict=True
    ):
        assert x.dtype is torch.promote_types(dtype, torch.float32)
        np.testing.assert_allclose(x.detach().cpu(), wanted, rtol=tolerance, atol=tolerance)
    assert (
        oracles.unpack_bitmask(categorical_bitmask(given, **filters), width) == kept.numpy()
    ).all()

    plain = logits.double().where(kept, 0).requires_grad_()
    smooth = (
        (plain / heat.where(heat > 0, 1)[:, None]).where(kept, -1e9).log_softmax(-1).where(kept, 0)
    )
    expected = [smooth.gather(-1, real) * (samples >= 0), -(smooth.exp() * smooth).sum(-1), smooth]
    for ours, theirs in zip(found, expected, strict=True):
        pull = torch.randn(ours.shape)
        wanted = torch.autograd.grad(theirs, (plain, heat), pull.double(), retain_graph=True)
        # With a graph, the gradient is made of torch's own ops.
        for graph in (False, True):
            slopes = torch.autograd.grad(ours, (given, heat), pull.to(ours), True, graph)
            assert slopes[0].dtype is dtype and not slopes[0].cpu()[~kept].any()
            for slope, right, atol in zip(slopes, wanted, (100, 1e4), strict=True):
                rtol = max(100 * tolerance, torch.finfo(slope.dtype).eps)
                assert_close(slope.cpu().double(), right, rtol=rtol, atol=atol * tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [18, 3001])
def test_drawn_samples_score_as_they_did_and_a_replay_is_exact(width, dtype, device):
    logits = (2 * torch.randn(6, width, device=device)).to(dtype)
    filters = {"temperature": 0.7, "top_k": width // 2, "top_p": 0.8}
    samples, drawn = sample_categorical(logits, 500, True, **filters)
    scored = categorical_log_prob(logits, samples, **filters)
    assert_close(scored, drawn, rtol=0, atol=2e-6)
    replay = {"temperature": 0.7, "bitmask": categorical_bitmask(logits, **filters)}
    assert_same(categorical_log_prob(logits, samples, **replay), scored)
    moved = logits + torch.randn_like(logits)
    assert categorical_log_prob(moved, samples, **replay).isfinite().all()
    assert not categorical_log_prob(moved, samples, **filters).isfinite().all()


@pytest.mark.parametrize("width", [7, 1100])
def test_strides_and_the_dtype_of_samples_change_nothing(width, device):
    logits, samples = (
        torch.randn(2, 5, width, device=device),
        torch.randint(7, (2, 5, 3, 2)).to(device),
    )
    expected = categorical_log_prob(logits, samples, get_entropy=True)
    for variant, own in zip(layouts_of(logits), layouts_of(samples), strict=True):
        for dtype in (torch.int64, torch.uint8):
            assert_same(categorical_log_prob(variant, own.to(dtype), get_entropy=True), expected)
    shifted = categorical_log_prob(logits[:, :-1], samples[:, :-1, 0, 0])
    assert_same(shifted, expected[0][:, :-1, 0, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
# On both sides of each vector's length, of the most rows in a tile, and of a ragged last tile.
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 15, 16, 17, 64, 65, 1025, 1040])
def test_with_no_filter_log_softmax_and_its_gradient_are_torchs(width, dtype, device):
    logits = (3 * torch.randn(257 if width < 20 else 17, width)).to(dtype)
    ours, theirs = logits.to(device).requires_grad_(), logits.double().requires_grad_()
    found, expected = categorical_log_softmax(ours), theirs.log_softmax(-1)
    tolerance = 1e-14 if dtype is torch.float64 else 2e-6
    assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance)
    assert_same(categorical_log_softmax(ours.detach()), found.detach())
    # The kernel reads contiguous gradients in place, and others from its own result.
    for pull in layouts_of(torch.randn(logits.shape).to(found)):
        (slope,) = torch.autograd.grad(found, ours, pull, retain_graph=True)
        (right,) = torch.autograd.grad(expected, theirs, pull.cpu().double(), retain_graph=True)
        rtol = max(tolerance, torch.finfo(dtype).eps)
        assert_close(slope.cpu().double(), right, rtol=rtol, atol=30 * tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
# Rows are copied if there are 16 and they are longer than 64, and at most 64 at a time.
@pytest.mark.parametrize(
    "shape", [(15, 70), (16, 64), (16, 65), (67, 96), (3, 21, 1030), (16, 40_000)], ids=str
)
def test_transposed_rows_give_the_bits_of_contiguous_ones(shape, dtype, real_device):
    logits = torch.randn(shape, device=real_device).to(dtype)
    samples = torch.randint(shape[-1], shape[:-1], device=real_device)
    heat = torch.rand(shape[:-1], device=real_device) + 0.5
    logits[..., 9, 5] = math.nan

    def results(x):
        x, options = x.detach().requires_grad_(), {"temperature": heat, "check": False}
        scores = [
            categorical_log_softmax(x, **options),
            *categorical_log_prob(x, samples, get_entropy=True, **options),
        ]
        slopes = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in scores]
        return [*(y.detach() for y in scores), *slopes, categorical_bitmask(x, top_k=9, **options)]

    expected, transposed = results(logits), logits.mT.contiguous().mT
    assert_same(results(transposed), expected)
    assert_same(results(torch.stack([logits.mT] * 2, -1)[..., 0].mT), expected)
    with pytest.raises(ValueError, match=r"9, 5\] is nan"):
        categorical_log_softmax(transposed)


@pytest.mark.parametrize("result", [0, 1])
def test_a_batch_of_pulls_gives_the_gradient_of_each(result):
    logits, samples = torch.randn(3, 5, requires_grad=True), torch.tensor([0, 4, 2])
    y = categorical_log_prob(logits, samples, get_entropy=True, temperature=0.7)[result]
    pulls = torch.randn(4, 3)
    each = [torch.autograd.grad(y, logits, pull, retain_graph=True)[0] for pull in pulls]
    assert_close(torch.autograd.grad(y, logits, pulls, is_grads_batched=True)[0], torch.stack(each))


@pytest.mark.parametrize("place", range(0, 150, 7))
def test_a_nan_is_found_at_any_place_in_a_row(place, device):
    logits = torch.zeros(2, 150, device=device)
    logits[1, place] = math.nan
    for x in (logits, logits.double()):
        assert categorical_log_softmax(x, check=False).isnan().sum(-1).tolist() == [0, 150]
        assert sample_categorical(x, temperature=0, check=False).tolist() == [0, -1]


@pytest.mark.parametrize("width", [4, 2000])
@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-3, 1e38, 1e300])
def test_at_extreme_temperatures_results_are_right_and_gradients_not_nan(
    temperature, width, device
):
    logits = torch.full((width,), -INF, device=device)
    logits[[0, 1, -1]] = torch.tensor([-1e38, 1e38, 1e38], device=device)
    logits.requires_grad_()
    found = categorical_log_softmax(logits, temperature=temperature)[[0, 1, -1]]
    gap = max(-2e38 / temperature, torch.finfo().min)
    assert_close(found.cpu(), torch.tensor([gap, 0, 0]) - math.log(2 + math.exp(gap)))
    (slopes,) = torch.autograd.grad(found.sum(), logits)
    assert not slopes.isnan().any() and slopes.isfinite().all() == (temperature > 1e-38)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gradient_past_the_range_of_its_dtype_is_infinite(dtype, device):
    logits = torch.zeros(3, dtype=dtype, device=device, requires_grad=True)
    score = categorical_log_prob(logits, torch.tensor(1, device=device), temperature=1e-308)
    (slope,) = torch.autograd.grad(score * 9, logits, retain_graph=True)
    assert slope.tolist() == [-INF, INF, -INF]
    assert not torch.autograd.grad(score * INF, logits)[0].isfinite().any()


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("each", [(), (0,), (2, 2)])
def test_shapes(batch, each, device):
    logits = torch.zeros(*batch, 5, device=device, requires_grad=True)
    samples = torch.zeros(batch + each, dtype=torch.int64, device=device)
    log_probs, entropy = categorical_log_prob(logits, samples, get_entropy=True, top_k=3)
    assert (log_probs.shape, entropy.shape) == (batch + each, batch)
    assert torch.autograd.grad(log_probs.sum() + entropy.sum(), logits)[0].shape == logits.shape


@pytest.mark.parametrize("width", [5, 1500])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.999}], ids=str)
@pytest.mark.parametrize(
    ("columns", "value", "message"),
    [
        (-1, math.nan, r"logits\[2, \d+\] is nan"),
        (0, INF, r"logits\[2, 0\] is inf"),
        (slice(None), -INF, r"row logits\[2\] is fully masked"),
    ],
)
def test_a_bad_row_is_named_or_marked_alone(columns, value, message, filters, width, device):
    logits, samples = torch.zeros(4, width, device=device), torch.ones(4, device=device).long()
    logits[2, columns] = value
    for function, *more in [
        (categorical_log_prob, samples),
        (categorical_log_softmax,),
        (categorical_bitmask,),
    ]:
        with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
            function(logits, *more, **filters)
    logits.requires_grad_()
    results = categorical_log_prob(logits, samples, get_entropy=True, check=False, **filters)
    for x in (*results, categorical_log_softmax(logits, check=False, **filters).amax(-1)):
        assert x.isnan().tolist() == [False, False, True, False]
    (slope,) = torch.autograd.grad(sum(results).sum(), logits)
    assert slope.isfinite().all() and slope.any(-1).tolist() == [True, True, False, True]
    assert not categorical_bitmask(logits, check=False, **filters)[2].any()


@pytest.mark.parametrize("wrong", [5, -1, -101, 2**40])
def test_a_sample_out_of_range_is_named_or_marked_alone(wrong, device):
    logits = torch.zeros(2, 5, device=device, requires_grad=True)
    samples = torch.tensor([[0, -100], [-100, wrong]], device=device)
    with pytest.raises(ValueError, match=rf"from 0 to 4, or -100 .* samples\[1, 1\] is {wrong}"):
        categorical_log_prob(logits, samples)
    with pytest.raises(ValueError, match=rf"samples\[1\] is {wrong}"):
        categorical_log_prob(logits.detach(), samples[:, 1].contiguous())
    marked = categorical_log_prob(logits, samples, check=False)
    assert_close(marked.cpu(), torch.tensor([[-math.log(5), 0], [0, math.nan]]), equal_nan=True)
    assert not torch.autograd.grad(marked.sum(), logits)[0][1].any()


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([0, 1], TypeError, "samples must be a tensor"),
        (torch.zeros(2), TypeError, "samples must hold integers"),
        (torch.zeros(3, 2).long(), ValueError, r"shape \(3, 2\), which must start with .* \(2,\)"),
        (torch.tensor(0), ValueError, r"samples has shape \(\)"),
    ],
)
def test_bad_samples(samples, error, message):
    with pytest.raises(error, match=f"categorical_log_prob: .*{message}"):
        categorical_log_prob(torch.zeros(2, 3), samples)


def test_refilling_a_bitmask_or_masking_a_draw_in_place_changes_no_gradient():
    source = torch.randn(3, 40, requires_grad=True)
    slopes = []
    for changes in (False, True):
        logits, bitmask = source * 1, torch.tensor([0x0F0F0F0F, 3], dtype=torch.int32)
        samples, log_probs = sample_categorical(logits, 1, True, bitmask=bitmask, key=key(1))
        if changes:
            logits.scatter_(-1, samples, -INF)
            bitmask.numpy().fill(-1)
        slopes += torch.autograd.grad(log_probs.sum(), source)
    assert_same(*slopes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_distribution_scores_by_the_kernel_as_torchs_does(dtype):
    logits = torch.randn(COPIED_LOGITS // 1000 + 1, 1000).to(dtype).requires_grad_()
    value, outcomes = torch.randint(1000, (2, len(logits))), []
    source = logits * 1
    policies = Categorical(logits=source), torch.distributions.Categorical(logits=logits.double())
    source.detach().zero_()
    for policy in policies:
        results = [policy.log_prob(value), policy.log_prob(value[0]), policy.entropy()]
        with torch.inference_mode():
            normalized = policy.logits
        loss = sum(x.sum() for x in results) + normalized[:, 0].sum()
        outcomes.append([x.to(dtype) for x in (*results, *torch.autograd.grad(loss, logits))])
    assert_close(*outcomes, rtol=4 * torch.finfo(dtype).eps + 1e-5, atol=4 * torch.finfo(dtype).eps)
