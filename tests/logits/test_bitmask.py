"""`bitmask=` equals -inf in the logits that it drops. Rows with many ties keep their draws."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from tests.cuda.cases import awkward
from tests.support import FLOATS, assert_same, layouts_of
from torchmx import (
    categorical_bitmask,
    categorical_log_prob,
    categorical_log_softmax,
    sample_categorical,
)
from torchmx.random import key


def packed(allowed):
    return torch.from_numpy(oracles.pack_bitmask(allowed))


@given(
    width=st.integers(2, 70) | st.integers(2, 2500),
    dtype=st.sampled_from(FLOATS),
    replacement=st.booleans(),
    settings=st.sampled_from([{}, {"temperature": 0}, {"top_k": 9, "top_p": 0.9}, {"top_k": -1}]),
    batch=st.sampled_from([(), (3,), (7, 1), (7, 3)]),
)
def test_a_bitmask_equals_masked_logits(device, width, dtype, replacement, settings, batch):
    torch.manual_seed(width)
    logits = torch.randn(7, 3, width).to(device, dtype)[: 2 if width > 70 else 7]
    allowed = (torch.rand(*batch, width) < 0.5).index_fill(-1, torch.tensor(1), True)
    allowed = allowed[: len(logits)] if len(batch) == 2 else allowed
    options = {"get_prob": True, "replacement": replacement, "key": key(1), **settings}
    expected = sample_categorical(logits.where(allowed.to(device), -math.inf), **options)
    logits = logits.where(allowed.to(device), math.nan)
    assert_same(sample_categorical(logits, bitmask=packed(allowed), **options), expected)


def test_a_bitmask_may_have_any_strides(device):
    logits, allowed = torch.zeros(3, 2, 70, device=device), torch.rand(3, 2, 70) < 0.5
    for bitmask in layouts_of(packed(allowed).to(device)):
        kept = categorical_bitmask(logits, bitmask=bitmask)
        assert (oracles.unpack_bitmask(kept, 70) == allowed.numpy()).all()


CALLS = [
    sample_categorical,
    categorical_bitmask,
    categorical_log_softmax,
    lambda logits, **filters: categorical_log_prob(logits, logits[..., 0].long(), **filters),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("bitmask", "error", "message"),
    [
        ([[-1, -1]], TypeError, "bitmask must be a tensor"),
        (torch.ones(40).bool(), TypeError, "must be int32.* To pack booleans"),
        (torch.ones(3, 1).int(), ValueError, r"shape \(3, 1\), but the 40 categories .* 2 words"),
        (torch.ones(3, 3).int(), ValueError, "need 2 words"),
        (torch.tensor(-1).int(), ValueError, "need 2 words"),
        (torch.ones(2, 2).int(), ValueError, "leading dimensions do not broadcast"),
        (
            torch.tensor([[2, 0], [0, 256], [2, 0]]).int(),
            ValueError,
            r"\[0, 1\] .*bitmask\[1\] allows no",
        ),
        (torch.tensor([0, 128]).int(), ValueError, r"logits\[0, 0\] .* allows 1 of its 40"),
    ],
)
def test_a_wrong_bitmask_is_named(call, bitmask, error, message, device):
    logits = torch.zeros(2, 3, 40, device=device)
    logits[..., 39] = -math.inf
    with pytest.raises(error, match=message):
        call(logits, bitmask=bitmask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["flat", "narrow", "tied", "rising", "masked", "lowest"])
@pytest.mark.parametrize(
    "settings", [{"top_k": 50}, {"top_k": 50, "top_p": 0.71234}, {"temperature": 0}], ids=str
)
def test_crowded_rows_keep_what_a_sort_does_and_draw_from_that(settings, kind, dtype, device):
    logits = awkward(kind, 3000, dtype)[:2]
    kept = np.isfinite([oracles.filtered_log_probs(row, **settings) for row in logits])
    found = categorical_bitmask(logits.to(device), **settings)
    assert (oracles.unpack_bitmask(found, 3000) == kept).all()
    masked = logits.where(torch.from_numpy(kept), -math.inf).to(device)
    for options in ({"shape": 9}, {"shape": min(20, kept.sum(-1).min()), "replacement": False}):
        drawn = sample_categorical(logits.to(device), key=key(1), **options, **settings)
        assert_same(drawn, sample_categorical(masked, key=key(1), **options))


def test_booleans_are_packed_as_they_are(device):
    allowed = torch.rand(3, 96) < 0.5
    packed = categorical_bitmask(allowed.to(device))
    assert packed.tolist() == oracles.pack_bitmask(allowed).tolist()
