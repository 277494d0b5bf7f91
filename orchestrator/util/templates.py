"""Jinja, as all templates use it."""

import jinja2


def environment(loader: jinja2.BaseLoader, trim: bool = True) -> jinja2.Environment:
    strict = jinja2.StrictUndefined
    return jinja2.Environment(
        loader=loader, undefined=strict, trim_blocks=trim, keep_trailing_newline=True
    )
