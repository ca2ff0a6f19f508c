"""The manual's Python blocks print what it shows, its reference is current, and its site builds."""

import contextlib
import importlib.util
import io
import itertools
import re
import runpy
import textwrap
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, run_on_ranks, run_python

FENCE = re.compile(r"^[ >]*(```+|~~~+)(.*?)\n(.*?)^[ >]*\1$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def case_of(page):
    is_slow = bool(re.search("# torchrun|aoti_compile", page.read_text("utf-8")))
    name = f"{page.parent.name}/{page.name}" if page.parent != ROOT else page.name
    return pytest.param(page, id=name, marks=[pytest.mark.slow] * is_slow)


def programs_on(text):
    """Each Python block, and the text block right after it, or None."""
    assert not re.search("```|~~~", FENCE.sub("", text)), "a block is not closed"
    blocks = list(FENCE.finditer(text))
    for block, after in itertools.zip_longest(blocks, blocks[1:]):
        # Under any other label, Python would go unrun. Docstrings' examples are doctests.
        assert block[2] in ("python", "pycon", "sh", "text")
        if block[2] == "python":
            above = "\n" * text.count("\n", 0, block.start(3))  # So that errors give the line.
            is_next = after and not text[block.end() : after.start()].strip()
            yield (
                above + textwrap.dedent(block[3]),
                after if is_next and after[2] == "text" else None,
            )


def printed_by(program, page, names):
    if program.lstrip().startswith("# torchrun"):
        Path("program.py").write_text(program, "utf-8")
        return re.sub(r"(?m)^\[Gloo\].*\n", "", run_on_ranks("program.py", cwd=Path.cwd()))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(program, page, "exec"), names)
    return output.getvalue()


@pytest.mark.parametrize("page", [*map(case_of, PAGES)])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for program, shown in programs_on(page.read_text("utf-8")):
        if "from torchvision" in program and not importlib.util.find_spec("torchvision"):
            continue  # scripts/check-torch has it, and runs this page.
        printed = printed_by(program, page, names)
        assert shown is None or printed == shown[3]


def test_the_reference_is_what_the_docstrings_give():
    reference = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert reference["page"]() == reference["PAGE"].read_text("utf-8"), "run scripts/reference.py"


def test_every_public_op_has_its_schema_and_an_example():
    reference = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    text = reference["OPS_PAGE"].read_text("utf-8")
    assert reference["ops_page"]() == text, "run scripts/reference.py"
    sections = dict(re.findall(r"(?s)### `(\w+)`\n(.*?)(?=\n##|$)", text))
    registered = " ".join(torch._C._dispatch_get_all_op_names())
    assert set(sections) == set(re.findall(r"torchmx::([a-z]\w*)", registered))
    for name, section in sections.items():
        assert f"```text\n{name}" in section, name
        assert any(f"ops.{name}(" in code for code, _ in programs_on(section)), name


@pytest.mark.packaging
def test_the_site_builds_with_no_broken_link(tmp_path):
    run_python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert "scripts/quickstart" in (tmp_path / "index.html").read_text("utf-8")
    assert 'class="admonition warning"' in (tmp_path / "guides/decoding.html").read_text("utf-8")
