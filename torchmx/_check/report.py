"""Runs the calls on each SIMD path and GPU, and says which kernels gave the known answers."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from torchmx._backend import cpu, cuda
from torchmx._backend.devices import cpu_tensors_on
from torchmx._check.calls import KERNELS

# By kernel and call. These are the CPU's results, which the tests compare with SciPy and others.
ANSWERS: dict[str, dict[str, str]] = json.loads(
    Path(__file__).with_name("answers.json").read_text(encoding="utf-8")
)


def digests(kernel: str, device: torch.device | str) -> dict[str, str]:
    return {call: _digest(results) for call, *results in KERNELS[kernel](torch.device(device))}


def _digest(results: Iterable[Tensor]) -> str:
    data = b"".join(result.cpu().numpy().tobytes() for result in results)
    return hashlib.sha256(data).hexdigest()[:16]


def _problem(kernel: str, device: str) -> str | None:
    try:
        found = digests(kernel, device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    wrong = [call for call, answer in ANSWERS[kernel].items() if found.get(call) != answer]
    return f"wrong results for: {'; '.join(wrong)}" if wrong else None


def check(path: str, device: str) -> list[str]:
    """Print a line for each kernel, and return the names of those that failed."""
    failed = []
    for kernel in KERNELS:
        # The name goes first, so that it shows even if the kernel ends the process.
        print(f"{path:10}{kernel:22}", end="", flush=True)
        problem = _problem(kernel, device)
        print("ok" if problem is None else f"FAILED: {problem}", flush=True)
        if problem is not None:
            failed.append(f"{kernel} on {path}")
    return failed


def check_everything(needs_a_gpu: bool = False) -> None:
    """Raises SystemExit if any kernel fails."""
    failed = []
    for simd in cpu.AVAILABLE:
        with cpu_tensors_on(cpu.Cpu(simd)):
            failed += check(simd, "cpu")
    # A ROCm build of torch calls AMD's GPUs cuda too.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count()) if not torch.version.hip]
    for gpu in gpus:
        print(f"{gpu} is {torch.cuda.get_device_name(gpu)}")
        failed += check(gpu, gpu) if cuda.library_path() else [f"{gpu}, as CUDA is not built"]
    if needs_a_gpu and not gpus:
        failed.append("torch finds no NVIDIA GPU")
    if failed:
        raise SystemExit(f"FAILED: {', '.join(failed)}.")
    print(f"Every kernel gives the known answers on {', '.join([*cpu.AVAILABLE, *gpus])}.")
    if not gpus:
        print("torch finds no NVIDIA GPU, so the CUDA kernels were not checked.")
