"""Which key sets lines apart by colour, which by dashes, and which make panels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.result import Row
from orchestrator.report import curves
from orchestrator.report.curves import Lines, count_of, grouped, mark_of, telling
from orchestrator.report.drawing import COLOURS, DASHES, Kind, Series
from orchestrator.report.words import phrase, phrases

# The keys that are first to share a panel. Ops have no common scale, so they are the last.
_ORDER = "backend", "block", "mask", "plan", "tuning"
_MOST_LINES = 12  # Of a panel, unless they are back ends and blocks.
# So that a back end looks the same in every figure of a paper.
_USUAL_COLOURS = {"tvm": 0, "triton": 1, "torch": 2, "flash": 3, "numpy": 3, "cusparse": 4}
_USUAL_COLOURS |= {"mkl": 4, "cusparselt": 5, "cudnn": 6, "template": 7}


@dataclass(frozen=True)
class Look:
    """How a line is drawn, and the words for that."""

    label: str
    colour: int
    dash: int = 0
    marker: int = 0
    detail: str = ""

    def series(self, x: Sequence[float], y: Sequence[float], kind: Kind, **more: Any) -> Series:
        return Series(x=x, y=y, kind=kind, **vars(self), **more)


@dataclass(frozen=True)
class Sheet:
    """The lines of one panel."""

    where: dict[str, str]
    lines: list[tuple[Look, list[Row]]]
    by_colour: str  # The keys, where there are such.
    by_dash: str

    @property
    def rows(self) -> list[Row]:
        return [row for _, line in self.lines for row in line]


def sheets(
    lines: Lines, axes: Sequence[str], x: str = "", by_colour: str = "", by_dash: str = ""
) -> list[Sheet]:
    """No two lines of a sheet look the same, unless all are single marks."""
    keys = [axis for axis in axes if axis != x]
    heads = curves.heads_of(lines, list(dict.fromkeys([*keys, by_colour, by_dash, "backend"])))
    by_colour, by_dash = _chosen(heads, keys, by_colour, by_dash)
    loose = all(len(line) == 1 for line in lines)
    # Marks that no line joins need a panel only where their kind differs.
    rest = [k for k in keys if not loose or count_of(heads, [k]) <= len(COLOURS)]
    apart = telling(heads, rest, [by_colour, by_dash])
    named = [*apart, *(k for k in curves.unvaried(heads, keys) if k not in (by_colour, by_dash))]
    looks = _looks(heads, by_colour, by_dash)
    found: dict[object, Sheet] = {}
    for head, line in zip(heads, lines, strict=True):
        if (place := mark_of(head, apart)) not in found:
            found[place] = Sheet(phrases(head, named), [], by_colour, by_dash)
        found[place].lines.append((looks[mark_of(head, [by_colour, by_dash])], line))
    return [_merged(sheet) if loose else sheet for sheet in found.values()]


def places(rows: Sequence[Row], key: str) -> dict[tuple[object, ...], tuple[int, object]]:
    """By its mark, each value of a key and its place. Numbers are in order, and null is first."""
    values = [group[0].get(key) for group in grouped(rows, [key])]
    if all(value is None or curves.is_number(value) for value in values):
        values.sort(key=lambda value: (value is not None, value))
    return {mark_of({key: value}, [key]): (at, value) for at, value in enumerate(values)}


def colours(rows: Sequence[Row], key: str) -> dict[tuple[object, ...], int]:
    """By the mark of each value of a key."""
    values = places(rows, key)
    if key != "backend" or len(values) > len(COLOURS):
        return {mark: at for mark, (at, _) in values.items()}
    owners = {_USUAL_COLOURS.get(str(value)): mark for mark, (_, value) in values.items()}
    usual = {mark: colour for colour, mark in owners.items() if colour is not None}
    free = (colour for colour in range(len(COLOURS)) if colour not in owners)
    return {mark: usual[mark] if mark in usual else next(free) for mark in values}


def _chosen(heads: list[Row], keys: list[str], by_colour: str, by_dash: str) -> tuple[str, str]:
    """Colour is the back end's and dashes are the block's. Other keys take what these leave."""
    if not by_colour and by_dash != "backend" and "backend" in keys:
        by_colour = "backend" * (count_of(heads, ["backend"]) <= len(COLOURS))
    left = telling(heads, sorted(keys, key=_rank), [by_colour, by_dash])
    counts = {key: count_of(heads, [key]) for key in left if key != "op" or left == ["op"]}
    if not by_dash and counts.get("block", len(DASHES) + 1) <= len(DASHES):
        by_dash = "block"
    if not by_colour:
        fitting = (key for key in counts if key != by_dash and counts[key] <= len(COLOURS))
        by_colour = next(fitting, by_dash)
    if not by_dash:
        few = (key for key in counts if key not in (by_colour, "op") and counts[key] <= len(DASHES))
        by_dash = next((k for k in few if count_of(heads, [by_colour, k]) <= _MOST_LINES), "")
    return by_colour, by_dash


def _rank(key: str) -> tuple[bool, int]:
    return key == "op", _ORDER.index(key) if key in _ORDER else len(_ORDER)


def _looks(heads: list[Row], by_colour: str, by_dash: str) -> dict[tuple[object, ...], Look]:
    """Where no key has the colour, the back end names the lines."""
    named = by_colour or "backend" * bool(curves.shared(heads, ["backend"]))
    colour_of, dash_of, looks = colours(heads, named), places(heads, by_dash), {}
    for head, *_ in grouped(heads, [by_colour, by_dash]):
        colour, (dash, value) = colour_of[mark_of(head, [named])], dash_of[mark_of(head, [by_dash])]
        label = phrase(named, head.get(named)) if named else "kernel"
        detail = phrase(by_dash, value) if by_dash not in ("", by_colour) else ""
        look = Look(label, colour, dash, dash if by_dash else colour, detail)
        looks[mark_of(head, [by_colour, by_dash])] = look
    return looks


def _merged(sheet: Sheet) -> Sheet:
    by_look: dict[Look, list[Row]] = defaultdict(list)
    for look, line in sheet.lines:
        by_look[look] += line
    return Sheet(sheet.where, list(by_look.items()), sheet.by_colour, sheet.by_dash)
