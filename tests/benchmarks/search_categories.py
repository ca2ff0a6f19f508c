"""Seeded random calls on weights and logits, in search of those on which a rival is faster."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchmx
from tests.support import FLOATS

Calls = dict[str, Callable[[], Any]]
# What a case adds to the title, and a function of the rows that gives its calls.
Work = tuple[str, Callable[[Tensor], Calls]]

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "one row expanded": lambda x: x[:1].expand_as(x),
}


def is_even(u: Tensor) -> Tensor:
    return torch.arange(u.shape[-1]) % 2 == 0


# Each takes uniform numbers in float64, and the limits of the dtype.
WEIGHTS = {
    "uniform": lambda u, limits: u + 0.01,
    "equal": lambda u, limits: torch.ones_like(u),
    "three values": lambda u, limits: (3 * u).ceil(),
    "peaked": lambda u, limits: (u**40).clamp(min=limits.tiny),
    "rising": lambda u, limits: u.sort().values + 0.01,
    "half masked": lambda u, limits: (u + 0.01) * is_even(u),
    "one and the rest tiny": lambda u, limits: (u == u.amax(-1, True)).double() + limits.tiny,
    "subnormal": lambda u, limits: (u + 1) * limits.tiny / 4,
    "huge": lambda u, limits: (u + 1) * (limits.max / 4 / u.shape[-1]),
    "over the whole range": lambda u, limits: limits.tiny**u,
}
# torch's classes refuse probabilities whose sum rounds away from 1, so they get only these.
ORDINARY_WEIGHTS = {name: WEIGHTS[name] for name in list(WEIGHTS)[:6]}
LOGITS = {
    "normal": lambda u, limits: 3 * torch.special.ndtri(u),
    "flat": lambda u, limits: u / 100,
    "equal": lambda u, limits: torch.zeros_like(u),
    "three values": lambda u, limits: (3 * u).ceil(),
    "wide": lambda u, limits: 300 * u,
    "rising": lambda u, limits: 20 * u.sort().values,
    "half masked": lambda u, limits: (5 * u).where(is_even(u), -math.inf),
    "half at the lowest number": lambda u, limits: (5 * u).where(is_even(u), limits.min),
}


def size_between(chooser: random.Random, low: float, high: float) -> int:
    return round(math.exp(chooser.uniform(math.log(low), math.log(high))))


@dataclass(frozen=True)
class Rows:
    """The input of a case, before it is made."""

    count: int
    width: int
    is_logits: bool
    kind: str
    dtype: torch.dtype
    layout: str

    def __str__(self) -> str:
        values = f"{self.kind} {'logits' if self.is_logits else 'weights'}"
        return f"{self.count} x {self.width}, {values}, {self.dtype}, {self.layout}"

    @property
    def live(self) -> int:
        """No more categories than each row can give without replacement."""
        return self.width // 2 if self.kind.startswith("half") else self.width

    def make(self) -> Tensor:
        u = torch.rand(self.count, self.width, dtype=torch.float64)
        values = (LOGITS if self.is_logits else WEIGHTS)[self.kind](u, torch.finfo(self.dtype))
        return LAYOUTS[self.layout](values.to(self.dtype))


def wide(x: Tensor) -> Tensor:
    """We give log-probabilities of half precision in float32, and so must torch."""
    return x.float() if x.itemsize < 4 else x


def with_backward(calls: Calls, leaf: Tensor) -> Calls:
    """For calls that give a tensor, or a tuple of them, and read `leaf` each time."""

    def step(call: Callable[[], Any]) -> Any:
        results = call()
        results = [results] if isinstance(results, Tensor) else results
        pulled = [x for x in results if x.requires_grad]
        return torch.autograd.grad(pulled, leaf, [torch.ones_like(x) for x in pulled])

    leaf.requires_grad_()
    return {name: lambda call=call: step(call) for name, call in calls.items()}


def random_filter(chooser: random.Random, rows: Rows) -> dict[str, float]:
    options: list[dict[str, float]] = [
        {"temperature": 0.7},
        {"top_k": size_between(chooser, 1, rows.width)},
        {"top_p": chooser.choice([0.5, 0.9, 0.99])},
        {"min_p": 0.05},
    ]
    return chooser.choice([{}, {}, {}, *options])


def filtered(
    x: Tensor, temperature: float = 1, top_k: Any = 0, top_p: float = 1, min_p: float = 0
) -> Tensor:
    """As transformers' logits processors do it."""
    x = wide(x) if temperature == 1 else wide(x) / temperature
    if top_k:
        x = x.masked_fill(x < x.topk(top_k).values[..., -1:], -math.inf)
    if top_p < 1:
        probs, order = x.softmax(-1).sort(descending=True)
        dropped = probs.cumsum(-1) - probs > top_p
        x = x.masked_fill(dropped.scatter(-1, order, dropped), -math.inf)
    return x.masked_fill(x < x.amax(-1, True) + math.log(min_p), -math.inf) if min_p else x


