"""The source archive builds a wheel with no torch in reach, and that wheel runs anywhere."""

import shutil
import tarfile
import zipfile

import pytest

from tests.support import ROOT, run_python

USE = """
import torch, torchmx
print(torchmx.__file__, torchmx.sample_multinomial(torch.tensor([0, 0, 1])).item())
"""


@pytest.mark.packaging
@pytest.mark.timeout(1800)
def test_a_wheel_built_from_the_source_archive_runs_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    # This makes the archive and then the wheel from it, each in a new environment.
    build = ("-m", "build", "--outdir", tmp_path, "source")
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')  # It takes a quarter of the time.
    compiler.chmod(0o755)
    quickly = {"TORCHMX_CUDA": "0", "TORCHMX_BUILD_SIMD": "portable", "CXX": str(compiler)}
    run_python(*build, cwd=tmp_path, PYTHONPATH="", **quickly)
    (wheel,) = tmp_path.glob("torchmx_ops-*.whl")
    assert "torchmx/py.typed" in zipfile.ZipFile(wheel).namelist()

    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    output = run_python("-c", USE, cwd=tmp_path, PYTHONPATH=str(site))
    assert output.split() == [str(site / "torchmx" / "__init__.py"), "2"]
    assert "CUDA: not built" in run_python("-m", "torchmx", cwd=tmp_path, PYTHONPATH=str(site))
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        assert any(name.endswith("csrc/cuda/weights/rows.cuh") for name in archive.getnames())
