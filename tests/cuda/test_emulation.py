"""The emulation catches planted faults, and the launch code is a good guest on it."""

import math
import shutil

import pytest
import torch

from tests.cuda import cases
from tests.cuda.emulation import build, emulated
from tests.support import ROOT, assert_same
from torchmx import sample_multinomial, sample_poisson

pytestmark = pytest.mark.emulation

LONG_ROWS = "multinomial-4-131073-2-torch.float64"
SHORT_ROWS = "multinomial-4500-18-1-torch.float32"
ATOMIC = "seen = atomicCAS(atomic(bucket.tag + slot), EMPTY, tag);"
FAULTS = {
    "barrier before a read": ("teams.cuh", "__syncthreads();\n", "\n", LONG_ROWS),
    "barrier before a reuse": ("teams.cuh", "__syncthreads();  //", "//", LONG_ROWS),
    "barrier between tiles": ("short_rows.cuh", "__syncthreads();  //", "//", SHORT_ROWS),
    "plain store": ("table_change.cu", ATOMIC, "let_others_run(), bucket.tag[slot] = tag;", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_removed_barrier_or_atomic_is_caught(fault, tmp_path):
    name, right, wrong, case = FAULTS[fault]
    source = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / "cuda" / name
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))

    def run():
        if case:
            return cases.CASES[case]("cpu")
        return torch.ops.torchmx.hash_table_build(torch.arange(64) // 2, None, 1)[0]

    expected = run()
    with emulated():
        assert_same(run(), expected)
    broken = build(tmp_path / "csrc", "multinomial.cu" if case else "table_change.cu")
    with (
        emulated(broken),
        pytest.raises((AssertionError, RuntimeError), match=r"not equal|diverged"),
    ):
        assert_same(run(), expected)


@pytest.mark.parametrize("name", ["poisson-40003-1-torch.float32-False", SHORT_ROWS, LONG_ROWS])
def test_the_size_of_the_card_changes_nothing(name):
    expected = cases.CASES[name]("cpu")
    with emulated(processors=132):
        assert_same(cases.CASES[name]("cpu"), expected)


def test_work_goes_to_the_current_stream_and_a_failed_launch_raises():
    with emulated() as runtime:
        runtime.stream += 1
        with pytest.raises(RuntimeError, match="cannot run a CUDA kernel: not the current stream"):
            sample_poisson(torch.ones(3))


def test_during_graph_capture_bad_values_are_marked_and_nothing_is_read(monkeypatch):
    bad = torch.tensor([[0, 1], [math.nan, 0]])
    with emulated() as runtime, monkeypatch.context() as patch:
        runtime.capturing = True
        for read in ("item", "__int__", "__bool__", "tolist"):
            patch.setattr(torch.Tensor, read, None)
        counts, samples = sample_poisson(bad), sample_multinomial(bad)
        torch.ops.torchmx.hash_table_build(torch.arange(3), None, 0)
    assert counts.isnan().tolist() == [[False, False], [True, False]]
    assert samples.tolist() == [1, -1]


def test_a_damaged_table_gives_the_default():
    keys, ops = torch.arange(5), torch.ops.torchmx
    slots = ops.hash_table_build(keys, None, 1)
    with emulated():
        found = ops.hash_table_lookup(slots, keys, torch.zeros(1), torch.ones(3, 1))
        assert found.flatten().tolist() == [1, 1, 1, 0, 0]
        slots[1:] = 99
        assert not ops.hash_table_contains(slots, keys + 10).any()
        with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
            ops.hash_table_contains(torch.zeros(17, dtype=torch.int64)[1:].view(2, 8), keys)
