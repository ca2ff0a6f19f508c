"""Finding nvcc, and what users are told when the kernels cannot be built or run."""

import ctypes.util
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from scripts.nvcc import NoCuda, architecture_flags, build_command, find_nvcc, is_required
from tests.cuda.ptx.device import Card
from tests.support import ROOT, run_python
from torchmx import sample_poisson
from torchmx.__main__ import main
from torchmx._backend import cpu, cuda, devices


def toolkit(home, script="", program="nvcc"):
    (home / "bin").mkdir(parents=True, exist_ok=True)
    (home / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
    (home / "bin" / program).chmod(0o755)
    return str(home / "bin")


def codes_in(flags):
    return [flag.split(",code=")[1] for flag in flags if flag.startswith("-gencode")]


def test_nvcc_is_sought_in_cuda_home_and_then_on_the_path(tmp_path):
    first, second = toolkit(tmp_path / "home"), toolkit(tmp_path / "other")
    assert find_nvcc({"CUDA_HOME": str(tmp_path / "home"), "PATH": second}) == f"{first}/nvcc"
    assert find_nvcc({"CUDA_HOME": str(tmp_path), "PATH": second}) == f"{second}/nvcc"
    with pytest.raises(NoCuda, match="neither in"):
        build_command({"PATH": str(tmp_path)})
    with pytest.raises(NoCuda, match="TORCHMX_CUDA was 0"):
        build_command({"PATH": second, "TORCHMX_CUDA": "0"})


def test_a_misspelt_setting_is_named():
    with pytest.raises(SystemExit, match=r"must be 1 .* 'yes'"):
        is_required({"TORCHMX_CUDA": "yes"})
    with pytest.raises(NoCuda, match="had 'sm_90'"):
        architecture_flags("8.0 sm_90")


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("8.6;9.0a", ["sm_86", "sm_90a"]),
        (" 8.0 12.0+PTX", ["sm_80", "sm_120", "compute_120"]),
        ("Hopper;9.0", ["sm_90", "compute_90"]),
        ("All", ["sm_75", "sm_80", "sm_90", "compute_90", "sm_100", "sm_120", "compute_120"]),
    ],
)
def test_torchs_list_of_architectures_is_honoured(listed, codes):
    assert codes_in(architecture_flags(listed)) == codes


@pytest.mark.parametrize(
    ("nvidia_smi", "codes"),
    [
        (None, ["compute_75"]),
        ("echo 'NVIDIA-SMI has failed, with driver 9.0'; exit 9", ["compute_75"]),
        ("echo 9.0; echo 9.0", ["sm_90", "compute_90"]),
        ("echo 12.0; echo 8.6", ["sm_86", "sm_120", "compute_86"]),
        ("echo 6.1; echo '[N/A]'; echo 9.0", ["sm_90", "compute_90"]),
        ("echo 13.0", ["compute_75"]),  # A card that is newer than nvcc.
    ],
)
def test_by_default_it_builds_for_the_cards_present_or_else_ptx_alone(nvidia_smi, codes, tmp_path):
    path = toolkit(tmp_path, "echo compute_61 compute_75 compute_86 compute_90 compute_120")
    if nvidia_smi:
        toolkit(tmp_path, nvidia_smi, "nvidia-smi")
    assert codes_in(build_command({"PATH": path})) == codes


# Builds and installs in place only the CUDA library, which spares minutes.
SET_UP = """
import runpy, Cython.Build
Cython.Build.cythonize = lambda extensions, **options: []
runpy.run_path("setup.py", run_name="__main__")
"""


def test_an_nvcc_that_fails_leaves_a_cpu_build_and_the_reason_unless_cuda_is_required(tmp_path):
    subprocess.run([ROOT / "scripts" / "copy-tree", tmp_path / "tree"], check=True)
    toolkit(tmp_path / "old", 'echo "nvcc fatal: Unsupported gpu architecture"; exit 1')
    native = tmp_path / "tree" / "torchmx" / "_native"
    stale = (
        native / f"cuda_kernels.{sys.implementation.cache_tag}-{sys.implementation._multiarch}.so"
    )
    stale.touch()
    settings = {"cwd": tmp_path / "tree", "CUDA_HOME": str(tmp_path / "old")}
    run_python("-c", SET_UP, "build_ext", "--inplace", TORCHMX_CUDA="", **settings)
    assert "Unsupported gpu architecture" in (native / "cuda_note.txt").read_text()
    assert not stale.exists()
    with pytest.raises(AssertionError, match=r"(?s)TORCHMX_CUDA is 1, but .* Unsupported gpu"):
        run_python("-c", SET_UP, "build_ext", "--inplace", TORCHMX_CUDA="1", **settings)


@pytest.mark.skipif(os.environ.get("TORCHMX_CUDA") != "1", reason="CUDA was not required")
def test_a_build_that_requires_cuda_has_it():
    assert "CUDA: built by nvcc 1" in run_python("-m", "torchmx")


def check_that_the_driver_is_missed(path, monkeypatch):
    if ctypes.util.find_library("cuda"):
        pytest.skip("there is a driver")
    monkeypatch.setattr(devices, "for_cpu_tensors", cuda.Cuda(str(path), Card(None, 1, 0, 1)))
    with pytest.raises(RuntimeError, match="driver is missing, or too old"):
        sample_poisson(torch.ones(3))


@pytest.mark.skipif(not cuda.library_path(), reason="built without CUDA")
def test_the_installed_library_loads_and_says_that_the_driver_will_not_do(monkeypatch):
    check_that_the_driver_is_missed(cuda.library_path(), monkeypatch)


@pytest.mark.ptx
def test_this_toolkit_links_a_library_for_every_architecture(tmp_path, monkeypatch):
    """scripts/check-ptx runs it with pip's toolkit and with conda-forge's."""
    command = build_command({**os.environ, "TORCHMX_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "All"})
    source, library = ROOT / "csrc" / "cuda/elementwise/poisson.cu", tmp_path / "library.so"
    subprocess.run([*command, f"-I{ROOT / 'csrc'}", source, "-o", library], check=True)
    check_that_the_driver_is_missed(library, monkeypatch)


def backend_on(device):
    """That of a tensor on a device which this machine need not have."""
    cuda.installed.cache_clear()
    with FakeTensorMode():
        return devices.backend_of(torch.empty(1, device=device))


def test_without_the_kernels_a_gpu_tensor_is_told_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    with pytest.raises(RuntimeError, match="TORCHMX_CUDA=1 pip install"):
        backend_on("cuda:0")


@pytest.mark.parametrize("library", [None, "kernels.so"])
def test_rocm_is_told_which_devices_are_served_and_not_to_get_nvcc(library, monkeypatch, capsys):
    monkeypatch.setattr(cuda, "library_path", lambda: library)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match=r"the CPU and for NVIDIA GPUs, but .* ROCm"):
        backend_on("cuda:0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(cpu, "AVAILABLE", [])
    monkeypatch.setattr(sys, "argv", ["torchmx", "check"])
    main()
    printed = capsys.readouterr().out
    assert "ROCm" in printed and "nvcc" not in printed