def numpy_probs(weights: Tensor) -> np.ndarray | None:
    """NumPy wants them normalized in float64, which is done for it beforehand."""
    probs = (weights.double() / weights.double().sum(-1, keepdim=True)).numpy()
    return probs if np.allclose(probs.sum(-1), 1, rtol=0, atol=1e-12) else None


def draws_from_weights(chooser: random.Random, rows: Rows) -> Work:
    replacement = chooser.random() < 0.5
    draws = size_between(chooser, 1, max(1, 2e6 / rows.count) if replacement else rows.live)

    def calls(x: Tensor) -> Calls:
        both = {
            "torchmx": lambda: torchmx.multinomial(x, draws, replacement),
            "torch": lambda: torch.multinomial(x, draws, replacement),
        }
        rng, probs = np.random.default_rng(0), numpy_probs(x)
        if rows.count > 1 or not replacement or probs is None:
            return both
        return {**both, "NumPy": lambda: rng.choice(rows.width, draws, p=probs[0])}

    return f"{draws} draws {'with' if replacement else 'without'} replacement", calls


def scored_draws_from_weights(chooser: random.Random, rows: Rows) -> Work:
    draws, backward = size_between(chooser, 1, 20), chooser.random() < 0.5

    def calls(weights: Tensor) -> Calls:
        x = LAYOUTS[rows.layout]((weights / weights.double().sum(-1, True)).to(weights.dtype))
        both = {
            "torchmx": lambda: torchmx.sample_multinomial(x, draws, True),
            "torch": lambda: x.gather(-1, torch.multinomial(x, draws, True)).log(),
        }
        return with_backward(both, x) if backward else both

    return f"sample_multinomial of {draws} with get_prob{' and backward' * backward}", calls


def counts(chooser: random.Random, rows: Rows) -> Work:
    total = size_between(chooser, 1, max(1, 2e6 / rows.count))

    def calls(x: Tensor) -> Calls:
        def by_scatter() -> Tensor:
            draws = torch.multinomial(x, total, True)
            return draws.new_zeros(x.shape).scatter_add_(-1, draws, torch.ones_like(draws))

        both = {"torchmx": lambda: torchmx.sample_counts(total, x), "torch": by_scatter}
        rng, probs = np.random.default_rng(0), numpy_probs(x)
        return both if probs is None else {**both, "NumPy": lambda: rng.multinomial(total, probs)}

    return f"sample_counts of {total}", calls


def alias_draws(chooser: random.Random, rows: Rows) -> Work:
    draws = size_between(chooser, 100, 2e6)

    def calls(x: Tensor) -> Calls:
        row, sampler = x[0], torchmx.AliasSampler(x[0])
        return {
            "torchmx": lambda: sampler.sample(draws),
            "torch": lambda: torch.multinomial(row, draws, True),
        }

    return f"AliasSampler.sample of {draws} from the first row", calls


def draws_from_logits(chooser: random.Random, rows: Rows) -> Work:
    options, get_prob = random_filter(chooser, rows), chooser.random() < 0.4
    backward = get_prob and chooser.random() < 0.5
    draws = chooser.choice([1, size_between(chooser, 1, max(1, 2e5 / rows.count))])

    def calls(x: Tensor) -> Calls:
        def theirs() -> Tensor:
            if not get_prob:
                return torch.multinomial(filtered(x, **options).softmax(-1), draws, True)
            table = filtered(x, **options).log_softmax(-1)
            return table.gather(-1, torch.multinomial(table.detach().exp(), draws, True))

        both = {
            "torchmx": lambda: torchmx.sample_categorical(x, draws, get_prob, **options),
            "torch": theirs,
        }
        return with_backward(both, x) if backward else both

    extras = " with get_prob" * get_prob + " and backward" * backward
    return f"sample_categorical of {draws}{extras}, {options}", calls


