"""Lets MkDocs render docstrings that are written as torch's are, with Sphinx's roles."""

import re
from typing import Any

import griffe

ROLE = re.compile(r":(func|class|meth|mod|attr):`([\w.]+)`")


class SphinxRoles(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        def link(match: re.Match[str]) -> str:
            role, name = match.groups()
            owner = obj if obj.is_class else obj.parent
            scope = owner.path if owner and role in ("meth", "attr") else "torchmx"
            target = name if name.startswith("torchmx.") else f"{scope}.{name}"
            # An optional reference to what the site lacks, such as torch's names, is plain text.
            return f'<autoref identifier="{target}" optional><code>{name}</code></autoref>'

        if obj.docstring:
            text = ROLE.sub(link, obj.docstring.value)
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", text)
