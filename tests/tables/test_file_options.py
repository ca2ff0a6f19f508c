"""Files as they are published, and the advice for those that cannot be read as asked."""

import gzip
import io
import lzma
import math
import pickle
import random
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from torchmx import (
    LINE_NUMBER,
    WHOLE_LINE,
    HashTable,
    TensorInitializer,
    TextFileInitializer,
    index_table_from_file,
)
from torchmx.nn import IntegerLookup, StringLookup
from torchmx.tables._files.reader import Reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMNS = {"key_index": 0, "value_index": 1}
CSV = {**COLUMNS, "delimiter": ","}
NAMED = {"key_index": "word", "value_index": "count", "delimiter": ","}
VECTORS = {"key_index": 0, "value_index": slice(1, None), "value_dtype": torch.float32}
GLOVE = {**VECTORS, "delimiter": " "}
SPACED = {"key_index": 0, "delimiter": " "}
LAST = {"key_index": slice(0, -1), "value_index": slice(-1, None)}
TEXT, FLOAT = {"value_dtype": str}, {"value_dtype": torch.float32}
CLEAN, PAIRS = {"a": 1, "b": 2}, {"a": [1, 2], "b": [3, 4]}


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "words.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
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
        ("a,\n , ", CSV | TEXT | {"skip_rows": 0}, {" ": " ", "a": ""}),
        ("a,1\nb,2\na,3", CSV | {"duplicates": "first"}, CLEAN),
        ("a,3\nb,2\na,1", CSV | {"duplicates": "last"}, CLEAN),
        ("a\n\n\nb\n\n", {"empty_lines": "keep"}, {"a": 0, "b": 3}),
        ("a\n\nb\nc", {"empty_lines": "keep", "vocab_size": 3}, {"a": 0, "b": 2}),
        ("a\n\nb\nc", {"empty_lines": "skip", "vocab_size": 2}, {"a": 0, "b": 1}),
        (
            "a,x\n,y\nb,z",
            {"key_index": 0, "delimiter": ",", "skip_missing": True, "skip_rows": 0},
            {"a": 0, "b": 2},
        ),
        ("4::Moss: A Life::Drama", COLUMNS | TEXT | {"delimiter": "::"}, {"4": "Moss: A Life"}),
        ('a::"b::c"::d', COLUMNS | TEXT | {"delimiter": "::", "quotechar": '"'}, {"a": "b::c"}),
        ("n01 tiger  shark, G.", GLOVE | TEXT, {"n01": "tiger  shark, G."}),
        ("a 1 2\nb 3 4", GLOVE, PAIRS),
        ("2 2\na 1 2 \r\nb  3 0x4 \r\n", GLOVE | {"skip_rows": 1}, PAIRS),
        ("a 1 2 x\nb 3 4 y", GLOVE | {"value_index": slice(1, 3)}, PAIRS),
        ("a::1::2\nb::3::4", VECTORS | {"delimiter": "::", "value_dtype": torch.int8}, PAIRS),
        (
            '1,2,a\n"3",4,b',
            VECTORS | {"key_index": 2, "value_index": slice(2), "delimiter": ","},
            PAIRS,
        ),
        ("id,x,y,\na,1,2,\nb,3,4,", VECTORS | {"key_index": "ID", "delimiter": ","}, PAIRS),
        ("a\t1\t2\n\t\t\nc\t\t5\nb\t3\t4", VECTORS | {"skip_missing": True}, PAIRS),
        ('"\t1\n""""\t2', COLUMNS, {'"': 1, '""""': 2}),
        ("a,1,\nb,2,x\nc,3", {"key_index": slice(1), "delimiter": ","}, {"a": 0, "b": 1, "c": 2}),
        ("a 1 \nb 2", SPACED, {"a": 0, "b": 1}),
        ("a 1 2\nb 3", GLOVE | LAST, {"a 1": [2], "b": [3]}),
        ("0\t1\n1\t2", COLUMNS, {"0": 1, "1": 2}),
        ("a,0\nb,1", CSV, {"a": 0, "b": 1}),
        ("a\tx\nb\ty", COLUMNS | TEXT, {"a": "x", "b": "y"}),
        ("a\tNA\nb\t2", {"key_index": 0}, {"a": 0, "b": 1}),
        ("PAR1\nPK", {}, {"PAR1": 0, "PK": 1}),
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


