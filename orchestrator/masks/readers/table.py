"""Tables of 0 and 1, or additive ones, with any separator, titles, headers and row labels."""

import csv
import functools
import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.readers.content import check_size
from orchestrator.masks.values import LARGE_NEGATIVE
from orchestrator.util.errors import UsageError

MOST_CHARACTERS = 2**27

_WORDS = {"true": 1.0, "t": 1.0, "yes": 1.0, "wahr": 1.0, "vrai": 1.0}
_WORDS |= {"false": 0.0, "f": 0.0, "no": 0.0, "falsch": 0.0, "faux": 0.0}
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")
# What starts a comment. A row's label may start so too, as the token ##ing does, and so may the
# first label of a header that begins with a tab.
_MARK = re.compile(rf"(?!\t.*\t)\s*(?!{_SPREADSHEET_ERROR.pattern})(#|%|//|sep=)")
_QUOTED = re.compile(r'(?<![^\n\t;|,])"(?:[^"]|""){0,80}"(?![^\n\t;|,])')
_Line = tuple[int, list[str]]  # Its number, and its cells.


def read(text: str) -> np.ndarray:
    check_size(len(text), "as a table, it is", MOST_CHARACTERS)
    lines = _cells(text)
    data = [n for n, (_, cells) in enumerate(lines) if _is_data(cells)]
    body = lines[data[0] : data[-1] + 1] if data else []
    above, below = (lines[: data[0]], lines[data[-1] + 1 :]) if data else (lines, [])
    widths = Counter(len(cells) for _, cells in body or lines)
    width = max(widths, key=widths.__getitem__, default=0)
    has_corner = _has_unnamed_corner(above, width)
    has_header = has_corner and any(_sign(cells[0]) is None for _, cells in body)
    titles = above[:-1] if has_header else above
    for number, cells in (*(line for line in titles if not _numbers_columns(line[1])), *below):
        # A row with mistakes in it mustn't pass for a title, a header or a footer.
        if len(cells) == width <= 2 * sum(_number(cell) is not None for cell in cells):
            _row(number, cells[_number(cells[0]) is None :])
    if not body:
        raise UsageError("it has no table of 0 and 1, and is in no other known format")
    for number, cells in body:
        if len(cells) != width:
            raise UsageError(
                f"line {number} has {len(cells)} cells, and most have {width}: is it cut short?"
            )
    start = int(width > 1 and (has_corner or _has_names(body) or _counts([c[0] for _, c in body])))
    signs = np.stack([_row(number, cells[start:]) for number, cells in body])
    if signs.min() >= 0:
        return signs > 0
    if signs.max() > 0:
        number = body[int(signs.min(axis=1).argmin())][0]
        raise UsageError(f"line {number} has a negative number, in a table of 0 and 1")
    return np.where(signs < 0, np.float16(-np.inf), np.float16(0))


def _has_unnamed_corner(above: list[_Line], width: int) -> bool:
    return bool(above) and len(above[-1][1]) == width and not above[-1][1][0]


def _has_names(rows: list[_Line]) -> bool:
    """Whether the first column holds labels. Some tokens look like values, as 5 and no do."""
    texts = [cells[0] for _, cells in rows if _number(cells[0]) is None]
    names = [text for text in texts if text and not _SPREADSHEET_ERROR.match(text)]
    return bool(names) and (len(texts) == len(rows) or 2 * len(names) > len(rows))


