"""10,000 runs of a stochastic SIR epidemic, drawn in three ways that give the same counts.

Each day, every susceptible person is infected with a probability in proportion to the number who
are infectious, and every infectious one recovers with a fixed probability. The same step is run
through torchmx's function, through `torch.ops.torchmx` and compiled, and timed beside torch's.
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

import torchmx

PEOPLE, FIRST_CASES = 100_000, 5
CONTACTS, RECOVERY = 0.3, 0.1  # A day. The reproduction number is their quotient.

Binomial = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def by_function(n: Tensor, p: Tensor, key: Tensor) -> Tensor:
    return torchmx.sample_binomial(n, p, key=key)


def by_op(n: Tensor, p: Tensor, key: Tensor) -> Tensor:
    counts: Tensor = torch.ops.torchmx.sample_binomial(n, p, key=key)
    return counts


def by_torch(n: Tensor, p: Tensor, key: Tensor) -> Tensor:
    return torch.binomial(n.float(), p.expand(n.shape)).long()


def step_with(binomial: Binomial) -> Step:
    recovery = torch.tensor(RECOVERY)

    def step(susceptible: Tensor, infectious: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        # One product rounds the same when compiled. An `exp` might not, and would change a draw.
        risk = infectious.float() * (CONTACTS / PEOPLE)
        infected = binomial(susceptible, risk, keys[0])
        recovered = binomial(infectious, recovery, keys[1])
        return susceptible - infected, infectious + infected - recovered

    return step


def simulate(step: Step, chains: int, keys: Tensor) -> Tensor:
    """How many people each chain has infected by the last day."""
    susceptible = torch.full((chains,), PEOPLE - FIRST_CASES)
    infectious = torch.full((chains,), FIRST_CASES)
    for todays_keys in keys:
        susceptible, infectious = step(susceptible, infectious, todays_keys)
    return PEOPLE - susceptible


def timed(step: Step, chains: int, keys: Tensor) -> tuple[Tensor, float]:
    """The best of three runs. The first also compiles."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        cases = simulate(step, chains, keys)
        seconds.append(time.perf_counter() - start)
    return cases, min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=10_000)
    parser.add_argument("--days", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.chains < 1 or arguments.days < 1:
        parser.error("--chains and --days must be at least 1")

    # Two keys a day, since two samplers must not share one.
    days = torchmx.random.split(torchmx.random.key(arguments.seed), arguments.days)
    keys = torchmx.random.split(days)
    ours = {
        "torchmx function": step_with(by_function),
        "torch.ops.torchmx": step_with(by_op),
        "torchmx, compiled": torch.compile(step_with(by_function), fullgraph=True),
    }
    torchs = {
        "torch.binomial": step_with(by_torch),
        "torch.binomial, compiled": torch.compile(step_with(by_torch), fullgraph=True),
    }
    runs = {name: timed(step, arguments.chains, keys) for name, step in (ours | torchs).items()}

    print(f"{arguments.chains:,} chains of {PEOPLE:,} people, for {arguments.days} days\n")
    print(f"{'':26}{'ms':>8}{'times faster':>14}{'mean cases':>12}")
    for name, (cases, seconds) in runs.items():
        speedup, mean = runs["torch.binomial"][1] / seconds, cases.double().mean()
        print(f"{name:26}{seconds * 1e3:8.1f}{speedup:14.1f}{mean:12,.0f}")
    first, *others = (runs[name][0] for name in ours)
    if not all(torch.equal(first, cases) for cases in others):
        raise SystemExit("The three ways gave different counts.")
    print("\nThe three ways of calling torchmx gave equal counts in every chain.")


if __name__ == "__main__":
    main()
