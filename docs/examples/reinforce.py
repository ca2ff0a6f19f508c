"""REINFORCE on Gymnasium's CartPole: a compiled policy learns to balance a pole.

`sample_multinomial(..., get_prob=True)` draws each action and gives its log-probability, whose
gradient is the whole of the method. Needs `pip install gymnasium matplotlib tqdm`.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import torchmx

EPISODES = 32  # Played side by side for each update.
MAX_STEPS = 500
BALANCED = 475  # Gymnasium's mark for CartPole-v1, as a mean over at least 100 episodes.
WINDOW = 4  # The updates in that mean.
DISCOUNT = 0.99

Act = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, observations: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.logits(observations).softmax(-1)
        return torchmx.sample_multinomial(probabilities, get_prob=True, key=key)


def play(environments: Any, act: Act, key: Tensor) -> tuple[Tensor, Tensor]:
    """Play an episode in each environment. Returns log-probabilities and rewards, step by step."""
    observations, _ = environments.reset()
    standing = torch.ones(EPISODES, dtype=torch.bool)
    log_probs, rewards = [], []
    for step_key in torchmx.random.split(key, MAX_STEPS):
        actions, log_prob = act(torch.from_numpy(observations), step_key)
        observations, reward, fell, timed_out, _ = environments.step(actions.numpy())
        log_probs.append(log_prob)
        rewards.append(torch.from_numpy(reward) * standing)
        standing &= torch.from_numpy(~(fell | timed_out))
        if not standing.any():
            break
    return torch.stack(log_probs), torch.stack(rewards)


def policy_loss(log_probs: Tensor, rewards: Tensor) -> Tensor:
    returns = rewards.clone()
    for step in reversed(range(len(rewards) - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    # An action is as good as its return is above that of the other episodes at the same step.
    played = rewards > 0
    baseline = returns.sum(1, keepdim=True) / played.sum(1, keepdim=True)
    advantages = (returns - baseline)[played]
    return -(log_probs[played] * advantages / (advantages.std() + 1e-8)).mean()


def recent_mean(history: list[Tensor]) -> float:
    return torch.cat(history[-WINDOW:]).mean().item()


def train(seed: int, updates: int) -> list[Tensor]:
    """Return the episodes' rewards for each update, up to the one at which the pole balances."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The network is tiny: more threads would only wait for each other.
    environments = gymnasium.make_vec("CartPole-v1", EPISODES)
    environments.reset(seed=seed)
    policy, key = Policy(), torchmx.random.key(seed)
    act = torch.compile(policy, fullgraph=True)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    history: list[Tensor] = []
    print("Compiling the policy, then training.", flush=True)
    with tqdm(range(updates), unit="update") as progress:
        for update in progress:
            log_probs, rewards = play(environments, act, torchmx.random.fold_in(key, update))
            optimizer.zero_grad()
            policy_loss(log_probs, rewards).backward()
            optimizer.step()
            history.append(rewards.sum(0))
            progress.set_postfix(reward=f"{recent_mean(history):.0f}", refresh=False)
            if recent_mean(history) >= BALANCED:
                break
    return history


def plot(history: list[Tensor], path: Path) -> None:
    rewards, updates = torch.stack(history), range(1, len(history) + 1)
    low, high = rewards.quantile(torch.tensor([0.1, 0.9]), dim=1)
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(updates, rewards.mean(1), label=f"mean of {EPISODES} episodes")
    axes.fill_between(updates, low, high, alpha=0.2, label="10th to 90th percentile")
    axes.axhline(BALANCED, color="gray", linestyle="--", label=f"balanced ({BALANCED})")
    axes.set(title="REINFORCE on CartPole-v1", xlabel="update", ylabel="reward (steps upright)")
    axes.set_ylim(0, MAX_STEPS + 20)
    axes.legend(loc="center left")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=200, help="the most to train for")
    parser.add_argument("--plot", type=Path, default=Path("reinforce.png"))
    arguments = parser.parse_args()
    if arguments.seed < 0 or arguments.updates < 1:
        parser.error("--seed must not be negative, and --updates must be at least 1.")
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}.")
    history = train(arguments.seed, arguments.updates)
    plot(history, arguments.plot)
    reward = recent_mean(history)
    outcome = f"after {len(history)} updates: mean reward {reward:.1f}. See {arguments.plot}."
    if reward < BALANCED:
        sys.exit(f"Not balanced {outcome}")
    print(f"Balanced {outcome}")


if __name__ == "__main__":
    main()
