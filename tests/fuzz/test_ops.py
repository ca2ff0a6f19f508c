"""Any arguments passed straight to `torch.ops.torchmx` give a sound result or an error."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.fuzz.support import DTYPES, any_tensors, bytes_of, damaged
from tests.support import op_named
from torchmx import MutableHashTable, Strings
from torchmx.nn import HashEmbedding
from torchmx.random import key

ops = torch.ops.torchmx
OP_NAMES = sorted(
    name.removeprefix("torchmx::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("torchmx::")
)
UPDATES = ("_adagrad_", "_sparse_adam_")
CHANGED = ("logits", "weight", "sum", "exp_avg", "exp_avg_sq")  # By those, or by `penalize_`.


@functools.cache
def live_table(value_dtype, device):
    return MutableHashTable(
        torch.int64, value_dtype, "" if value_dtype is str else 0, device=device
    )


@functools.cache
def live_layer(device):
    return HashEmbedding(5, 1, device=device)


def plausible_for_tables(name, device):
    words, numbers = Strings(["one", "a longer one"]).to(device), torch.arange(2, device=device)
    if name in ("hash_table_identify", "take_strings", "isin_strings"):
        text = {"data": words.data, "offsets": words.offsets}
        named = {prefix + k: v for k, v in text.items() for prefix in ("", "stored_", "test_")}
        return {**named, "default": words.data}
    if name == "_embedding_rows":
        return {"handle": live_layer(device).table.handle, "keys": numbers, "present": numbers > 0}
    table = live_table(str if name.endswith("strings") else torch.int64, device)
    if name in ("hash_table_lookup", "hash_table_contains", "hash_table_identify_tuples"):
        return {"keys": numbers, "stored": numbers.repeat(9, 1)}
    plausible = {"handle": table.handle, "needed": numbers > 0, "default": table._default}
    return plausible | ({} if "build" in name else {"keys": numbers, "values": numbers})


def plausible_for_updates(name, device):
    if name not in ("_sum_rows", *UPDATES):
        return {}
    matrices = dict.fromkeys([*CHANGED[1:], "gradients"], torch.ones(4, 3, device=device))
    return {**matrices, "rows": torch.tensor([3, 0, 3, 1], device=device)}


def plausible_for_training(name, device):
    if "segments" in name:
        weights = torch.linspace(0, 9, 1500, device=device)
        return {"offsets": torch.tensor([1, 4, 4, 1500], device=device), "weights": weights}
    if "truncated_normal" in name:
        return {
            "low": torch.tensor([[-9.0], [-torch.inf]], device=device),
            "high": torch.ones(9, device=device),
        }
    if "integers" in name:
        return {"low": torch.tensor([[-(2**63)], [-9]], device=device)}
    if "permutation" in name:
        return {"index": torch.tensor([[0, -1], [1, 0]], device=device)}
    return (
        {"input": torch.linspace(-9, 9, 6000, device=device).view(2, -1)} if "drop" in name else {}
    )


def plausible_for_logits(device):
    logits = torch.linspace(-9, 9, 600, device=device).view(2, 300)
    tokens = torch.tensor([[299, 0, 299], [7, 250, -100]], device=device)
    cuts = ops._cuts(logits, None, torch.tensor(99, device=device), None, None, None, "", True)
    log_probs, entropy, summaries = ops._softmax(logits, None, None, cuts, tokens, True, True)
    return {
        **dict.fromkeys(["repetition", "frequency", "presence"], entropy + 1),
        "cuts": cuts,
        "summaries": summaries,
        "by_log_probs": log_probs.exp(),
        "by_entropy": entropy,
        "logits": logits,
        "samples": tokens,
        "history": tokens,
        "bitmask": torch.full((2, 10), -0x1234567, dtype=torch.int32, device=device),
    }


def arguments_like(name, argument, device):
    tensors = any_tensors(device)
    plausible = {
        "key": key(1, device),
        **plausible_for_logits(device),
        "lam": torch.linspace(0.1, 90, 9, device=device),
        **dict.fromkeys(
            ["mu", "alpha", "a", "k", "rate", "width", "first", "concentration", "concentration1"],
            torch.linspace(0.1, 90, 18, device=device).view(2, 9),
        ),
        **dict.fromkeys(
            [
                "sigma",
                "beta",
                "b",
                "p",
                "u",
                "second",
                "parameter",
                "draw",
                "log_draw",
                "by_result",
            ],
            torch.linspace(0.01, 0.99, 9, device=device),
        ),
        **dict.fromkeys(
            ["concentration0", "ratio", "apart"], torch.linspace(0.5, 3, 9, device=device)
        ),
        **dict.fromkeys(["n", "value", "total_count"], torch.arange(9, device=device) ** 4),
        "total": torch.tensor([5000], device=device),
        "weights": torch.linspace(0.1, 90, 9, device=device),
        "low": torch.linspace(-9, 0, 6, device=device).view(2, 3),
        "high": torch.arange(3, device=device),
        "table": torch.arange(12, device=device).view(6, 2),
        "slots": ops.hash_table_build(torch.arange(9, device=device), None, 3),
        "default": torch.tensor(0, device=device),
        **plausible_for_tables(name, device),
        **plausible_for_updates(name, device),
        **plausible_for_training(name, device),
    }
    if str(argument.real_type) == "int" and argument.name in ("n", "k") and name != "split":
        return st.sampled_from([-1, 0, 1, 2, 9, 1024, 1025, 2**62, 2**63 - 1])
    if str(argument.real_type) == "float" and argument.name == "p":
        return st.floats(0, 1) | st.floats()
    if argument.name in plausible:
        good = plausible[argument.name]
        choices = [*[st.just(good)] * 4, damaged(good), tensors]
        if argument.name == "key":  # A third word gives the rows that come before a shard.
            choices.append(damaged(torch.tensor([1, 0, 7], device=device)))
        tensors = st.sampled_from(choices).flatmap(lambda choice: choice)
    kind, is_size = str(argument.real_type), argument.name in ("own_rows", "buckets", "min_count")
    values = {
        "Tensor": tensors,
        "bool": st.booleans(),
        "float": st.floats(),
        "int": st.sampled_from([1, 1, 2, 5, 5, 0, -1] if is_size else [0, 0, 1, 2, -1, -3, 5]),
        "List[int]": st.lists(st.sampled_from([-1, 0, 1, 3, 40, 2**62]), max_size=2),
        "ScalarType": DTYPES,
        "str": DTYPES.map(str) | st.sampled_from(["real", "default"]),
        "Generator": st.none(),
    }[kind.removeprefix("Optional[").removesuffix("]") if "Optional" in kind else kind]
    return st.none() | values if "Optional" in kind else values


def contents(values):
    return [(x.dtype, x.shape, bytes_of(x)) for x in tree_leaves(values) if torch.is_tensor(x)]


@pytest.mark.filterwarnings("ignore:shape_array")
@pytest.mark.parametrize("name", OP_NAMES)
def test_any_arguments_give_a_result_or_an_error(name, device, fuzzing):
    op = op_named(name)
    strategies = {a.name: arguments_like(name, a, device) for a in op._schema.arguments}
    # Threads race for slots, so two builds may lay them out differently.
    repeatable = not op._schema.is_mutable and name != "hash_table_build"
    results = []

    def seeded(arguments):
        torch.manual_seed(0)
        if name in ("penalize_", *UPDATES):
            arguments = {k: x.clone() if k in CHANGED else x for k, x in arguments.items()}
        result = op(**arguments)
        # The bits of a NaN that dropout passes on depend on its layout.
        return result.masked_fill(result.isnan(), torch.nan) if "dropout" in name else result

    @fuzzing(100)
    @given(st.fixed_dictionaries(strategies))
    def call(arguments):
        before = contents(arguments)
        try:
            results.append(seeded(arguments))
        except (ValueError, TypeError, RuntimeError):
            return
        finally:
            assert contents(arguments) == before
        if repeatable:
            # Other memory and strides show a read of what is unset, or beside the tensor.
            copies = tree_map_only(torch.Tensor, lambda x: x.contiguous().clone(), arguments)
            assert contents(seeded(copies)) == contents(results[-1])
        del results[:-1]

    call()
    assert results, "no call reached the kernel"
