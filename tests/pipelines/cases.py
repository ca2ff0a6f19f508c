"""The calls that every test in this folder runs. A new op joins with one line in CASES.

A call's parameters name what it is given: tensors from `make_inputs`, and modules from MODULES.
One that takes `key` is a sampler, and is also run with `key=None`.
"""

import inspect

import torch
from torch import nn
from torch.distributions import kl_divergence

import torchmx as mx
from torchmx import random
from torchmx._arguments.dtypes import widened
from torchmx.strings import strings_of

ops = torch.ops.torchmx
PIPELINES = {
    "gradcheck",
    "opcheck",
    "compile",
    "export",
    "vmap",
    "checkpoint",
    "meta",
    "threads",
    "workers",
}


class Case:
    def __init__(self, call, *, differentiable=False, without=()):
        """`without` names the PIPELINES that the call is not promised to work in."""
        assert set(without) <= PIPELINES
        self.call, self.differentiable, self.without = call, differentiable, without
        self.parameters = tuple(inspect.signature(call).parameters)


def build_and_probe(ids):
    # The slots themselves are not compared: on CUDA their layout varies from run to run.
    return ops.hash_table_contains(ops.hash_table_build(ids, None, 7), ids + 1)


def identities(ids):
    slots, digits = ops.hash_table_build(ids, None, 7), digits_of(ids)
    of_strings = ops.hash_table_identify(slots, digits.data, digits.offsets)
    return of_strings, ops.hash_table_identify_tuples(slots, pairs_of(ids))


def in_legacy_scope(probs, key):
    with mx.NumpyScope.disableNumpyShape():
        return mx.sample_multinomial(probs.flatten(), key=key), mx.sample_poisson(probs, key=key)


def change_and_read(mutable, ids):
    mutable.clear()
    mutable.reserve(4)
    mutable.insert(ids, ids * 3)
    mutable.add(ids[:, :2] + 1, 5)
    before = mutable(ids + 1, ids)
    mutable.remove(ids[0])
    return before, mutable(ids), mutable.contains(ids), mutable.size()


def pairs_of(ids):
    return torch.stack([ids, ids % 3], -1)


def count_pairs(pair_counts, ids):
    pair_counts.clear()
    pair_counts.add(pairs_of(ids), 0.1)
    pair_counts.remove(pairs_of(ids[0]))
    return pair_counts(pairs_of(ids)), pair_counts.contains(pairs_of(ids + 1))


def distinct_ids(ids):
    columns = ops.unique.input(ids % 2, return_index=True, dim=1)
    return *mx.unique(ids, return_inverse=True, return_counts=True), *columns


def sparse_steps(rates, ids):
    rows, gradients = ids[:, 0] % 3, rates.detach()
    weight, *states = (gradients.new_ones(3, gradients.shape[1]) for _ in range(4))
    ops._adagrad_(weight, states[0], rows, gradients, 0.1, 1e-10, False)
    ops._sparse_adam_(weight, *states[1:], rows, gradients, 0.1, 0.9, 0.99, 1e-8, False)
    return weight, *states, *ops._sum_rows(rows, gradients)


def take_turns(labels, embedding, ids):
    ops._keep_order(labels._handle, embedding.table._handle)
    return labels.contains(ids)


def as_pair(strings):
    return strings.data, strings.offsets


def digits_of(ids):
    """A string of one byte for each id."""
    return strings_of(
        (ids.flatten() % 10 + 48).byte(), torch.arange(ids.numel() + 1).to(ids.device)
    )


MUTABLE = ["export", "vmap"]
CHANGING = [*MUTABLE, "threads", "workers"]  # A worker may not change the main process's table.


def filtered(probs, ids, keys):
    by_row = {"temperature": (ids[:, 0] + 8) / 64, "top_k": ids[:, 1] % 4 + 3}
    return mx.sample_categorical(
        probs, 3, True, "float32", top_p=0.9, min_p=0.01, key=keys, **by_row
    )


def forty_logits(probs):
    """A fixed number, since torch would bound a dynamic one that sizes a bitmask."""
    return probs[:, :1] * (torch.arange(40, device=probs.device) * 7 % 40)