ADVICE = re.compile(r"""(\w+)=(slice\(.*?\)|'.*?'|".*?"|\w+)""")


def offers(message):
    """The arguments that a message offers, in the groups that go together."""
    names = {"slice": slice, "WHOLE_LINE": WHOLE_LINE}
    advice = re.split(r"[Pp]ass |Try ", message, maxsplit=1)[1]
    groups = (ADVICE.findall(x) for x in re.split(r", or |\. ", advice))
    return [{name: eval(value, names) for name, value in group} for group in groups if group]


# `choice` is which of the offers suits the file.
@pytest.mark.parametrize(
    ("content", "options", "line", "choice", "expected"),
    [
        ("a\n\nb", {}, 2, 0, {"a": 0, "b": 2}),
        ("a\nb\na", {}, 3, 0, {"a": 0, "b": 1}),
        ("a;1\nb;2", CSV, 1, 0, CLEAN),
        ("Title\nword;count\na;1\nb;2", NAMED, 2, 0, CLEAN),
        ("Words\na,1\nb,2", CSV, 1, 0, CLEAN),
        ("My words\n\nword,count\na,1\nb,2", CSV | {"skip_rows": 1}, 3, 0, CLEAN),
        ("a,1\nc,\nb,2", CSV, 2, 0, CLEAN),
        ("c,NA\na,1\nb,2", CSV, 1, 0, CLEAN),
        ('word,count\n"c\nd",3\na,1', CSV, 1, 0, {"a": 1, "c\nd": 3}),
        ('a\t1\n"b\nc"\t2', COLUMNS | {"skip_missing": True}, 2, 0, {"a": 1, "b\nc": 2}),
        ("a,1\nb,2\nThe end", CSV, 3, 0, CLEAN),
        ("a,'1'\nb,'2'", CSV, 1, 0, CLEAN),
        ("x\nword\na", {"key_index": "word"}, 2, 0, {"a": 0}),
        ('word\tcount\n"a\tb"\t1', NAMED | {"delimiter": "\t"}, 2, 0, {"a\tb": 1}),
        ('c\t2\n"a\nb"\t1', COLUMNS, 2, 0, {"a\nb": 1, "c": 2}),
        ("2 2\na 1 2\nb 3 4", GLOVE, 2, 0, PAIRS),
        ("a 1 2\nc 1 2\n. . 3 4", GLOVE, 3, 1, {"a": [1, 2], "c": [1, 2], ". .": [3, 4]}),
        ("a 1 2 \n  3 4 \n", GLOVE, 2, 0, {"a": [1, 2], " ": [3, 4]}),
        ("a 1 2\n 3 4\n", GLOVE, 2, 0, {"a": [1, 2], "": [3, 4]}),
        ("a\t1\t2\t\nb\t3\t4\t", VECTORS, 1, 0, PAIRS),
        ("2 2\na 1 2 \nb 3 4 ", SPACED, 2, 0, {"a": 0, "b": 1}),
        ("a 8\nb c 9\nd 7", SPACED, 2, 1, {"a": 0, "b c": 1, "d": 2}),
        ("b c 9\na 8\nd e 7", SPACED, 2, 1, {"b c": 0, "a": 1, "d e": 2}),
        ("paris\nnew york", SPACED, 2, 1, {"paris": 0, "new york": 1}),
        ("a 8\nb c 9\nd 7", SPACED, 2, 2, {"a": 0, "b": 1, "d": 2}),
        ('paris 80\n"new york" 90', SPACED, 2, 3, {"paris": 0, "new york": 1}),
        ("a 8\nroute 66 9", SPACED | COLUMNS, 2, 1, {"a": [8], "route 66": [9]}),
        ("a 8\nb 6 9", SPACED | COLUMNS | {"key_index": slice(-1)}, 2, 1, {"a": [8], "b 6": [9]}),
        ("a 8\nb c 9", SPACED | {"value_index": slice(-1, None)}, 2, 1, {"a": [8], "b c": [9]}),
        (
            "a,3\nb,c,2\nd,1",
            {"key_index": 0, "delimiter": ","},
            2,
            1,
            {"a": 0, "b,c": 1, "d": 2},
        ),
        ("a 1 2\nb 3 4", GLOVE | LAST, 1, 0, PAIRS),
        ("a 1 -.5 2\n7 b 3 4 5", GLOVE | LAST, 1, 0, {"a": [1, -0.5, 2], "7 b": [3, 4, 5]}),
        ("a 1 2\nb c 3 4", GLOVE | LAST, 1, 1, {"a 1": [2], "b c 3": [4]}),
        ("Word,,\nWord,n,m\na,1,2", {"key_index": "word", "delimiter": ","}, 2, 0, {"a": 0}),
        ("a;1\n;;\nb;2", {"key_index": 0, "delimiter": ";"}, 2, 0, {"a": 0, "b": 2}),
        (
            "     12 a\n      7 b",
            SPACED | {"key_index": 1, "value_index": 0},
            1,
            0,
            {"a": 12, "b": 7},
        ),
        ("1234567 a\n 234567 b", SPACED | {"key_index": 1}, 2, 0, {"a": 0, "b": 1}),
    ],
)
def test_an_error_offers_arguments_that_mend_it(read, content, options, line, choice, expected):
    with pytest.raises(ValueError, match=rf"words\.txt.*line {line}\b") as caught:
        read(content, **options)
    assert read(content, **options | offers(str(caught.value))[choice]) == expected


