"""Fails unless the torchmx that is imported does its work on torch's own threads. For Linux."""

import os
import time

# Threads that spin while they wait would seem to work.
os.environ["OMP_WAIT_POLICY"] = "passive"

import torch

import torchmx


def share_of_other_threads(rates: torch.Tensor) -> float:
    process, thread = time.process_time(), time.thread_time()
    for _ in range(10):
        torchmx.sample_poisson(rates)
    return 1 - (time.thread_time() - thread) / (time.process_time() - process)


torch.set_num_threads(2)
rates = torch.full((2**23,), 30.0)  # Large enough for torch to start its pool.
threads = set(os.listdir("/proc/self/task"))
shared = share_of_other_threads(rates)
assert set(os.listdir("/proc/self/task")) == threads, "torchmx started threads of its own."
torch.set_num_threads(1)
alone = share_of_other_threads(rates)
print(f"torch's other threads did {shared:.0%} of the work with 2 threads, and {alone:.0%} with 1.")
assert alone < 0.05 < shared, "torchmx does not follow torch.set_num_threads."
