"""`python -m tests.benchmarks.launches` times the host's side of tiny CUDA calls, with no GPU.

CPU tensors go through the CUDA backend and nvcc's launch code to a runtime that drops each launch.
So the figures leave out the driver, torch's CUDA allocator and the wait of a checked call.
"""

import functools
import timeit
from types import SimpleNamespace

import torch

import torchmx as mx
from tests.cuda.ptx.build import build_kernels
from torchmx._backend import cuda, devices
from torchmx._torch import compat

# Builtins, so that they cost about what torch's C functions do.
RUNTIME = SimpleNamespace(
    current_device=functools.partial(int, -1),
    device=None,
    empty=compat.empty_on_cpu,
    is_capturing=bool,
    raw_stream=abs,
)


def calls():
    key, x, ids = mx.random.key(0), torch.rand(8), torch.arange(8)
    for check in (False, True):
        for draw in (mx.sample_poisson, mx.sample_multinomial, mx.sample_categorical):
            call = functools.partial(draw, x, key=key, check=check)
            yield f"`{draw.__name__}`, `check={check}`", call
    yield "`fold_in`", functools.partial(mx.random.fold_in, key, ids[0])
    yield "A lookup", functools.partial(mx.HashTable(mx.TensorInitializer(ids, ids), 0), ids)


def main():
    stubbed = cuda.Cuda(str(build_kernels() / "library.so"), RUNTIME)
    print("| Call, on 8 elements | CPU, us | CUDA's host side, us |\n| --- | --- | --- |")
    for name, call in calls():
        times = {devices.for_cpu_tensors: [], stubbed: []}
        for _ in range(100):
            for backend, own in times.items():
                with devices.cpu_tensors_on(backend):
                    own.append(timeit.timeit(call, number=100) * 1e4)
        print("|", " | ".join([name, *(f"{min(own):.1f}" for own in times.values())]), "|")


if __name__ == "__main__":
    main()
