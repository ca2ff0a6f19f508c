"""The launch code is a good guest, and the cases leave no kernel out."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cuda import cases
from tests.cuda.ptx.device import on_ptx
from tests.cuda.ptx.parse import PtxError
from tests.support import assert_same
from torchmx import penalize_, sample_multinomial, sample_poisson
from torchmx._check.report import KERNELS, digests
from torchmx.random import key

pytestmark = pytest.mark.ptx

LONG_ROWS = "multinomial-4-131073-2-torch.float64"
SHORT_ROWS = "multinomial-4500-18-1-torch.float32"


def kernels_left_out_by(calls):
    with on_ptx() as card:
        card.launches = []
        for call in calls:
            call("cpu")
    return card.kernels.modules.keys() - {launch.program.kernel.name for launch in card.launches}


def test_the_cases_launch_every_kernel():
    assert not kernels_left_out_by(cases.CASES.values())


def test_the_users_check_launches_every_kernel():
    assert not kernels_left_out_by([lambda device: [digests(name, device) for name in KERNELS]])


@pytest.mark.parametrize("blocks_at_once", [1, 3, 32])
def test_no_order_of_warps_and_blocks_changes_a_table(blocks_at_once):
    expected = cases.mutable(9001, (), "cpu")
    for seed in range(8):
        with on_ptx(seed=seed, blocks_at_once=blocks_at_once):
            assert_same(cases.mutable(9001, (), "cpu"), expected)


@pytest.mark.parametrize("name", ["poisson-70003-1-torch.float32-False", SHORT_ROWS, LONG_ROWS])
def test_the_size_of_the_card_changes_nothing(name):
    expected = cases.CASES[name]("cpu")
    with on_ptx(processors=132):
        assert_same(cases.CASES[name]("cpu"), expected)


def test_work_goes_to_the_current_stream_and_a_failed_launch_raises():
    with on_ptx() as card:
        card.stream += 1
        with pytest.raises(PtxError, match="another stream"):
            sample_poisson(torch.ones(3))


def test_the_tensors_device_is_current_for_the_launch_alone():
    with on_ptx() as card:
        card.current = 3
        assert sample_poisson(torch.zeros(3)).tolist() == [0, 0, 0]
        assert card.current == 3


def test_the_device_is_set_only_if_it_differs():
    """Setting it replaces a green context. A new thread starts on device 0, unlike our tensors."""

    def settings_by_two_calls():
        sample_poisson(torch.ones(3)), sample_poisson(torch.ones(3))
        return card.kernels.library.device_settings()

    with on_ptx() as card, ThreadPoolExecutor(1) as pool:
        assert pool.submit(settings_by_two_calls).result() == 1


@pytest.mark.parametrize("rate", [3e4, 1e12], ids=["room", "overflow"])
def test_undecided_poisson_draws_are_made_whether_or_not_the_backlog_has_room(rate):
    rates = torch.full((2**16,), rate)
    expected = sample_poisson(rates, dtype="int64", key=key(1))
    rates_with_bad = rates.index_fill(0, torch.tensor([60001, 777]), -1)
    with on_ptx():
        assert_same(sample_poisson(rates, dtype="int64", key=key(1)), expected)
        with pytest.raises(ValueError, match=r"lam\[777\]"):
            sample_poisson(rates_with_bad, dtype="int64")


@pytest.mark.parametrize("odd", [-0.0, 3e38, 1e-44, -1e-30, math.inf, math.nan])
def test_a_weight_that_float32_cannot_sum_is_read_as_on_the_cpu(odd):
    weights = torch.rand(3, 4096) * (1e-40 if odd == 1e-44 else 1)
    weights[1, 1500:1600] = odd
    expected = sample_multinomial(weights, 3, key=key(1), check=False)
    with on_ptx():
        assert_same(sample_multinomial(weights, 3, key=key(1), check=False), expected)


def test_every_block_of_a_long_history_learns_of_a_bad_token():
    logits, history = torch.randn(3, 500), torch.randint(500, (3, 9000))
    history[1, 8000] = 500
    expected = penalize_(logits.clone(), history, frequency=0.1, check=False)
    with on_ptx():
        assert_same(penalize_(logits.clone(), history, frequency=0.1, check=False), expected)
        with pytest.raises(ValueError, match=r"history\[1, 8000\]"):
            penalize_(logits, history, frequency=0.1)


def test_during_graph_capture_bad_values_are_marked_and_nothing_is_read(monkeypatch):
    bad = torch.tensor([[0, 1], [math.nan, 0]])
    with on_ptx() as card, monkeypatch.context() as patch:
        card.capturing = True
        for read in ("item", "__int__", "__bool__", "tolist"):
            patch.setattr(torch.Tensor, read, None)
        counts, samples = sample_poisson(bad), sample_multinomial(bad)
        torch.ops.torchmx.hash_table_build(torch.arange(3), None, 0)
    assert counts.isnan().tolist() == [[False, False], [True, False]]
    assert samples.tolist() == [1, -1]


def test_a_damaged_table_gives_the_default():
    keys, ops = torch.arange(5), torch.ops.torchmx
    slots = ops.hash_table_build(keys, None, 1)
    with on_ptx():
        found = ops.hash_table_lookup(slots, keys, torch.zeros(1), torch.ones(3, 1))
        assert found.flatten().tolist() == [1, 1, 1, 0, 0]
        slots[1:] = 99
        assert not ops.hash_table_contains(slots, keys + 10).any()
        with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
            ops.hash_table_contains(torch.zeros(17, dtype=torch.int64)[1:].view(2, 8), keys)
