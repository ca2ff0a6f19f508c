"""Collections, sharded layers and deltas, over gloo on loopback, with one thread a rank."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import torchmx
from tests.benchmarks.report import markdown, shown
from tests.benchmarks.sharded import keys_numbered, megabytes
from tests.distributed.ranks import close_pools, run
from tests.distributed.support import bytes_sent
from torchmx.distributed import shard
from torchmx.nn import HashEmbedding, HashEmbeddingCollection

ROWS, WIDTH, BATCH, ROUNDS = 10**6, 16, 2048, 25
FEATURES = [f"f{i}" for i in range(26)]


def fill(layer, rows, input_of=lambda ids: ids):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    with torch.no_grad():
        for start in range(0, rows, 26_000 * size):
            numbers = torch.arange(start + 26_000 * rank, start + 26_000 * (rank + 1))
            layer(input_of(keys_numbered(numbers.clamp(max=rows - 1)).view(-1, 26)))
    return layer


def as_columns(ids):
    return dict(zip(FEATURES, ids.T.contiguous(), strict=True))


def stepper(model, kind, batches):
    optimizer, turns = kind(model.parameters()), itertools.cycle(batches)
    pull = torch.randn(BATCH, 26, WIDTH)

    def step():
        optimizer.zero_grad()
        model(next(turns)).backward(pull)
        optimizer.step()

    return step


def time_steps():
    """Each feature has its own Zipf ids, so one layer and a collection touch the same rows."""
    torch.manual_seed(dist.get_rank())
    each, ours = ROWS // 26, torchmx.optim.Adagrad
    ranks = torch.multinomial(1 / torch.arange(1.0, each + 1), 16 * BATCH * 26, True)
    ids = keys_numbered(ranks.view(16, BATCH, 26) * 26 + torch.arange(26))
    size, columns = ROWS + ROWS // 50, [as_columns(x) for x in ids]

    def layer(**options):
        return HashEmbedding(size, WIDTH, sparse=True, **options)

    def collection():
        return HashEmbeddingCollection(FEATURES, size, WIDTH, sparse=True)

    steps = {
        "A sharded layer": stepper(fill(shard(layer()), ROWS), ours, ids),
        "A sharded collection": stepper(fill(shard(collection()), ROWS, as_columns), ours, columns),
    }
    if dist.get_world_size() == 1:
        steps["A whole layer"] = stepper(fill(layer(), ROWS), ours, ids)
        steps["A whole collection"] = stepper(fill(collection(), ROWS, as_columns), ours, columns)
    else:
        for name, kind in (("torchmx's", ours), ("torch's", torch.optim.Adagrad)):
            replica = DistributedDataParallel(fill(layer(process_group=dist.group.WORLD), ROWS))
            steps[f"A layer under DDP, with {name} Adagrad"] = stepper(replica, kind, ids)
    times = {name: [] for name in steps}
    for name in list(steps) * ROUNDS:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(8):
            steps[name]()
        dist.barrier()
        times[name].append((time.perf_counter() - start) / 8)
    with bytes_sent() as sizes:
        steps["A sharded collection"]()
    return {name: statistics.median(x[2:]) for name, x in times.items()}, sizes


def peaks(folder, rows):
    """In MiB over that of the process before."""
    before, found = megabytes(), {}

    def note(name):
        found[name] = megabytes("VmHWM") - before
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def new():
        with torch.device("meta"):
            layer = shard(HashEmbedding(rows, WIDTH, sparse=True))
        layer.to_empty(device="cpu").reset_parameters()
        layer.auto_evict()
        return layer, torchmx.optim.Adagrad(layer.parameters())

    layer, optimizer = new()
    for start in range(0, rows + rows // 10, rows // 100):  # The last tenth evicts.
        numbers = torch.arange(start, start + rows // 100)[dist.get_rank() :: dist.get_world_size()]
        optimizer.zero_grad()
        layer(keys_numbered(numbers)).square().sum().backward()
        optimizer.step()
    note("Training")
    stats = layer.stats()
    dcp.save({"layer": layer, "optimizer": optimizer}, checkpoint_id=folder)
    note("Saving")
    del layer, optimizer
    megabytes(), note("")
    layer, optimizer = new()
    dcp.load({"layer": layer, "optimizer": optimizer}, checkpoint_id=folder)
    note("Loading")
    assert layer.stats() == stats
    return found


def time_deltas(rows):
    """For 500 known ids and 500 that evict."""
    live = fill(HashEmbedding(rows, WIDTH, sparse=True), rows)
    live.auto_evict()
    follower, optimizer = HashEmbedding(rows, WIDTH), torchmx.optim.Adagrad(live.parameters())
    follower.load_state_dict(live.state_dict())
    served, rounds = torchmx.portable(live), []
    for i in range(3 * ROUNDS):
        numbers = torch.arange(500) + rows + 500 * i
        optimizer.zero_grad()
        live(keys_numbered(torch.cat([numbers, numbers * 1999 % rows]))).sum().backward()
        optimizer.step()
        moments = [time.perf_counter()]
        delta = live.delta()
        moments.append(time.perf_counter())
        for receiver in (follower, served):
            receiver.apply_delta(delta)
            moments.append(time.perf_counter())
        rounds.append([b - a for a, b in itertools.pairwise(moments)])
    size = sum(x.nbytes for x in delta.values())
    times = [statistics.median(x) for x in zip(*rounds, strict=True)]
    return [f"{rows:,}", f"{size / 1000:.0f} kB", *map(shown, [*times, rounds[0][0]])]


def report():
    """The tables of docs/reference/sharded-embeddings.md and deltas.md."""
    torch.set_num_threads(1)
    (one, _), (two, sent) = (run(ranks, time_steps)[0] for ranks in (1, 2))
    steps = [[x, *(shown(t[x]) if x in t else "" for t in (one, two))] for x in one | two]
    memory = []
    for ranks in (1, 4):
        close_pools()
        with tempfile.TemporaryDirectory() as folder:
            run(ranks, peaks, f"{folder}/imports", 1000 * ranks)
            memory.append(run(ranks, peaks, f"{folder}/large", 10**7))
    close_pools()
    rows = [
        [name, *(", ".join(f"{x[name]:,.0f}" for x in ranks) for ranks in memory)]
        for name in ("Training", "Saving", "Loading")
    ]
    deltas = ["Rows", "Size", "Making it", "Applying it", "To a portable copy", "Making the first"]
    tables = [
        markdown(["A step of", "1 rank", "2 ranks"], steps),
        f"On 2 ranks, each sends {sum(sent) / 1e6:.2g} MB a step, in {len(sent)} collectives.",
        markdown(["Peak in MiB", "1 rank", "Each of 4 ranks"], rows),
        markdown(deltas, [time_deltas(10**6), time_deltas(10**7)]),
    ]
    return "\n\n".join(tables)
