"""`Strings`, and tables whose keys or values are strings."""

import gc
import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchmx
from torchmx import HashTable, MutableHashTable, Strings, TensorInitializer, VocabularyTable
from torchmx.strings import strings_of

ops = torch.ops.torchmx
WORDS = ["", "a", "naïve", "x\0y", "a string of more than sixteen bytes"]
# Near misses: few letters, and lengths on both sides of 8 and 16 bytes.
BYTES = st.binary(max_size=40) | st.text("a\0", max_size=19).map(str.encode)


def text_of(raw):
    return raw.decode("utf-8", "surrogateescape")


@given(entries=st.dictionaries(BYTES, BYTES, max_size=40), others=st.lists(BYTES))
def test_a_table_of_strings_equals_a_dict(device, entries, others):
    keys, values = (Strings([*part, *part]).to(device) for part in (entries, entries.values()))
    table, queries = HashTable(TensorInitializer(keys, values), b"\xff?"), [*others, *entries]
    expected = [text_of(entries.get(key, b"\xff?")) for key in queries]
    assert table(queries).tolist() == table([*map(text_of, queries)]).tolist() == expected
    assert table.contains(queries).tolist() == [key in entries for key in queries]
    assert table.export()[0].tolist() == [*map(text_of, sorted(entries))]


def test_many_strings_on_several_threads(device, set_threads):
    set_threads(3)
    words = [f"{i:x}" * (i % 7 + 1) + "." * (i % 3) for i in range(30000)]
    entries = {word: i for i, word in enumerate(words[::2])}
    table = HashTable(TensorInitializer(list(entries), list(entries.values())), -1).to(device)
    assert table(words).tolist() == [entries.get(word, -1) for word in words]


# Under seed 0, a string that starts with the salt of csrc/tables/strings.h is hashed by length.
TWINS = [(0x2545F4914F6CDD1D).to_bytes(8, "little") + end for end in (b"12345678", b"87654321")]


@pytest.fixture
def seed_0_first(monkeypatch):
    def arrange():
        seeds = iter(range(2**63, 2**64))
        monkeypatch.setattr("secrets.randbits", lambda bits: next(seeds) if bits == 64 else 77)

    arrange()
    return arrange


def test_strings_with_equal_hashes_are_told_apart(seed_0_first, device):
    twins = Strings(TWINS).to(device)
    slots = ops.hash_table_build(torch.arange(0, device=device), None, 0)
    assert len(ops.hash_table_identify(slots, twins.data, twins.offsets).unique()) == 1
    assert HashTable(TensorInitializer(TWINS[:1], [1]), 0).to(device)(twins).tolist() == [1, 0]
    seed_0_first()
    assert HashTable(TensorInitializer(twins, [1, 2]), 0)(twins).tolist() == [1, 2]


@pytest.mark.parametrize("together", [False, True])
def test_a_mutable_table_tells_them_apart_too(together, seed_0_first, device):
    table = MutableHashTable(str, torch.int64, 0, device=device)
    table.insert(TWINS[: 1 + together], [1, 2][: 1 + together])
    if not together:
        table.remove(TWINS[1:])
        table.insert(TWINS[1:], [2])
    assert table(TWINS).tolist() == [1, 2]


@pytest.mark.parametrize("nested", ["one", [], [[], []], [["a", "b"], ["c", "dé"]], [[["x"]]]])
def test_any_shape(nested, device):
    strings = Strings(nested).to(device)
    assert (strings.tolist(), strings.shape) == (nested, np.shape(nested))
    table = HashTable(TensorInitializer(["dé"], [[1, 2]]), 0).to(device)
    assert table(strings).shape == (*np.shape(nested), 2)


@pytest.mark.parametrize(
    "convert",
    [
        tuple, np.array, pd.Series, pd.Index, pd.Categorical,
        lambda words: np.array(words, dtype=object),
        lambda words: np.array([word.encode() for word in words]),
        lambda words: pd.Series(words, dtype=object, index=range(5, 10)),
    ],
)  # fmt: skip
def test_numpy_and_pandas(convert):
    assert HashTable(TensorInitializer(convert(WORDS), range(5)), -1)(convert(WORDS)).sum() == 10
    assert Strings(convert(WORDS)).tolist() == WORDS


