"""MkDocs hooks. They make pages of other files, so that one link serves here and on GitHub."""

import ast
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def as_page(name: str) -> str:
    """A file at the top of the clone, with the links that it needs inside docs/."""
    text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
    return text.replace("](LICENSE)", "](license.md)").replace("](CHANGELOG.md)", "](changelog.md)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        "index.md": as_page("README.md"),
        "changelog.md": as_page("CHANGELOG.md"),
        "license.md": "# Licence\n\n" + (ROOT / "LICENSE").read_text("utf-8"),
        "examples/index.md": "# Examples\n\n| Example | Does |\n| --- | --- |\n",
    }
    for path in sorted((ROOT / "docs" / "examples").glob("*.py")):
        source = path.read_text("utf-8")
        summary = " ".join((ast.get_docstring(ast.parse(source)) or "").split("\n\n")[0].split())
        pages["examples/index.md"] += f"| [`{path.name}`]({path.stem}.md) | {summary} |\n"
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n````python\n{source}````\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = markdown.replace("](examples/)", "](examples/index.md)")
    return re.sub(r"\]\(examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
