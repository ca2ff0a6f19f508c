"""Rows away from the targets: other dtypes, strides, widths, mixtures and sizes."""

import functools

import pandas as pd
import torch

import torchmx
from tests.benchmarks.workloads.categories import by_softmax, by_sort, by_topk
from tests.benchmarks.workloads.elementwise import DRAWS
from tests.benchmarks.workloads.tables import QUERIES, random_keys, table_of
from tests.benchmarks.workloads.workload import Workload
from torchmx.random import key, split

FORMS = {
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float64": torch.Tensor.double,
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed": lambda x: x.mT.contiguous().mT,
}


def pair(make, ours, peer, per_draw=False):
    """Times are for one element of the input, or with `per_draw` of the result."""

    def prepare(device, scale):
        data = make()
        units = (ours(data) if per_draw else data).numel()
        return units, {"torchmx": lambda: ours(data), "torch": lambda: peer(data)}

    return prepare


def poisson(make, **options):
    return pair(make, lambda rates: torchmx.sample_poisson(rates, **options), torch.poisson)


def rates(low, high, count=DRAWS):
    return torch.empty(count // 1024, 1024).uniform_(low, high)


def logits(width, elements=2**22):
    return 3 * torch.randn(max(1, elements // width), width)


def probs(width, elements=2**22):
    return (logits(width, elements) / 1.5).softmax(-1)


def multinomial(make, draws=1, replacement=True, **options):
    return pair(
        make,
        lambda weights: torchmx.multinomial(weights, draws, replacement, **options),
        lambda weights: torch.multinomial(weights, draws, replacement),
        per_draw=replacement and draws > 1,
    )


def categorical(make, peer=by_softmax, **options):
    return pair(make, lambda x: torchmx.sample_categorical(x, **options), peer)


def lookup(size, choose):
    def prepare(device, scale):
        keys = random_keys(size, device)
        table, index = table_of(keys, torch.arange(size)), pd.Index(keys.numpy())
        queries = choose(keys)
        return queries.numel(), {
            "torchmx": lambda: table(queries),
            "pandas": lambda: index.get_indexer(queries.numpy()),
        }

    return prepare


def uniform(keys, count=QUERIES):
    return keys[torch.randint(len(keys), (count,))]


def zipf(keys):
    return keys[(len(keys) ** torch.rand(QUERIES, dtype=torch.float64)).long() - 1]


def poisson_rows():
    for high in (1, 3, 20, 40):
        yield f"U(0, {high})", poisson(lambda high=high: rates(0, high))
    yield "1e-3 to 1e6, mixed", poisson(lambda: 10 ** rates(-3, 6))
    yield "half of them 0, half U(0, 255)", poisson(lambda: rates(-255, 255).relu())
    for power in (8, 9, 12, 17):
        yield f"1e{power} to 1e{power + 1}", poisson(lambda p=power: 10 ** rates(p, p + 1))
    for name, form in FORMS.items():
        yield f"U(0, 255), {name}", poisson(lambda form=form: form(rates(0, 255)))
    keys = split(key(0), DRAWS).view(-1, 1024, 2)
    yield "U(0, 255), a key for each rate", poisson(lambda: rates(0, 255), key=keys)
    yield "U(0, 255), 2e7 rates", poisson(lambda: rates(0, 255, 10 * DRAWS))


def multinomial_rows():
    for width in (2, 8, 64, 256, 300, 4096, 10**7):
        yield f"width {width:,}", multinomial(lambda width=width: probs(width))
    for name, form in FORMS.items():
        for width in (18, 128256):
            yield f"width {width:,}, {name}", multinomial(lambda f=form, w=width: f(probs(w)))
    keys = split(key(0), 2**22 // 18)
    yield "width 18, a key for each row", multinomial(lambda: probs(18), key=keys)
    yield "640 x 128,256", multinomial(lambda: probs(128256, 640 * 128256))
    for width, draws in ((2, 64), (18, 16), (18, 64), (300, 4), (1000, 16), (10**5, 1000)):
        rows = min(2**20 // draws, 2**22 // width)
        make = lambda width=width, rows=rows: probs(width, rows * width)  # noqa: E731
        yield f"width {width:,}, {draws:,} draws", multinomial(make, draws)
    yield "width 1e7, 1e7 draws", multinomial(lambda: probs(10**7), 10**7)
    for width, draws in ((4, 2), (18, 4), (300, 10), (1000, 1000), (10**5, 100), (10**5, 10**4)):
        title = f"width {width:,}, {draws:,} draws without replacement"
        yield title, multinomial(lambda width=width: probs(width, 2**20), draws, False)


def logit_rows():
    for width in (2, 64, 300, 4096, 10**6, 10**7):
        yield f"width {width:,}", categorical(lambda width=width: logits(width))
    for name, form in FORMS.items():
        for width in (18, 128256):
            yield f"width {width:,}, {name}", categorical(lambda f=form, w=width: f(logits(w)))
    temperature = torch.rand(2**22 // 18) + 0.5
    yield "width 18, a temperature a row", categorical(lambda: logits(18), temperature=temperature)
    for width in (18, 300, 4096, 10**6):
        make = lambda width=width: logits(width, 2**20)  # noqa: E731
        yield f"width {width:,}, top_p=0.9", categorical(make, by_sort, top_p=0.9)
    for name in ("bfloat16", "float64"):
        make = lambda name=name: FORMS[name](logits(128256))  # noqa: E731
        yield f"width 128,256, {name}, top_p=0.9", categorical(make, by_sort, top_p=0.9)
    yield "width 128,256, min_p=0.05", categorical(lambda: logits(128256), min_p=0.05)
    yield "width 128,256, greedy", categorical(lambda: logits(128256), max_index, temperature=0)
    yield "width 300, top_k=50", categorical(lambda: logits(300), by_topk, top_k=50)
    for name, make in {
        "equal": lambda: torch.zeros(16, 128256),
        "in whole numbers": lambda: logits(128256).round(),
        "float64 that ties in float32": lambda: 1 + 1e-10 * logits(128256).double(),
    }.items():
        yield f"width 128,256, {name}, top_k=50", categorical(make, by_topk, top_k=50)
        yield f"width 128,256, {name}, top_p=0.9", categorical(make, by_sort, top_p=0.9)
        yield f"width 128,256, {name}, greedy", categorical(make, max_index, temperature=0)


def score_rows():
    for width in (2, 18, 200, 128256):
        for name, form in {"float32": torch.Tensor.float, **FORMS}.items():
            make = lambda form=form, width=width: form(logits(width))  # noqa: E731
            yield f"width {width:,}, {name}, one token", pair(make, first_log_prob, first_in_torch)
            yield (
                f"width {width:,}, {name}, every token",
                pair(make, torchmx.categorical_log_softmax, log_softmax_in_torch),
            )
    for length in (16, 2048):
        yield f"penalties on 32 rows of {length:,} tokens", penalties(length)


def first_log_prob(x):
    return torchmx.categorical_log_prob(x, torch.zeros(len(x), dtype=torch.int64))


def log_softmax_in_torch(x):
    return x.log_softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))


def first_in_torch(x):
    return log_softmax_in_torch(x).gather(-1, torch.zeros(len(x), 1, dtype=torch.int64))


def penalties(length):
    """So slight that logits stay ordinary through all the calls."""
    history, repetition = torch.randint(128256, (32, length)), 1.000001

    def in_torch(x):
        named = x.gather(-1, history)
        return x.scatter_(-1, history, (named * repetition).where(named < 0, named / repetition))

    ours = functools.partial(torchmx.penalize_, history=history, repetition=repetition)
    return pair(lambda: logits(128256), ours, in_torch)


def max_index(x):
    return x.argmax(-1)


def table_rows():
    for size in (10**2, 10**4, 10**6):
        yield f"{size:,} keys, all missing", lookup(size, lambda _: random_keys(QUERIES, "cpu"))
        yield f"{size:,} keys, Zipf", lookup(size, zipf)
    yield "1,000,000 keys, strided", lookup(10**6, lambda keys: uniform(keys, 2 * QUERIES)[::2])
    yield "1,000,000 keys, 2e7 queries", lookup(10**6, lambda keys: uniform(keys, 10 * QUERIES))


def sweeps():
    groups = {
        "P": ("Poisson", poisson_rows),
        "M": ("Multinomial", multinomial_rows),
        "C": ("Logits", logit_rows),
        "L": ("Scores", score_rows),
        "T": ("Lookup", table_rows),
    }
    return [
        Workload(f"{letter}-{number:02}", f"{name}, {title}", None, None, prepare)
        for letter, (name, rows) in groups.items()
        for number, (title, prepare) in enumerate(rows(), 1)
    ]