def distinct_draws_from_logits(chooser: random.Random, rows: Rows) -> Work:
    draws = size_between(chooser, 1, rows.live)
    return f"sample_categorical of {draws} without replacement", lambda x: {
        "torchmx": lambda: torchmx.sample_categorical(x, draws, replacement=False),
        "torch": lambda: (wide(x) - torch.empty(x.shape).exponential_().log_()).topk(draws).indices,
    }


def greedy(chooser: random.Random, rows: Rows) -> Work:
    def calls(x: Tensor) -> Calls:
        both = {
            "torchmx": lambda: torchmx.sample_categorical(x, temperature=0),
            "torch": lambda: x.argmax(-1),
        }
        if x.dtype is torch.bfloat16:
            return both
        array = x.numpy()
        return {**both, "NumPy": lambda: array.argmax(-1)}

    return "Greedy", calls


def log_probs(chooser: random.Random, rows: Rows) -> Work:
    options = random_filter(chooser, rows)
    entropy, backward = chooser.random() < 0.4, chooser.random() < 0.5

    def calls(x: Tensor) -> Calls:
        tokens = torch.randint(rows.width, (rows.count, 1))

        def theirs() -> Any:
            table = filtered(x, **options).log_softmax(-1)
            if not entropy:
                return table.gather(-1, tokens)
            return table.gather(-1, tokens), -(table.exp() * table.clamp(min=-1e30)).sum(-1)

        def ours() -> Any:
            return torchmx.categorical_log_prob(x, tokens, get_entropy=entropy, **options)

        both = {"torchmx": ours, "torch": theirs}
        return with_backward(both, x) if backward else both

    return f"categorical_log_prob{', entropy' * entropy}{', backward' * backward}, {options}", calls


def log_softmax(chooser: random.Random, rows: Rows) -> Work:
    options, backward = random_filter(chooser, rows), chooser.random() < 0.5

    def calls(x: Tensor) -> Calls:
        dtype = wide(x).dtype
        both = {
            "torchmx": lambda: torchmx.categorical_log_softmax(x, **options),
            "torch": lambda: (filtered(x, **options) if options else x).log_softmax(
                -1, dtype=dtype
            ),
        }
        return with_backward(both, x) if backward else both

    return f"categorical_log_softmax{', backward' * backward}, {options}", calls


def bitmask(chooser: random.Random, rows: Rows) -> Work:
    options = random_filter(chooser, rows)

    def calls(x: Tensor) -> Calls:
        shifts = torch.arange(32, dtype=torch.int32)

        def theirs() -> Tensor:
            kept = torch.nn.functional.pad(
                filtered(x, **options) > -math.inf, (0, -rows.width % 32)
            )
            return (kept.reshape(rows.count, -1, 32) << shifts).sum(-1, dtype=torch.int32)

        return {"torchmx": lambda: torchmx.categorical_bitmask(x, **options), "torch": theirs}

    return f"categorical_bitmask, {options}", calls


def penalties(chooser: random.Random, rows: Rows) -> Work:
    length = size_between(chooser, max(1, 100 / rows.count), max(100, 2e5 / rows.count))
    name = chooser.choice(["repetition", "frequency"])

    def calls(given: Tensor) -> Calls:
        history = torch.randint(rows.width, (rows.count, length))
        x = given.contiguous() if 0 in given.stride() else given

        def by_gather() -> Tensor:
            seen = x.gather(-1, history)
            return x.scatter_(-1, history, torch.where(seen > 0, seen / 1.00001, seen * 1.00001))

        def by_adding() -> Tensor:
            return x.scatter_add_(-1, history, x.new_full((), -1e-5).expand(history.shape))

        setting = {name: 1.00001 if name == "repetition" else 1e-5}
        return {
            "torchmx": lambda: torchmx.penalize_(x, history, **setting),
            "torch": by_gather if name == "repetition" else by_adding,
        }

    return f"penalize_ by {name}, {length} tokens a row", calls