def replayed(probs, ids):
    logits = forty_logits(probs)
    kept = mx.categorical_bitmask(logits, top_k=ids[:, 0] % 3 + 4, top_p=0.95)
    samples = torch.stack([logits.argmax(-1), ids[:, 0] * 0 - 100], -1)
    log_probs, entropy = mx.categorical_log_prob(
        logits / 2, samples, get_entropy=True, temperature=probs[:, 1] + 0.5, bitmask=kept
    )
    return log_probs.sum(-1) + entropy


def masked_draw(probs, ids, key):
    logits, bitmask = forty_logits(probs), (ids[:, :1] | 3).int().expand(-1, 2)
    return mx.sample_categorical(logits, 2, True, bitmask=bitmask, replacement=False, key=key)


def penalized(rates, ids):
    history = ids % (rates.shape[1] + 1) - 1
    # In place, so under vmap the logits must be mapped if anything is.
    return mx.penalize_(rates.detach() - ids, history, repetition=1.5, presence=ids[:, 0])


def from_distributions(probs, key):
    policy = mx.distributions.Categorical(logits=probs, validate_args=False)
    counter = mx.distributions.Poisson(probs * 300, validate_args=False)
    actions, counts = policy.sample((2,), key=key), counter.sample(key=key)
    apart = kl_divergence(counter, mx.distributions.Poisson(probs + 40, validate_args=False))
    scores = (counter.log_prob(counts) + apart / 99).sum(-1)
    return actions, policy.log_prob(actions) + policy.entropy() + scores


def from_count_models(probs, ids, key):
    totals, options = ids[:, 0], {"validate_args": False}
    models = [
        mx.distributions.Binomial(ids, logits=probs * 9 - 1, **options),
        mx.distributions.NegativeBinomial(probs[0] + 2, probs=probs, **options),
        mx.distributions.Multinomial(totals, logits=probs, **options),
    ]
    counts = [model.sample((2,), key=key) for model in models]
    scores = [model.log_prob(x) for model, x in zip(models, counts, strict=True)]
    return *counts, (scores[0] + scores[1]).sum(-1) + scores[2]


def reparametrized(probs, keys):
    kinds = mx.distributions
    loc = kinds.Normal(probs, 2.0, validate_args=False).rsample((2,), key=keys)
    return loc + kinds.Gamma(3.0, probs + 1, validate_args=False).rsample(key=keys)


def from_densities(probs):
    kinds, options = mx.distributions, {"validate_args": False}
    probs = widened(probs)  # Under autocast, torch's Beta cannot stack the other half precision.
    shares, shapes = probs / probs.sum(-1, keepdim=True), probs * 9 + 0.5
    gamma, beta = kinds.Gamma(shapes, probs + 1, **options), kinds.Beta(shapes, 2.0, **options)
    normals = [kinds.Normal(x, x + 1, **options) for x in (probs, shapes)]
    policies = [kinds.Categorical(logits=x, **options) for x in (probs, shapes)]
    each = (
        gamma.log_prob(shares) + beta.log_prob(shares) + gamma.entropy() + kl_divergence(*normals)
    )
    each = each + kl_divergence(gamma, kinds.Gamma(probs + 2, 3.0, **options))
    normal = kinds.Normal(probs - 1, shapes, **options)
    each = each + normal.cdf(shares) + normal.icdf(shares)
    each = each + kinds.Gamma(3.0, shapes, **options).cdf(shares)
    return (
        each.sum(-1)
        + kinds.Dirichlet(shapes, **options).log_prob(shares)
        + kl_divergence(*policies)
    )


def implicitly_differentiable(rates, key):
    options = {"dtype": rates.dtype, "key": key}
    shares = mx.sample_beta(rates, 0.5, **options) + mx.sample_dirichlet(rates, **options)
    return shares + mx.sample_gamma(rates, 0.01, **options)


def with_defaults(probs, ids, key):
    """With no option and no gradient, each has a kernel op that takes none."""
    x = widened(probs.detach())
    pairs = [mx.sample_uniform, mx.sample_normal, mx.sample_gamma, mx.sample_beta]
    pairs += [mx.sample_negative_binomial]
    return (
        *(sample(x / 2, x, key=key) for sample in pairs),
        *(sample(x, key=key) for sample in (mx.sample_exponential, mx.sample_dirichlet)),
        mx.sample_counts(ids[:, 0], x, key=key),
        mx.sample_bernoulli(x, key=key),
        mx.sample_integers(-ids, ids + 1, key=key),
        mx.sample_truncated_normal(x, x, -x, x, key=key),
        mx.sample_binomial(ids, x, 2, key=key),
        mx.sample_generalized_negative_binomial(x, x, 2, key=key),
    )


