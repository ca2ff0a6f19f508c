"""Files as they are published, and the advice for those that cannot be read as asked."""

import math
import random
import re

import numpy as np
import pytest
import torch

from torchmx import HashTable, TextFileInitializer, index_table_from_file
from torchmx.nn import IntegerLookup, StringLookup

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMNS = {"key_index": 0, "value_index": 1}
CSV = {**COLUMNS, "delimiter": ","}
NAMED = {"key_index": "word", "value_index": "count", "delimiter": ","}
VECTORS = {"key_index": 0, "value_index": slice(1, None), "value_dtype": torch.float32}
GLOVE = {**VECTORS, "delimiter": " "}
TEXT, FLOAT = {"value_dtype": str}, {"value_dtype": torch.float32}
CLEAN, PAIRS = {"a": 1, "b": 2}, {"a": [1, 2], "b": [3, 4]}


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "words.txt").write_bytes(content.encode())
        return tmp_path / "words.txt"

    return save


@pytest.fixture
def read(save):
    def read(content, **options):
        default = "" if options.get("value_dtype") is str else 0
        keys, values = HashTable(TextFileInitializer(save(content), **options), default).export()
        return dict(zip(keys.tolist(), values.tolist(), strict=True))

    return read


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("word,count\na,1\nb,2", NAMED, CLEAN),
        ('\ufeffMy "list\n\n,\nx, COUNT ,Word\n,1,a\n,2,b', NAMED, CLEAN),
        ("word,count,\na,1,\nword,count,\nb,2,", NAMED, CLEAN),
        ("Word,word,count\nx,a,1\ny,b,2", NAMED, CLEAN),
        ('"word"\t"count"\n"a"\t1\n"b"\t2', NAMED | {"delimiter": "\t"}, CLEAN),
        ("Title\n\nword\nword\nb", {"key_index": "word"}, {"word": 0, "b": 1}),
        ("a,1\rb,2\r", CSV, CLEAN),
        ("a,1\n   \n , \nb,2", CSV, CLEAN),
        ('"a"\t"1"\n"b"\t"2"', COLUMNS, CLEAN),
        ("a,1.0\nb,2.000000e+00", CSV, CLEAN),
        (' a , 1\n\t"b", 2'.replace("\t", " "), CSV | {"strip": True}, CLEAN),
        ("a,1\n,7\nc,\nd\nb,2", CSV | {"skip_missing": True}, CLEAN),
        ("a,\nb, \nNA,#N/A", CSV | FLOAT, dict.fromkeys(["NA", "a", "b"], math.nan)),
        ("a,\n , ", CSV | TEXT, {" ": " ", "a": ""}),
        ("a,1\nb,2\na,3", CSV | {"duplicates": "first"}, CLEAN),
        ("a,3\nb,2\na,1", CSV | {"duplicates": "last"}, CLEAN),
        ("a\n\n\nb\n\n", {"empty_lines": "keep"}, {"a": 0, "b": 3}),
        ("a\n\nb\nc", {"empty_lines": "keep", "vocab_size": 3}, {"a": 0, "b": 2}),
        ("a\n\nb\nc", {"empty_lines": "skip", "vocab_size": 2}, {"a": 0, "b": 1}),
        (
            "a,x\n,y\nb,z",
            {"key_index": 0, "delimiter": ",", "skip_missing": True},
            {"a": 0, "b": 2},
        ),
        ("4::Moss: A Life::Drama", COLUMNS | TEXT | {"delimiter": "::"}, {"4": "Moss: A Life"}),
        ('a::"b::c"::d', COLUMNS | TEXT | {"delimiter": "::", "quotechar": '"'}, {"a": "b::c"}),
        ("n01 tiger  shark, G.", GLOVE | TEXT, {"n01": "tiger  shark, G."}),
        ("a 1 2\nb 3 4", GLOVE, PAIRS),
        ("2 2\na 1 2 \r\nb  3 0x4 \r\n", GLOVE | {"skip_rows": 1}, PAIRS),
        ("a 1 2 x\nb 3 4", GLOVE | {"value_index": slice(1, 3)}, PAIRS),
        ("a::1::2\nb::3::4", VECTORS | {"delimiter": "::", "value_dtype": torch.int8}, PAIRS),
        (
            '1,2,a\n"3",4,b',
            VECTORS | {"key_index": 2, "value_index": slice(2), "delimiter": ","},
            PAIRS,
        ),
        ("id,x,y,\na,1,2,\nb,3,4,", VECTORS | {"key_index": "ID", "delimiter": ","}, PAIRS),
        ("a\t1\t2\n\t\t\nc\t\t5\nb\t3\t4", VECTORS | {"skip_missing": True}, PAIRS),
        ("a\t\t2", VECTORS | {"value_dtype": torch.bfloat16}, {"a": [math.nan, 2]}),
    ],
)
def test_what_a_file_holds(read, content, options, expected):
    np.testing.assert_equal(read(content, **options), expected)


