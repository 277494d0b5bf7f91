"""Wording and the look of tables, for all that is shown to people."""

import io
import re
from collections.abc import Callable, Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table


def plain_table(rows: Iterable[Iterable[str]], is_figure: Callable[[str], bool]) -> str:
    """The first row has the headers. Columns of figures are aligned right, and nothing is cut."""
    headers, *body = ([visible(cell) for cell in row] for row in rows)
    columns = (Column(text, justify="right" if is_figure(text) else "left") for text in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    text = io.StringIO()
    for row in body:
        table.add_row(*row)
    Console(file=text, width=10_000, markup=False, emoji=False, highlight=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def visible(text: str) -> str:
    """Control characters would be commands to the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def shown_time(us: float | None) -> str:
    if us is None:
        return ""
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
