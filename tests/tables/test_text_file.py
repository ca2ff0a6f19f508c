import csv
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.tables.test_released_pickles import unpickled
from torchmx import HashTable, TextFileInitializer, VocabularyTable, index_table_from_file

COLUMNS = {"key_index": 0, "value_index": 1, "delimiter": ","}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "words.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        default = "" if options.get("value_dtype") is str else 0
        keys, values = HashTable(TextFileInitializer(path, **options), default).export()
        return dict(zip(keys.tolist(), values.tolist(), strict=True))

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("tail", [0, 1, 3])
@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8",) * 2, ("utf-8-sig", "utf-8"), ("utf-8-sig",) * 2, ("utf-16",) * 2, ("cp1252",) * 2],
)
def test_a_file_as_people_save_it_equals_a_clean_one(read, ending, tail, saved, named):
    def save(*lines):
        return (ending.join(lines) + ending * tail).encode(saved)

    words = [f"né{i}" for i in range(2048)]
    assert read(save(*words), encoding=named) == {word: i for i, word in enumerate(words)}
    sheet = save("word,count", '"a, ""b""",1', ",", "", '"c", 2', ",")
    assert read(sheet, **COLUMNS, skip_rows=1, encoding=named) == {'a, "b"': 1, "c": 2}


@given(st.dictionaries(st.text('a,;" \r\n\t', min_size=1), st.text('a,;" \r\n'), min_size=1))
def test_what_the_csv_module_writes_is_read_back(read, tmp_path, entries):
    for delimiter in ",;":
        with open(tmp_path / "sheet", "w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(entries.items())
        options = COLUMNS | {"delimiter": delimiter, "value_dtype": str, "strip": False}
        options["skip_rows"] = 0
        assert read((tmp_path / "sheet").read_bytes(), **options) == entries


@pytest.mark.parametrize("delimiter", [",", "::", " "])
@pytest.mark.parametrize("inside", ["\r\n", "\n", "\r", " \r\n\r\n"])
def test_line_breaks_in_a_quoted_cell_are_kept(read, delimiter, inside):
    options = COLUMNS | {"delimiter": delimiter, "quotechar": '"', "strip": True}
    assert read(f'"a{inside}b"{delimiter}1\r\n', **options) == {f"a{inside}b": 1}


@pytest.mark.parametrize("delimiter", [",", "::"])
@pytest.mark.parametrize("encoding", ["utf-8", None])
def test_an_error_can_be_printed(read, delimiter, encoding):
    options = COLUMNS | {"delimiter": delimiter, "quotechar": '"', "encoding": encoding}
    for line in (b'1,"Best of" album', b"a,caf\xe9", b"caf\xe9", b"\xe9,1\n\xe9,2"):
        with pytest.raises(ValueError, match="line 1") as caught:
            read(line.replace(b",", delimiter.encode()), **options)
        assert b"words.txt" in str(caught.value).encode()


def test_characters_and_line_ends_may_straddle_blocks(read):
    words = [f"{i}é€" for i in range(90_000)]
    for pad in range(3):
        content = "\r\n".join(["x" * (pad + 1), *words])
        assert read(content, skip_rows=1) == {word: i for i, word in enumerate(words)}


def test_a_quote_that_is_never_closed_is_refused_within_the_limit(read):
    with pytest.raises(ValueError, match="line 1: its quoting is broken"):
        read(b'"a,1\n' + b"b,2\n" * 10**6 + b"\xff", **COLUMNS)


def test_a_pickle_of_release_0_2_reads_whole_lines_as_it_did(tmp_path):
    (tmp_path / "words.txt").write_text("a\t5 \nb\t6 \n")
    state = {
        "filename": str(tmp_path / "words.txt"),
        **{"key_dtype": str, "value_dtype": torch.int64, "key_index": -2, "value_index": -1},
        **{"vocab_size": None, "skip_rows": 0, "value_index_offset": 0, "_may_be_quoted": True},
        **{"delimiter": "\t", "quotechar": None, "duplicates": "error", "empty_lines": "error"},
        **{"strip": False, "skip_missing": False, "encoding": "utf-8-sig"},
    }
    assert HashTable(unpickled(TextFileInitializer, state), -1)("b\t6 ") == 1
    with pytest.raises(ValueError, match="strip=True"):  # A new one keeps its doubts.
        HashTable(pickle.loads(pickle.dumps(TextFileInitializer(state["filename"]))), -1)


def test_quotes_are_text_unless_they_are_asked_for(read):
    assert read('"a\t1\n"\t2', key_index=0, value_index=1) == {'"a': 1, '"': 2}
    assert read('"a,1', **COLUMNS, quotechar=None) == {'"a': 1}
    assert read("'a\tb'\t1", key_index=0, value_index=1, quotechar="'") == {"a\tb": 1}


def test_line_numbers_start_after_the_skipped_rows(read):
    assert read("title\n\na\nb\n", skip_rows=2, value_index_offset=10) == {"a": 10, "b": 11}
    assert read("h\na,x\nb,y", key_index=1, delimiter=",", skip_rows=1) == {"x": 0, "y": 1}


def test_nothing_past_vocab_size_matters(read):
    assert read(b"a\nb\n\n" + b"x" * 10**5, vocab_size=2) == {"a": 0, "b": 1}


def test_a_line_may_be_as_long_as_the_limit(read):
    assert len(read("\ufeff" + "é" * 65536 + "\r\nb", encoding="utf-8")) == 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x\ny\nx\n", {}, "'x' is given two values: 0 at line 1 and 2 at line 3"),
        ("h\nx,1\n\nx,2", COLUMNS | {"skip_rows": 1}, "1 at line 2 and 2 at line 4"),
        ("a\n\nb", {}, "line 2: it is empty"),
        ("a\n\nb", {"vocab_size": 2}, "line 2: it is empty"),
        ("a,1\n,\nb,2", {"key_index": 0, "delimiter": ","}, "line 2: it is empty"),
        ("word,count\na,1", COLUMNS, "line 1: 'count' is not a torch.int64.*skip_rows"),
        ("a,1\nb,2\nc,3.5\nd,x", COLUMNS, "line 3: '3.5' is not a torch.int64.*value_dtype"),
        ("a;1", COLUMNS, "line 1: 'a;1' has too few columns.*delimiter=';'"),
        ('a,1\n"b,2\nc,3', COLUMNS, "line 2: its quoting is broken.*quotechar=None"),
        (b"a\n" * 9000 + b"caf\xe9\n", {}, "line 9001: it is not utf-8-sig.*encoding="),
        (b"a\rb\rcaf\x8e\r", {}, "line 3: it is not utf-8-sig"),
        (b"a\n" * 2**18 + b"caf\xc3", {}, "line 262145: it is not utf-8-sig"),
        ("a\nb\n".encode("utf-16-le"), {}, "line 1: .*holds NUL.*utf-16-le"),
        ("a\nb".encode("utf-16-le"), {"encoding": "utf-16"}, "line 1: it is not utf-16"),
        ("a\nb".encode("utf-16"), {}, "line 1: it is not utf-8-sig"),
        ("a\n" + "x" * 65537 + "\n", {}, "line 2: it is longer than the limit of 65536"),
        ("a\nb\n", {"vocab_size": 3}, "it has 2 entries .* but vocab_size is 3"),
        (
            "a\nb\n",
            {"value_dtype": torch.int8, "value_index_offset": 127},
            "do not fit value_dtype",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_line_and_the_way_out(read, content, options, message):
    with pytest.raises(ValueError, match=rf"words\.txt.*{message}"):
        read(content, **options)


@pytest.mark.slow
def test_an_endless_line_is_refused_at_once():
    with pytest.raises(ValueError, match="line 1: it is longer than the limit"):
        index_table_from_file("/dev/zero")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "utf-9"}, "no encoding 'utf-9'"),
        ({"encoding": "hex"}, "no encoding 'hex'"),
        ({"delimiter": "'", "quotechar": "'"}, "not in the delimiter"),
        ({"key_index": -3}, "key_index is -3, but columns are counted from 0"),
        ({"skip_rows": -1}, "skip_rows must be at least 0"),
        ({"delimiter": "\n"}, "delimiter must be some text within a line"),
        ({"key_dtype": torch.float32}, "key_dtype must be int32"),
        ({"value_dtype": str}, "str cannot be read from line numbers"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TextFileInitializer("unread", **options)


def test_each_table_reads_the_file_anew_and_a_checkpoint_needs_none(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("a\nb\n")
    first = index_table_from_file(path, default_value=7)
    path.write_text("b\nc\na\n")
    second = index_table_from_file(path, num_oov_buckets=1)
    path.unlink()
    assert isinstance(second, VocabularyTable)
    assert (first(["a", "z"]).tolist(), second(["a", "z"]).tolist()) == ([0, 7], [2, 3])
    restored = HashTable(TextFileInitializer(path), -1, initialize=False)
    restored.load_state_dict(first.state_dict())
    assert restored(["b"]) == 1
