"""The time that a HashEmbedding's eviction takes, and the memory that its bookkeeping holds."""

import statistics
import time

import torch

from tests.benchmarks.sharded import keys_numbered
from tests.tables.embedding_model import bookkeeping_bytes
from torchmx.nn import HashEmbedding

STEPS, CHUNK = 1000, 10**5


def measure(rows, policy, new_ids):
    """The seconds of each step's call and eviction, and the most bytes a row that were held."""
    layer = HashEmbedding(rows, 1, sparse=True)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    seen, times, held = rows, [], 0
    for start in range(0, seen, CHUNK):
        layer(keys_numbered(torch.arange(start, min(start + CHUNK, seen))))
    optimizer.step()
    layer.auto_evict(optimizer, policy=policy)
    for _ in range(STEPS):
        known = torch.randint(seen - rows // 2, seen, (new_ids,))
        ids = keys_numbered(torch.cat([known, torch.arange(seen, seen + new_ids)]))
        seen += new_ids
        start = time.process_time()
        layer(ids)
        optimizer.step()  # There are no gradients, so this is admission and eviction alone.
        times.append(time.process_time() - start)
        held = max(held, bookkeeping_bytes(layer))
    assert layer.stats()["evicted"] >= STEPS * new_ids
    return times, held / rows


def report():
    """The table of docs/reference/embeddings.md."""
    torch.set_num_threads(1)
    lines = [
        "| Policy | New ids a step | A step, 1e6 rows | A step, 1e7 rows "
        "| First step, 1e6 rows | First step, 1e7 rows | Bytes a row |",
        "| --- " * 7 + "|",
    ]
    for policy, new_ids in (("lru", 100), ("lru", 10_000), ("lfu", 10_000)):
        runs, held = zip(*(measure(rows, policy, new_ids) for rows in (10**6, 10**7)), strict=True)
        cells = [f"{statistics.mean(times[1:]) * 1e3:.3g} ms" for times in runs]
        cells += [f"{times[0]:.2g} s" for times in runs]
        lines.append(f"| {policy} | {new_ids:,} | {' | '.join(cells)} | {max(held):.1f} |")
    return "\n".join(lines)
