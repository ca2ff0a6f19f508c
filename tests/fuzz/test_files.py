"""Any file gives the entries that a plain reader finds, or is refused at the line where that is."""

import codecs
import re

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import reader
from tests.fuzz.reader import MAX_LINE
from tests.fuzz.support import plain
from torchmx import LINE_NUMBER, WHOLE_LINE, HashTable, TextFileInitializer

INTEGERS = ["int32", "int64", "uint64"]
AWKWARD = [
    *"\r\n\t\x00\x0b\x0c\x1c\x85\xa0\u2028\ufeff ,;\"'é٣\U0001f600_+-.e",
    *("\r\n", '""', "0x", "1e999", "0x1p9999", "nan", "-inf", "1_0", "0" * 30),
    *map(str, [255, 2**31, 2**63, 2**64, -(2**63)]),
]
NUMBERS = st.integers(-3, 300).map(str)
TEXTS = {
    "str": st.text("abcé", min_size=1, max_size=12),
    "float32": st.floats().map(repr) | st.floats().map(float.hex) | NUMBERS,
}
TEXTS["float64"] = TEXTS["float32"]


@st.composite
def options(draw):
    key_dtype = draw(st.sampled_from(["str", "str", *INTEGERS]))
    value_dtype = draw(st.sampled_from(["int64", "str", "float32", "float64", "uint8", "int32"]))
    key_index, value_index = (
        draw(st.sampled_from([0, 1, WHOLE_LINE] + [LINE_NUMBER] * (2 if "int" in dtype else 0)))
        for dtype in (key_dtype, value_dtype)
    )
    offsets = [0, 0, -1, 250, 2**31 - 2] if value_index == LINE_NUMBER else [0]
    return {
        "key_dtype": key_dtype,
        "value_dtype": value_dtype,
        "key_index": key_index,
        "value_index": value_index,
        "delimiter": draw(st.sampled_from(",\t ")),
        "quotechar": draw(st.sampled_from(['"', None, "'"])),
        "encoding": draw(st.sampled_from(["utf-8-sig", "utf-8", None, "utf-16-le", "cp1252"])),
        "vocab_size": draw(st.sampled_from([None, None, None, 1, 2, 1025])),
        "skip_rows": draw(st.sampled_from([0, 0, 0, 1, 2])),
        "value_index_offset": draw(st.sampled_from(offsets)),
        "strip": False,
    }


@st.composite
def files(draw):
    """A file that suits its options, and then some damage. Random bytes would fail on line 1."""
    chosen = draw(options())
    dtypes = {chosen[f"{part}_index"]: chosen[f"{part}_dtype"] for part in ("value", "key")}
    columns = range(max(dtypes) + 1) or [WHOLE_LINE]
    fields = [TEXTS.get(dtypes.get(column, "str"), NUMBERS) for column in columns]
    if chosen["quotechar"] and max(dtypes) >= 0:
        fields = [
            field | field.map(chosen["quotechar"].join(["", "{}", ""]).format) for field in fields
        ]
    # Lines are read 1,024 at a time, and only those after the first batch can take the shortcut.
    count = draw(st.sampled_from([0, 0, 0, 1022, 1026]))
    rows = [[str(1000 + i)] * len(fields) for i in range(count)]
    drawn = draw(st.lists(st.tuples(*fields), min_size=1, max_size=6))
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    start, text = (
        "".join(chosen["delimiter"].join(row) + ending for row in part) for part in (rows, drawn)
    )
    text = draw(st.sampled_from([text, text.removesuffix(ending), text + ending]))
    long = st.integers(-3, 0).map(lambda less: "7" * (MAX_LINE + less))
    for piece in draw(st.lists(st.sampled_from([*AWKWARD, None]), max_size=3)):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + (piece or draw(long)) + text[at + draw(st.integers(0, 1)) :]
    mark = draw(st.sampled_from(["", "", "\ufeff"]))
    content = (mark + start + text).encode(chosen["encoding"] or "utf-8", "ignore")
    if draw(st.integers(0, 5)) == 5:
        at = max(len(content) - draw(st.integers(0, 40)), 0)
        content = content[:at] + draw(st.binary(min_size=1, max_size=3)) + content[at:]
    return content, chosen


def load(path, key_dtype, value_dtype, **rest):
    dtypes = [str if name == "str" else getattr(torch, name) for name in (key_dtype, value_dtype)]
    table = HashTable(TextFileInitializer(path, *dtypes, **rest), "" if dtypes[1] is str else 0)
    return dict(zip(*map(plain, table.export()), strict=True))


def is_cut_short(content, encoding):
    """Whether bad bytes are only the start of a character that the file's end cuts off."""
    try:
        codecs.getincrementaldecoder(encoding)().decode(content)
    except UnicodeError:
        return False
    return True


def compare(path, content, chosen):
    """Whether the file was accepted."""
    path.write_bytes(content)
    try:
        found, message = load(path, **chosen), ""
    except ValueError as error:
        found, message = None, str(error)
        assert str(path) in message and message.encode()
    if "looks like columns" in message:  # Only a user who names a lone column can be asked this.
        assert chosen["key_index"] == 0 and chosen["value_index"] <= 0
        return False
    try:
        expected = reader.read(content, **chosen)
    except reader.Refused as refusal:
        if isinstance(refusal, reader.Undecodable) and "it is not" not in message:
            # Reading stopped first, at `vocab_size` or at another fault.
            assert message or chosen["vocab_size"]
            assert len(content) > 4 * MAX_LINE or is_cut_short(content, chosen["encoding"])
            return False
        assert message
        assert any(x is None or re.search(rf"\bline {x}\b", message) for x in refusal.lines)
        return False
    assert not message
    assert repr(found) == repr(dict(sorted(expected.items())))  # As NaN != NaN.
    return True


def test_a_damaged_file_is_read_as_the_manual_says(tmp_path, fuzzing):
    accepted = []

    @fuzzing(300)
    @given(files())
    def check(file):
        accepted.append(compare(tmp_path / "words", *file))

    check()
    assert 0.1 < sum(accepted) / len(accepted) < 0.9


def test_any_bytes_are_read_as_the_manual_says(tmp_path, fuzzing):
    @fuzzing(100)
    @given(st.binary(min_size=3), options())
    def check(content, chosen):
        compare(tmp_path / "words", content, chosen)

    check()
