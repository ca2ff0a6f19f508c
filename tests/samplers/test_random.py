import numpy as np
import pytest
import torch

import torchmx
from tests import oracles
from tests.support import SIGNED, UNSIGNED, assert_same, last_head
from torchmx.random import fold_in, key, split

# From Random123: counter, key and output.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


def as_key(*columns):
    return torch.from_numpy(np.stack(columns, axis=-1).astype(np.uint32).view(np.int64))


@pytest.mark.parametrize(("counter", "philox_key", "output"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, philox_key, output, device):
    assert list(oracles.philox(words(counter), words(philox_key))) == list(words(output))
    lower, upper = torch.from_numpy(words(counter).view(np.int64)).to(device)
    parent = torch.stack([as_key(*words(philox_key))[0].to(device), upper])
    # The stream of `split` adds nothing to the counter, and this op takes any index in it.
    child = torch.ops.torchmx._derive_keys(parent, lower, True)
    assert_same(child, as_key(*words(output)))


def test_split_and_fold_in_follow_the_documented_streams(device):
    parent, indices = split(key(-3, device))[1], np.arange(5000)
    assert_same(split(parent, 5000), as_key(*oracles.blocks(parent, oracles.SPLIT, indices)))
    folded = fold_in(parent, torch.from_numpy(indices).to(device))
    assert_same(folded, as_key(*oracles.blocks(parent, oracles.FOLD_IN, indices)))


def test_a_batch_of_keys_is_treated_key_by_key(device):
    keys = split(key(1, device), 6).view(3, 2, 2).transpose(0, 1)
    data = torch.tensor([5, -1, 2**62], device=device)
    children, folded = split(keys, 4), fold_in(keys, data)
    assert children.shape == (2, 3, 4, 2)
    for i, j in np.ndindex(2, 3):
        assert_same(children[i, j], split(keys[i, j], 4))
        assert_same(folded[i, j], fold_in(keys[i, j], data[j].item()))
    assert split(keys, 0).shape == (2, 3, 0, 2)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED)
