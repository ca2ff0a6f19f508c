"""Bad arguments passed straight to `torch.ops.torchmx` give errors, never a crash or a hang."""

import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import FLOATS, SIGNED, UNSIGNED
from torchmx import MutableHashTable, Strings
from torchmx.random import key

ops = torch.ops.torchmx
DTYPES = st.sampled_from([*FLOATS, *SIGNED, *UNSIGNED, torch.bool, torch.complex128])
OP_NAMES = sorted(
    name.removeprefix("torchmx::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("torchmx::")
)


@st.composite
def any_tensors(draw, device):
    """Random bytes, in any dtype, shape and strides."""
    dtype = draw(DTYPES | st.just(torch.int64))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 2, 3, 8, 70]), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    top = 2 if dtype is torch.bool else draw(st.sampled_from([2, 64, 256]))
    size = (torch.Size(shape).numel() + 1) * dtype.itemsize
    data = torch.randint(top, (size,), dtype=torch.uint8, generator=generator)
    tensor = data.to(device).view(dtype)[1:].view(shape)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


@functools.cache
def live_table(value_dtype, device):
    return MutableHashTable(
        torch.int64, value_dtype, "" if value_dtype is str else 0, device=device
    )


def plausible_for_tables(name, device):
    words, numbers = Strings(["one", "a longer one"]).to(device), torch.arange(2, device=device)
    if name in ("hash_table_identify", "take_strings"):
        text = {"data": words.data, "offsets": words.offsets}
        return {**text, **{f"stored_{k}": v for k, v in text.items()}, "default": words.data}
    table = live_table(str if name.endswith("strings") else torch.int64, device)
    plausible = {"handle": table._handle, "needed": numbers > 0, "default": table._default}
    return plausible | ({} if "build" in name else {"keys": numbers, "values": numbers})


def arguments_like(name, argument, device):
    tensors = any_tensors(device)
    plausible = {
        "key": key(1, device),
        "logits": torch.linspace(-9, 9, 600, device=device).view(2, 300),
        "table": torch.arange(12, device=device).view(6, 2),
        "slots": ops.hash_table_build(torch.arange(9, device=device), None, 3),
        "default": torch.tensor(0, device=device),
        **plausible_for_tables(name, device),
    }
    if argument.name in plausible:
        tensors = st.sampled_from([True, True, False]).flatmap(
            lambda good, bad=tensors: st.just(plausible[argument.name]) if good else bad
        )
    kind = str(argument.real_type)
    values = {
        "Tensor": tensors,
        "bool": st.booleans(),
        "int": st.sampled_from([0, 0, 1, 2, -1, -3, 5]),
        "List[int]": st.lists(st.sampled_from([-1, 0, 1, 3, 40, 2**62]), max_size=2),
        "ScalarType": DTYPES,
        "str": DTYPES.map(str) | st.just("real"),
        "Generator": st.none(),
    }[kind.removeprefix("Optional[").removesuffix("]") if "Optional" in kind else kind]
    return st.none() | values if "Optional" in kind else values


@pytest.mark.parametrize("name", OP_NAMES)
def test_any_arguments_give_a_result_or_an_error(name, device):
    op = getattr(ops, name).default
    strategies = {a.name: arguments_like(name, a, device) for a in op._schema.arguments}
    results = []

    @settings(max_examples=200)
    @given(st.fixed_dictionaries(strategies))
    def call(arguments):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            results.append(op(**arguments))

    call()
    assert results, "no call reached the kernel"


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    lam = torch.ones(1000, device=device)
    lam.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="needs 4000 bytes of storage"):
        ops._poisson(lam, key(0, device), [], "float32", True)


def test_a_row_number_out_of_range_is_refused():
    keys = torch.arange(5)
    slots = ops.hash_table_build(keys, None, 1)
    with pytest.raises(ValueError, match=r"damaged.*position 3"):
        ops.hash_table_lookup(slots, keys, torch.zeros(2), torch.zeros(3, 2))


def test_a_table_with_no_empty_slot_or_no_header_is_refused():
    slots = ops.hash_table_build(torch.arange(50), None, 1)
    slots[1:] = 99
    with pytest.raises(ValueError, match="damaged"):
        ops.hash_table_contains(slots, torch.arange(1000, 1100))
    with pytest.raises(ValueError, match="not from hash_table_build"):
        ops.hash_table_contains(torch.zeros(4, 8, dtype=torch.int64), torch.arange(3))


def test_keys_made_to_collide_under_a_known_seed_are_refused(device):
    def hash_of(key):  # That of csrc/table.h.
        high, low = divmod(key * 0x9E3779B97F4A7C15, 2**64)
        return (high ^ low) * 0xD6E8FEB86659FD93 % 2**64

    keys = [key for key in range(200000) if hash_of(key) < 2**59]
    with pytest.raises(ValueError, match="collide under seed 0"):
        ops.hash_table_build(torch.tensor(keys, dtype=torch.uint64, device=device), None, 0)