@pytest.mark.parametrize(
    ("content", "options", "line", "mended", "insisted"),
    [
        ("a\t12\nb\t7", {}, 1, ["a", "b"], ["a\t12", "b\t7"]),
        ("a\t12\nb\t7", {"value_index": LINE_NUMBER}, 1, ["a", "b"], ["a\t12", "b\t7"]),
        ("a\t12\nb\t7", {"value_index": 1}, 1, ["a", "b"], ["a\t12", "b\t7"]),
        ("a\t12", {}, 1, ["a"], ["a\t12"]),
        ("a\nb c\t7\nd\tx", {}, 2, ["a", "b c", "d"], ["a", "b c\t7", "d\tx"]),
        ("a 0.5 -1\nb 2 3", {}, 1, ["a", "b"], ["a 0.5 -1", "b 2 3"]),
        ("1,a\n2,b", {}, 1, ["a", "b"], ["1,a", "2,b"]),
        ("a,n\nb,1\nc,2", {"skip_rows": 0}, 1, ["a", "b", "c"], ["a,n", "b,1", "c,2"]),
        ("a 12\nb 7", {"key_index": 0}, 1, ["a", "b"], ["a 12", "b 7"]),
        (
            "a;x\nb;y",
            {"key_index": 0, "delimiter": ",", "skip_rows": 0},
            1,
            ["a", "b"],
            ["a;x", "b;y"],
        ),
        ("a\nb\n   \n", {}, 3, ["a", "b"], ["   ", "a", "b"]),
        ("a \nb \n", {}, 1, ["a", "b"], ["a ", "b "]),
        ("word,count\na,1\nb ,2", NAMED, 3, ["a", "b"], ["a", "b "]),
        ('a\t1\n"b"" c"\t2', COLUMNS, 2, ["a", 'b" c'], ['"b"" c"', "a"]),
        ('"a"\t1\n"b"\t2', COLUMNS, 1, ["a", "b"], ['"a"', '"b"']),
        ('"a"\n"b"', {}, 1, ["a", "b"], ['"a"', '"b"']),
        ('"a"', {}, 1, ["a"], ['"a"']),
        ("a \n", {}, 1, ["a"], ["a "]),
        ('a\t1\n""""\t2', COLUMNS, 2, ['"', "a"], ['""""', "a"]),
        ('a 1 2\n"""" 3 4', GLOVE, 2, ['"', "a"], ['""""', "a"]),
        ("a;;\nb;x;\n;;", {"skip_rows": 0}, 1, ["a", "b"], [";;", "a;;", "b;x;"]),
        ("a;b", {}, 1, ["a"], ["a;b"]),
    ],
)
def test_a_probable_misread_is_an_error_with_a_way_to_insist(
    read, content, options, line, mended, insisted
):
    with pytest.raises(ValueError, match=rf"words\.txt, line {line}: the key") as caught:
        read(content, **options)
    found = [list(read(content, **options | offer)) for offer in offers(str(caught.value))]
    assert found == [mended, insisted]


