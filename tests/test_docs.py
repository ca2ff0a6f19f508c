"""The manual's Python blocks run, and its site builds with an entry for every public name."""

import importlib.util
import inspect
import re
import textwrap

import pytest

import torchmx
from tests.support import ROOT, run_on_two_ranks, run_python

FENCE = re.compile(r"^[ >]*(```+|~~~+)(.*?)\n(.*?)^[ >]*\1$", re.DOTALL | re.MULTILINE)
HIDDEN = re.compile("^_|extra_(repr|state)$")  # The latter are hooks for torch to call.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def case_of(page):
    is_slow = bool(re.search("# torchrun|aoti_compile", page.read_text("utf-8")))
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", [*map(case_of, PAGES)])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": __name__}
    assert not re.search("```|~~~", FENCE.sub("", text)), "a block is not closed"
    programs = []
    for block in FENCE.finditer(text):
        # Under any other label, Python would go unrun.
        assert block[2] in ("python", "sh", "text")
        if block[2] == "python":
            above = "\n" * text.count("\n", 0, block.start(3))  # So that errors give the line.
            programs.append(above + textwrap.dedent(block[3]))
    for program in programs:
        if "from torchvision" in program and not importlib.util.find_spec("torchvision"):
            continue  # scripts/check-oldest-torch has it, and runs this page.
        if program.lstrip().startswith("# torchrun"):
            (tmp_path / "program.py").write_text(program, "utf-8")
            run_on_two_ranks("program.py", cwd=tmp_path)
        else:
            exec(compile(program, page, "exec"), names)


def public_names(module):
    """Each name in `__all__`, and the methods and properties that our classes bring in."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        if inspect.ismodule(value):
            yield from public_names(value)
        elif inspect.isclass(value):
            ours = [base for base in value.__mro__ if base.__module__.startswith("torchmx")]
            # Those of a public base class are listed under it.
            listed = [x for base in ours[1:] if base.__name__ in torchmx.__all__ for x in dir(base)]
            members = {x for base in ours for x in vars(base) if not HIDDEN.search(x)}
            yield from (f"{path}.{member}" for member in members.difference(listed))


@pytest.mark.packaging
def test_the_site_builds_strictly_and_lists_every_public_name(tmp_path):
    run_python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    reference = (tmp_path / "api.html").read_text("utf-8")
    assert {*public_names(torchmx)} - {*re.findall(r'<h\d id="([\w.]+)"', reference)} == set()
    assert not re.search(r":(func|class|meth|mod|attr):", reference)
    assert "scripts/quickstart" in (tmp_path / "index.html").read_text("utf-8")