# Each takes a distribution, a value in its support, and another of its kind.
MEMBERS = {
    "construction": lambda own, value, other: own,
    "sample": lambda own, value, other: own.sample(),
    "sample of 5": lambda own, value, other: own.sample((5,)),
    "log_prob": lambda own, value, other: own.log_prob(value),
    "entropy": lambda own, value, other: own.entropy(),
    "probs": lambda own, value, other: own.probs,
    "logits": lambda own, value, other: own.logits,
    "mode": lambda own, value, other: own.mode,
    "mean": lambda own, value, other: own.mean,
    "variance": lambda own, value, other: own.variance,
    "KL divergence": lambda own, value, other: torch.distributions.kl_divergence(own, other),
}
DIFFERENTIABLE = ("log_prob", "entropy", "KL divergence")
ABSENT = {
    "Categorical": ("mean", "variance"),
    "Multinomial": ("mode", "KL divergence"),
}


def member(chooser: random.Random, rows: Rows) -> Work:
    """A distribution is made anew for each call, as it is in a training step."""
    # torch's validation refuses sums that were rounded, and its Multinomial always validates.
    can_validate = rows.dtype.itemsize > 2 and (rows.is_logits or rows.width < 100)
    kind = chooser.choice(list(ABSENT)) if can_validate else "Categorical"
    name = chooser.choice([name for name in MEMBERS if name not in ABSENT[kind]])
    backward = name in DIFFERENTIABLE and chooser.random() < 0.5
    most = max(1, 2e6 / rows.count / (rows.width if name == "entropy" else 1))
    totals = [size_between(chooser, 1, min(most, 256))] if kind == "Multinomial" else []
    # Its Multinomial checks the probabilities that it derives from logits too.
    validate_args = can_validate and chooser.random() < 0.5 and not (totals and rows.width >= 100)

    def calls(x: Tensor) -> Calls:
        def call_of(module: Any) -> Callable[[], Any]:
            given = {"logits" if rows.is_logits else "probs": x, "validate_args": validate_args}
            make, use = getattr(module, kind), MEMBERS[name]
            other = make(*totals, logits=torch.randn_like(x), validate_args=False)
            value = getattr(torchmx.distributions, kind)(*totals, **given).sample()
            return lambda: use(make(*totals, **given), value, other)

        both = {"torchmx": call_of(torchmx.distributions), "torch": call_of(torch.distributions)}
        return with_backward(both, x) if backward else both

    extras = ", backward" * backward + ", validated" * validate_args
    return f"{kind}({', '.join(map(str, totals))}): {name}{extras}", calls


# Each job, the values that it is given, and how often it is chosen.
JOBS = [
    (draws_from_weights, WEIGHTS, 4),
    (scored_draws_from_weights, ORDINARY_WEIGHTS, 1),
    (counts, WEIGHTS, 2),
    (alias_draws, WEIGHTS, 1),
    (draws_from_logits, LOGITS, 4),
    (distinct_draws_from_logits, LOGITS, 1),
    (greedy, LOGITS, 1),
    (log_probs, LOGITS, 3),
    (log_softmax, LOGITS, 3),
    (bitmask, LOGITS, 1),
    (penalties, LOGITS, 2),
    (member, LOGITS, 5),
    (member, ORDINARY_WEIGHTS, 4),
]


def random_case(chooser: random.Random) -> tuple[str, Callable[[], Calls]]:
    """A title, and a function that makes the inputs and gives the calls: ours, torch's, NumPy's."""
    ((job, kinds, _),) = chooser.choices(JOBS, [share for *_, share in JOBS])
    size = size_between(chooser, 100, 2e6)
    width = size_between(chooser, 2, size)
    dtype = chooser.choice([*FLOATS, torch.float32])
    if (kinds is ORDINARY_WEIGHTS or job is member) and dtype is torch.float16:
        width = min(width, 10_000)  # Or torch's sum of a row overflows, and it refuses to draw.
    layout = chooser.choice([*LAYOUTS, "contiguous", "contiguous"])
    count, kind = -(-size // width), chooser.choice(list(kinds))
    rows = Rows(count, width, kinds is LOGITS, kind, dtype, layout)
    title, calls = job(chooser, rows)
    return f"{title}; {rows}", lambda: calls(rows.make())
