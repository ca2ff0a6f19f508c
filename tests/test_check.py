"""`python -m torchmx check`."""

import shutil

import pytest
import torch

from tests.support import ROOT, run_python
from torchmx._backend import cpu, cuda
from torchmx._check import report


def test_it_prints_a_line_for_each_kernel_on_each_path():
    output = run_python("-m", "torchmx", "check", TORCHMX_SIMD="portable")
    lines = [line.split() for line in output.splitlines()]
    for path in [*cpu.AVAILABLE, *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]:
        assert all([path, kernel, "ok"] in lines for kernel in report.KERNELS)


BREAK = """
import runpy
from torchmx._backend import cpu, devices
from torchmx._ops.elementwise import POISSON
right, portable = POISSON.sample, cpu.Cpu("portable").entries
def wrong(*arguments):
    out = right(*arguments)
    if devices.for_cpu_tensors.entries == portable and not out.is_floating_point():
        {fault}
    return out
POISSON.sample = wrong
runpy.run_module("torchmx", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("fault", "said"),
    [("out.view(-1)[-1].add_(1)", "wrong results for: poisson to"), ("1 / 0", "ZeroDivision")],
)
def test_a_wrong_kernel_is_named_with_its_path_and_the_exit_is_not_zero(fault, said):
    with pytest.raises(AssertionError, match=f"portable +poisson +FAILED: {said}") as failure:
        run_python("-c", BREAK.format(fault=fault), "check")
    assert "\nFAILED: poisson on portable." in str(failure.value).replace("\n  ", "\n")


def test_a_gpu_without_kernels_is_a_failure(monkeypatch):
    monkeypatch.setattr(cpu, "AVAILABLE", [])
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    with pytest.raises(SystemExit, match="cuda:0, as CUDA is not built"):
        report.check_everything()


def test_a_gpu_can_be_required(monkeypatch):
    monkeypatch.setattr(cpu, "AVAILABLE", [])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match="FAILED: torch finds no NVIDIA GPU"):
        report.check_everything(needs_a_gpu=True)


def test_a_source_folder_with_no_build_says_so(tmp_path):
    shutil.copytree(ROOT / "torchmx", tmp_path / "torchmx", ignore=shutil.ignore_patterns("*.so"))
    with pytest.raises(AssertionError, match="run Python from another folder"):
        run_python("-m", "torchmx", "check", cwd=tmp_path)
