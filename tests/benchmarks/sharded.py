"""Lookups, memory and traffic of a ShardedHashTable on 1 and 2 ranks, over gloo on loopback."""

import ctypes
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.distributed.ranks import close_pools, run
from tests.distributed.support import bytes_sent
from torchmx import MutableHashTable
from torchmx.distributed import ShardedHashTable

KEYS, CHUNK, ROUNDS = 10**7, 10**5, 9
# The queries that each rank brings to one call.
BATCHES = [("uniform", 8), ("uniform", 2**12), ("uniform", 2**16), ("uniform", 2**20)]
BATCHES += [("Zipf", 2**16)]
MEMORY = ["The table", "Added while saving", "The peak of loading what 1 rank saved"]


def keys_numbered(numbers):
    """Distinct, and spread over all of int64."""
    return numbers * 0x2545F4914F6CDD1D


def megabytes(field="VmRSS"):
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def filled_table():
    table = ShardedHashTable(torch.int64, torch.int64, -1)
    table.reserve(KEYS)
    for start in range(0, KEYS, CHUNK):
        numbers = torch.arange(start, start + CHUNK)[dist.get_rank() :: dist.get_world_size()]
        table.insert(keys_numbered(numbers), numbers)
    return table


def local_table():
    table, numbers = MutableHashTable(torch.int64, torch.int64, -1), torch.arange(KEYS)
    table.insert(keys_numbered(numbers), numbers)
    return table


def time_lookups(table, law, size):
    """Lookups a second over all ranks in each round, and bytes sent to other ranks a lookup."""
    calls, rates = min(max(2**20 // size, 1), 200), []
    generator = np.random.default_rng(dist.get_rank())
    for _ in range(ROUNDS + 1):
        shape = (calls, size)
        drawn = (
            generator.zipf(1.1, shape) if law == "Zipf" else generator.integers(2**62, size=shape)
        )
        batches = keys_numbered(torch.from_numpy(drawn % (KEYS * 10 // 9))).unbind()
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            table(batch)
        dist.barrier()
        rates.append(dist.get_world_size() * calls * size / (time.perf_counter() - start))
    with bytes_sent() as sizes:
        table(batches[0])
    return rates[1:], sum(sizes) / size


def peak_of(function, table, folder):
    before = megabytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    function({"table": table}, checkpoint_id=folder)
    return megabytes("VmHWM") - before


def measure(folder):
    before = megabytes()
    table = filled_table()
    held = megabytes() - before
    lookups = [time_lookups(table, *batch) for batch in BATCHES]
    saving = peak_of(dcp.save, table, f"{folder}/{dist.get_world_size()}")
    table = ShardedHashTable(torch.int64, torch.int64, -1)
    loading = peak_of(dcp.load, table, f"{folder}/1")
    assert len(table) == KEYS
    return lookups, held, saving, loading


def share_of_local_rate():
    """For each batch. Each rank has a whole local table too, and they take turns."""
    tables = filled_table(), local_table()

    def share(batch):
        sharded, local = (statistics.median(time_lookups(x, *batch)[0]) for x in tables)
        return sharded / local

    return [statistics.median(share(batch) for _ in range(3)) for batch in BATCHES]


def rate_cell(rates):
    low, middle, high = (x / 1e6 for x in statistics.quantiles(rates))
    return f"{middle:.3g} M ({low:.3g} to {high:.3g})"


def report():
    """The tables of docs/reference/distributed.md."""
    with tempfile.TemporaryDirectory() as folder:
        one, two = (run(ranks, measure, folder) for ranks in (1, 2))
    shares = run(2, share_of_local_rate)[0]
    close_pools()
    lines = [
        "| Batch a rank | Lookups a second, 1 rank | 2 ranks | Share of a local table's rate "
        "| Bytes sent a lookup |",
        "| --- " * 5 + "|",
    ]
    for i, (law, size) in enumerate(BATCHES):
        rates = " | ".join(rate_cell(results[0][0][i][0]) for results in (one, two))
        sent = statistics.mean(lookups[i][1] for lookups, *_ in two)
        lines.append(f"| {size:,}, {law} | {rates} | {shares[i]:.2g} | {sent:.1f} |")
    lines += ["", "| Memory a rank | 1 rank | 2 ranks |", "| --- | --- | --- |"]
    for i, name in enumerate(MEMORY, 1):
        sizes = " | ".join(f"{max(result[i] for result in ranks):.0f} MiB" for ranks in (one, two))
        lines.append(f"| {name} | {sizes} |")
    return "\n".join(lines)
