"""For each kernel, calls that reach each of its methods on the CPU and on CUDA.

A function here takes a device, and yields the name of each call and its results. Inputs are made on
the CPU, from no random generator and no rounding that could differ between machines.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import torchmx
from torchmx._arguments.dtypes import FLOATS, dtype_name
from torchmx._ops import elementwise
from torchmx._ops.tables import updates
from torchmx.random import fold_in, key, split

Results = Iterator[tuple[Any, ...]]  # A name, and then tensors.
SEED = 2024


def ramp(*shape: int) -> Tensor:
    """Scattered numbers in (0, 1]."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7919 % 65521 + 1) / 65536).view(shape)


def scattered_ids(count: int) -> Tensor:
    return torch.arange(-count // 2, count // 2) * 0x1234_5678_9ABD


def words(count: int) -> list[str]:
    """Of every length up to 200 bytes, since the hash has a method for each range of lengths."""
    return [f"{i}é".rjust(i % 200, "x") for i in range(count)]


def keys(device: torch.device) -> Results:
    yield "split", split(key(SEED, device), 5000)
    yield "fold_in", fold_in(key(SEED, device), torch.arange(-2500, 2500, device=device))


def poisson(device: torch.device) -> Results:
    root = key(SEED, device)

    def draw(rates: Tensor, draws: int | Sequence[int] = (), key: Tensor = root) -> Tensor:
        return torchmx.sample_poisson(rates.to(device), draws, torch.int64, key=key)

    for power in (-3, 3, 5, 9, 20, 31, 59):
        yield f"poisson to 2^{power}", draw(ramp(100003) * 2.0**power)
    yield "poisson, shared rates", draw(ramp(7) * 64, 15001)
    yield "poisson, row keys", draw(ramp(301, 3) * 32, 33, split(root, 301))
    for dtype in FLOATS:
        yield f"poisson, {dtype_name(dtype)}", draw((ramp(3001) * 64).to(dtype))


def continuous(device: torch.device) -> Results:
    root = key(SEED, device)
    for name in ("EXPONENTIAL", "UNIFORM", "NORMAL", "GAMMA", "BETA"):
        sampler = getattr(elementwise, name)
        draw, call = getattr(torchmx, sampler.call), name.lower()
        places = range(len(sampler.names))
        rising = [(ramp(50003) * 7 + place).to(device) for place in places]
        for dtype in FLOATS:
            draws = draw(*rising, 2, dtype, key=root)
            yield f"{call}, {dtype_name(dtype)}", draws.view(torch.uint8)
        numbers = [place + 0.3 for place in places]
        yield f"{call}, numbers and row keys", draw(*numbers, 33, key=split(root, 301))


def gammas(device: torch.device) -> Results:
    root = key(SEED, device)
    for power, dtype in itertools.product((-9, 10), (torch.float32, torch.float64)):
        shapes, name = (ramp(2, 6000) * 2.0**power).to(device), f"2^{power} in {dtype_name(dtype)}"
        a, b = shapes
        yield f"gamma to {name}", torchmx.sample_gamma(a, b, (), dtype, key=root)
        yield f"log gamma to {name}", torchmx.sample_gamma(a, b, (), dtype, log=True, key=root)
        yield f"beta to {name}", torchmx.sample_beta(a, b, (), dtype, key=root)
        rows = [torchmx.sample_dirichlet(shapes.view(-1, n), 2, dtype, key=root) for n in (3, 400)]
        yield f"dirichlet to {name}", rows[0], rows[1]
    yield "dirichlet of long rows", torchmx.sample_dirichlet(ramp(2, 3001).to(device), key=root)


def counts(device: torch.device) -> Results:
    root, chances = key(SEED, device), ramp(20011).flip(0).to(device)
    for power in (4, 10, 31, 53):
        trials = (ramp(20011).double() * 2.0**power).long().to(device)
        yield f"binomial to 2^{power}", torchmx.sample_binomial(trials, chances, key=root)
        for length in (3, 1001):
            weights = (ramp(7, length) ** 2).to(device)
            drawn = torchmx.sample_counts(trials[:7], weights, 3, key=split(root, 7))
            yield f"counts of {length} to 2^{power}", drawn
    for power in (-3, 5, 30):
        sizes = (ramp(20011) * 2.0**power).to(device)
        for sample in (
            torchmx.sample_negative_binomial,
            torchmx.sample_generalized_negative_binomial,
        ):
            yield f"{sample.__name__} to 2^{power}", sample(sizes, chances, (), "int64", key=root)


def trials(device: torch.device) -> Results:
    root, chances = key(SEED, device), ramp(100003).to(device)
    yield "bernoulli", torchmx.sample_bernoulli(chances, key=root)
    yield "bernoulli, row keys", torchmx.sample_bernoulli(0.3, 333, key=split(root, 301))
    for dtype in FLOATS:
        kept = torchmx.dropout(chances.to(dtype), 0.1, key=root)
        yield f"dropout in {dtype_name(dtype)}", kept.view(torch.uint8)


def integers(device: torch.device) -> Results:
    root = key(SEED, device)
    for high in (7, 10**8, 3 * 10**9, 10**18):
        yield f"integers under {high}", torchmx.sample_integers(-2, high, 50003, key=root)
    highs = scattered_ids(9000).abs().to(device) + 1
    yield "integers, row keys", torchmx.sample_integers(0, highs, 3, key=split(root, 9000))


def truncated_normal(device: torch.device) -> Results:
    root, draw = key(SEED, device), torchmx.sample_truncated_normal
    for dtype in FLOATS:
        draws = draw(0, 0.02, -0.04, 0.04, 50003, dtype, key=root)
        yield f"truncated normal in {dtype_name(dtype)}", draws.view(torch.uint8)
    for dtype, power in itertools.product(FLOATS[2:], (2, 7)):
        low = ((ramp(20011) - 0.5) * 2**power).to(device, dtype)
        widths = (ramp(20011) * ramp(20011)).flip(0).to(device) * 4 + 2**-13
        with torch.inference_mode(False), torch.enable_grad():
            ends = [x.clone().requires_grad_() for x in (low * 0, low, low + widths)]
            draws = draw(ends[0], 1.0, ends[1], ends[2], (), dtype, key=root)
            # Moving the mean and both ends moves a draw as far.
            is_close = (torch.stack(torch.autograd.grad(draws.sum(), ends)).sum(0) - 1).abs() < 1e-5
        yield f"truncated normal to 2^{power} in {dtype_name(dtype)}", draws.detach(), is_close


def permutations(device: torch.device) -> Results:
    root, places = key(SEED, device), torch.arange(-1500, 1500, device=device)
    for n in (5, 1024, 1025, 30011):
        yield f"permutations of {n}", torchmx.permutation(n, key=split(root, 5))
    for n in (10**6, 10**9, 10**18):
        yield f"places of {n}", torchmx.permutation(n, index=places, key=root)


def segments(device: torch.device) -> Results:
    offsets = (torch.arange(300) * 7919 % 13).pow(4).floor_divide(7).cumsum(0).to(device)
    weights = (ramp(int(offsets[-1])) - 0.25).relu().to(device)
    for given, replacement in itertools.product((None, weights), (False, True)):
        name = f"segments, weighted={given is not None}, replacement={replacement}"
        options: dict[str, Any] = {"replacement": replacement, "key": key(SEED, device)}
        yield name, *torchmx.sample_segments(offsets, 20, given, **options)


def count_models(device: torch.device) -> Results:
    """The classes' draws, and whether their scores and gradients are close to torch's."""
    root = key(SEED, device)
    builds: dict[str, Callable[[Any, Tensor], Any]] = {
        "Poisson": lambda kind, x: kind(x + 4),
        "Binomial": lambda kind, x: kind(40, logits=x),
        "NegativeBinomial": lambda kind, x: kind(x + 4, logits=x),
        "Multinomial": lambda kind, x: kind(40, logits=x),
    }
    for (name, build), dtype in itertools.product(builds.items(), (torch.float32, torch.float64)):
        with torch.inference_mode(False), torch.enable_grad():
            given = ramp(301, 7) * 4 - 2
            ours, theirs = given.to(device, dtype, copy=True), given.double()
            model = build(getattr(torchmx.distributions, name), ours.requires_grad_())
            drawn = model.sample((2,), key=root)
            reference = build(getattr(torch.distributions, name), theirs.requires_grad_())
            found, expected = [model.log_prob(drawn)], [reference.log_prob(drawn.cpu().double())]
            for results, leaf in ((found, ours), (expected, theirs)):
                results += torch.autograd.grad(results[0].sum(), leaf)
        errors = [(x.cpu() - y).abs().max() for x, y in zip(found, expected, strict=True)]
        yield f"{name} in {dtype_name(dtype)}", drawn, torch.stack(errors) < 1e-4


def slopes(device: torch.device) -> Results:
    """Whether draws and their gradients average to the means', and a divergence is torch's."""
    root, ours, torchs = key(SEED, device), torchmx.distributions, torch.distributions
    for dtype in (torch.float32, torch.float64):
        with torch.inference_mode(False), torch.enable_grad():
            a = torch.tensor([0.5, 3, 100], dtype=dtype, device=device, requires_grad=True)
            found = [
                kind(a, 2.0).rsample((3000,), key=root).mean(0) for kind in (ours.Gamma, ours.Beta)
            ]
            expected = [a / 2, a / (a + 2)]
            for kind, results in ((ours.Poisson, found), (torchs.Poisson, expected)):
                results.append(torchs.kl_divergence(kind(a), kind(a.flip(0) * 2)))
            for results in (found, expected):
                results += [torch.autograd.grad(x.sum(), a)[0] for x in tuple(results)]
        yield (
            f"slopes in {dtype_name(dtype)}",
            (torch.cat(found) / torch.cat(expected) - 1).abs() < 0.1,
        )


def densities(device: torch.device) -> Results:
    """Whether members of the continuous classes, and their gradients, are close to torch's."""

    def members(kinds: Any, x: Tensor) -> list[Tensor]:
        divergence, y = torch.distributions.kl_divergence, x.flip(0)
        gamma, shares = kinds.Gamma(x, y), y / (x + y)
        results = [gamma.log_prob(shares), kinds.Beta(x, y).log_prob(shares), gamma.entropy()]
        results.append(divergence(gamma, kinds.Gamma(y, x + 1)))
        results.append(divergence(kinds.Normal(x, y), kinds.Normal(y, x)))
        normal, fixed = kinds.Normal(x, y), kinds.Gamma(x.detach() ** 2, y)
        results += [normal.cdf(shares), normal.icdf(shares), fixed.cdf(x.detach() ** 2 / y + x)]
        results.append(divergence(kinds.Categorical(logits=x), kinds.Categorical(logits=y)))
        return results + [torch.autograd.grad(z.sum(), x, retain_graph=True)[0] for z in results]

    for dtype in (torch.float32, torch.float64):
        with torch.inference_mode(False), torch.enable_grad():
            given = ramp(301, 7) * 4 + 0.5
            ours = members(
                torchmx.distributions, given.to(device, dtype, copy=True).requires_grad_()
            )
            theirs = members(torch.distributions, given.double().requires_grad_())
        errors = [
            ((x.cpu() - y) / (1 + y.abs())).abs().max() for x, y in zip(ours, theirs, strict=True)
        ]
        yield f"densities in {dtype_name(dtype)}", torch.stack(errors) < 1e-4


def resolution(device: torch.device) -> Results:
    """Which draws are refused, since the default float32 cannot resolve them."""
    options: dict[str, Any] = {"key": key(SEED, device), "check": False}
    sizes = torch.tensor([1.5 * 2.0**power for power in range(-9, 80)]).double().to(device)
    draws = [
        torchmx.sample_uniform(sizes, sizes + 1, **options),
        torchmx.sample_normal(sizes, 1, **options),
        torchmx.sample_exponential(sizes * sizes, **options),
        torchmx.sample_gamma(sizes, 1, **options),
        torchmx.sample_gamma(sizes, 1, log=True, **options),
        torchmx.sample_beta(sizes, 1, **options),
        torchmx.sample_dirichlet(sizes[:, None], **options)[:, 0],
        torchmx.sample_poisson(sizes, **options),
    ]
    yield "draws that float32 cannot resolve", torch.stack(draws).isnan()
    far_out = torchmx.sample_truncated_normal(0, 1, sizes, torch.inf, **options)
    yield "truncated draws that float32 cannot resolve", far_out.isnan()


def noise(device: torch.device) -> Results:
    yield "photon noise", torchmx.nn.PoissonNoise(30)(ramp(9001).to(device), key(SEED, device))


def multinomial(device: torch.device) -> Results:
    root = key(SEED, device)

    def draw(
        shape: tuple[int, int], draws: int, key: Tensor = root, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        weights = (ramp(*shape) ** 2).to(dtype).to(device)
        return torchmx.sample_multinomial(weights, draws, key=key)

    yield "multinomial, short rows", draw((20011, 18), 2)
    yield "multinomial, long rows", draw((11, 30011), 3)
    yield "multinomial, one long row", draw((1, 500009), 2000)
    yield "multinomial, many draws", draw((3, 100003), 100003)
    yield "multinomial, row keys", draw((301, 300), 70, split(root, 301))
    for dtype in FLOATS:
        for length, draws in [(7, 2), (50, 2), (2500, 2), (140001, 2), (999, 50)]:
            name = f"multinomial, {draws} of {length} in {dtype_name(dtype)}"
            yield name, draw((3, length), draws, dtype=dtype)


def categorical(device: torch.device) -> Results:
    root = key(SEED, device)

    def draw(shape: tuple[int, int], draws: int, key: Tensor = root, **options: Any) -> Any:
        return torchmx.sample_categorical((ramp(*shape) * 16).to(device), draws, key=key, **options)

    yield "categorical, short rows", draw((20011, 18), 1, temperature=1.5)
    yield "categorical, one long row", draw((1, 200003), 50000)
    yield "categorical, filters", draw((5, 70001), 99, top_k=9000, top_p=0.7, min_p=0.01)
    yield "categorical, filters on short rows", draw((301, 18), 2, top_k=9, top_p=0.9)
    yield "categorical, top-p", draw((31, 3001), 9, split(root, 31), top_p=0.9)
    yield "categorical, greedy", draw((5, 3001), 1, temperature=0)
    for length in (18, 3001):
        samples, log_probs = draw((31, length), 2, get_prob=True)
        expected = (ramp(31, length) * 16).double().log_softmax(-1).gather(-1, samples.cpu().long())
        # Log-probabilities are promised only to rounding.
        is_close = (log_probs.cpu() - expected).abs() < 1e-5
        yield f"categorical, log-probabilities of {length}", samples, is_close


def filters(device: torch.device) -> Results:
    root = key(SEED, device)
    for dtype in (torch.float32, torch.float64):
        logits, name = (ramp(5, 9001) * 16).to(device, dtype), dtype_name(dtype)
        kept = torchmx.categorical_bitmask(logits, top_k=900, top_p=0.7)
        yield f"the kept set in {name}", kept
        for replacement in (True, False):
            samples = torchmx.sample_categorical(
                logits, 3, bitmask=kept, replacement=replacement, key=root
            )
            yield f"a bitmask in {name}, replacement={replacement}", samples
        history = (ramp(5, 700) * 300).long().to(device) - 9
        penalized = torchmx.penalize_(logits, history, repetition=1.25, frequency=0.5, presence=1)
        yield f"penalties in {name}", penalized
    logits, history = ramp(2, 3001).to(device), (ramp(2, 9001) * 3000).long().to(device)
    yield "penalties for long histories", torchmx.penalize_(logits, history, frequency=0.5)


def log_probs(device: torch.device) -> Results:
    """They are promised only to rounding, so each result is whether it is close to torch's."""
    for dtype, length in itertools.product((torch.float32, torch.float64), (18, 3001)):
        with torch.inference_mode(False), torch.enable_grad():
            ours = (ramp(31, length) * 16).to(device, dtype).requires_grad_()
            theirs = (ramp(31, length) * 16).double().requires_grad_()
            samples, table = (ramp(31, 2) * 17).long(), theirs.log_softmax(-1)
            found = [
                *torchmx.categorical_log_prob(ours, samples.to(device), get_entropy=True),
                torchmx.categorical_log_softmax(ours)[:, :3],
            ]
            expected = [table.gather(-1, samples), -(table.exp() * table).sum(-1), table[:, :3]]
            for results, logits in ((found, ours), (expected, theirs)):
                results += torch.autograd.grad([x.sum() for x in results], logits)
        errors = [(x.cpu() - y).abs().max() for x, y in zip(found, expected, strict=True)]
        yield f"log-probabilities of {length} in {dtype_name(dtype)}", torch.stack(errors) < 1e-5


def without_replacement(device: torch.device) -> Results:
    root = key(SEED, device)
    for name, shape, draws in [("no replacement", (3, 30011), 500), ("short race", (301, 9), 4)]:
        weights = (ramp(*shape) ** 2).to(device)
        yield f"multinomial, {name}", torchmx.multinomial(weights, draws, key=root)
    logits = (ramp(31, 3001) * 16).to(device)
    samples = torchmx.sample_categorical(logits, 40, key=root, top_k=300, replacement=False)
    yield "categorical, no replacement", samples
    samples = torchmx.sample_categorical(logits.flatten()[:4200], 4100, key=root, replacement=False)
    yield "categorical, most of a row", samples


def alias(device: torch.device) -> Results:
    sampler = torchmx.AliasSampler((ramp(30011) ** 2).to(device))
    yield "alias", sampler.sample(100003, key=key(SEED, device))


def table_lookup(device: torch.device) -> Results:
    ids = scattered_ids(60000).to(device)
    for shape, dtype in [
        ((), torch.int64),
        ((3,), torch.int8),
        ((3,), torch.int32),
        ((2,), torch.int64),
    ]:
        values = (ramp(40000, *shape) * 127).to(dtype).to(device)
        table = torchmx.HashTable(torchmx.TensorInitializer(ids[:40000], values), -1)
        yield f"values of {dtype_name(dtype)} in shape {shape}", table(ids), table.contains(ids)


def table_change(device: torch.device) -> Results:
    ids = scattered_ids(60000).to(device)
    table = torchmx.MutableHashTable(torch.int64, torch.int64, -1, device=device)
    for part in (ids[:100], ids[:40000].repeat(3)):
        table.insert(part, torch.arange(len(part), device=device))
    yield "inserts of repeated keys", table(ids), table.size()
    table.remove(ids[::3].repeat(2))
    yield "removals", table(ids), table.size()


def strings(device: torch.device) -> Results:
    known = words(2000)
    table = torchmx.HashTable(torchmx.TensorInitializer(known, known[::-1]), "?").to(device)
    found = table(words(3000))
    yield "a table of strings", found.data, found.offsets


def fingerprints(device: torch.device) -> Results:
    for name, tokens in [("strings", words(3000)), ("integers", scattered_ids(3000).tolist())]:
        table = torchmx.VocabularyTable(torchmx.TensorInitializer(tokens[:1], [0]), 10**9 + 7)
        yield f"buckets of {name}", table.to(device)(tokens)


def unique(device: torch.device) -> Results:
    for count in (3000, 60000):
        ids = scattered_ids(count).to(device)
        ids = torch.cat([ids[::3], ids])
        yield f"{count} distinct ids", *torchmx.unique(ids, return_inverse=True, return_counts=True)
    rows = scattered_ids(3000).view(-1, 100).to(device)
    yield "distinct rows", *torchmx.unique(torch.cat([rows[::3], rows]), dim=0, return_inverse=True)


def table_sums(device: torch.device) -> Results:
    table = torchmx.MutableHashTable(torch.int64, torch.float32, 0, device=device, key_shape=(2,))
    table.add((ramp(3001, 2) * 9).long().to(device), ramp(3001).to(device))
    yield "sums for pairs", *table.export()


def embedding_rows(device: torch.device) -> Results:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        layer = torchmx.nn.HashEmbedding(2000, 1, num_oov_buckets=7, min_count=2, device=device)
    ids = scattered_ids(3000).to(device)
    layer(torch.cat([ids[::3], ids]))
    yield "rows of ids", layer.rows(ids), torch.tensor(list(layer.stats().values()))


def sparse_updates(device: torch.device) -> Results:
    rows = (ramp(3001) * ramp(3001) * 499).long().to(device)
    for dtype in FLOATS:
        gradients = (ramp(3001, 19) - 0.5).to(device, dtype)
        weight, sums, means, squares = (ramp(500, 19).to(device, dtype) for _ in range(4))
        by_row = sums[:, :1].clone()
        for accumulator in (sums, by_row):
            updates.adagrad_(weight, accumulator, rows, gradients, 0.1, 1e-10, False)
        updates.sparse_adam_(weight, means, squares, rows, gradients, 0.1, 0.9, 0.99, 1e-8, False)
        results = weight, sums, by_row, means, squares
        yield f"steps in {dtype_name(dtype)}", *(x.double() for x in results)


KERNELS: dict[str, Callable[[torch.device], Results]] = {
    function.__name__: function
    for function in (
        *(keys, poisson, continuous, gammas, counts, count_models, slopes),
        *(densities, resolution, noise),
        *(trials, integers, truncated_normal, permutations, segments),
        *(multinomial, categorical, without_replacement, alias),
        *(filters, log_probs, table_lookup, table_change, strings, fingerprints),
        *(unique, table_sums, embedding_rows, sparse_updates),
    )
}
