"""`sample_segments` beside its definition in plain Python, and beside exact probabilities."""

import itertools
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.nn import functional

from tests import oracles
from tests.support import FLOATS, assert_same
from torchmx import sample_segments
from torchmx.random import key, split

KEY = key(29)
SIZES = [3, 0, 1, 10, 11, 0, 481, 1024, 1025, 2, 2500, 0]
MODES = pytest.mark.parametrize(
    ("is_weighted", "replacement"), [*itertools.product([False, True], repeat=2)]
)


def offsets_of(sizes, first=0):
    return functional.pad(torch.as_tensor(sizes).long().cumsum(0), (1, 0)) + first


def listed(results):
    places, offsets = results
    return [x.tolist() for x in places.split(offsets.diff().tolist())]


def expected_places(own_key, length, k, weights, replacement):
    if weights is None and not replacement:
        return oracles.permuted(own_key, length, range(min(k, length)))
    if replacement:
        numbers = oracles.endless_uniforms(own_key, oracles.INTEGERS, k)
        weights = [1] * length if weights is None else weights.tolist()
        return oracles.categories_for(weights, numbers) if any(weights) else []
    words = oracles.words(own_key, oracles.SEGMENT_RACE, 2 * length).reshape(-1, 2)
    with np.errstate(divide="ignore"):
        logs = np.log(weights.double().numpy())
    return oracles.race_order(logs, words[:, 0] / 2**32 + words[:, 1] / 2**64)[:k].tolist()


@MODES
@pytest.mark.parametrize("k", [0, 1, 10, 1100])
def test_each_segment_gives_the_documented_places(k, is_weighted, replacement, device):
    offsets = offsets_of(SIZES, first=2)
    weights = torch.rand(offsets[-1] + 3) ** 4 * (torch.rand(offsets[-1] + 3) > 0.3)
    weights[:2], weights[-3:], weights[offsets[3] : offsets[4]] = math.nan, -1, 0
    given = weights.to(device) if is_weighted else None
    found = listed(sample_segments(offsets.to(device), k, given, replacement=replacement, key=KEY))
    for places, own_key, start, size in zip(
        found, split(KEY, len(SIZES)), offsets[:-1].tolist(), SIZES, strict=True
    ):
        own = weights[start : start + size] if is_weighted else None
        assert [x - start for x in places] == expected_places(own_key, size, k, own, replacement)


@MODES
def test_a_segment_with_its_own_key_does_not_depend_on_its_batch(is_weighted, replacement, device):
    offsets, keys = offsets_of(SIZES).to(device), split(key(1, device), len(SIZES))
    weights = torch.rand(sum(SIZES), device=device) if is_weighted else None

    def draw(part, own):
        return listed(sample_segments(part, 4, weights, replacement=replacement, key=own))

    assert draw(offsets, keys)[6:] == draw(offsets[6:], keys[6:]) == draw(offsets.int(), key(1))[6:]


@pytest.mark.parametrize("replacement", [False, True])
def test_weights_of_any_dtype_stride_and_scale_give_the_same_places(replacement, device):
    offsets, weights = offsets_of(SIZES).to(device), torch.randint(9, (sum(SIZES),), device=device)
    variants = [weights.to(dtype) for dtype in (*FLOATS, torch.uint8)]
    variants += [weights.double() * 2.0**power for power in (-1074, -1024, 1020)]
    variants.append(torch.stack([weights, weights], -1)[:, 0])
    expected = sample_segments(offsets, 7, weights, replacement=replacement, key=KEY)
    for own in variants:
        assert_same(sample_segments(offsets, 7, own, replacement=replacement, key=KEY), expected)


def test_a_tiny_weight_is_drawn_after_a_huge_one(device):
    weights = torch.tensor([5e-324, 0, 1e308, 1e-200], dtype=torch.float64, device=device)
    assert listed(sample_segments(offsets_of([4]).to(device), 9, weights)) == [[2, 3, 0]]


@pytest.mark.parametrize("replacement", [False, True])
def test_the_time_does_not_follow_the_length(replacement, device):
    offsets = torch.tensor([0, 2**40, 2**62], device=device)
    for places, (start, end) in zip(
        listed(sample_segments(offsets, 5, replacement=replacement)),
        [(0, 2**40), (2**40, 2**62)],
        strict=True,
    ):
        assert len(set(places)) == 5 and start <= min(places) and max(places) < end


