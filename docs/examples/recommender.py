"""Matrix factorization on raw 64-bit ids: a row for each id, against rows shared by `id % N`.

The ratings are synthetic: dot products of hidden tastes, plus noise. Both models have equal sizes.
Run it with `python`, or with `torchrun --nproc-per-node 2`, where the ranks share each batch.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import torchmx

USERS, ITEMS, TASTES, NOISE = 2000, 500, 4, 0.1
RATINGS, BATCH, EPOCHS = 200_000, 2000, 8
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class ModuloEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


class Recommender(nn.Module):
    def __init__(self, users: nn.Module, items: nn.Module) -> None:
        super().__init__()
        self.users, self.items = users, items
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        ratings: Tensor = (self.users(users) * self.items(items)).sum(-1)
        return ratings


def make_ratings() -> list[Tensor]:
    """User ids, item ids and ratings."""
    ids, tastes = [], []
    for count in (USERS, ITEMS):
        chosen = torch.randint(count, (RATINGS,))
        ids.append(torch.randint(2**63 - 1, (count,))[chosen])
        tastes.append(torch.randn(count, TASTES)[chosen] / TASTES**0.25)
    return [*ids, (tastes[0] * tastes[1]).sum(-1) + NOISE * torch.randn(RATINGS)]


def train_and_test(model: Recommender, data: list[Tensor]) -> float:
    """The root mean square error on the tenth of the ratings that training does not see."""
    cut = RATINGS * 9 // 10
    replica = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(EPOCHS):
        for batch in torch.randperm(cut).split(BATCH):
            users, items, ratings = (column[batch[RANK::RANKS]] for column in data)
            optimizer.zero_grad()
            nn.functional.mse_loss(replica(users, items), ratings).backward()
            optimizer.step()
    users, items, ratings = (column[cut:] for column in data)
    with torch.no_grad():
        return float(nn.functional.mse_loss(model.eval()(users, items), ratings).sqrt())


def main() -> None:
    if RANKS > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = make_ratings()
    lines = [f"Error of guessing 0: {data[2].std():.3f}; of a perfect model: {NOISE:.3f}"]
    # With a group, the replicas give each id the same row. In one process, WORLD is None.
    hashed = functools.partial(torchmx.nn.HashEmbedding, process_group=dist.group.WORLD)
    layers: dict[str, Any] = {"HashEmbedding": hashed, "id % N": ModuloEmbedding}
    for name, layer in layers.items():
        model = Recommender(layer(USERS, 2 * TASTES), layer(ITEMS, 2 * TASTES))
        lines.append(f"{name:>13}: error {train_and_test(model, data):.3f}")
    if RANK == 0:
        print(*lines, sep="\n")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