def _cells(text: str) -> list[_Line]:
    """The lines that hold anything, without the empty columns to their left and right."""
    # A printed list of lists has one row for each inner list, however its lines are broken.
    if re.match(r"\s*(\w+\()?\[\s*\[", text):
        if text.count("[") != text.count("]"):
            raise UsageError("its brackets are not closed: is it cut short?")
        if re.match(r"[^\]]*\[\s*\[\s*\[", text):
            raise UsageError("its lists are nested more than two deep: save it with numpy.save")
        text = "\n".join(" ".join(row.split()) for row in re.findall(r"\[([^\[\]]*)\]", text))
    if '"' in text:  # A quoted label may hold a line break.
        text = _QUOTED.sub(lambda cell: cell[0].replace("\n", " "), text)
    numbered = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    plain = [line for line in numbered if not _MARK.match(line[1])]
    marked = [line for line in numbered if _MARK.match(line[1])]
    # Labels may hold a separator too, and every row may start as a comment does.
    for separator in (*_separators(plain), _separators(numbered)[0]):
        split = _split_all(plain, separator)
        if any(_is_data(cells) for _, cells in split):
            break
    split = sorted(split + _labelled_rows(_split_all(marked, separator), split))
    if not split:
        return []
    left = min(next(n for n, cell in enumerate(cells) if cell) for _, cells in split)
    return [(number, cells[left:]) for number, cells in split]


def _labelled_rows(marked: list[_Line], plain: list[_Line]) -> list[_Line]:
    """Of the lines that start as comments do, those that are rows. One with a mistake is too."""
    if not marked:
        return []
    candidates = [line for line in marked if len(line[1]) > 1 and _is_data(line[1])]
    rows = [line for line in plain if _is_data(line[1])] or candidates
    if not rows:
        return []
    width = len(rows[0][1])
    has_corner = _has_unnamed_corner([line for line in plain if line[0] < rows[0][0]], width)
    labelled = has_corner or _has_names(rows)

    def is_row(cells: list[str]) -> bool:
        if len(cells) < 2 or _numbers_columns(cells):
            return False
        if _is_data(cells):
            disabled = _number(cells[0].lstrip("#%/ ")) is not None  # As #1,0,1 is.
            return labelled or (len(cells) == width and not disabled)
        numbers = sum(_number(cell) is not None for cell in cells)
        return labelled and len(cells) == width <= 2 * numbers

    return [line for line in marked if is_row(line[1])]


def _separators(lines: list[tuple[int, str]]) -> list[str | None]:
    """Those that most lines have, or else None, which stands for spaces."""
    return [s for s in "\t;|," if 2 * sum(s in line for _, line in lines) > len(lines)] or [None]


def _split_all(lines: list[tuple[int, str]], separator: str | None) -> list[_Line]:
    split = [(number, _split(number, line, separator)) for number, line in lines]
    for _, cells in split:
        while cells and not cells[-1]:
            cells.pop()
    return [(number, cells) for number, cells in split if cells]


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
    if start is None or start <= LARGE_NEGATIVE or (len(cells) == 2 and start == 0):
        return False
    return all(_number(cell) == start + n for n, cell in enumerate(cells))


def _numbers_columns(cells: list[str]) -> bool:
    """Whether this is a header of numbers. pandas starts one with an empty cell."""
    return _counts(cells) or _counts(cells[1:]) or cells in (["", "0"], ["", "0", "1"])


@functools.lru_cache(maxsize=4096)
def _sign(cell: str) -> int | None:
    """0 or 1, or -1 for a value with which an additive mask drops. None for anything else."""
    number = _number(cell)
    if number is None or not (number in (0, 1) or number <= LARGE_NEGATIVE):
        return None
    return int(max(number, -1))


def _is_data(cells: list[str]) -> bool:
    """All cells are a mask's values, but perhaps a label before them."""
    values = all(_sign(cell) is not None for cell in set(cells[1:] or cells))
    return values and not _numbers_columns(cells)


def _row(number: int, cells: list[str]) -> NDArray[np.int8]:
    signs = {cell: _sign(cell) for cell in dict.fromkeys(cells)}
    for cell, sign in signs.items():
        if sign is None:
            found = repr(cell[:40]) if cell else "an empty cell"
            raise UsageError(
                f"line {number} has {found}, and a table may hold only 0 and 1, or 0 and -inf"
            )
    return np.array([signs[cell] for cell in cells], dtype=np.int8)
