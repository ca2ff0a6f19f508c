"""Writes docs/reference/api.md from the docstrings, and the schemas in docs/reference/ops.md.

Both are Markdown that needs no site to be read.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

import torchmx
import torchmx.distributed.checkpoint

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "api.md"
OPS_PAGE = PAGE.with_name("ops.md")
OPENING = """# API reference

Every public name. `scripts/reference.py` writes this page from the docstrings.
"""

# Each title takes the names that its pattern is the first to match.
SECTIONS = {
    "Logits": r"(sample_)?categorical.*|penalize_|SamplingProcessor",
    "Samplers": r"sample_[a-z_]+|permutation|AliasSampler",
    "Replacements for PyTorch's samplers": r"multinomial|poisson|dropout|(Weighted)?RandomSampler",
    "Distributions": r"distributions\..*",
    "Keys": r"random\..*",
    "Layers and transforms": r"(nn|transforms)\..*|portable",
    "Optimizers": r"optim\..*",
    "Several machines": r"distributed\..*",
    "Builders": r".*Param",
    "Shapes": r".*_array|reshape_like|NumpyScope",
    "Version": r"__version__",
    "Tables": r".*",
}
ORDER = ["Samplers", "Logits", "Replacements for PyTorch's samplers", "Distributions", "Keys"]
ORDER += ["Tables", "Layers and transforms", "Optimizers", "Several machines", "Shapes"]
ORDER += ["Builders", "Version"]
CONSTANTS = {
    "WHOLE_LINE": "As a `key_index` or `value_index`: the whole line.",
    "LINE_NUMBER": "As a `key_index` or `value_index`: the line's number, from 0.",
    "__version__": "The version of torchmx, as a string.",
}
HIDDEN = re.compile("^_|extra_(repr|state)$")  # The latter are hooks for torch to call.


def public(module: Any) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}".removeprefix("torchmx."), value


def signature(name: str, value: Any) -> str:
    """Without annotations, as in torch's manual."""
    whole = inspect.signature(value)
    usable = [x for x in whole.parameters.values() if x.annotation is not NoReturn]
    kept = [x.replace(annotation=x.empty) for x in usable if x.name != "self"]
    text = name + str(whole.replace(parameters=kept, return_annotation=whole.empty))
    return re.sub(r"<class '(\w+)'>", r"\1", text)


def markdown(docstring: str | None) -> str:
    """From torch's style, which has Sphinx's roles and indented sections."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        body = re.sub(r"\n +", " ", body)
        if title in ("Args", "Attributes"):
            return re.sub(r"(?m)^([^:\n]+):", r"- `\1`:", body) + "\n\n"
        return f"**{title}:** {body}\n\n"

    text = re.sub(r":\w+:(?=`)", "", inspect.cleandoc(docstring or "")).replace("``", "`")
    return re.sub(r"(?m)^(\w+):\n((?:    .*\n|\n)+)", section, text + "\n").strip()


def members(kind: type) -> Iterator[str]:
    """Those that our classes bring in. A public base class lists its own."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torchmx")]
    bases = [base for base in ours[1:] if base.__name__ in torchmx.__all__]
    if bases:
        yield f"It also has the members of `{bases[0].__name__}`."
    bare, said = [], set()
    for name in dict.fromkeys(x for base in ours for x in vars(base) if not HIDDEN.search(x)):
        owner = next(base for base in ours if name in vars(base))
        if any(hasattr(base, name) for base in bases) and owner is not kind:
            continue
        value = getattr(kind, name)
        shown = (
            signature(name, value)
            if inspect.isroutine(vars(owner)[name]) and callable(value)
            else name
        )
        is_documented = isinstance(value, property) or inspect.isroutine(value)
        if is_documented and value.__doc__ and value.__doc__ not in said:
            said.add(value.__doc__)
            yield f"**`{shown}`**  \n{markdown(value.__doc__)}"
        elif not any(hasattr(base, name) for base in bases):
            bare.append(f"`{shown}`")
    if bare:
        yield f"Also: {', '.join(bare)}."


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if name in CONSTANTS:
        yield CONSTANTS[name]
        return
    call = signature(f"torchmx.{name}", value.__init__ if inspect.isclass(value) else value)
    yield f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"
    yield markdown(value.__doc__)
    if inspect.isclass(value):
        yield from members(value)


def transform() -> list[str]:
    """Read from its source, since importing it needs torchvision."""
    source = Path(torchmx.__file__).with_name("transforms.py").read_text("utf-8")
    (kind,) = (x for x in ast.parse(source).body if isinstance(x, ast.ClassDef))
    (init,) = (x for x in kind.body if isinstance(x, ast.FunctionDef) and x.name == "__init__")
    for argument in init.args.args:
        argument.annotation = None
    name, arguments = f"transforms.{kind.name}", ast.unparse(init.args).removeprefix("self, ")
    call = f"```text\ntorchmx.{name}({arguments})\n```"
    return [f"### `{name}`", call, markdown(ast.get_docstring(kind))]


def page() -> str:
    named = dict(public(torchmx))
    named["distributed.checkpoint.ResizingLoadPlanner"] = (
        torchmx.distributed.checkpoint.ResizingLoadPlanner
    )
    sections: dict[str, list[str]] = {title: [] for title in ORDER}
    for name, value in named.items():
        title = next(title for title, names in SECTIONS.items() if re.fullmatch(names, name))
        sections[title] += entry(name, value)
    sections["Layers and transforms"] += transform()
    parts = [part for title, entries in sections.items() for part in (f"## {title}", *entries)]
    return "\n\n".join([OPENING.strip(), *parts]) + "\n"


def ops_page() -> str:
    """With the registered schemas in the block under each op's heading."""

    def with_schemas(match: re.Match[str]) -> str:
        op = getattr(torch.ops.torchmx, match[1])
        schemas = [str(getattr(op, x)._schema).removeprefix("torchmx::") for x in op.overloads()]
        # A line does not end between a type and its name.
        joined = [re.sub(r"(?<!,) ", "~", schema) for schema in schemas]
        lines = "\n".join(textwrap.fill(x, 96, subsequent_indent="    ") for x in joined)
        return f"### `{match[1]}`\n\n```text\n{lines.replace('~', ' ')}\n```"

    return re.sub(r"(?s)### `(\w+)`\n\n```text\n.*?```", with_schemas, OPS_PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    OPS_PAGE.write_text(ops_page(), encoding="utf-8")
