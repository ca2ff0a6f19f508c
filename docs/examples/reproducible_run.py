"""One training run, on one process or two, eager or compiled, whole or resumed.

A small transformer learns to fill in masked tokens of generated text. With torchmx's keys, every
way of running it gives one loss curve, to rounding. With torch's own draws and one seed, two
processes give another curve than one does.

    python reproducible_run.py   # About a minute, most of it compiling.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load as load_checkpoint
from torch.distributed.checkpoint.state_dict_saver import save as save_checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import start_processes
from torch.nn import functional
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchmx
from torchmx.random import fold_in, key, split

TOKENS, LENGTH, WIDTH, HEADS, DROPOUT, MASKED = 32, 16, 32, 2, 0.1, 0.25
DOCUMENTS, DOCUMENT_LENGTH, BATCH = 960, 64, 32  # The batch is that of all ranks.
ROOT = key(0)


class Run(NamedTuple):
    name: str
    ranks: int
    keyed: bool = True
    compiled: bool = False
    resumed: bool = False


RUNS = [
    Run("one process", 1),  # It saves a checkpoint halfway.
    Run("one process, compiled", 1, compiled=True),
    Run("two under FSDP2", 2),
    Run("two under FSDP2, compiled", 2, compiled=True),
    Run("saved on one, resumed on two", 2, resumed=True),
    Run("torch's draws, one process", 1, keyed=False),
    Run("torch's draws, two under FSDP2", 2, keyed=False),
]


def dropout(x: Tensor, keys: Tensor | None, name: str) -> Tensor:
    """Each dropout has a name, since two that shared their keys would share their masks."""
    if keys is None:
        return functional.dropout(x, DROPOUT)
    return torchmx.dropout(x, DROPOUT, key=fold_in(keys, name))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        qkv = self.qkv(functional.rms_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        # No key reaches the dropout inside scaled_dot_product_attention, so it is written out.
        attention = dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1), keys, "attention")
        x = x + dropout(self.out((attention @ v).transpose(1, 2).flatten(2)), keys, "out")
        hidden = functional.gelu(self.up(functional.rms_norm(x, [WIDTH])))
        return x + dropout(self.down(hidden), keys, "down")


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS + 1, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor, keys: Tensor | None) -> Tensor:
        x = self.tokens(tokens) + self.places.weight
        for i, block in enumerate(self.blocks):
            x = block(x, None if keys is None else fold_in(keys, i))
        logits: Tensor = self.head(functional.rms_norm(x, [WIDTH]))
        return logits


def documents() -> Tensor:
    """Each repeats a random token, and now and then moves on to the next."""
    for_starts, for_steps = split(fold_in(ROOT, "text"))
    starts = torchmx.sample_integers(0, TOKENS, (DOCUMENTS, 1), key=for_starts)
    steps = torchmx.sample_bernoulli(0.1, (DOCUMENTS, DOCUMENT_LENGTH), key=for_steps)
    return (starts + steps.cumsum(-1)) % TOKENS


def make_model(run: Run) -> Transformer:
    with torch.device("meta"):
        model = Transformer()
    if run.ranks > 1:
        mesh = init_device_mesh("cpu", (run.ranks,))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if run.keyed:  # Each rank draws only its own shard.
                own = fold_in(ROOT, name)
                torchmx.sample_truncated_normal(0, 0.1, -0.2, 0.2, out=weight, key=own)
            else:
                nn.init.normal_(weight, std=0.088)  # The deviation after truncating.
    if run.compiled:
        for block in model.blocks:
            block.compile()
    return model


def loss_of(model: Transformer, texts: Tensor, keys: Tensor | None) -> Tensor:
    """`keys` has one for each example."""
    last = DOCUMENT_LENGTH - LENGTH
    if keys is None:
        starts = torch.randint(last + 1, (len(texts), 1))
        is_masked = torch.rand(len(texts), LENGTH) < MASKED
    else:
        for_starts, for_masks, keys = split(keys, 3).unbind(-2)
        starts = torchmx.sample_integers(0, last + 1, 1, key=for_starts)
        is_masked = torchmx.sample_bernoulli(MASKED, LENGTH, key=for_masks)
    targets = texts.gather(1, starts + torch.arange(LENGTH))
    logits = model(targets.masked_fill(is_masked, TOKENS), keys)
    losses = functional.cross_entropy(logits.mT, targets, reduction="none")
    # Dividing by a rank's own count of masks would make the loss depend on the number of ranks.
    return (losses * is_masked).mean() / MASKED


def train(rank: int, run: Run, steps: int, folder: Path) -> None:
    warnings.filterwarnings("ignore", module=r"torch(data)?\.")  # They would bury the table.
    torch.set_num_threads(1)
    store = f"file://{folder}/store-{RUNS.index(run)}"
    dist.init_process_group("gloo", store, rank=rank, world_size=run.ranks)
    torch.manual_seed(rank)
    texts, model = documents(), make_model(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    ids: Any = range(DOCUMENTS)
    order = fold_in(ROOT, "order")
    sampler = torchmx.RandomSampler(ids, key=order) if run.keyed else DistributedSampler(ids)
    loader = StatefulDataLoader(ids, BATCH // run.ranks, sampler=sampler)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    losses: list[float] = []
    if run.resumed:
        load_checkpoint(saved := state(), checkpoint_id=folder / "checkpoint")
        weights, moments = saved.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        losses, place = torch.load(folder / "progress.pt")
        loader.load_state_dict(place)
    while len(losses) < steps:
        sampler.set_epoch(len(losses) // len(loader))
        for batch in loader:
            # An example's key depends on the step and on its id, but not on its rank.
            keys = fold_in(fold_in(ROOT, len(losses)), batch) if run.keyed else None
            loss = loss_of(model, texts[batch], keys)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            dist.all_reduce(total := loss.detach())
            losses.append(total.item() / run.ranks)
            if run == RUNS[0] and len(losses) == steps // 2:
                save_checkpoint(state(), checkpoint_id=folder / "checkpoint")
                torch.save((losses, loader.state_dict()), folder / "progress.pt")
            if len(losses) == steps:
                break
    if rank == 0:
        torch.save(torch.tensor(losses), folder / "losses.pt")
    dist.destroy_process_group()


def plot(curves: dict[Run, Tensor], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    ours, theirs = figure.subplots(1, 2, sharey=True)
    for run, curve in curves.items():
        axes = ours if run.keyed else theirs
        width = (7, 5, 3.5, 2, 0.8)[RUNS.index(run)] if run.keyed else 1.2
        axes.plot(curve, linewidth=width, label=run.name.removeprefix("torch's draws, "))
    for axes, title in ((ours, "With torchmx's keys"), (theirs, "With torch's draws")):
        axes.set(title=title, xlabel="step")
        axes.legend()
    ours.set_ylabel("loss")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", type=Path, default=Path("reproducible_run.png"))
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2.")
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}.")
    multiprocessing.set_forkserver_preload(["torchmx", "torch.distributed.fsdp", "torch._dynamo"])
    curves: dict[Run, Tensor] = {}
    print(f"{'Generated data':32}{'Last loss':>10}   Largest difference from one process")
    with tempfile.TemporaryDirectory() as name:
        for run in RUNS:
            options = run, arguments.steps, Path(name)
            start_processes(train, options, run.ranks, start_method="forkserver")
            curve = curves[run] = torch.load(Path(name, "losses.pt"))
            first = next(x for other, x in curves.items() if other.keyed == run.keyed)
            print(f"{run.name:32}{curve[-1]:10.5f}   {(curve - first).abs().max():.1e}", flush=True)
    plot(curves, arguments.plot)
    print(f"See {arguments.plot}.")


if __name__ == "__main__":
    main()