def from_segments(rates, ids, key):
    offsets = (ids[:, 0] * 0 + rates.shape[1]).cumsum(0)
    weighted = mx.sample_segments(offsets, 3, rates.flatten(), key=key)
    return *weighted, *mx.sample_segments(offsets, rates.shape[1], replacement=True, key=key)


CASES = {
    "split": Case(lambda keys, ids: random.split(keys, ids.shape[1])),
    "fold_in": Case(lambda keys, ids: random.fold_in(keys, ids.T)),
    "fold_in_int": Case(lambda keys, ids: random.fold_in(keys[0], ids.shape[1])),
    "keys": Case(lambda ids: random.split(random.keys(ids))),
    "poisson": Case(lambda rates, key: mx.sample_poisson(rates, key=key)),
    "with_defaults": Case(with_defaults),
    "poisson_by_row": Case(
        lambda ids, keys: mx.sample_poisson(ids, (2, ids.shape[1]), "int64", key=keys)
    ),
    "poisson_unchecked": Case(
        lambda rates, key: mx.sample_poisson(rates - 9, 2, "int32", key=key, check=False)
    ),
    "poisson_of_a_number": Case(lambda ids, keys: mx.sample_poisson(4, ids.shape[1], key=keys)),
    "uniform": Case(
        lambda probs, key: mx.sample_uniform(-probs[0], probs, 2, probs.dtype, key=key),
        differentiable=True,
    ),
    "uniform_of_numbers": Case(lambda keys: mx.sample_uniform(0, 0.3, 3, "bfloat16", key=keys)),
    "exponential": Case(
        lambda probs, key: mx.sample_exponential(probs, dtype=probs.dtype, key=key),
        differentiable=True,
    ),
    "normal": Case(
        lambda probs, key: mx.sample_normal(probs[0], probs, 2, probs.dtype, key=key),
        differentiable=True,
    ),
    "gamma_scale": Case(
        lambda probs, key: mx.sample_gamma(0.7, probs, (), probs.dtype, log=True, key=key),
        differentiable=True,
    ),
    # Their gradients are the quantile's, which a finite difference of the draws is not.
    "implicit": Case(implicitly_differentiable, differentiable=True, without=["gradcheck"]),
    "counts": Case(
        lambda probs, ids, key: (
            mx.sample_binomial(ids, probs, key=key),
            mx.sample_negative_binomial(ids, probs, 2, "int32", key=key),
            mx.sample_generalized_negative_binomial(ids, 0.5, key=key),
            mx.sample_counts(ids[:, 0], probs, 2, key=key),
        )
    ),
    "count_models": Case(from_count_models, differentiable=True),
    "densities": Case(from_densities, differentiable=True),
    "reparametrized": Case(reparametrized, differentiable=True),
    "bernoulli": Case(lambda probs, key: mx.sample_bernoulli(probs, 9, key=key)),
    "integers": Case(lambda ids, key: mx.sample_integers(-(2**60) - 1, ids, 2, key=key)),
    "truncated_normal": Case(
        lambda probs, key: mx.sample_truncated_normal(
            probs, probs[0] + 0.1, -probs, probs + 0.2, 2, probs.dtype, key=key
        ),
        differentiable=True,
        without=["gradcheck"],  # It has no second derivative.
    ),
    "dropout": Case(lambda rates, key: mx.dropout(rates.T, 0.3, key=key), differentiable=True),
    "dropout_by_row": Case(
        lambda rates, keys: mx.dropout(rates + keys[:, :1] * 0, inplace=True, key=keys),
        differentiable=True,
    ),
    "permutation": Case(lambda ids, key: mx.permutation(10**12, index=ids, key=key)),
    "permutation_by_row": Case(lambda ids, keys: mx.permutation(ids.shape[1], key=keys)),
    "segments": Case(from_segments, without=["vmap", "meta"]),
    "multinomial": Case(lambda rates, key: mx.sample_multinomial(rates, key=key)),
    "multinomial_by_row": Case(
        lambda rates, keys: mx.sample_multinomial(rates, rates.shape[0], key=keys)
    ),
    "log_prob": Case(
        lambda probs, key: mx.sample_multinomial(probs, get_prob=True, key=key), differentiable=True
    ),
    "log_probs": Case(
        lambda probs, key: mx.sample_multinomial(probs, (2, 3), True, "float32", key=key),
        differentiable=True,
    ),
    "categorical": Case(lambda probs, key: mx.sample_categorical(probs, 2, key=key)),
    "categorical_log_prob": Case(
        lambda probs, key: mx.sample_categorical(probs, (), True, key=key), differentiable=True
    ),
    "categorical_filtered": Case(filtered, differentiable=True),
    "categorical_distinct": Case(
        lambda probs, key: mx.sample_categorical(
            probs, 2, True, temperature=0.7, replacement=False, key=key
        ),
        differentiable=True,
    ),
    "categorical_masked": Case(masked_draw, differentiable=True),
    "replayed": Case(replayed, differentiable=True),
    "log_softmax": Case(
        lambda probs: mx.categorical_log_softmax(probs, temperature=0.7, min_p=0.5).exp(),
        differentiable=True,
    ),
    "penalized": Case(penalized),
    "torch_samplers": Case(
        lambda rates, key: (
            mx.multinomial(rates, 2, key=key),
            mx.multinomial(rates, 9, True, key=key),
            mx.poisson(rates, key=key),
        )
    ),
    "distributions": Case(from_distributions, differentiable=True),
    "alias": Case(lambda alias, ids, key: alias(ids.shape[1], key=key)),
    "poisson_noise": Case(lambda noise, rates, key: noise(rates.detach(), key)),
    "noise_by_image": Case(
        lambda noise, rates, keys: noise(rates.detach(), keys, peak=rates.detach()[:, 0] + 1)
    ),
    "shape_array": Case(lambda ids: mx.shape_array(ids)),
    "shape_array_range": Case(lambda ids: (mx.shape_array(ids, -1), mx.shape_array(ids, 1, 1))),
    "size_array": Case(lambda ids: mx.size_array(ids)),
    "reshape_like": Case(lambda rates, ids: mx.reshape_like(rates, ids.T), differentiable=True),
    "builder": Case(lambda rates, key: mx.sample_poissonParam(rates).setShape(2).invoke(key=key)),
    "legacy_scope": Case(in_legacy_scope),
    "lookup": Case(lambda table, ids: table(ids)),
    "lookup_rows": Case(lambda vector_table, ids: vector_table(ids)),
    "lookup_defaults": Case(
        lambda vector_table, ids: vector_table(ids, ids[..., None].double().repeat(1, 1, 3))
    ),
    "contains": Case(lambda table, ids: table.contains(ids)),
    "build": Case(build_and_probe, without=["vmap"]),
    "identities": Case(identities, without=["vmap"]),
    "strings": Case(lambda digit_table, ids: digit_table(digits_of(ids)), without=["vmap"]),
    "string_values": Case(lambda names, ids: as_pair(names(ids)), without=["vmap", "meta"]),
    "vocabulary": Case(lambda vocabulary, ids: vocabulary(ids)),
    "integer_lookup": Case(lambda integer_lookup, ids: integer_lookup(ids)),
    "no_oov_slot": Case(lambda strict_lookup, ids: strict_lookup(ids)),
    "mutable": Case(change_and_read, without=CHANGING),
    "order": Case(take_turns, without=[*MUTABLE, "meta"]),
    "mutable_names": Case(lambda labels, ids: as_pair(labels(ids)), without=[*MUTABLE, "meta"]),
    "hash_embedding": Case(lambda embedding, ids: embedding(ids), without=MUTABLE),
    "hash_embedding_bag": Case(lambda bag, ids: bag(pairs_of(ids)), without=MUTABLE),
    "pairs": Case(lambda pair_vocabulary, ids: pair_vocabulary(pairs_of(ids))),
    "mutable_pairs": Case(count_pairs, without=CHANGING),
    "unique": Case(distinct_ids, without=["vmap", "meta"]),
    "sparse_steps": Case(sparse_steps, without=["vmap", "meta"]),
    "fingerprint": Case(lambda ids: (mx.fingerprint(ids), ops.fingerprint(ids, None, True))),
    "fingerprint_strings": Case(lambda ids: mx.fingerprint(digits_of(ids)), without=["vmap"]),
    "isin": Case(lambda ids: mx.isin(ids, ids[0] + 1)),
    "isin_strings": Case(lambda ids: mx.isin(digits_of(ids), digits_of(ids[0])), without=["vmap"]),
}