@pytest.mark.parametrize(
    ("odd", "separator"), [(",", ","), ('"', ","), ("a,b", ","), ('say "x"', ","), ('"', "\t")]
)
def test_a_column_that_pandas_quoted_is_refused_and_then_read(read, odd, separator):
    tokens = ["the", odd, "cat"] + [","] * (separator != ",")
    text = pd.Series(tokens).to_csv(sep=separator, index=False, header=False)
    with pytest.raises(ValueError, match=r"line 2: the key .* is in quotes") as caught:
        read(text)
    mended, insisted = (read(text, **offer) for offer in offers(str(caught.value)))
    assert sorted(mended, key=mended.get) == tokens
    assert sorted(insisted, key=insisted.get) == text.splitlines()


COUNTS = pd.DataFrame({"word": ["a", "b"], "n": [5, 7]})
POINTS = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], index=["a", "b"])
NUMBERED = {"a": 0, "b": 1}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("frame", "index", "options", "expected"),
    [
        (COUNTS, False, {}, NUMBERED),
        (COUNTS, True, {}, NUMBERED),
        (COUNTS["word"], True, {}, NUMBERED),
        (COUNTS, False, {"value_index": 1} | TEXT, {"a": "5", "b": "7"}),
        (COUNTS.set_axis([0, 1], axis=1), False, COLUMNS, {"a": 5, "b": 7}),
        (pd.Series(["a", "b"]), False, {}, NUMBERED),
        (pd.Series({"a": 1, "b": 2}), True, COLUMNS, CLEAN),
        (POINTS, True, VECTORS, PAIRS),
        (POINTS.rename_axis("word"), True, VECTORS, PAIRS),
    ],
)
def test_a_header_of_pandas_is_no_entry(read, frame, index, options, expected, delimiter):
    text = frame.to_csv(sep=delimiter, index=index)
    options = {"key_index": 0, "delimiter": delimiter} | options
    with pytest.raises(ValueError, match=r"line 1: .* may be a header") as caught:
        read(text, **options)
    mended, insisted = (read(text, **options | offer) for offer in offers(str(caught.value)))
    assert mended == expected
    assert len(insisted) == 3


def test_a_csv_of_words_alone_must_say_whether_it_has_a_header(read):
    for text in ("en,fr\ncat,chat", "en\ncat"):
        with pytest.raises(ValueError, match=r"line 1: .* may be a header"):
            read(text, key_index=0, delimiter=",")
        assert read(text, key_index=0, delimiter=",", skip_rows=0) == {"en": 0, "cat": 1}


@pytest.mark.parametrize(
    "text",
    [
        *(COUNTS.to_csv(), COUNTS.to_csv(index=False), COUNTS.to_csv(header=False)),
        *("2 2\na 1 2\nb 3 4", "     12 a\n      7 b", "My words\na\t5\nb\t7"),
    ],
)
def test_taking_each_first_offer_ends_at_the_words(read, text):
    options = {}
    for _ in range(3):
        try:
            read(text, **options)
        except ValueError as error:
            options |= offers(str(error))[0]
    assert read(text, **options) == NUMBERED


@pytest.mark.parametrize("name", ["key_index", "value_index"])
@pytest.mark.parametrize("index", [-1, -2, np.int64(-1)])
def test_a_negative_column_is_not_taken_for_a_constant(name, index):
    with pytest.raises(ValueError, match=rf"{name} is {index}.*slice\({index}, .*LINE_NUMBER"):
        TextFileInitializer("unread", torch.int64, **{name: index})


