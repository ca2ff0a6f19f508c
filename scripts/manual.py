"""MkDocs hooks. They make pages of other files, so that one link serves here and on GitHub."""

import ast
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = {
        "index.md": readme.replace("](docs/", "](").replace("](LICENSE)", "](license.md)"),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "]("),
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
    def warning(match: re.Match[str]) -> str:
        return "!!! warning\n" + re.sub(r"(?m)^> ?", "    ", match[1])

    markdown = re.sub(r"(?m)^> \[!WARNING\]\n((?:>.*\n?)+)", warning, markdown)
    markdown = markdown.replace("](examples/)", "](examples/index.md)")
    return re.sub(r"(\]\((?:\.\./)?examples/\w+)\.py\)", r"\1.md)", markdown)
