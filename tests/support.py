"""Helpers that several test files use."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchmx._backend.cpu import SIMD

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def run_python(*arguments, cwd=ROOT, **environment):
    """Run a new interpreter, which must succeed, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_on_ranks(script, cwd=ROOT, ranks=2):
    """Run a script under torchrun, on loopback."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
    return run_python(*torchrun, script, cwd=cwd, GLOO_SOCKET_IFNAME="lo")


def _of_torchscript(name):
    """torch 2.16 has no way into TorchScript, so there a test ends where it would call one."""

    def skip(*arguments, **options):
        pytest.skip(f"this torch has no torch.jit.{name}")

    return getattr(torch.jit, name, skip)


jit_script, jit_trace = _of_torchscript("script"), _of_torchscript("trace")


def last_head(n):
    """Make `n` words of Philox as the kernels do, and return the last."""
    return importlib.import_module(f"torchmx._native.{SIMD}.keys").last_head(n)


def assert_same(actual, expected):
    """Equal in dtype, shape and every value, with NaN equal to NaN, on whichever devices."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def layouts_of(tensor):
    """Copies of a tensor with other strides and offsets."""
    backwards = list(reversed(range(tensor.dim())))
    yield tensor.permute(backwards).contiguous().permute(backwards)
    yield torch.stack([tensor, tensor], dim=-1)[..., 1]
    yield torch.cat([tensor[..., :1], tensor], dim=-1)[..., 1:]
    yield torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def op_named(name):
    """From a name such as "torchmx::isin" or "unique.input"."""
    name, _, overload = name.removeprefix("torchmx::").partition(".")
    return getattr(getattr(torch.ops.torchmx, name), overload or "default")
