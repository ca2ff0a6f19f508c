"""Calls that reach every CUDA kernel in every launch shape, with ragged sizes.

Each takes a device. Run as a module, under compute-sanitizer, it compares them all with the CPU.
"""

import contextlib
import functools
import math
import sys
import warnings

import torch

import torchmx
from tests.cuda.ptx.device import on_ptx
from tests.oracles import pack_bitmask
from tests.support import assert_same
from torchmx import HashTable, TensorInitializer, sample_multinomial, sample_poisson
from torchmx._check.calls import KERNELS
from torchmx._ops.tables import sets
from torchmx.random import fold_in, key, split


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def keys(count, device):
    return fold_in(split(key(1, device), count), torch.arange(count, device=device))


def poisson(count, draws, dtype, row_keys, device):
    rates = (10 ** (uniform(count + 1) * 7 - 2.3)).to(dtype)
    rates[count // 2 + 1 :: 97] = math.nan
    rates = rates.to(device)[1:]  # Starts off a vector's boundary.
    chosen = split(key(2, device), count) if row_keys else key(2, device)
    return sample_poisson(rates, draws, torch.int32, key=chosen, check=False)


def continuous(name, count, draws, given, dtype, row_keys, device):
    """Parameters over a wide range, some of them bad, and too close together for `dtype`."""
    low = (10 ** (uniform(count + 1) * 12 - 6)).to(given)
    low[count // 2 + 1 :: 97] = math.nan
    low = low.to(device)[1:]
    parameters = {
        "exponential": [low],
        "uniform": [-low, low.flip(0) - low],
        "uniform from a number": [-0.3, low],
        "uniform of a grid": [low[:, None] * -1, low[:5]],
        "normal": [-low, low.flip(0)],
        "gamma": [low, low.flip(0)],
        "gamma in logarithms": [low, 0.3],
        "beta": [low, low.flip(0)],
    }[name]
    sample = getattr(torchmx, f"sample_{name.split()[0]}")
    if name == "gamma in logarithms":
        sample = functools.partial(sample, log=True)
    chosen = split(key(2, device), count) if row_keys else key(2, device)
    return sample(*parameters, draws, dtype, key=chosen, check=False)


def paired_counts(name, count, draws, given, dtype, row_keys, device):
    """Some parameters are bad, and some counts are past the range of `dtype`."""
    sizes, chances = 10 ** (uniform(count + 1) * 14 - 2), uniform(2, count + 1)[1] ** 3
    sizes = (sizes.floor() if name == "binomial" else sizes).to(given)
    sizes[count // 2 + 1 :: 97], chances[1::7] = -1, 1
    chosen = split(key(2, device), count) if row_keys else key(2, device)
    parameters = sizes.to(device)[1:], chances.to(device, given)[1:]
    return getattr(torchmx, f"sample_{name}")(*parameters, draws, dtype, key=chosen, check=False)


def training_draws(count, draws, dtype, row_keys, device):
    """Some parameters are bad."""
    x = (uniform(count + 1) * 1.02 - 0.01).to(device, dtype)[1:]
    options = {"key": split(key(2, device), count) if row_keys else key(2, device), "check": False}
    highs = (2 ** (uniform(count) * 63)).long().to(device) - 1
    ends = (0.5 - x) * 99, (0.5 - x) * 99 + x.flip(0) ** 4 * 90
    return (
        torchmx.sample_bernoulli(x, draws, dtype, **options),
        torchmx.sample_bernoulli(0.3, draws, **options),
        torchmx.sample_integers(0, highs, draws, **options),
        torchmx.sample_integers(-9, highs % 2000, draws, dtype, **options),
        torchmx.sample_truncated_normal(0.1, x, *ends, draws, dtype, **options),
        torchmx.dropout(x[:, None].expand(-1, draws), 0.3, key=options["key"]),
    )


def permutations(n, rows, places, device):
    index = None if places is None else ((uniform(places) * 2.1 - 1) * n).long().to(device)
    return torchmx.permutation(n, index=index, key=split(key(2, device), rows), check=False)


def segments(count, longest, k, device):
    offsets = (longest ** uniform(count + 1) - 1).long().cumsum(0).to(device)
    weights = (uniform(int(offsets[-1]) + 5) - 0.3).relu().to(device)
    return [
        torchmx.sample_segments(offsets, k, given, replacement=replacement, key=key(2, device))
        for given in (None, weights)
        for replacement in (False, True)
    ]


def rows_of(name, rows, categories, draws, dtype, row_keys, device):
    values = (10 ** (uniform(rows, categories) * 7 - 4)).to(dtype)
    values[1::5, categories // 3] = -1
    values[2::5, ::3] = values[3::50] = 0
    options = {"key": split(key(2, device), rows) if row_keys else key(2, device), "check": False}
    if name == "dirichlet":
        return torchmx.sample_dirichlet(values.to(device), draws, dtype, **options)
    totals = (10 ** (uniform(rows) * 12)).long().to(device)
    return torchmx.sample_counts(totals, values.to(device), draws, **options)


def formulas(name, device):
    """Their results agree only to rounding, so these are the user's check's verdicts on them."""
    return [result for _, *results in KERNELS[name](torch.device(device)) for result in results]


def multinomial(rows, categories, draws, dtype, device):
    weights = uniform(rows, categories) ** 8 * (uniform(rows * categories) > 0.2).view(rows, -1)
    weights = weights.to(dtype)
    weights[1::5, categories // 3] = -1
    weights[2::50] *= torch.finfo(dtype).max  # In float64, these go to the exact rule.
    return sample_multinomial(weights.to(device), draws, key=key(3, device), check=False)


FILTERS = {
    "plain": {},
    "top_k": {"top_k": 7, "temperature": 3.0},
    "top_p": {"top_p": 0.8},
    "greedy": {"temperature": 0},
    "all": {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.02},
}


def categorical(rows, categories, draws, filters, replacement, dtype, device):
    """bfloat16 makes many ties."""
    logits = (uniform(rows, categories) * 9 - 4).to(dtype)
    logits[:, 1::3] = -math.inf
    logits[1::5, categories // 3] = math.nan
    options = {"replacement": replacement, "key": key(4, device), "check": False}
    return torchmx.sample_categorical(logits.to(device), draws, **FILTERS[filters], **options)


def awkward(kind, categories, dtype):
    """Five rows that strain a selection."""
    noise = uniform(5, categories)
    live = noise < 7 / categories
    return {
        "flat": noise * 0,
        "narrow": noise * 1e-9 + 1,
        "tied": (noise * 3).floor(),
        "rising": torch.arange(categories).expand(5, -1) / 50,
        "masked": (noise * 900).where(live, -1e9),
        "lowest": noise.where(live, torch.finfo(dtype).min),
        "huge": (noise - 0.5) * torch.finfo(dtype).max,
    }[kind].to(dtype)


def by_row(kind, categories, draws, replacement, dtype, device):
    """Each row has other settings, and a bitmask. Gives the draws and the kept set."""
    logits = awkward(kind, categories, dtype).to(device)
    filters = {
        "temperature": torch.tensor([1, 0.3, 0, 2, 1e30]),
        "top_k": torch.tensor([50, -1, 9, categories // 2, 0]),
        "top_p": torch.tensor([1, 0.9, 0.5, 0.3, 1]),
        "min_p": torch.tensor([0, 0, 0, 1e-3, 0]),
        "bitmask": torch.from_numpy(pack_bitmask(uniform(2, 5, categories)[1] < 0.8)),
    }
    filters = {name: value.to(device) for name, value in filters.items()} | {"check": False}
    options = {"replacement": replacement, "key": key(4, device)}
    samples = torchmx.sample_categorical(logits, draws, **filters, **options)
    return samples, torchmx.categorical_bitmask(logits, **filters)


def race(rows, categories, draws, dtype, device):
    weights = (uniform(rows, categories) ** 4 * 100).to(dtype)
    weights[1::5, categories // 3] = -1
    return torchmx.multinomial(weights.to(device), draws, key=key(5, device), check=False)


def alias(categories, draws, device):
    return torchmx.AliasSampler(uniform(categories).to(device)).sample(draws, key=keys(3, device))


def table(size, value_shape, dtype, device):
    stored = (uniform(size) * 2**40).long().to(device)
    values = (uniform(size, *value_shape) * 100).to(device, dtype)
    built = HashTable(TensorInitializer(stored.repeat(2), torch.cat([values, values])), 7)
    asked = torch.cat([stored, stored[: size // 2 + 1] + 1])
    return built(asked), built.contains(asked), built.size(), *built.export()


def mutable(size, value_shape, device):
    """Inserts that repeat and overwrite keys, growth, removals, and keys that come back."""
    changing = torchmx.MutableHashTable(torch.int64, torch.float32, torch.zeros(value_shape))
    ids = (uniform(4, size) * size).long().to(device)
    values = uniform(4, size, *value_shape).float().to(device)
    changing.to(device)
    for step in range(4):
        changing.insert(ids[step], values[step])
        changing.remove(ids[step - 1, ::3])
    return changing(ids), changing.size(), *changing.export()


def distinct(size, kinds, width, device):
    """Rows differ in their first and last places alone."""
    ids = (uniform(size, width) * kinds).long().to(device)
    ids[:, 1:-1] = 5
    asked = {"return_index": True, "return_inverse": True, "return_counts": True}
    routed = sets.distinct(ids, None, True, ranks=7)
    return (
        *torchmx.unique(ids, **asked),
        *torchmx.unique(ids, dim=0, **asked),
        torch.tensor(routed.sizes),
        routed.firsts[routed.inverse],
    )


def sums(size, dtype, device):
    table = torchmx.MutableHashTable(torch.int64, dtype, [1, 2, 3], key_shape=(2,), device=device)
    ids = (uniform(size, 2) ** 4 * 9).long().to(device)
    table.add(ids, uniform(size, 3).to(device, dtype))
    return table.export()


def embedding(size, key_shape, device):
    options = {"num_oov_buckets": 9, "min_count": 2, "key_shape": key_shape}
    options["padding_id"] = (1,) * key_shape[0] if key_shape else 1
    layer = torchmx.nn.HashEmbedding(size // 9, 1, device=device, **options)
    ids = (uniform(3, size, *key_shape) ** 3 * size).long().to(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its rows run out.
        for batch in (*ids, ids[0, :1]):
            layer(batch)
    return layer.rows(ids), layer.table.state_dict()["_extra_state"]


def sparse_steps(size, width, dtype, device):
    rows = (uniform(1, size) ** 3 * size).long().to(device)
    weight = uniform(size, width).to(device, dtype)
    weight.grad = torch.sparse_coo_tensor(rows, weight - 0.5, weight.shape, check_invariants=False)
    adagrads = [torchmx.optim.Adagrad([weight], rowwise=x) for x in (False, True)]
    for optimizer in [*adagrads, torchmx.optim.SparseAdam([weight])] * 2:
        optimizer.step()
    return weight


def strings(size, device):
    words = [f"{i}".rjust(i % 150, "é") for i in range(size)]
    names = HashTable(TensorInitializer(words[::2], words[1::2]), "?").to(device)(words)
    buckets = [
        torchmx.VocabularyTable(TensorInitializer(tokens[:1], [0]), 2**40 + 1).to(device)(tokens)
        for tokens in (words, [(-7) ** (i % 23) for i in range(size)])
    ]
    return (
        names.data,
        names.offsets,
        *buckets,
        torchmx.fingerprint(torchmx.Strings(words).to(device)),
    )


def log_probs(rows, categories, device):
    """They agree only to rounding, so they are compared with a tolerance."""
    logits = (uniform(rows, categories) * 9).float()
    samples, found = torchmx.sample_categorical(logits.to(device), 3, True, key=key(6, device))
    expected = logits.log_softmax(-1).gather(-1, samples.cpu().long())
    torch.testing.assert_close(found.cpu(), expected)
    return samples


def scores(rows, categories, draws, dtype, device):
    """Likewise, beside torch's ops in float64. With no draws, every category is scored."""
    logits, samples = (uniform(rows, categories) * 9).to(dtype), (uniform(rows, draws) * 3).long()
    logits[:, 3::2] = -math.inf
    ours, theirs = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    table = (theirs / 2).log_softmax(-1).nan_to_num(neginf=-1e4)
    if draws:
        found = torchmx.categorical_log_prob(
            ours, samples.to(device), get_entropy=True, temperature=2
        )
        expected = table.gather(-1, samples), -(table.exp() * table).sum(-1)
    else:
        found, expected = (
            [torchmx.categorical_log_softmax(ours, temperature=2).exp()],
            [table.exp()],
        )
    for results in (found, expected):
        sum(x.square().sum() for x in results).backward()
    for x, wanted in zip([*found, ours.grad], [*expected, theirs.grad], strict=True):
        rtol = max(1e-4, torch.finfo(x.dtype).eps)
        torch.testing.assert_close(x.cpu().double(), wanted, rtol=rtol, atol=1e-5)
    return ours.grad[:, 3::2]


def penalties(rows, categories, length, dtype, device):
    logits = (uniform(rows, categories) * 9 - 4).to(device, dtype)
    history = (uniform(rows, length) * (categories + 3) - 3).long().to(device)
    return torchmx.penalize_(logits, history, repetition=1.3, frequency=0.1, presence=0.7)


# Short rows go to 24 and 64 categories and 32 draws. A segment is 1,024 weights, a warp takes 128
# segments, and draws are few up to 4 + categories / 512. The PTX runner's card has 32 blocks.
MULTINOMIAL_SHAPES = [
    (1, 1, 1), (127, 3, 2), (4500, 18, 1), (129, 24, 32), (130, 25, 1), (257, 64, 3), (9, 64, 33),
    (300, 65, 1), (9, 127, 4), (9, 129, 5), (7, 1023, 5), (7, 1024, 6), (7, 1025, 6), (7, 1025, 7),
    (90, 3073, 1), (4, 4096, 2), (3, 131072, 2), (4, 131073, 10), (1, 1100001, 1),
    (3, 300007, 3001), (300, 17, 40), (40, 2049, 250),
]  # fmt: skip

CASES = {
    "-".join(map(str, (function.__name__, *arguments))): functools.partial(function, *arguments)
    for function, variants in {
        keys: [(1,), (257,), (9000,)],
        poisson: [
            (count, draws, dtype, row_keys)
            for count, draws in [(1, 1), (3, 2), (255, 3), (1025, 1), (7, 1001), (70003, 1)]
            for dtype, row_keys in [(torch.float, False), (torch.double, True), (torch.half, False)]
        ],
        continuous: [
            (name, *rest)
            for name in ("exponential", "uniform", "uniform from a number", "uniform of a grid",
                         "normal", "gamma", "gamma in logarithms", "beta")
            for rest in [
                (1, 1, torch.float, torch.float, False), (9003, 1, torch.float, torch.float, False),
                (255, 3, torch.double, torch.half, True), (7, 1001, torch.half, torch.double, True),
                (4099, 1, torch.double, torch.double, False),
                (1025, 2, torch.bfloat16, torch.bfloat16, False),
            ]
        ],
        paired_counts: [
            (name, *rest)
            for name in ("binomial", "negative_binomial", "generalized_negative_binomial")
            for rest in [
                (1, 1, torch.float, torch.int64, False), (9003, 1, torch.float, torch.int32, False),
                (255, 3, torch.double, torch.half, True),
                (7, 1001, torch.double, torch.int64, True),
            ]
        ],
        rows_of: [
            (name, *rest)
            for name in ("dirichlet", "counts")
            for rest in [
                (1, 1, 1, torch.float, False), (700, 3, 2, torch.half, True),
                (9, 32, 1, torch.double, False), (9, 33, 3, torch.float, True),
                (300, 17, 1, torch.bfloat16, False), (3, 5001, 2, torch.double, False),
                (3, 1024, 1, torch.float, True), (2, 1025, 1, torch.float, False),
                (4, 3072, 1, torch.half, False),
            ]
        ] + [("counts", 1, 2**20 + 1, 1, torch.float, False)],
        multinomial: [
            *((*shape, torch.float32) for shape in MULTINOMIAL_SHAPES),
            *(
                (*shape, dtype)
                for shape in [(131, 7, 2), (5, 2500, 2), (5, 2501, 2), (5, 999, 50), (4, 131073, 2)]
                for dtype in (torch.float16, torch.bfloat16, torch.float64)
            ),
        ],
        # A thread has a row of up to 96 logits to itself, if the rows are many or very short.
        categorical: [
            (*shape, filters, replacement, dtype)
            for *shape, dtype in [
                (300, 18, 1, torch.float), (9, 16, 3, torch.bfloat16), (35, 17, 1, torch.half),
                (9, 64, 3, torch.bfloat16), (35, 65, 1, torch.half),
                (4, 1025, 5, torch.double), (3, 9001, 2, torch.bfloat16),
                (3, 700, 300, torch.float),
            ]
            for filters in FILTERS
            for replacement in (True, False)
        ] + [(2, 4096, 2, filters, True, torch.float) for filters in FILTERS]
        + [(1100, 96, 2, "plain", True, torch.float), (2, 300007, 3, "all", True, torch.float)],
        # A list has room for 16,384 and an eighth of the row. Rows over 4,228 may be narrowed.
        by_row: [
            *(
                (kind, 2051, 12, replacement, torch.float)
                for kind in ("flat", "tied", "rising", "masked", "lowest", "huge")
                for replacement in (True, False)
            ),
            *((kind, 1500, 2, True, torch.double) for kind in ("narrow", "lowest", "huge")),
            ("flat", 20480, 1, True, torch.bfloat16), ("narrow", 20001, 3, False, torch.double),
            ("tied", 40, 3, False, torch.half), ("rising", 40, 1, True, torch.float),
            ("tied", 14, 3, False, torch.half), ("rising", 14, 1, True, torch.float),
            ("tied", 15001, 2, True, torch.float), ("rising", 4229, 1, True, torch.double),
            ("masked", 9001, 300, False, torch.float), ("lowest", 4229, 9, False, torch.half),
        ],
        scores: [
            (300, 5, 1, torch.float), (9, 100, 3, torch.half), (3, 2500, 2, torch.bfloat16),
            (3, 1025, 1, torch.double), (5, 33, 0, torch.float), (2, 2049, 0, torch.double),
            (3, 70, 37, torch.float), (2, 34001, 0, torch.float),
        ],
        # Blocks share a history of 4,096 or more. The last has counts for two rows at a time.
        penalties: [
            (40, 9, 30, torch.half), (3, 5000, 700, torch.float), (2, 70, 1, torch.double),
            (3, 900, 4095, torch.float), (3, 900, 9001, torch.double),
            (3, 3 << 20, 4096, torch.half),
        ],
        # Heats merge 16 at a time, or 4 for over 256 draws. Over 4,096 draws, a heat is one step.
        race: [
            (2, 30011, 1000, torch.float), (260, 700, 70, torch.half), (2, 5000, 200, torch.float),
            (1, 4500, 4100, torch.float), (2, 3001, 20, torch.double), (2, 4096, 9, torch.int32),
            (300, 9, 4, torch.int16), (3, 64, 64, torch.double), (35, 65, 2, torch.half),
            (3, 5000, 129, torch.float), (3, 1025, 1025, torch.float),
        ],
        formulas: [("count_models",), ("slopes",), ("densities",), ("resolution",),
                   ("truncated_normal",)],
        log_probs: [(300, 18), (5, 3001)],
        training_draws: [(1, 1, torch.double, False), (2051, 1, torch.float, False),
                         (301, 7, torch.half, True), (5, 999, torch.bfloat16, True)],
        permutations: [(1, 1, None), (33, 301, None), (1024, 2, 4100), (1025, 3, None),
                       (10**12, 9, 257)],
        segments: [(1, 9, 3), (301, 50, 7), (19, 9000, 40)],
        alias: [(1, 1), (1000, 9001)],
        mutable: [(1, ()), (9001, ()), (1500, (3,))],
        # A warp takes each key of 32 integers or more.
        distinct: [
            (1, 1, 2), (2051, 3, 2), (9001, 5000, 2), (90, 7, 31), (300, 9, 32), (99, 7, 97),
        ],
        sums: [(1, torch.double), (900, torch.half), (900, torch.float),
               (5001, torch.bfloat16), (5001, torch.float), (2000, torch.double)],
        embedding: [(9, ()), (3001, ()), (700, (2,))],
        # Eight threads share a row.
        sparse_steps: [(1, 1, torch.float), (9001, 3, torch.float), (301, 16, torch.half),
                       (90, 23, torch.bfloat16), (7, 301, torch.double)],
        strings: [(2,), (1200,)],
        table: [
            (0, (), torch.int64), (1, (), torch.int64), (9001, (), torch.int16),
            (33, (3,), torch.uint8), (6000, (3,), torch.float32), (45, (70,), torch.float64),
            (301, (9,), torch.uint8), (3, (1301,), torch.float32),
        ],
    }.items()
    for arguments in variants
}  # fmt: skip


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    for case in CASES.values():
        expected = case("cpu")
        with on_ptx() if name == "ptx" else contextlib.nullcontext():
            assert_same(case("cpu" if name == "ptx" else name), expected)
    print(f"{len(CASES)} cases equal the CPU")