def numbered_embedding():
    """Its rows are all taken, so that later calls give the same results in any order."""
    layer = mx.nn.HashEmbedding(5, 1, num_oov_buckets=3).requires_grad_(False)
    layer.weight.copy_(torch.arange(8.0)[:, None])
    layer(EVEN[:5])
    return layer


def numbered_bag():
    options = {"num_oov_buckets": 3, "key_shape": (2,), "padding_id": (3, 0), "mode": "sum"}
    layer = mx.nn.HashEmbeddingBag(5, 1, **options).requires_grad_(False)
    layer.weight.copy_(torch.arange(8.0)[:, None])
    layer(pairs_of(EVEN[None, :5]))
    return layer


EVEN = torch.arange(0, 40, 2)
MODULES = {
    "alias": lambda: mx.AliasSampler(EVEN),
    "noise": lambda: mx.nn.PoissonNoise(4),
    "table": lambda: mx.HashTable(mx.TensorInitializer(EVEN, EVEN * 7), -1),
    "vector_table": lambda: mx.HashTable(mx.TensorInitializer(EVEN, EVEN.outer(EVEN[:3]) / 3), 0),
    "digit_table": lambda: mx.HashTable(mx.TensorInitializer(list("02468"), EVEN[:5]), -1),
    "names": lambda: mx.HashTable(mx.TensorInitializer(EVEN, [f"n{i}" for i in range(20)]), "?"),
    "vocabulary": lambda: mx.VocabularyTable(mx.TensorInitializer(EVEN, EVEN // 2), 5),
    "integer_lookup": lambda: mx.nn.IntegerLookup(EVEN[1:], mask_token=0, num_oov_indices=3),
    "strict_lookup": lambda: mx.nn.IntegerLookup(range(39, -1, -1), num_oov_indices=0),
    "mutable": lambda: mx.MutableHashTable(torch.int64, torch.int64, -1),
    "labels": lambda: mx.MutableHashTable(torch.int64, str, "none"),
    "embedding": numbered_embedding,
    "bag": numbered_bag,
    "pair_vocabulary": lambda: mx.VocabularyTable(
        mx.TensorInitializer(pairs_of(EVEN), EVEN // 2, key_shape=(2,)), 5
    ),
    "pair_counts": lambda: mx.MutableHashTable(torch.int32, torch.float32, 0, key_shape=(2,)),
}


def make_inputs(device, rows=5, columns=7, seed=0):
    # Dynamo cannot trace torch's first search for a divergence, as docs/reference/compile.md says.
    kinds, one = mx.distributions, torch.ones(1, device="cpu")
    for each in (
        kinds.Poisson(one),
        kinds.Categorical(one),
        kinds.Normal(one, 1),
        kinds.Gamma(one, 1),
    ):
        kl_divergence(each, each)
    generator = torch.Generator().manual_seed(seed)
    inputs = {
        "rates": torch.rand(rows, columns, generator=generator) * 50,
        "probs": torch.randn(rows, columns, generator=generator).softmax(-1),
        "ids": torch.randint(40, (rows, columns), generator=generator),
        "key": random.key(seed),
        "keys": random.split(random.key(seed), rows),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def names_for(pipeline):
    assert pipeline in PIPELINES
    return [name for name, case in CASES.items() if pipeline not in case.without]


def samplers_for(pipeline):
    return [name for name in names_for(pipeline) if "key" in CASES[name].parameters]


class Program(nn.Module):
    """Some cases as one module. Results are keyed by case, so that a mismatch names its case."""

    def __init__(self, names, device):
        super().__init__()
        self.names = names
        used = {parameter for name in names for parameter in CASES[name].parameters}
        self.parts = nn.ModuleDict(
            {name: make().to(device) for name, make in MODULES.items() if name in used}
        )

    def forward(self, inputs):
        given = {**inputs, **dict(self.parts.items())}
        return {
            name: CASES[name].call(*[given[parameter] for parameter in CASES[name].parameters])
            for name in self.names
        }


class KeyedAndKeyless(nn.Module):
    """Every case of a pipeline, and then its samplers with no key, for one compilation."""

    def __init__(self, pipeline, device):
        super().__init__()
        self.keyed = Program(names_for(pipeline), device)
        self.keyless = Program(samplers_for(pipeline), device)

    def forward(self, inputs):
        return self.keyed(inputs), self.keyless(without_key(inputs))


def without_key(inputs):
    return {**inputs, "key": None}
