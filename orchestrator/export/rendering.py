"""Fills in the templates of exports, and keeps a user's text inside their comments."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2


def one_line(text: object) -> str:
    """What may follow `#` or `//`. Line ends and other control characters are spelled out."""
    line = "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in str(text))
    # In C, a backslash at the end would pull in the next line, and so would its trigraph.
    return re.sub(r"(\\|\?\?/)$", r"\1 .", line.rstrip())


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["one_line"] = one_line


def rendered(template: str, values: Mapping[str, object]) -> bytes:
    return _TEMPLATES.get_template(f"{template}.j2").render(values).encode()
