"""One text for a Python file and the user's modules that it imports.

The modules follow the file's own lines as comments. So the text is still that file, with its line
numbers, and whatever hashes, sends or stores the text has the modules too.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

_HEADING = "\n# The modules that this file imports, as kernelsweep read them:\n"
_MODULE = re.compile(r"#: (\{.*\})\n((?:#\|.*\n)+)")


@dataclass(frozen=True)
class ModuleText:
    """The source of one module."""

    text: str
    is_package: bool = False
    path: str | None = None  # Only for code that asks where it lies. Other code may move freely.


def join(main: ModuleText, modules: Mapping[str, ModuleText]) -> str:
    if not modules and not main.path:
        return main.text
    parts = {"": ModuleText("", path=main.path)} if main.path else {}
    lines = []
    for name, module in sorted((parts | dict(modules)).items()):
        head = {"name": name, "is_package": module.is_package, "path": module.path}
        lines += [f"#: {json.dumps(head)}", *(f"#| {line}" for line in module.text.split("\n"))]
    return main.text + _HEADING + "".join(f"{line}\n" for line in lines)


def split(source: str) -> tuple[ModuleText, dict[str, ModuleText]]:
    """The reverse of `join`. Any other text is a file without modules."""
    text, heading, rest = source.rpartition(_HEADING)
    if not heading or not rest or _MODULE.sub("", rest):
        return ModuleText(source), {}
    modules = {}
    for head, body in _MODULE.findall(rest):
        fields, lines = json.loads(head), body.split("\n")[:-1]
        own = "\n".join(line[3:] for line in lines)
        modules[fields["name"]] = ModuleText(own, fields["is_package"], fields["path"])
    return ModuleText(text, path=modules.pop("", ModuleText("")).path), modules
