"""The PTX runner can fail: each of these faults is compiled by nvcc, and must be reported."""

import shutil
import subprocess

import pytest
import torch

from tests.cuda import cases, sweep
from tests.cuda.ptx import device as ptx
from tests.cuda.ptx.build import build_kernels
from tests.cuda.ptx.parse import PtxError
from tests.support import ROOT, assert_same
from torchmx import HashTable, TensorInitializer
from torchmx._check import report

pytestmark = pytest.mark.ptx

LONG_ROWS = cases.CASES["multinomial-4-131073-2-torch.float64"]
SHORT_ROWS = cases.CASES["multinomial-4500-18-1-torch.float32"]
POISSON = cases.CASES["poisson-70003-1-torch.float32-False"]


@pytest.fixture
def planted(tmp_path):
    """Gives the kernels of one source file, built with `wrong` in place of `right`."""

    def build(source, file, right, wrong):
        path = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / file
        assert path.read_text().count(right) == 1
        path.write_text(path.read_text().replace(right, wrong))
        return ptx.Kernels(build_kernels(ptx.architecture, tmp_path / "csrc", source))

    return build


@pytest.mark.parametrize(
    ("file", "barrier", "case"),
    [
        ("cuda/base/teams.cuh", "__syncthreads();\n", LONG_ROWS),
        ("cuda/base/teams.cuh", "__syncthreads();  //", LONG_ROWS),
        ("cuda/weights/short_rows.cuh", "__syncthreads();  //", SHORT_ROWS),
    ],
    ids=["before a read", "before a reuse", "between tiles"],
)
def test_a_missing_barrier(file, barrier, case, planted):
    kernels = planted("multinomial.cu", file, barrier, barrier.removeprefix("__syncthreads();"))
    with ptx.on_ptx(kernels), pytest.raises(PtxError, match="no barrier lies between them"):
        case("cpu")


def test_an_insert_that_is_not_atomic_shows_between_blocks_in_a_seeded_order(planted):
    swap = "seen = atomicCAS(atomic(bucket.tag + slot), EMPTY, tag);"
    kernels = planted(
        "table_change.cu", "cuda/tables/table_change.cu", swap, "bucket.tag[slot] = tag;"
    )
    # Only the first thread of each block claims a slot: under seed 0, key 0 lives in the header.
    keys = torch.zeros(32, 256, dtype=torch.int64)
    keys[:, 0] = 7

    def count(kernels, **order):
        with ptx.on_ptx(kernels, **order):
            return int(torch.ops.torchmx.hash_table_build(keys, None, 0)[0, 2])

    assert {count(None, seed=seed) for seed in range(20)} == {2}
    assert {count(kernels, seed=seed, blocks_at_once=1) for seed in range(20)} == {2}
    counts = [count(kernels, seed=seed) for seed in range(20)]
    assert max(counts) > 2
    assert counts == [count(kernels, seed=seed) for seed in range(20)]


def test_a_build_that_allows_fused_multiply_adds():
    kernels = ptx.Kernels(
        build_kernels(ptx.architecture, pattern="poisson.cu", flags=["-fmad=true"])
    )
    with ptx.on_ptx(kernels), pytest.raises(PtxError, match="ptxas may fuse it"):
        POISSON("cpu")


def test_a_table_of_constants_without_its_braces(planted, capfd):
    """g++ compiles this as it is meant. nvcc 13.0 makes zeros of it, and nvcc 12.8 refuses it."""
    try:
        kernels = planted("poisson.cu", "elementwise/poisson_shortcuts.h", "factors{};", "factors;")
    except subprocess.CalledProcessError:
        assert "poisson_shortcuts.h" in capfd.readouterr().err
        return
    expected = POISSON("cpu")
    with ptx.on_ptx(kernels), pytest.raises(AssertionError, match="not equal"):
        assert_same(POISSON("cpu"), expected)


def test_a_read_past_the_end_of_a_tensor(planted):
    right = "[index * strides[0]]"
    kernels = planted("table_lookup.cu", "base/tensors.h", right, right.replace("]]", "] + 1]"))
    table = HashTable(TensorInitializer([1], [2]), 0)
    with ptx.on_ptx(kernels), pytest.raises(PtxError, match=r"look_up.*outside the job's tensors"):
        table(torch.arange(5))


def test_a_long_history_that_is_left_to_one_block(planted):
    kernels = planted("penalties.cu", "cuda/logits/penalties.cu", "parts < 4", "true")
    flagged = sweep.overloaded(sweep.penalties, 8, kernels)
    assert {block.kernel for _, block in flagged} == {"penalize_rows"}


def test_the_users_check_names_a_kernel_that_is_wrong(planted, capsys, monkeypatch):
    monkeypatch.setattr(report, "KERNELS", {x: report.KERNELS[x] for x in ("keys", "alias")})
    right = "i < job.data.count"
    kernels = planted("[ak]*.cu", "cuda/base/keys.cu", right, f"{right} - 1")
    with ptx.on_ptx(kernels):
        assert "keys on cuda:0" in report.check("cuda:0", "cpu")
    lines = [line.split(None, 2) for line in capsys.readouterr().out.splitlines()]
    assert ["cuda:0", "keys", "FAILED: wrong results for: split; fold_in"] in lines
    assert ["cuda:0", "alias", "ok"] in lines
