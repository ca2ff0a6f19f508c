"""Finding nvcc, and what users are told when the kernels cannot run."""

import ctypes.util
import os

import pytest
import torch

from scripts.nvcc import architecture_flags, find_nvcc
from tests.cuda.emulation import emulated
from tests.support import run_python
from torchmx import _backend, sample_poisson
from torchmx._backend import cuda


def toolkit(home):
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "nvcc").touch(0o755)
    return str(home / "bin")


def test_nvcc_is_sought_in_cuda_home_and_then_on_the_path(tmp_path):
    first, second = toolkit(tmp_path / "home"), toolkit(tmp_path / "other")
    assert find_nvcc({"CUDA_HOME": str(tmp_path / "home"), "PATH": second}) == f"{first}/nvcc"
    assert find_nvcc({"CUDA_HOME": str(tmp_path), "PATH": second}) == f"{second}/nvcc"
    assert find_nvcc({"PATH": second, "TORCHMX_CUDA": "0"}) is None


def test_a_missing_nvcc_is_an_error_only_when_cuda_is_required(tmp_path):
    assert find_nvcc({"PATH": str(tmp_path)}) is None
    with pytest.raises(SystemExit, match="nvcc is neither in"):
        find_nvcc({"PATH": str(tmp_path), "TORCHMX_CUDA": "1"})
    with pytest.raises(SystemExit, match=r"must be 1 .* 'yes'"):
        find_nvcc({"TORCHMX_CUDA": "yes"})


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("8.6;9.0a", ["sm_86", "sm_90a"]),
        (" 8.0 12.0+PTX", ["sm_80", "sm_120", "compute_120"]),
        ("Hopper;9.0", ["sm_90", "compute_90"]),
        ("", ["sm_75", "sm_80", "sm_90", "compute_90"]),
    ],
)
def test_torchs_list_of_architectures_is_honoured(listed, codes):
    flags = architecture_flags({"TORCH_CUDA_ARCH_LIST": listed})
    assert [flag.split(",code=")[1] for flag in flags] == codes


def test_a_misspelt_architecture_is_named():
    with pytest.raises(SystemExit, match="has 'sm_90'"):
        architecture_flags({"TORCH_CUDA_ARCH_LIST": "8.0 sm_90"})


@pytest.mark.skipif(os.environ.get("TORCHMX_CUDA") != "1", reason="CUDA was not required")
def test_a_build_that_requires_cuda_has_it():
    assert "CUDA: built" in run_python("-m", "torchmx")


@pytest.mark.emulation
@pytest.mark.skipif(not cuda.library_path(), reason="built without CUDA")
@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_the_real_library_loads_and_says_that_the_driver_will_not_do():
    with emulated() as runtime:
        _backend.for_cpu_tensors = cuda.Cuda(cuda.library_path(), runtime)
        with pytest.raises(RuntimeError, match="driver is missing, or too old"):
            sample_poisson(torch.ones(3))


def test_without_the_kernels_a_gpu_tensor_is_told_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    cuda.installed.cache_clear()
    with pytest.raises(RuntimeError, match="TORCHMX_CUDA=1 pip install"):
        _backend.backend_of(torch.ones(1, device="meta"))