def test_the_constants_are_tensorflows_numbers_and_survive_pickling(read):
    key_index, value_index = pickle.loads(pickle.dumps((LINE_NUMBER, WHOLE_LINE)))
    assert (key_index, value_index) == (-1, -2)
    options = {"key_dtype": torch.int64, "key_index": key_index, "value_index": value_index}
    assert read("a\nb", **options, **TEXT) == {0: "a", 1: "b"}


@pytest.mark.parametrize("encoding", ["utf-8", None])
def test_a_file_that_is_not_text_is_named(read, encoding):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("words.txt", "a")
    for content in (
        gzip.compress(b"a"),
        lzma.compress(b"a"),
        archive.getvalue(),
        COUNTS.to_parquet(),
    ):
        with pytest.raises(ValueError, match=r"line 1: .*compressed.*Parquet.*TensorInitializer"):
            read(content, encoding=encoding)


@pytest.mark.parametrize("line", ["oak,elm,ash", "oak elm ash"])
def test_a_vocabulary_on_one_line_is_refused(read, line):
    with pytest.raises(ValueError, match=rf"is the only line.*split\('{line[3]}'\)"):
        read(line)
    assert read(line, key_index=WHOLE_LINE) == {line: 0}


def test_every_way_to_load_a_vocabulary_refuses_lines_of_counts(save):
    path = save("the\t12\ncat\t7\n")
    for load in (index_table_from_file, StringLookup, StringLookup().set_vocabulary):
        with pytest.raises(ValueError, match=r"'the\\t12' looks like columns"):
            load(path)
    assert index_table_from_file(path, key_index=0)("cat") == 1
    assert index_table_from_file(path, key_index=WHOLE_LINE)("cat\t7") == 1


