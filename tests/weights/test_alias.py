"""`AliasSampler` and `WeightedRandomSampler`."""

import copy
import io
import itertools
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests import oracles
from tests.support import DATA, assert_same
from torchmx import AliasSampler, WeightedRandomSampler
from torchmx._state.packed_state import pack
from torchmx.random import key, split

WEIGHTS = st.integers(0, 4) | st.floats(0, 1) | st.floats(0, 1.7e308)


@given(st.lists(WEIGHTS, min_size=1, max_size=60).filter(any))
def test_the_table_holds_each_probability(weights):
    masses = [0] * len(weights)
    for own, (share, alias) in enumerate(AliasSampler(weights)._table.tolist()):
        assert 0 <= share <= 2**62
        masses[own] += share
        masses[alias] += 2**62 - share
    total = sum(map(Fraction, weights))
    for mass, weight in zip(masses, weights, strict=True):
        assert abs(Fraction(mass, len(weights) << 62) - Fraction(weight) / total) < 1e-15
        assert weight or not mass


def test_draws_follow_the_weights(device):
    weights = torch.rand(3000, dtype=torch.float64) ** 4
    weights[::3] = 0
    samples = AliasSampler(weights.to(device)).sample((500, 1000), key=key(1))
    observed = np.bincount(samples.cpu().flatten(), minlength=3000)
    assert not observed[::3].any()
    assert oracles.chi_square_pvalue(observed, weights / weights.sum()) > oracles.FALSE_ALARM


@pytest.mark.parametrize("side", [0, 1])
def test_a_boundary_within_a_unit_of_the_uniform_number(side, device):
    cells = 300007
    places = [u * cells for u in oracles.exact_uniforms(key(2), oracles.ALIAS, 40000)]
    table = torch.zeros(cells, 2, dtype=torch.int64)
    shares = {int(place): int(place % 1 * 2**62) + side for place in places}
    table[list(shares), 0] = torch.tensor(list(shares.values()))
    expected = [int(x) if x % 1 * 2**62 < shares[int(x)] else 0 for x in places]
    sampler = AliasSampler(torch.ones(1, device=device))
    sampler.set_extra_state(pack({"table": table}, "cpu"))
    assert sampler.sample(len(places), key=key(2)).tolist() == expected


def test_shapes_and_keys(device):
    sampler, keys = AliasSampler(torch.arange(90, device=device)), split(key(3), 4)
    assert [sampler.sample(shape).shape for shape in [(), 0, (2, 3)]] == [(), (0,), (2, 3)]
    assert_same(sampler(7, key=keys)[2], sampler.sample(7, key=keys[2]))


def test_it_is_saved_copied_and_moved_but_never_cast(real_device):
    sampler, file = AliasSampler(torch.rand(500)), io.BytesIO()
    torch.save(sampler.state_dict(), file)
    file.seek(0)
    loaded = AliasSampler([1]).to("meta").to_empty(device="cpu")
    with pytest.raises(ValueError, match=r"AliasSampler: .*no weights. Load a state"):
        loaded.sample()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in [loaded, copy.deepcopy(sampler).type(torch.float16).to(real_device)]:
        assert_same(other.sample(999, key=key(1)), sampler.sample(999, key=key(1)))
    for damaged in [torch.tensor([[0, 1]]), torch.tensor([[-1, 0]]), torch.ones(3, 2)]:
        with pytest.raises(ValueError, match=r"AliasSampler: .*table"):
            loaded.load_state_dict({"_extra_state": pack({"table": damaged}, "cpu")})
    later = sampler.state_dict()
    later["_extra_state"][0] = 99
    with pytest.raises(ValueError, match="format version is 99"):
        loaded.load_state_dict(later)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2], r"weights\[1\] is -2"),
        ([math.nan], r"weights\[0\] is nan"),
        ([0, 0], "no positive weight"),
        ([], r"shape is \(0,\)"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=f"AliasSampler: .*{message}"):
        AliasSampler(weights)
    for replacement in (True, False):
        with pytest.raises(ValueError, match=f"WeightedRandomSampler: .*{message}"):
            list(WeightedRandomSampler(weights, 2, replacement))


def test_a_loader_draws_in_proportion_and_afresh_in_each_epoch():
    def epochs():
        sampler = WeightedRandomSampler(
            [1, 0, 2, 5], 150_000, True, torch.Generator().manual_seed(1)
        )
        loader = DataLoader(range(4), 2**16, sampler=sampler)
        assert len(loader) == 3
        return [torch.cat(list(loader)) for _ in range(2)]

    first, second = epochs()
    assert len(first) == 150_000 and not torch.equal(first, second)
    assert not torch.equal(first[:999], first[2**16 :][:999])
    assert torch.equal(first, epochs()[0])
    pvalue = oracles.chi_square_pvalue(first.bincount().numpy(), np.array([1, 0, 2, 5]) / 8)
    assert pvalue > oracles.FALSE_ALARM


def test_indices_are_streamed_from_more_weights_than_torch_takes():
    weights = torch.zeros(2**24 + 1)
    weights[-1] = 1
    assert list(itertools.islice(WeightedRandomSampler(weights, 10**15), 3)) == [2**24] * 3


def test_without_replacement_each_index_comes_once():
    assert sorted(WeightedRandomSampler(torch.rand(70000) + 1, 70000, False)) == list(range(70000))
    with pytest.raises(ValueError, match="from weights, which has 1 positive weight"):
        list(WeightedRandomSampler([0, 1], 2, False))


def test_the_stored_samplers_of_format_1_still_load():
    folder, loaded = DATA / "format-1", AliasSampler([1])
    loaded.load_state_dict(torch.load(folder / "alias-state.pt", weights_only=True))
    for sampler in (loaded, pickle.loads((folder / "alias.pickle").read_bytes())):
        shares = sampler.sample(80000).bincount() / 80000
        assert shares.tolist() == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.01)