def test_fold_in_takes_the_value_of_any_integer_dtype(dtype, device):
    for value in (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        data = torch.tensor(value, dtype=dtype, device=device)
        assert_same(fold_in(key(1, device), data), fold_in(key(1, device), value))


def test_seeds_use_all_64_bits():
    assert key(2**64 - 1).tolist() == key(-1).tolist() == [-1, 0]
    assert key(np.int32(5)).tolist() == [5, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: key(2**64), ValueError, "seed is 18446744073709551616"),
        (lambda: key(1.5), TypeError, "seed must be an integer, but is 1.5"),
        (lambda: split(3), TypeError, "key must be a tensor"),
        (lambda: split(key(1), -1), ValueError, "n must not be negative, but is -1"),
        (lambda: split(key(1).int()), TypeError, "key must be int64"),
        (lambda: split(torch.tensor(1)), ValueError, r"shape \(\.\.\., 2\), not \(\)"),
        (lambda: fold_in(key(1), torch.ones(2)), TypeError, "data must hold integers"),
        (lambda: fold_in(split(key(1), 3), torch.arange(2)), ValueError, "does not broadcast"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_benchmarks_limit_generates_the_heads_of_a_real_stream():
    heads, _ = oracles.heads_and_extensions(key(0), oracles.POISSON, 5000)
    assert last_head(5000) % 2**32 == heads[-1]


@pytest.mark.parametrize("number", [0, 1, 7, 1023, 1024, -(2**63), 2**63 - 1])
def test_one_key_has_the_children_that_it_has_in_a_batch(number):
    parent = key(-5)
    assert torch.equal(fold_in(parent, number), fold_in(parent[None], torch.tensor(number))[0])
    if 0 <= number <= 1024:
        assert torch.equal(split(parent, number), split(parent[None], number)[0])


def test_fold_in_takes_lists_and_arrays_and_names_a_bad_one():
    root, numbers = key(3), [5, 2**64 - 1]
    expected = torch.stack([fold_in(root, x) for x in numbers])
    for given in (numbers, np.array(numbers, np.uint64)):
        assert torch.equal(fold_in(root, given), expected)
    assert torch.equal(fold_in(root, np.int64(5)), expected[0])
    with pytest.raises(TypeError, match=r"^fold_in: .*data"):
        fold_in(root, [1.5])


# `fold_in(key(7), name)`. Released keys never change.
NAMED = {
    "": [-6857262049810200944, 1951734037058238019],
    "oak": [3367595002487967441, -6218715856837908582],
    "encoder.layers.0.weight": [814956675343668028, -224032408524504440],
    "naïve": [3018652493815979344, -5059627517374423953],
}


@pytest.mark.parametrize("name", NAMED)
def test_a_string_counts_as_its_farmhash_fingerprint(name, device):
    root = key(7, device)
    assert fold_in(root, name).tolist() == NAMED[name]
    assert_same(fold_in(root, name), fold_in(root, torchmx.fingerprint(name)))
    hashed = pytest.importorskip("farmhash").fingerprint64(name)
    assert_same(fold_in(root, name), fold_in(root, hashed))


def test_strings_come_in_lists_and_arrays_and_beside_integers(real_device):
    root, names = key(7, real_device), list(NAMED)
    for given in (names, np.array(names), np.array(names, object)):
        assert fold_in(root, given).tolist() == list(NAMED.values())
    assert fold_in(root, np.str_("oak")).tolist() == NAMED["oak"]
    assert_same(fold_in(root, [names[:2], names[2:]]), fold_in(root, names).view(2, 2, 2))
    assert fold_in(root, ["oak", 42]).tolist() == [NAMED["oak"], fold_in(root, 42).tolist()]
    assert fold_in(root, "42").tolist() != fold_in(root, 42).tolist()
    assert_same(fold_in(split(root, 4), names)[1], fold_in(split(root, 4)[1], "oak"))
    for bad in (["oak", None], b"oak"):
        with pytest.raises(TypeError, match=r"^fold_in: .*data, if not a str, must be an integer"):
            fold_in(root, bad)
    with pytest.raises(TypeError, match="each seed must be an integer, but is 'oak'"):
        torchmx.random.keys(["oak"])


class Named(torch.nn.Module):
    """Each test has a name of its own, so that no cache can answer for it."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, root):
        each = [fold_in(root, self.name), fold_in(root, self.name + ".bias")]
        return torch.cat([torch.stack(each), fold_in(root, [self.name, "oak"])])

    def expected(self, root):
        names = [self.name, self.name + ".bias", self.name, "oak"]
        return fold_in(root, torchmx.fingerprint(names))


def test_a_string_is_hashed_whatever_the_device_mode_or_transform():
    assert Named("meta key")(key(7, "meta")).shape == (4, 2)
    root, roots = key(7), split(key(7), 3)
    with torch.device("meta"):
        assert Named("default")(key(7)).is_meta
        found = Named("real key")(root)
    assert_same(found, Named("real key").expected(root))
    assert_same(torch.vmap(Named("vmap"))(roots)[1], Named("vmap").expected(roots[1]))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_follows_its_strings(dynamic):
    model = Named("compiled")
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    for model.name in ("compiled", "compiled again"):
        assert_same(compiled(key(7)), model.expected(key(7)))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_a_strings_fingerprint_as_a_constant(strict):
    model = Named(f"strict={strict}")
    program = torch.export.export(model, (key(1),), strict=strict)
    assert "torchmx.fingerprint" not in program.graph_module.code
    for each in (program, program.run_decompositions()):
        assert_same(each.module()(key(7)), model.expected(key(7)))


def test_fold_in_takes_the_tuples_that_a_loader_collates_and_ranges():
    for data in (("a", "b"), (1, 2, 3), range(3)):
        assert torch.equal(fold_in(key(0), data), fold_in(key(0), list(data)))