def test_arrow_arrays_of_every_kind_and_without_a_copy():
    pa = pytest.importorskip("pyarrow")
    table = HashTable(TensorInitializer(pa.array(WORDS), pa.array(range(5))), -1)
    for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        array = pa.array(["skipped", *WORDS], kind)[1:]
        strings = Strings(array)
        assert strings.data.data_ptr() == array.buffers()[2].address
        del array
        gc.collect()
        assert table(strings).tolist() == [0, 1, 2, 3, 4]
    for array in (
        pa.chunked_array([WORDS[:2], WORDS[2:]]),
        pa.array(WORDS).dictionary_encode(),
        pa.array(WORDS, pa.string_view()),
    ):
        assert Strings(array).tolist() == WORDS
    with pytest.raises(ValueError, match=r"values\[1\] is null"):
        Strings(pa.array(["a", None]))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([["a", "b"], ["c", 4]], TypeError, r"values\[1, 1\] is 4"),
        (["a", None], TypeError, r"values\[1\] is null"),
        (["\ud800"], TypeError, r"UTF-8 can encode, but values\[0\]"),
        ([["a"], ["b", "c"]], ValueError, r"values\[1\] has 2 items"),
        (torch.ones(1), TypeError, "a tensor of torch.float32"),
    ],
)
def test_what_is_no_batch_of_strings_is_named(values, error, message):
    with pytest.raises(error, match=message):
        Strings(values)


def test_keys_of_the_other_kind_are_refused():
    with pytest.raises(TypeError, match=r"keys are str, but these are torch\.int64"):
        HashTable(TensorInitializer(["a"], [1]), 0)(torch.arange(2))
    with pytest.raises(TypeError, match=r"keys are torch\.int64, but these are str"):
        HashTable(TensorInitializer([1], [1]), 0)(["a"])


@pytest.mark.parametrize("offsets", [[0, 2, 99], [0, 2, 1], [0, 2, -5], [0, 2, 2**62]])
def test_damaged_offsets_are_named_on_the_cpu_and_harmless_on_a_gpu(offsets, gpu):
    def damaged(device):
        return strings_of(Strings(["ab", "c"]).data, torch.tensor(offsets)).to(device)

    table = VocabularyTable(TensorInitializer(["ab"], [0]), 3)
    data, needed = damaged("cpu").data, torch.ones(2, dtype=torch.bool)
    for call in (
        lambda: table(damaged("cpu")),
        lambda: damaged("cpu").tolist(),
        lambda: ops.fingerprint_buckets(data, torch.tensor(offsets), needed, 3),
        lambda: ops.fingerprint(data, torch.tensor(offsets)),
        lambda: ops.take_strings(data, torch.tensor(offsets), torch.arange(2), data),
        lambda: HashTable(TensorInitializer([1, 2], damaged("cpu")), ""),
    ):
        with pytest.raises(ValueError, match=f"string 1 runs from .*2 to {offsets[2]}"):
            call()
    assert gpu(lambda device: table.to(device)(damaged(device))).tolist() == [0, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda keys: torchmx.isin(keys[:1], keys),
        torchmx.unique,
        lambda keys: HashTable(TensorInitializer(keys, range(3)), -1),
        lambda keys: MutableHashTable(str, torch.int64, -1, device=keys.device).insert(
            keys, range(3)
        ),
        lambda keys: torchmx.nn.HashEmbedding(9, 1, key_dtype=str, device=keys.device)(keys),
    ],
    ids=["isin", "unique", "static", "mutable", "embedding"],
)
def test_strings_with_damaged_offsets_are_never_stored(call, device):
    keys = strings_of(Strings(["abc"]).data, torch.tensor([0, 2, 9, 1])).to(device)
    with pytest.raises(ValueError, match="string 1 runs from"):
        call(keys)


def test_damaged_stored_strings_are_refused():
    strings = Strings(WORDS)
    slots = HashTable(TensorInitializer(strings, range(5)), 0)._entries.slots
    with pytest.raises(ValueError, match="key 4 shows that the table is damaged"):
        ops.hash_table_identify(
            slots, strings.data, strings.offsets, strings.data, strings.offsets[:3]
        )


class Translate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ids = VocabularyTable(TensorInitializer(WORDS, range(5)), 4)
        self.words = HashTable(TensorInitializer(range(5), WORDS[::-1]), "?")

    def forward(self, words):
        return self.words(self.ids(words))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_strings_pass_through_compile_and_export(real_device):
    model, example = Translate().to(real_device), Strings([WORDS[:2], WORDS[2:4]]).to(real_device)
    dynamic = [{0: torch.export.Dim.AUTO}] * 2
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=(dynamic,)), file)
    other = Strings([["a", "new"], [WORDS[4], ""], ["naïve", "a"]]).to(real_device)
    expected = [["x\0y", "?"], ["", WORDS[4]], ["naïve", "x\0y"]]
    for run in (model, torch.compile(model, fullgraph=True), torch.export.load(file).module()):
        assert run(example).shape == (2, 2)
        assert run(other).tolist() == expected
