"""Tables of 0 and 1 as people save them: with any separator, titles, headers and row labels."""

import csv
import functools
import re
from collections import Counter

import numpy as np

from orchestrator.errors import UsageError
from orchestrator.masks.mask import Grid
from orchestrator.masks.readers.content import check_size

MOST_CHARACTERS = 2**27

_WORDS = {"true": 1.0, "t": 1.0, "yes": 1.0, "wahr": 1.0, "vrai": 1.0}
_WORDS |= {"false": 0.0, "f": 0.0, "no": 0.0, "falsch": 0.0, "faux": 0.0}
# A spreadsheet's errors, such as #N/A and #DIV/0!, start no comment.
_COMMENT = r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|sep=)"
_Line = tuple[int, list[str]]  # Its number, and its cells.


def read(text: str) -> Grid:
    check_size(len(text), "as a table, it is", MOST_CHARACTERS)
    lines = _cells(text)
    data = [n for n, (_, cells) in enumerate(lines) if _is_data(cells)]
    body = lines[data[0] : data[-1] + 1] if data else []
    above, below = (lines[: data[0]], lines[data[-1] + 1 :]) if data else (lines, [])
    widths = Counter(len(cells) for _, cells in body or lines)
    width = max(widths, key=widths.__getitem__, default=0)
    for number, cells in (*(line for line in above if not _numbers_columns(line[1])), *below):
        # A row with mistakes in it mustn't pass for a title, a header or a footer.
        if len(cells) == width <= 2 * sum(_number(cell) is not None for cell in cells):
            _row(number, cells[_number(cells[0]) is None :])
    if not body:
        raise UsageError("it has no table of 0 and 1, and is not .npy, .npz or Matrix Market")
    for number, cells in body:
        if len(cells) != width:
            raise UsageError(
                f"line {number} has {len(cells)} cells, and most have {width}: is it cut short?"
            )
    labels = [cells[0] for _, cells in body]
    unnamed_corner = bool(above) and len(above[-1][1]) == width and not above[-1][1][0]
    labelled = unnamed_corner or _counts(labels) or all(_number(cell) is None for cell in labels)
    start = int(labelled and width > 1)
    return np.stack([_row(number, cells[start:]) for number, cells in body])


def _cells(text: str) -> list[_Line]:
    """The lines that hold anything, without the empty columns to their left and right."""
    # A printed list of lists has one row for each inner list, however its lines are broken.
    if re.match(r"\s*(\w+\()?\[\s*\[", text):
        if text.count("[") != text.count("]"):
            raise UsageError("its brackets are not closed: is it cut short?")
        if re.match(r"[^\]]*\[\s*\[\s*\[", text):
            raise UsageError("its lists are nested more than two deep: save it with numpy.save")
        text = "\n".join(" ".join(row.split()) for row in re.findall(r"\[([^\[\]]*)\]", text))
    numbered = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not re.match(_COMMENT, line)
    ]
    separator = next(
        (s for s in "\t;|," if 2 * sum(s in line for _, line in numbered) > len(numbered)), None
    )
    split = [(number, _split(number, line, separator)) for number, line in numbered]
    split = [(number, cells) for number, cells in split if any(cells)]
    if not split:
        return []
    left = min(next(n for n, cell in enumerate(cells) if cell) for _, cells in split)
    for _, cells in split:
        while not cells[-1]:
            cells.pop()
    return [(number, cells[left:]) for number, cells in split]


def _split(number: int, line: str, separator: str | None) -> list[str]:
    if separator is None:
        cells = [cell.strip("\"'") for cell in line.split()]
        return list(cells[0]) if len(cells) == 1 and not cells[0].strip("01") else cells
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise UsageError(f"line {number}: {error}") from error
    return [cell.strip(" \t'") for cell in cells]


@functools.lru_cache(maxsize=4096)
def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return _WORDS.get(cell.lower())


def _counts(cells: list[str]) -> bool:
    """Whether these number the rows or columns. Two of them could as well be a mask's."""
    start = _number(cells[0]) if len(cells) > 1 else None
    if start is None or (len(cells) == 2 and start == 0):
        return False
    return all(_number(cell) == start + n for n, cell in enumerate(cells))


def _numbers_columns(cells: list[str]) -> bool:
    """Whether this is a header of numbers. pandas starts one with an empty cell."""
    return _counts(cells) or _counts(cells[1:]) or cells in (["", "0"], ["", "0", "1"])


def _is_data(cells: list[str]) -> bool:
    """All cells are 0 or 1, but perhaps a label before them."""
    binary = all(_number(cell) in (0, 1) for cell in set(cells[1:] or cells))
    return binary and not _numbers_columns(cells)


def _row(number: int, cells: list[str]) -> Grid:
    values = {cell: _number(cell) for cell in dict.fromkeys(cells)}
    for cell, value in values.items():
        if value not in (0, 1):
            found = repr(cell[:40]) if cell else "an empty cell"
            raise UsageError(f"line {number} has {found}, and a table may hold only 0 and 1")
    return np.array([values[cell] for cell in cells], dtype=bool)