@pytest.mark.parametrize(
    "tokens",
    [
        ["class 1", "class 2", "class 3"],
        ["New York", "San Jose", "Route 66"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ['"', '""', '"a"', "b", "\t", " "],
        ['"', ",", '","', '""""'],
        [",", '","', '"."'],
        ["1", "2.5", "1,000", "-3"],
    ],
)
def test_ordinary_vocabularies_raise_no_doubt(read, tokens):
    assert read("\n".join(tokens)) == {token: i for i, token in enumerate(tokens)}


@pytest.mark.parametrize(
    ("content", "delimiter", "option", "expected"),
    [
        ('a,"12,400"', ",", {"thousands": ","}, 12400),
        ('a,"1,234,567.5"', ",", {"thousands": ","}, 1234567.5),
        ("a;2,5", ";", {"decimal": ","}, 2.5),
        ("a;1.234,5", ";", {"decimal": ",", "thousands": "."}, 1234.5),
        ("a;12 400", ";", {"thousands": " "}, 12400),
    ],
)
def test_separators_in_numbers_are_left_to_pandas(read, save, content, delimiter, option, expected):
    with pytest.raises(ValueError, match=r"line 1.*pandas\.read_csv.*thousands= or decimal="):
        read(content, **CSV | FLOAT | {"delimiter": delimiter})
    frame = pd.read_csv(save(content), sep=delimiter, header=None, **option)
    assert HashTable(TensorInitializer(frame[0], frame[1]), 0)("a") == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,1.000", CSV, "line 1.*thousands="),
        ("1.23457E+15,1", CSV | {"key_dtype": torch.int64}, "line 1.*spreadsheet may have rounded"),
        ("a,1\nb,300", CSV | {"value_dtype": torch.int8}, "line 2.*a value_dtype that holds it"),
        ("1\n-1", {"key_dtype": torch.uint64}, "line 2.*a key_dtype that holds it"),
        ("word,count\na,b,1", NAMED, "line 2: it has 3 cells, but the header has 2"),
        ("Title\nword,total\na,1", NAMED, r"line 2: no header has.*\['word', 'total'\]"),
        ("word,count\na,1", NAMED | {"skip_rows": 1}, "must not skip the header"),
        ("word,count,count\na,1,2", NAMED, r"columns \[1, 2\] have one name.*value_index"),
        ("a, x\nb, y", CSV | TEXT, "line 1: the value ' x' has spaces"),
        ('a,"1,5",2', VECTORS | {"delimiter": ","}, "line 1: '1,5' is not"),
        ("a 1 2\nb 3 4\nc 5", GLOVE, "line 3: it has 1 numbers, not 2"),
        ("a 1", GLOVE | {"value_index": slice(1, 3)}, "line 1: 'a 1' has too few columns"),
        ("Item,Price\nnuts,\ntea,3", CSV | FLOAT, "line 1.*skip_rows=1"),
        ("1,5,2\nTotal,,2", CSV | {"key_dtype": torch.int64}, "line 2.*totals.*skip_missing=True"),
        (
            "a;1\n;;\nb;2",
            {"key_index": 0, "delimiter": ";"},
            "line 2: it is empty, or its cells are",
        ),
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


ODD_LINES = [
    *("", "  ", ",,", "k", "k,1", "k,1,2", "k,1,2,3", "k,1,2,", ",1,2", " ,1,2", " k ,1,2", "k,,2"),
    *('"k",1,2', '"k,\nl",1,2', 'k,"1",2', "k,NA,2", "k,1,x", "k,1,2 ", "k,l,1,2", "word,0,1"),
]


@pytest.mark.parametrize("delimiter", ", ")
@pytest.mark.parametrize(
    "options",
    [
        {"key_index": WHOLE_LINE},
        {"key_index": 0, "empty_lines": "keep"},
        COLUMNS,
        {"key_index": "word", "value_index": "1"},
        VECTORS,
        VECTORS | {"key_index": "word"},
        VECTORS | {"key_index": slice(0, -2), "value_index": slice(-2, None)},
    ],
)
def test_the_shortcut_for_plain_batches_changes_no_outcome(read, monkeypatch, options, delimiter):
    def outcome(odd):
        # The first 1,024 lines never take the shortcut.
        lines = ["word,0,1", *(f"w{i},{i},2" for i in range(1026)), odd, "last,5,6"]
        try:
            text = "\n".join(lines).replace(",", delimiter)
            return repr(read(text, **options, delimiter=delimiter))
        except ValueError as error:
            return str(error)

    shortcut, taken = Reader._plain_columns, []
    monkeypatch.setattr(
        Reader, "_plain_columns", lambda *x: taken.append(shortcut(*x)) or taken[-1]
    )
    quick = list(map(outcome, ODD_LINES))
    assert any(taken)
    monkeypatch.setattr(Reader, "_plain_columns", lambda *x: [])
    assert quick == list(map(outcome, ODD_LINES))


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
    path = save("[PAD]\n[UNK]\na\na\n\n\nb\na\nc")
    with pytest.raises(ValueError, match="line 5: it is empty"):
        layer.set_vocabulary(path, skip_rows=2)
    layer.set_vocabulary(path, skip_rows=2, empty_lines="keep", duplicates="first")
    assert layer(["a", "[PAD]", "", "b", "c"]).tolist() == [2, 0, 1, 6, 8]
    assert layer.vocabulary_size() == len(set(layer.get_vocabulary())) == 9


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("slots", [0, 1, 3])
@pytest.mark.parametrize(
    ("kind", "tokens", "mask"),
    [
        (StringLookup, ["b", " ", "a"], ""),
        (StringLookup, ["b", "a"], None),
        (StringLookup, ["b", "a"], "[PAD]"),
        (IntegerLookup, [5, -9], 0),
    ],
)
def test_a_file_of_get_vocabulary_is_ambiguous_until_its_start_is_skipped(
    save, kind, tokens, mask, slots, invert
):
    options = {"mask_token": mask, "num_oov_indices": slots, "invert": invert}
    vocabulary = kind(tokens, **options).get_vocabulary()
    path = save("".join(f"{token}\n" for token in vocabulary))
    layer, special = kind(**options), len(vocabulary) - len(tokens)
    if special:
        with pytest.raises(ValueError, match=f"skip_rows={special}"):
            layer.set_vocabulary(path)
    layer.set_vocabulary(path, skip_rows=special)
    assert layer.get_vocabulary() == vocabulary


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
