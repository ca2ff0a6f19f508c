"""Any state is loaded as the manual reads it, or is refused and leaves the table as it was."""

import contextlib
import copy
import io
import itertools
import json
import math
import struct
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.support import DTYPES, any_tensors, bytes_of, damaged, plain
from tests.support import layouts_of
from tests.tables import fixtures
from torchmx import AliasSampler, HashTable, MutableHashTable, Strings, TensorInitializer

REFUSALS = (ValueError, TypeError)
KEY_DTYPES = [torch.int32, torch.int64, torch.uint64, str]
VALUE_TYPES = [
    (torch.int64, ()),
    (torch.float16, ()),
    (torch.bool, ()),
    (torch.int8, (3,)),
    (str, ()),
]
NAMES = st.sampled_from(["keys", "values", "key_offsets", "value_offsets", "initialized", "other"])
JSON = st.recursive(
    st.sampled_from(
        [0, 1, 2, 3, -1, 2**62, 2**64, 1.0, None, "int64", "uint8", "bool", "qint8", ""]
    ),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


def padded(piece):
    return piece + bytes(-len(piece) % 16)


def write(arrays, changes=()):
    """As docs/internals/formats.md gives it, with `changes` made to the index."""
    index = {name: [str(x.dtype).removeprefix("torch."), x.shape] for name, x in arrays.items()}
    text = json.dumps(index | dict(changes)).encode()
    data = b"".join(map(padded, [text, *map(bytes_of, arrays.values())]))
    numbers = struct.pack("<qII", 2 if "settings" in arrays else 1, len(text), zlib.crc32(data))
    return torch.tensor(list(numbers + data), dtype=torch.uint8)


def arrays_in(state):
    """The inverse of `write`. A damaged state fails an assertion."""
    assert torch.is_tensor(state) and not (state.is_meta or state.is_nested or state.is_sparse)
    assert state.dtype is torch.uint8 and state.dim() == 1 and len(state) >= 16
    file = io.BytesIO(bytes(state.tolist()))

    def take(size):
        assert 0 <= size + -size % 16 <= len(state) - file.tell() and size >= 0
        return file.read(size + -size % 16)[:size]

    version, length, crc = struct.unpack("<qII", take(16))
    assert crc == zlib.crc32(file.getvalue()[16:])
    index, arrays = None, {}
    with contextlib.suppress(ValueError):
        index = json.loads(take(length))
    assert version in (1, 2, 3) and type(index) is dict
    for name, entry in index.items():
        assert type(entry) is list and list(map(type, entry)) == [str, list]
        dtype, shape = getattr(torch, entry[0], None), entry[1]
        assert isinstance(dtype, torch.dtype) and not entry[0].startswith("q")
        assert all(type(size) is int and 0 <= size < 2**62 for size in shape)
        data = torch.tensor(list(take(math.prod(shape) * dtype.itemsize)), dtype=torch.uint8)
        arrays[name] = data.view(dtype).view(shape)
    assert not any(file.read())
    return arrays


def near(tensor):
    """Tensors that differ from this one in one respect."""
    row = torch.atleast_1d(tensor)
    reshaped = [row[1:], row[:-1], row[:0], row.flatten(), tensor[None], tensor[..., None]]
    repeated = [torch.cat([row, row[-1:]]), row[:1].expand_as(row)]
    return damaged(tensor) | st.sampled_from(reshaped + repeated) | DTYPES.map(tensor.to)


@st.composite
def damaged_states(draw, sound):
    """With damage, or none, at each level: the arrays, the index, the bytes and the tensor."""

    def sometimes(one_in):
        return draw(st.integers(1, one_in)) == one_in

    arrays, changes = arrays_in(sound), {}
    for name in draw(st.lists(st.sampled_from(sorted(arrays)[::-1]), max_size=2)):
        arrays[name] = draw(near(arrays[name]) | any_tensors("cpu"))
    if sometimes(10):
        arrays[draw(NAMES)] = arrays.pop(draw(NAMES), torch.zeros(1, dtype=torch.int64))
    if sometimes(6):
        changes[draw(st.sampled_from(sorted(arrays)) | NAMES)] = draw(JSON | st.tuples(JSON, JSON))
    state = write(arrays, changes)
    if sometimes(5):
        state = draw(near(state))
    if sometimes(6):
        forms = [
            *(lambda x, i=i: list(layouts_of(x))[i] for i in range(4)),
            *(lambda x: x.tolist(), lambda x: x.to("meta"), lambda x: x.float().to_sparse()),
            *(lambda x: None, lambda x: torch.nested.as_nested_tensor([x.byte()])),
        ]
        state = draw(st.sampled_from(forms))(state)
    return state


def column(dtype, shape, numbers):
    if dtype is str:
        return Strings([b"\xff\x00 word"[: n % 5] + str(n).encode() * (n % 7) for n in numbers])
    return torch.tensor(numbers).long().view(-1, *[1] * len(shape)).repeat(1, *shape).to(dtype)


def read_column(arrays, name, dtype, shape):
    data = arrays[f"{name}s"]
    if dtype is not str:
        assert data.dtype is dtype and data.dim() and data.shape[1:] == shape
        return data.tolist()
    offsets = arrays[f"{name}_offsets"]
    assert data.dtype is torch.uint8 and offsets.dtype in (torch.int32, torch.int64)
    assert data.dim() == offsets.dim() == 1
    data, offsets = bytes(data.tolist()), offsets.tolist()
    assert offsets[:1] == [0] and offsets[-1] == len(data) and offsets == sorted(offsets)
    return [data[begin:end] for begin, end in itertools.pairwise(offsets)]


def read(state, names, key_dtype, value_dtype, shape):
    """A table's entries as a dict. A damaged state fails an assertion."""
    arrays = arrays_in(state)
    assert arrays.keys() == names
    keys = read_column(arrays, "key", key_dtype, ())
    values = read_column(arrays, "value", value_dtype, shape)
    initialized = arrays["initialized"].tolist()
    assert len(keys) == len(values) and (initialized is True or (initialized is False and not keys))
    entries = {}
    for key, value in zip(keys, values, strict=True):
        first = entries.setdefault(key, value)
        assert first == value or (first != first and value != value)
    return entries


def entries_of(table):
    if not len(table):
        return "{}"
    keys, values = table.export()
    assert repr(plain(table(keys))) == repr(plain(values))
    return repr(dict(zip(plain(keys), plain(values), strict=True)))  # As text, since NaN != NaN.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mutable", [False, True])
def test_a_table_takes_a_sound_state_and_is_unchanged_by_any_other(mutable, real_device, fuzzing):
    loaded = []

    @fuzzing(150)
    @given(st.sampled_from(KEY_DTYPES), st.sampled_from(VALUE_TYPES), st.data())
    def check(key_dtype, value_type, data):
        def table_of(numbers):
            keys, values = column(key_dtype, (), numbers), column(*value_type, numbers)
            default = "" if value_type[0] is str else values.new_zeros(value_type[1])
            table = MutableHashTable(key_dtype, value_type[0], default)
            table.insert(keys, values)
            return table if mutable else HashTable(TensorInitializer(*table.export()), default)

        sound = table_of(data.draw(st.lists(st.integers(-9, 99)))).state_dict()["_extra_state"]
        state, table = data.draw(damaged_states(sound)), table_of([1, 2, 500]).to(real_device)
        before = entries_of(table)
        try:
            expected = read(state, arrays_in(sound).keys(), key_dtype, *value_type)
        except AssertionError:
            with pytest.raises(REFUSALS, match="_extra_state"):
                table.load_state_dict({"_extra_state": state})
            assert entries_of(table) == before
            loaded.append(False)
        else:
            table.load_state_dict({"_extra_state": state})
            assert entries_of(table) == repr(dict(sorted(expected.items())))
            loaded.append(True)

    check()
    assert 0.1 < sum(loaded) / len(loaded) < 0.9


USES = {
    "vocabulary": lambda table: table([*fixtures.WORDS, "other"]),
    "integers": lambda layer: layer([2**40, 5, 6]),
    "strings": lambda layer: layer([0, 1, 2, 3]),
    "embedding": lambda layer: layer.eval().rows(torch.tensor([7, 8, 9])),
    "alias": lambda sampler: sampler.sample(50, key=torch.tensor([1, 2])),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", USES)
def test_a_layer_works_after_any_state_and_is_unchanged_if_it_refuses(name, fuzzing):
    layer = AliasSampler([1, 0, 3, 9]) if name == "alias" else fixtures.model()[name]
    sound, before = copy.deepcopy(layer.state_dict()), plain(USES[name](layer))
    (field,) = (field for field in sound if field.endswith("_extra_state"))

    @fuzzing(40)
    @given(damaged_states(sound[field]))
    def check(state):
        layer.load_state_dict(sound)
        try:
            layer.load_state_dict(sound | {field: state})
        except REFUSALS:
            assert plain(USES[name](layer)) == before
        else:
            assert len(USES[name](layer)) == len(before)

    check()