def test_vectors_are_rounded_as_python_rounds_them(read):
    numbers = torch.randn(2500, 7, dtype=torch.float64) * 10.0 ** torch.randint(-30, 30, (2500, 7))
    lines = [" ".join([f"w{i}", *map(repr, row)]) for i, row in enumerate(numbers.tolist())]
    for dtype in (torch.float64, torch.float32):
        found = read("\n".join(lines), **GLOVE | {"value_dtype": dtype})
        assert [found[f"w{i}"] for i in range(2500)] == numbers.to(dtype).tolist()
    lines[2400] += "x"
    with pytest.raises(ValueError, match=r"line 2401: '.*x' is not a torch\.float32"):
        read("\n".join(lines), **GLOVE)


ADVICE = re.compile(r"""(\w+)=(slice\(.*?\)|'.*?'|".*?"|torch\.\w+|\w+)""")


def advised(message):
    """The arguments that the last sentences offer."""
    offer = re.split(r"[Pp]ass |Try |only with ", message, maxsplit=1)[1]
    offer = re.split(r", or |\. ", offer)[0]
    names = {"torch": torch, "slice": slice, "str": str}
    return {name: eval(value, names) for name, value in ADVICE.findall(offer)}


@pytest.mark.parametrize(
    ("content", "options", "line", "expected"),
    [
        ("a\n\nb", {}, 2, {"a": 0, "b": 2}),
        ("a\nb\na", {}, 3, {"a": 0, "b": 1}),
        ("a\rb\r", {}, 1, {"a": 0, "b": 1}),
        ("a;1\nb;2", CSV, 1, CLEAN),
        ("word;count\na;1\nb;2", NAMED, 1, CLEAN),
        ("My words\n\nword,count\na,1\nb,2", CSV, 1, CLEAN),
        ("My words,\nword,count\na,1\nb,2", CSV, 1, CLEAN),
        ("a,1\nc,\nb,2", CSV, 2, CLEAN),
        ("c,NA\na,1\nb,2", CSV, 1, CLEAN),
        ('word,count\n"c\nd",3\na,1', CSV, 1, {"a": 1, "c\nd": 3}),
        ('a\t1\n"b\nc"\t2', COLUMNS | {"skip_missing": True}, 2, {"a": 1, "b\nc": 2}),
        ("a,1\nb,2\nThe end", CSV, 3, CLEAN),
        ("a,'1'\nb,'2'", CSV, 1, CLEAN),
        ("a,1\nb,300", CSV | {"value_dtype": torch.int8}, 2, {"a": 1, "b": 300}),
        ("x\nword\na", {"key_index": "word"}, 2, {"a": 0}),
        ('word\tcount\n"a\tb"\t1', NAMED | {"delimiter": "\t"}, 2, {"a\tb": 1}),
        ('c\t2\n"a\nb"\t1', COLUMNS, 2, {"a\nb": 1, "c": 2}),
        ("2 2\na 1 2\nb 3 4", GLOVE, 2, PAIRS),
        ("a 1 2\nc 1 2\n. . 3 4", GLOVE, 3, {"a": [1, 2], "c": [1, 2], ". .": [3, 4]}),
        ("a\t1\t2\t\nb\t3\t4\t", VECTORS, 1, PAIRS),
    ],
)
def test_an_error_offers_arguments_that_mend_it(read, content, options, line, expected):
    with pytest.raises(ValueError, match=rf"words\.txt.*line {line}\b") as caught:
        read(content, **options)
    assert read(content, **options | advised(str(caught.value))) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a 12\nb 7", {"key_index": 0}, {"a": 0, "b": 1}),
        ("a\t-1.5\nb\t-2", {}, {"a": 0, "b": 1}),
        ("a\nb\n   \n", {}, {"a": 0, "b": 1}),
        ("word,count\na ,1\nb,2", NAMED, CLEAN),
        ('a\t1\n"12"" b"\t2', COLUMNS, {"a": 1, '12" b': 2}),
        ("a \nb \n", {}, {"a": 0, "b": 1}),
        ("a, x\nb, y", CSV | TEXT, {"a": "x", "b": "y"}),
        ('"a"\t1\n"b"\t2', COLUMNS, CLEAN),
    ],
)
def test_a_file_that_looks_misread_loads_as_it_is_with_a_warning(read, content, options, expected):
    with pytest.warns(UserWarning, match=r"words\.txt") as caught:
        assert read(content, **options) != expected
    assert read(content, **options | advised(str(caught[0].message))) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;2,5", CSV | FLOAT | {"delimiter": ";"}, "line 1.*Separators in numbers"),
        ("a,1.000", CSV, "line 1.*Separators in numbers"),
        ("1.23457E+15,1", CSV | {"key_dtype": torch.int64}, "line 1.*spreadsheet may have rounded"),
        ("word,count\na,b,1", NAMED, "line 2: it has 3 cells, but the header has 2"),
        ("Title\nword,total\na,1", NAMED, r"line 2: no header has.*\['word', 'total'\]"),
        ("word,count\na,1", NAMED | {"skip_rows": 1}, "must not skip the header"),
        ("word,count,count\na,1,2", NAMED, "columns 1 and 2 are both named"),
        ('a,"1,5",2', VECTORS | {"delimiter": ","}, "line 1: '1,5' is not"),
        ("a 1 2\nb 3 4\nc 5", GLOVE, "line 3: its vector has 1 numbers, but line 1 has 2"),
        ("a 1", GLOVE | {"value_index": slice(1, 3)}, "value_index asks for 2"),
        ("Item,Price\nnuts,\ntea,3", CSV | FLOAT, "line 1.*skip_rows=1"),
        ("a,1\n,5\n,6", CSV, "skip_missing=True"),
        ("", GLOVE, "a table needs one"),
        ("a", {"value_index": slice(2, 1)}, "one or more columns"),
        ("a", {"duplicates": True}, "'error', 'first' or 'last'"),
        ("a", {"empty_lines": "drop"}, "'error', 'keep' or 'skip'"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_buckets_come_after_the_ids_that_have_no_key(save):
    path = save("a\n\nb\na\n")
    table = index_table_from_file(path, num_oov_buckets=1, empty_lines="keep", duplicates="first")
    assert (table(["a", "b", "new", ""]).tolist(), len(table)) == ([0, 2, 4, 4], 5)


def test_an_inverse_may_repeat_its_tokens(save):
    for vocabulary in (["bat", "owl", "bat"], save("bat\nowl\nbat")):
        assert StringLookup(vocabulary, invert=True)([3, 2, 1]).tolist() == ["bat", "owl", "bat"]
    with pytest.raises(ValueError, match=r"line 3: 'bat' repeats line 1.*set_vocabulary"):
        StringLookup(vocabulary)


def test_a_line_with_no_token_of_its_own_keeps_its_index(save):
    layer = StringLookup(mask_token="[PAD]")
    path = save("[PAD]\n[UNK]\na\n[PAD]\n\n\nb\na\nc")
    with pytest.raises(ValueError, match="line 5: it is empty"):
        layer.set_vocabulary(path)
    layer.set_vocabulary(path, empty_lines="keep", duplicates="first")
    assert layer(["a", "[PAD]", "", "b", "c"]).tolist() == [2, 0, 1, 6, 8]
    assert layer.vocabulary_size() == len(set(layer.get_vocabulary())) == 9
    assert IntegerLookup(save("0\n-1\n5\n0\n6"), mask_token=0)([5, 0, 6]).tolist() == [2, 0, 4]


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("slots", [0, 1, 3])
@pytest.mark.parametrize(
    ("kind", "tokens", "mask"),
    [
        (StringLookup, ["b", " ", "a"], ""),
        (StringLookup, ["b", "a"], None),
        (StringLookup, ["b", "", "a"], "[PAD]"),
        (IntegerLookup, [5, -9], 0),
    ],
)
def test_a_layer_reads_its_own_vocabulary_from_a_file(save, kind, tokens, mask, slots, invert):
    options = {"mask_token": mask, "num_oov_indices": slots, "invert": invert}
    vocabulary = kind(tokens, **options).get_vocabulary()
    path = save("".join(f"{token}\n" for token in vocabulary))
    assert kind(path, **options).get_vocabulary() == vocabulary


def test_a_refused_vocabulary_changes_nothing():
    layer = StringLookup(["a"], max_tokens=3)
    for vocabulary in (["b", "b"], ["b", "c", "d"], ["b", None]):
        with pytest.raises(ValueError, match="StringLookup"):
            layer.set_vocabulary(vocabulary)
    assert layer.get_vocabulary() == ["[UNK]", "a"]


@pytest.mark.parametrize("delimiter", " ,")
def test_the_quick_parser_is_pythons_and_leaves_it_the_rest(read, delimiter):
    choose = random.Random(0)
    usual = ["-0", "+1.", ".5e-3", "1E22", "1e23", "9007199254740993", "0" * 25 + "1.5", "1e-400"]
    usual += [
        f"{choose.uniform(-9, 9):.{choose.randrange(18)}{choose.choice('efg')}}" for _ in range(999)
    ]
    rows = [choose.choices(usual, k=3) for _ in range(5000)]
    rows[2500][1], rows[2501][2] = "inf", "1e99999"
    options = VECTORS | {"delimiter": delimiter, "value_dtype": torch.float64}
    lines = [delimiter.join([f"w{i}", *row]) for i, row in enumerate(rows)]
    found = read("\n".join([*lines[:1500], "", *lines[1500:]]), **options)
    assert repr([found[f"w{i}"] for i in range(5000)]) == repr([[*map(float, x)] for x in rows])
    for bad in ("1e", ".", "-", "1.2.3", "+-1", "1e+-2", "1_0", "1\0", f"1{delimiter}2"):
        with pytest.raises(ValueError, match="line 4001"):
            read("\n".join([*lines[:4000], delimiter.join(["x", "1", "2", bad])]), **options)
