"""Click prediction on ids that drift: one HashEmbeddingBag for all features, beside `id % N`.

The data is generated, and goes through a Parquet file. Each day a quarter of the users and items
are new. A user is a hex string or missing, and an item has up to four tags. Both models have as
many parameters, and are tested on the end of each day.

Needs `pip install matplotlib polars`. Run it with `python`, or with `torchrun --nproc-per-node 2`,
where the ranks share each batch.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import polars as pl
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchmx

DAYS, TRAINING, TESTING, BATCH = 10, 40_000, 4_000, 500
ALIVE = {"user": 1200, "item": 400, "tag": 100}  # How many ids are in use on any one day.
ROWS, WIDTH, TASTES = 2500, 9, 2
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def generate(path: Path) -> None:
    """A click follows from hidden numbers: a bias of each id, and the user's and item's tastes."""
    random, count = np.random.default_rng(0), DAYS * (TRAINING + TESTING)
    day = np.arange(count) // (TRAINING + TESTING)

    def draw(feature: str, each: int) -> tuple[pl.Series, np.ndarray]:
        alive = ALIVE[feature]
        chosen = random.integers(alive, size=(count, each)) + (day * alive // 4)[:, None]
        names = pl.Series([f"{x:x}" for x in random.integers(2**63, size=chosen.max() + 1)])
        return names[chosen.ravel()], random.normal(size=(len(names), 1 + TASTES))[chosen]

    (user, of_user), (item, of_item), (tags, of_tags) = map(draw, ALIVE, (1, 1, 4))
    lengths = random.integers(5, size=count)
    score = (of_tags[..., 0] * (np.arange(4) < lengths[:, None])).sum(1) / lengths.clip(1)
    score += (of_user + of_item)[:, 0, 0] + (of_user * of_item)[:, 0, 1:].sum(1) / 2
    columns = {
        "day": day + 1,
        "user": user.set(pl.Series(random.random(count) < 0.05), None),
        "item": item,
        "tags": tags.reshape((count, 4)).arr.to_list(),
        "clicked": score > 0,
    }
    shortened = pl.col("tags").list.head(pl.lit(pl.Series(lengths)))
    pl.DataFrame(columns).with_columns(shortened).write_parquet(path)


def bags_of(events: pl.DataFrame) -> pl.Series:
    """A list of ids for each feature of each event. A prefix keeps the features' ids apart."""
    features = events.select(
        user=pl.concat_list("user=" + pl.col("user")),  # A missing user stays null.
        item=pl.concat_list("item=" + pl.col("item")),
        tags=pl.col("tags").list.eval("tag=" + pl.element()),
    )
    return pl.concat(features.get_columns())


class ModuloBag(nn.EmbeddingBag):
    """The usual way: a string's hash, modulo the number of rows."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.hash = torchmx.VocabularyTable(None, rows)

    def forward(self, bags: pl.Series) -> Tensor:  # type: ignore[override]
        rows = self.hash(bags)
        pooled: Tensor = super().forward(rows.values(), rows.offsets()[:-1])
        return pooled


class Recommender(nn.Module):
    def __init__(self, layer: nn.EmbeddingBag) -> None:
        super().__init__()
        self.layer = layer
        nn.init.normal_(layer.weight, std=0.01)

    def forward(self, bags: pl.Series) -> Tensor:
        vectors: Tensor = self.layer(bags).view(3, -1, WIDTH)
        user, item, _ = vectors[..., 1:]
        return torch.add(vectors[..., 0].sum(0), (user * item).sum(-1))


def accuracy_by_day(layer: nn.EmbeddingBag, events: pl.DataFrame) -> list[float]:
    model = Recommender(layer)
    replica = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    if isinstance(layer, torchmx.nn.HashEmbeddingBag):
        layer.auto_evict()
    accuracies = []
    for day in events.partition_by("day"):
        model.train()
        for batch in day.head(TRAINING).iter_slices(BATCH):
            share = batch.gather_every(RANKS, RANK)
            clicked = share["clicked"].to_torch().float()
            optimizer.zero_grad()
            scores = replica(bags_of(share))
            nn.functional.binary_cross_entropy_with_logits(scores, clicked).backward()
            optimizer.step()
        tests = day.tail(TESTING)
        is_right = (model.eval()(bags_of(tests)) > 0) == tests["clicked"].to_torch()
        accuracies.append(float(is_right.float().mean()))
    return accuracies


def report(results: dict[str, list[float]], picture: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(title="Clicks on generated data", xlabel="Day", ylabel="Accuracy")
    for name, accuracies in results.items():
        print(f"{name:>16}, by day:", *(f"{x:.3f}" for x in accuracies))
        axes.plot(range(1, DAYS + 1), accuracies, marker="o", label=name)
    axes.legend()
    figure.savefig(picture)
    print(f"Picture: {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    folder = parser.parse_args().folder
    if RANK == 0:
        folder.mkdir(parents=True, exist_ok=True)
        generate(folder / "clicks.parquet")
        print(f"Generated data: {folder / 'clicks.parquet'}")
    if RANKS > 1:
        dist.init_process_group("gloo")
        dist.barrier()
    events = pl.read_parquet(folder / "clicks.parquet")
    torch.manual_seed(0)
    # With a group, the replicas give each id the same row. In one process, WORLD is None.
    ours = torchmx.nn.HashEmbeddingBag(ROWS, WIDTH, key_dtype=str, process_group=dist.group.WORLD)
    layers = {"HashEmbeddingBag": ours, "id % N": ModuloBag(*ours.weight.shape)}
    results = {name: accuracy_by_day(layer, events) for name, layer in layers.items()}
    if RANK == 0:
        report(results, folder / "recommender.png")
        print(ours.stats())
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
