"""Each thing that has one home in the source stays there."""

import ast
import functools
import importlib
import inspect
import json
import re

import pytest

from tests.support import ROOT, run_python
from torchmx._torch import compat

PACKAGE = ROOT / "torchmx"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
PRIVATE = re.compile(r"^(torch|forward_ad|profiler)\.(?!ops\.)(\w+\.)*_(?!_)")


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            module = getattr(node, "module", None)
            yield from (f"{module}.{x.name}" if module else x.name for x in node.names)


def test_only_compat_uses_torchs_private_names():
    users = {name for name, text in SOURCES.items() if any(map(PRIVATE.match, dotted_names(text)))}
    assert users == {"_torch/compat.py"}


def test_only_routing_skips_the_dispatcher():
    users = {name for name, text in SOURCES.items() if "is_unobserved" in text}
    assert users == {"_ops/routing.py", "_torch/modes.py"}  # The second only answers a question.


def test_every_op_is_registered_in_ops():
    users = [
        name
        for name, text in SOURCES.items()
        if re.search(r"define_(kernel|composite)|(Kernel|Public)Op\(", text)
    ]
    assert users and [name for name in users if not name.startswith("_ops/")] == []


def test_this_torch_has_every_private_name():
    assert [name for name, found in compat.FOUND.items() if not found] == []


# torch itself needs these names, so they are hidden only from torchmx's search for them.
WITHOUT = """
import pkgutil, sys, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_gone" * (name in sys.argv))
import torchmx as mx
from torchmx._check.report import ANSWERS, digests
from torchmx._torch import compat
assert [name for name, found in compat.FOUND.items() if not found] == sys.argv[1:]
assert all(digests(kernel, "cpu") == ANSWERS[kernel] for kernel in ANSWERS)
logits = torch.zeros(2, 3, requires_grad=True)
policy = mx.distributions.Categorical(logits=logits)
policy.logits[:, 0] = -torch.inf
policy.log_prob(policy.sample()).sum().backward()
assert logits.grad.abs().sum() == 2
assert mx.nn.HashEmbedding(3, 2)(torch.tensor([7, 9])).shape == (2, 2)
with torch.profiler.profile() as profile:
    mx.sample_poisson(3.0)
assert "torchmx::_poisson_brief" in {event.name for event in profile.events()}
"""


@pytest.mark.slow
@pytest.mark.parametrize("gone", [list(compat.FOUND), list(compat.FOUND)[:1]], ids=["all", "one"])
def test_without_the_private_names_it_imports_and_gives_the_same_results(gone):
    run_python("-c", WITHOUT, *gone)


@pytest.mark.parametrize("stub", sorted(PACKAGE.glob("_native/*.pyi")), ids=lambda path: path.name)
def test_a_stub_matches_its_compiled_module(stub):
    module = importlib.import_module(f"torchmx._native.{stub.stem}")

    def check(nodes, owner):
        for node in nodes:
            if isinstance(node, ast.AnnAssign):
                kind = ast.unparse(node.annotation).partition("[")[0]
                found = getattr(owner, node.target.id)
                assert callable(found) if kind == "Callable" else type(found).__name__ == kind
            elif isinstance(node, ast.ClassDef):
                check(node.body, getattr(owner, node.name))
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
                code = getattr(owner, node.name).__code__
                assert [x.arg for x in node.args.args] == [*code.co_varnames[: code.co_argcount]]

    check(ast.parse(stub.read_text()).body, module)


RELEASED = json.loads((ROOT / "tests/data/released_names.json").read_text())


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_keeps_its_path_and_its_parameters(module):
    found = importlib.import_module(module)
    for name, parameters in RELEASED[module].items():
        member = functools.reduce(getattr, name.split("."), found)
        if parameters is not None:
            positional, keywords = parameters
            own = inspect.signature(member).parameters
            in_order = [x.name for x in own.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
            assert in_order[: len(positional)] == positional, name
            assert set(keywords) <= set(own), name


STACK_READERS = {"_getframe", "currentframe", "walk_stack", "extract_stack", "f_back", "f_locals"}
IDENTITIES = {"__code__", "__name__", "__qualname__", "__class__"}


def spying_in(source):
    """The kinds of working around torch that a module has."""
    tree, found = ast.parse(source), set()
    imports = [x for x in ast.walk(tree) if isinstance(x, (ast.Import, ast.ImportFrom))]
    torchs = {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] == "torch"
    }
    for node in ast.walk(tree):
        word = (
            getattr(node, "attr", None) or getattr(node, "arg", None) or getattr(node, "value", 0)
        )
        if isinstance(word, str) and re.match(r"_(has_)?dynamo_\w+$", word):
            found.add("forges a marker of dynamo's")
        if isinstance(node, ast.Attribute) and node.attr in STACK_READERS:
            found.add("reads the call stack")
        if isinstance(node, ast.Attribute) and node.attr == "shape_env":
            found.add("reaches into the ShapeEnv")
        if isinstance(node, ast.Name) and node.id == "__file__" and "glob(" in source:
            found.add("reads its own sources")
        is_setattr = isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
        if is_setattr or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            target = ast.unparse(node.args[0] if is_setattr else node)
            if target.rpartition(".")[2] in IDENTITIES:
                found.add("rewrites a name or a code object")
            # torch.compiler.config is there to be set.
            if re.match(r"\w+", target)[0] in torchs - {"config"}:
                found.add("patches torch")
    return found


def test_nothing_spies_on_torch():
    assert {name: found for name, text in SOURCES.items() if (found := spying_in(text))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import sys; caller = sys._getframe(1)",
        "function.__code__ = function.__code__.replace(co_name='other')",
        "Error.__name__ = 'ValueError'",
        "vars(function)['_dynamo_marked_constant'] = True",
        "vars(tensor).update(_dynamo_weak_dynamic_indices={0})",
        "size.node.shape_env.evaluate = ours",
        "import torch; torch.Tensor.copy_ = ours",
        "from torch.optim import Adam; setattr(Adam, 'step', ours)",
        "sources = Path(__file__).parent.rglob('*.py')",
    ],
)
def test_each_kind_of_spying_is_seen(source):
    assert spying_in(source)
