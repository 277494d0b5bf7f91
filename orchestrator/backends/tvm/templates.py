"""Renders TVMScript from the templates in `kernels`. This needs no TVM, which is slow to import."""

import math
from pathlib import Path

import jinja2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals.update(ceil_div=ceil_div, gcd=math.gcd)


def render(template: str, **values: object) -> str:
    """TVM's parser takes no imports, so the text leaves `T`, tvm.script.tirx, to its reader."""
    return _ENVIRONMENT.get_template(f"{template}.py.j2").render(values)
