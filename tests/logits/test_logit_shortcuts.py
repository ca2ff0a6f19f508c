"""Every way of drawing from logits gives the rule's own result, even beside a boundary."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
import torch

import torchmx
from tests import oracles
from tests.support import assert_same
from torchmx import sample_categorical
from torchmx.random import key, split

# Interpolates (2^f - 1) / f, as in csrc/logits/categorical_rule.h.
C = np.float32(
    [0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 1.54531629e-4]
)


def rule_weights(logits, temperature=1.0):
    """The float32 weights of one row, bit for bit."""
    scale = 1.4426950408889634 * 2**24 / temperature
    logits = logits.double().numpy()
    levels = np.rint(np.maximum((logits - logits.max()) * scale, -100 * 2**24)).astype(np.int64)
    whole = (levels + 2**23) >> 24
    f = np.float32(levels - (whole << 24)) * np.float32(2**-24)
    square = f * f
    slope = (C[0] + C[1] * f) + square * ((C[2] + C[3] * f) + square * (C[4] + C[5] * f))
    return np.ldexp(np.float64(1 + f * slope), whole) * (levels > -100 * 2**24)


def rule_nucleus(logits, top_p):
    """The indices that top-p keeps, in falling order."""
    order = np.argsort(-logits.double().numpy(), kind="stable")
    sums = list(itertools.accumulate(int(w * 2**60) for w in rule_weights(logits)[order]))
    needed = (int(top_p * (1 - 2**-23) * 2**64) * sums[-1] >> 64) + 1
    return order[: sum(total < needed for total in sums) + 1]


@pytest.mark.parametrize(("rows", "width"), [(400, 9), (200, 300), (12, 20000)])
@pytest.mark.parametrize(("spread", "temperature"), [(0.1, 1.0), (3, 0.37), (300, 50.0)])
def test_a_boundary_within_rounding_of_the_uniform_number(rows, width, spread, temperature, device):
    u = oracles.exact_uniforms(key(5), oracles.MULTINOMIAL, rows)
    logits = spread * torch.randn(rows, width, dtype=torch.float64)
    # The first half of each row is shifted until its share is u, give or take a few roundings.
    first, second = ((x / temperature).logsumexp(-1) for x in logits.chunk(2, -1))
    wanted = torch.tensor(scipy.special.logit(np.float64(u))) + 3e-7 * torch.randn(rows)
    logits.chunk(2, -1)[0].add_(temperature * (wanted + second - first)[:, None])
    logits = logits.float()
    expected = [
        oracles.categories_for(rule_weights(row, temperature), [own])[0]
        for row, own in zip(logits, u, strict=True)
    ]
    samples = sample_categorical(logits.to(device), temperature=temperature, key=key(5))
    assert samples.tolist() == expected


FORMS = {
    "smooth": lambda x: 3 * x,
    "ties": lambda x: x.bfloat16().float(),
    "flat": lambda x: 1e-3 * x,
    "finer than float32": lambda x: (x * 4).round().double() + 1e-10 * x.flip(-1).double(),
    # A sample of every few blocks sees only one of two kinds.
    "striped": lambda x: x + 2 * (torch.arange(x.shape[-1]) // 64 % 5 == 0),
}


@pytest.mark.parametrize(("rows", "width"), [(60, 12), (20, 100), (20, 700), (8, 9000)])
@pytest.mark.parametrize("form", FORMS)
def test_a_boundary_within_rounding_of_top_p(rows, width, form, device):
    logits = FORMS[form](torch.randn(rows, width))
    sums = logits.double().softmax(-1).sort(descending=True).values.cumsum(-1)
    edges = sums.gather(-1, torch.searchsorted(sums, torch.rand(rows, 1).double() * 0.99))[:, 0]
    top_p = (edges * (1 + 10 ** (-8 + 3 * torch.rand(rows)) * torch.randn(rows))).clamp(max=0.999)
    samples = sample_categorical(logits.to(device), 2, top_p=top_p.to(device), key=key(6))
    u = oracles.exact_uniforms(key(6), oracles.MULTINOMIAL, 2 * rows)
    for i, row in enumerate(logits):
        weights, kept = np.zeros(width), rule_nucleus(row, top_p[i].item())
        weights[kept] = rule_weights(row)[kept]
        assert samples[i].tolist() == oracles.categories_for(weights, u[2 * i : 2 * i + 2])
    cuts = torch.ops.torchmx._categorical(
        logits.to(device), key(6, device), None, None, top_p.to(device), None, [], True, False,
        True, True,
    )[2]  # fmt: skip
    (edge, last), logits = cuts.cpu().chunk(2, -1), logits.double()
    kept = (logits > edge) | ((logits == edge) & (torch.arange(width) <= last))
    sizes = [len(rule_nucleus(row, p.item())) for row, p in zip(logits, top_p, strict=True)]
    assert kept.sum(-1).tolist() == sizes


def test_an_edge_just_outside_the_guessed_band_is_found():
    """The blocks that are sampled hold more, or less, of the small weights than the others."""
    width, rows = 64 * 96, 120
    logits = torch.randn(rows, width)
    logits[:, torch.arange(width) // 64 % 3 == 0] += torch.linspace(-1, 1, rows)[:, None]
    logits = logits[torch.randint(rows, (15 * rows,))]
    top_p = torch.rand(len(logits), dtype=torch.float64) * 0.8 + 0.1
    cuts = torch.ops.torchmx._categorical(
        logits, key(0), None, None, top_p, None, [], True, False, True, True
    )[2]
    probs = logits.double().softmax(-1)
    before, through = ((probs * test(logits, cuts[:, :1])).sum(-1) for test in (torch.gt, torch.ge))
    assert ((before < top_p + 1e-6) & (through > top_p - 1e-6)).all()


@pytest.mark.parametrize("width", [1, 5, 48, 49, 64, 96, 200])
@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("given", ["temperature", "top_k", "top_p", "min_p", "all"])
def test_short_rows_are_kept_and_drawn_as_they_are_when_padded(width, replacement, dtype, given):
    rows = 203
    logits = (2 * torch.randn(rows, width)).to(dtype)
    logits[torch.rand(rows, width) < 0.1] = -math.inf
    logits[7, 0], logits[100, -1] = math.nan, math.inf
    settings = {
        "temperature": (torch.rand(rows) * 2 - 0.1).clamp(min=0).index_fill(0, torch.tensor(9), -1),
        "top_k": torch.randint(width + 2, (rows,)),
        "top_p": (torch.rand(rows) * 1.4 - 0.1).clamp(0, 1),
        "min_p": torch.rand(rows) ** 4,
    }
    options = settings if given == "all" else {given: settings[given]}
    options |= {"replacement": replacement, "key": split(key(7), rows), "check": False}
    padded = torch.nn.functional.pad(logits, (0, 300), value=-math.inf)
    draws = min(width, 3)
    samples = sample_categorical(logits, draws, **options)
    assert torch.equal(samples, sample_categorical(padded, draws, **options))
    assert (samples >= 0).any()
    torch.testing.assert_close(
        *(sample_categorical(x, draws, True, **options)[1] for x in (logits, padded)),
        equal_nan=True,
    )
    plain = sample_categorical(logits, draws, True, **options)[1]
    recorded = [
        sample_categorical(x.requires_grad_(), draws, True, **options)[1] for x in (logits, padded)
    ]
    assert_same(recorded[0].detach(), plain)
    for log_probs in recorded:
        log_probs.sum().backward()
    good = (samples >= 0).all(-1)
    torch.testing.assert_close(logits.grad[good], padded.grad[good, :width], atol=1e-3, rtol=2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("largest", [-3.0, 0.0, math.log(10), 3.0, 1e6])
def test_min_p_cuts_short_rows_between_neighbouring_numbers(largest, dtype):
    top = torch.tensor(largest, dtype=dtype)
    near = [(top.double() + math.log(0.1)).to(dtype)]
    for _ in range(4):
        near = [near[0].nextafter(top - 9), *near, near[-1].nextafter(top)]
    logits = torch.stack([*near, top])
    padded = torch.nn.functional.pad(logits, (0, 300), value=-math.inf)
    kept, expected = (torchmx.categorical_bitmask(x, min_p=0.1)[0] for x in (logits, padded))
    assert kept == expected
    assert largest == math.log(10) or 4 < int(kept).bit_count() < 8  # Near 0 they are too close.


@pytest.mark.parametrize(
    ("rows", "width", "draws"), [(900, 6, 3), (90, 64, 64), (40, 300, 20), (3, 9000, 400)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("closeness", [1e-7, 1e-5, 1e-3])
def test_a_boundary_between_all_racers(rows, width, draws, dtype, closeness, device):
    """Weights in proportion to the exponential numbers make a whole row finish together."""
    u = oracles.uniforms(key(8), oracles.RACE, rows * width).reshape(rows, width)
    times = -np.log1p(-u)
    weights = (torch.tensor(times) * (1 + closeness * torch.randn(rows, width).double())).to(dtype)
    expected = np.argsort(times / weights.double().numpy())[:, :draws]
    assert torchmx.multinomial(weights.to(device), draws, key=key(8)).tolist() == expected.tolist()