@MODES
def test_ordered_pairs_have_their_exact_probabilities(is_weighted, replacement, real_device):
    weights, count = np.array([3, 0.2, 1, 7] if is_weighted else [1.0] * 4), 10**6
    shares = weights / weights.sum()
    both = np.outer(shares, shares)
    both = both if replacement else (both - np.diag(shares**2)) / (1 - shares[:, None])
    given = torch.tensor(weights, device=real_device).repeat(count) if is_weighted else None
    offsets = offsets_of([4] * count).to(real_device)
    places = sample_segments(offsets, 2, given, replacement=replacement, key=KEY)[0].cpu() % 4
    observed = (places[::2] * 4 + places[1::2]).bincount(minlength=16).numpy()
    assert not observed[both.ravel() == 0].any()
    assert oracles.chi_square_pvalue(observed, both.ravel()) > oracles.FALSE_ALARM
    tilted = both * np.array([1.02, 1, 1, 0.99])
    assert oracles.chi_square_pvalue(observed, tilted.ravel() / tilted.sum()) < oracles.FALSE_ALARM


def test_no_segments_and_an_endless_k(device):
    assert [x.tolist() for x in sample_segments(torch.tensor([4], device=device), 3)] == [[], [0]]
    places, offsets = sample_segments(offsets_of(SIZES).to(device), 2**63 - 1)
    assert_same((places.sort().values, offsets), (torch.arange(sum(SIZES)), offsets_of(SIZES)))


@pytest.mark.parametrize(
    ("offsets", "weights", "words"),
    [
        ([0, 3, 2, 1], None, r"never fall.* offsets\[1\] is 3 and offsets\[2\] is 2"),
        ([-1, 3], None, r"offsets\[0\] is -1"),
        ([0, 2**62 + 1], None, r"from 0 to 2\^62"),
        ([0, 1, 3], [1.0, 1.0], r"len\(weights\), 2, but offsets\[1\] is 1 and offsets\[2\] is 3"),
        ([0, 1, 3], [1.0, 1.0, -2.0], r"weights\[2\], in segment 1, is -2"),
        ([0, 1, 3], [math.inf, 1.0, math.nan], r"weights\[0\], in segment 0, is inf"),
        ([[0, 1]], None, "offsets must have one dimension"),
        ([0, 1], [[1.0]], "weights must have one dimension"),
    ],
)
@pytest.mark.parametrize("replacement", [False, True])
def test_bad_values_are_named(offsets, weights, words, replacement, device):
    weights = weights and torch.tensor(weights, device=device)
    with pytest.raises(ValueError, match=f"sample_segments: .*{words}"):
        sample_segments(torch.tensor(offsets, device=device), 2, weights, replacement=replacement)


def test_bad_arguments_are_named():
    offsets = offsets_of([2, 3, 4])
    with pytest.raises(ValueError, match="k must not be negative"):
        sample_segments(offsets, -1)
    with pytest.raises(ValueError, match="too many to allocate"):
        sample_segments(offsets, 2**62, replacement=True)
    with pytest.raises(TypeError, match="offsets must hold integers"):
        sample_segments(offsets.float(), 1)
    with pytest.raises(ValueError, match=r"key has shape \(4, 2\).* the segments, \(3,\)"):
        sample_segments(offsets, 1, key=split(KEY, 4))


def test_vmap_maps_over_keys_alone(real_device):
    offsets, keys = offsets_of(SIZES).to(real_device), split(key(1, real_device), 3)
    mapped = torch.vmap(lambda own: sample_segments(offsets, 3, key=own))(keys)
    assert_same([x[2] for x in mapped], sample_segments(offsets, 3, key=keys[2]))
    with pytest.raises(ValueError, match="can map over keys alone"):
        torch.vmap(lambda own: sample_segments(own, 3, key=keys[0]))(offsets[None])


def test_it_takes_the_arrays_of_a_scipy_matrix():
    graph = scipy.sparse.random(50, 50, 0.2, "csr", rng=0)
    tensors = torch.tensor(graph.indptr), 3, torch.tensor(graph.data)
    assert_same(
        sample_segments(graph.indptr, 3, graph.data, key=KEY), sample_segments(*tensors, key=KEY)
    )
