"""Wording and the look of tables, for all that is shown to people."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

_LONGEST_VALUE = 40
_LONG_SETTING = re.compile(rf"(?<!\S)([^\s=]+)=(\S{{{_LONGEST_VALUE + 1},}})")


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


def abridged(values: Sequence[str], longest: int = _LONGEST_VALUE) -> list[str]:
    """Long ones lose their middle, or else what all of them share, so that they still differ."""

    def without_middle(text: str) -> str:
        start = longest // 3
        return text if len(text) <= longest else f"{text[:start]}…{text[start + 1 - longest :]}"

    cut = [without_middle(text) for text in values]
    if len(set(cut)) == len(set(values)):
        return cut
    long = [text for text in values if len(text) > longest]
    columns = enumerate(zip(*long, strict=False))
    same = next((at for at, letters in columns if len(set(letters)) > 1), min(map(len, long)))
    first = max(same - longest // 4, 0)
    return [shortened("…" * bool(first) + t[first:], longest) if t in long else t for t in values]


def abridged_names(names: Sequence[str]) -> list[str]:
    """Points' names. The long values of each key are cut so that they still differ."""
    values = defaultdict(list)
    for name in names:
        for key, value in _LONG_SETTING.findall(name):
            values[key].append(value)
    cut = {key: dict(zip(own, abridged(own), strict=True)) for key, own in values.items()}
    return [_LONG_SETTING.sub(lambda m: f"{m[1]}={cut[m[1]][m[2]]}", name) for name in names]


def percent(share: float, decimals: int = 1) -> str:
    """It gets further decimals near 100%, where they are all that tells two sparsities apart."""
    if (rest := round(100 * (1 - share), 9)) > 0:
        decimals = max(decimals, math.ceil(-math.log10(rest)))
    return f"{share:.{decimals}%}"
