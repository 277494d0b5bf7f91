"""Fills in the templates of exports, and keeps a user's text inside their comments."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2

from orchestrator.util.templates import environment


def one_line(text: object) -> str:
    """What may follow `#` or `//`. Line ends and other control characters are spelled out."""
    line = "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in str(text))
    # In C, a backslash at the end would pull in the next line, and so would its trigraph.
    return re.sub(r"(\\|\?\?/)$", r"\1 .", line.rstrip())


_TEMPLATES = environment(jinja2.FileSystemLoader(Path(__file__).parent / "templates"))
_TEMPLATES.filters["one_line"] = one_line


def rendered(template: str, values: Mapping[str, object]) -> bytes:
    return _TEMPLATES.get_template(f"{template}.j2").render(values).encode()
