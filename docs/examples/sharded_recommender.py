"""Click prediction from 26 features, with one embedding sharded over ranks, and a fresh server.

The data is generated: 16 features of integers, 6 of strings and 4 of lists, whose ids drift from
day to day. After each day the trainers save a checkpoint and a delta. A portable copy of the first
day's model takes only the deltas and the small dense head, and must score as the trainers do.

    torchrun --nproc-per-node 2 sharded_recommender.py   # Days 1 to 3.
    torchrun --nproc-per-node 3 sharded_recommender.py   # Resumes, for days 4 to 6.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load as load_checkpoint
from torch.distributed.checkpoint.state_dict_saver import save as save_checkpoint

import torchmx

INTEGERS, STRINGS = [f"id{i}" for i in range(16)], [f"word{i}" for i in range(6)]
LISTS = [f"list{i}" for i in range(4)]
FEATURES = INTEGERS + STRINGS + LISTS
ROWS, WIDTH, ALIVE = 7000, 8, 200  # So many ids of each feature are in use on any one day.
DAYS, STEPS, BATCH = 3, 40, 600
Batch = dict[str, Any]


def events(day: int, step: int, share: slice = slice(None)) -> tuple[Batch, Tensor]:
    """A click follows from a hidden number of each id. Each day a quarter of the ids are new."""
    random = np.random.default_rng([day, step])
    ids = (random.integers(ALIVE, size=(BATCH, len(FEATURES), 3)) + day * ALIVE // 4)[share]
    lengths = random.integers(4, size=(BATCH, len(FEATURES)))[share]
    lengths[:, : -len(LISTS)] = 1
    hidden = np.sin(ids * 977.0 + np.arange(len(FEATURES))[:, None])
    score = ((hidden * (np.arange(3) < lengths[..., None])).sum(-1) / lengths.clip(1)).sum(-1)
    batch: Batch = {}
    for i, name in enumerate(FEATURES):
        if name in INTEGERS:
            batch[name] = torch.from_numpy(ids[:, i, 0] * 1_000_000_007)
        elif name in STRINGS:
            batch[name] = [f"{x:x}" for x in ids[:, i, 0]]
        else:
            batch[name] = [x[:n].tolist() for x, n in zip(ids[:, i], lengths[:, i], strict=True)]
    return batch, torch.from_numpy(score > 0).float()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ids = torchmx.nn.HashEmbeddingCollection(FEATURES, ROWS, WIDTH, sparse=True)
        self.head = nn.Linear(len(FEATURES) * WIDTH, 1)

    def forward(self, batch: Batch) -> Tensor:
        scores: Tensor = self.head(self.ids(batch).flatten(1))
        return scores[:, 0]


def save(model: Model, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, steps = get_state_dict(model, optimizer)
    save_checkpoint({"model": weights, "optimizer": steps}, checkpoint_id=folder)


def load(model: Model, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, steps = get_state_dict(model, optimizer)
    load_checkpoint({"model": weights, "optimizer": steps}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=steps)


class Server:
    """It could be on any machine: it reads the first checkpoint, and then only the updates."""

    def __init__(self, folder: Path) -> None:
        model = Model()
        load_checkpoint({"model": model}, checkpoint_id=folder / "day-1", no_dist=True)
        self.model, self.folder, self.day = torchmx.portable(model, hash_strings=True), folder, 1

    def scores(self, batch: Batch) -> Tensor:
        while (path := self.folder / f"update-{self.day + 1}.pt").exists():
            update = torch.load(path, weights_only=True)
            self.model.ids.apply_delta(update["ids"])
            self.model.head.load_state_dict(update["head"])
            self.day += 1
        scores: Tensor = self.model(batch | {x: torchmx.fingerprint(batch[x]) for x in STRINGS})
        return scores


def main(folder: Path) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Model()
    nn.init.normal_(model.ids.weight, std=0.01)
    torchmx.distributed.shard(model.ids).auto_evict()
    replica = nn.parallel.DistributedDataParallel(model)  # It replicates only the head.
    optimizer = torchmx.optim.Adagrad(model.parameters(), lr=0.05)

    # torch writes a checkpoint's metadata last, so one that was cut short has none.
    saved = [int(x.parent.name.removeprefix("day-")) for x in folder.glob("day-*/.metadata")]
    last, server = max(saved, default=0), None
    if saved:
        load(model, optimizer, folder / f"day-{last}")
    if rank == 0:
        print(f"Generated data, {ranks} ranks, {last} days done before. Saving in {folder}")

    for day in range(last + 1, last + 1 + DAYS):
        model.train()
        for step in range(STEPS):
            batch, clicked = events(day, step, slice(rank, None, ranks))
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(replica(batch), clicked).backward()
            optimizer.step()

        # Every rank makes these calls, since they are collectives.
        delta, stats = model.ids.delta(), model.ids.stats()
        save(model, optimizer, folder / f"day-{day}")
        batch, clicked = events(day, STEPS)
        with torch.no_grad():
            scores = model.eval()(batch)
        if rank == 0:
            server = server or Server(folder)
            update = {"ids": delta, "head": model.head.state_dict()}
            torch.save(update, folder / f"update-{day}.pt")
            print(
                f"Day {day}: accuracy {((scores > 0) == clicked).float().mean():.3f}, "
                f"{stats['evicted']} ids evicted so far, {len(delta['rows'])} rows sent, "
                f"served scores equal: {torch.equal(server.scores(batch), scores)}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/sharded-recommender"))
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    main(arguments.folder)
    dist.destroy_process_group()
