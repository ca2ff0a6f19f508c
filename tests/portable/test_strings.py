"""Copies that take fingerprints. tests/portable/cases.py has their results in each runtime."""

import copy
import pickle
import struct

import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchmx as mx
from tests.portable.cases import strings
from tests.portable.support import WORDS, table_of, vocabulary_of
from tests.support import assert_same
from torchmx.nn import HashEmbedding, HashEmbeddingBag, StringLookup


def hashed(module):
    return mx.portable(module, hash_strings=True)


def trained(layer, words=WORDS[::2]):
    nn.init.normal_(layer.weight)
    layer([words.tolist()])
    return layer.eval()


class Words(StringLookup):
    def forward(self, words, pad=None):
        return super().forward(words, pad) + 1


MODULES = {
    "table": lambda: table_of(WORDS[::2], torch.arange(len(WORDS[::2])), -1),
    "vocabulary": lambda: vocabulary_of(WORDS[::2], 7),
    "lookup": lambda: Words(WORDS[2::2], num_oov_indices=7, mask_token="<pad>"),
    "embedding": lambda: trained(HashEmbedding(999, 2, key_dtype=str, num_oov_buckets=7)),
    "bag": lambda: trained(HashEmbeddingBag(999, 2, key_dtype=str, padding_id="<pad>")),
}


@pytest.mark.parametrize("kind", MODULES)
def test_ragged_columns_with_nulls_give_what_they_give_the_original(kind):
    module, column = MODULES[kind](), pa.array([[*WORDS[:40], None], [], [None, "<pad>"]])
    pad = {} if kind == "bag" else {"pad": -3}
    converted = hashed(module)
    for other in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same(other(mx.fingerprint(column), **pad), module(column, **pad))


@pytest.mark.parametrize("kind", MODULES)
def test_a_copy_takes_unsigned_fingerprints_but_no_strings_and_no_narrower_ones(kind):
    module, words = MODULES[kind](), [WORDS[:40].tolist()]
    converted, hashes = hashed(module), mx.fingerprint(words)
    assert_same(converted(hashes.view(torch.uint64)), module(words))
    for wrong in (words, mx.Strings(words), hashes.int()):
        with pytest.raises(TypeError, match=r"Pass torchmx\.fingerprint\(strings\)"):
            converted(wrong)


def test_the_original_still_takes_strings():
    model, inputs = strings()
    before = model(*inputs[1])
    hashed(model)
    assert_same(model(*inputs[1]), before)


def test_a_copy_lists_fingerprints():
    lookup = StringLookup(["oak", "elm"], mask_token="", num_oov_indices=2)
    assert hashed(lookup).get_vocabulary() == mx.fingerprint(lookup.get_vocabulary()).tolist()


def test_an_exported_embedding_takes_the_constants_of_a_later_copy():
    layer, hashes = HashEmbedding(999, 2, key_dtype=str), mx.fingerprint(WORDS)
    layer(WORDS[:2])
    program = torch.export.export(hashed(layer), (hashes,)).module()
    layer(WORDS)
    program.load_state_dict(hashed(layer).state_dict())
    assert_same(program(hashes), layer.eval()(WORDS))


def with_fingerprint(wanted):
    """32 bytes that have it, by running Fingerprint64 backwards from 16 zeros."""
    k2, size = 0x9AE16A3B2F90404F, 2**64
    factor = k2 + 64

    def over(x, divisor):
        return x * pow(divisor, -1, size) % size

    def turn(x, bits):
        return (x >> bits | x << 64 - bits) % size

    def unsmeared(x):
        return over(x ^ x >> 47, factor)

    second = turn(k2, 18)
    outer = unsmeared(unsmeared(over(wanted % size, factor)) ^ second) ^ second
    text = struct.pack("<4Q", 0, 0, over(outer, k2), 0)
    assert mx.fingerprint(text) == wanted
    return text


def test_two_stored_strings_with_one_fingerprint_are_refused():
    twin = with_fingerprint(int(mx.fingerprint("oak")))
    both, layer = mx.Strings(["elm", "oak", twin]), HashEmbedding(9, 2, key_dtype=str)
    average = AveragedModel(layer)
    layer(both)
    modules = {
        "table": table_of(both, [1, 2, 3]),
        "vocabulary": vocabulary_of(both, 1),
        "mask": StringLookup([twin], mask_token="oak"),
        "padding": trained(HashEmbedding(9, 2, key_dtype=str, padding_id="oak"), both),
        "average": average,
        "harmless": table_of(both[:2], [1, 2]),
    }
    with pytest.raises(ValueError) as caught:
        hashed(nn.ModuleDict(modules))
    lines = str(caught.value).splitlines()[1:]
    assert [x.split()[1].partition(".")[0] for x in lines] == list(modules)[:-1]
    assert all("'oak'" in x and "the same fingerprint" in x for x in lines)


def test_a_stored_string_with_the_fingerprint_of_a_null_is_refused():
    with pytest.raises(ValueError, match="stands for a null"):
        hashed(table_of([with_fingerprint(0)], [1]))


def test_a_padding_id_that_is_also_stored_is_no_collision():
    layer = HashEmbedding(2, 2, key_dtype=str, padding_id="").eval()
    layer.table.insert(["", "<pad>"], [0, 1])
    assert_same(hashed(layer)(mx.fingerprint(WORDS)), layer(WORDS))


def test_strings_as_results_are_still_refused():
    with pytest.raises(ValueError, match="cannot give strings"):
        hashed(StringLookup(["oak"], invert=True))
    with pytest.raises(TypeError, match="hash_strings must be True or False"):
        mx.portable(nn.Identity(), hash_strings="yes")
