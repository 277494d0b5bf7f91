"""A sweep's curves: what varies among its rows, which form a line, and where that breaks even."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeGuard

from orchestrator.engine.result import Row
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.report.text import percent

# These can differ without being swept, as on a mixed cluster.
_SETTLED = "op", "mask", "backend", "plan", "tuning", "baseline", "dtype", "device_model", "threads"
_SETTLE_BASELINE = "op", "op.path", "backend", "baseline", "device_model"
_KERNEL_GROUPS = "backend", "plan", "tuning"
# A mask's numbers that order nothing.
_NO_KNOBS = "seed", "index"
_NAMED_KEY = re.compile(r"(?:^| )([^ =]+)=")
_SPELT = frozenset((list, dict, bool))  # The first two have no hash, and True would equal 1.
Lines = list[list[Row]]


def text_of(value: object) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))


def mark_of(row: Row, keys: Iterable[str]) -> tuple[object, ...]:
    """Equal for rows that agree in these keys."""
    return tuple(map(_hashable, map(row.get, keys)))


def _hashable(value: object) -> object:
    return repr(value) if type(value) in _SPELT else value


def _marks(rows: Sequence[Row], keys: Sequence[str]) -> Iterable[tuple[object, ...]]:
    """`mark_of` for each row. By columns it is several times as fast."""
    columns = ([row.get(key) for row in rows] for key in keys)
    plain = [c if _SPELT.isdisjoint(map(type, c)) else map(_hashable, c) for c in columns]
    return zip(*plain, strict=True) if keys else [()] * len(rows)


def grouped(rows: Sequence[Row], keys: Sequence[str]) -> Lines:
    groups = defaultdict(list)
    for mark, row in zip(_marks(rows, keys), rows, strict=True):
        groups[mark].append(row)
    return list(groups.values())


def count_of(rows: Sequence[Row], keys: Sequence[str]) -> int:
    return len(set(_marks(rows, keys)))


def shared(rows: Sequence[Row], keys: Iterable[str]) -> Row:
    """The keys in which all rows agree, with their values, unless that is null."""
    found = {key: value for key in keys if rows and (value := rows[0].get(key)) is not None}
    for key, value in list(found.items()):
        for row in rows:
            if row.get(key) != value:
                del found[key]
                break
    return found


def label_of(row: Row, keys: Iterable[str] | None = None) -> str:
    """As on the command line. Without `keys`, it has all of the row's."""
    known = (key for key in (row if keys is None else keys) if row.get(key) is not None)
    return " ".join(f"{key}={text_of(row[key])}" for key in known)


def telling(rows: Sequence[Row], keys: Iterable[str], given: Sequence[str] = ()) -> list[str]:
    """Those that set rows apart which the keys before them, and the given ones, don't."""
    kept, count = list(given), count_of(rows, given)
    for key in keys:
        if (more := count_of(rows, [*kept, key])) > count:
            kept, count = [*kept, key], more
    return kept[len(given) :]


def unvaried(rows: Sequence[Row], axes: Sequence[str]) -> list[str]:
    """The axes of which these rows have one value, as where another back end has failed."""
    return list(shared(rows, [axis for axis in axes if axis != "baseline_name"]))


def naming(rows: Sequence[Row], axes: Sequence[str]) -> list[str]:
    """The axes that set these rows apart, from each other and from the rest of their sweep."""
    needed = {*telling(rows, axes), *unvaried(rows, axes)}
    return [axis for axis in axes if axis in needed]


def axes_of(rows: Sequence[Row]) -> list[str]:
    """A point's name has all that was swept."""
    named = (key for row in rows for key in _NAMED_KEY.findall(row["name"]))
    keys = list(dict.fromkeys([*named, *_SETTLED]))
    # The baseline's name is an axis only where it doesn't follow from these, as with some masks.
    cases = grouped(rows, [*_SETTLE_BASELINE, "baseline_name", "sparse_baseline"])
    kinds = [row | {"baseline_name": baseline_kind(row)} for row, *_ in cases]
    keys += telling(kinds, ["baseline_name"], _SETTLE_BASELINE)
    return [key for key in keys if count_of(rows, [key]) > 1]


def baseline_kind(row: Row) -> object:
    """Speedups over the same kind compare. Whichever library won, it was the best of its kind."""
    name = row.get("baseline_name")
    if row.get("sparse_baseline"):
        return "sparse library"
    return "matmul" if name in ("numpy matmul", "torch matmul") else name


def over_dense(rows: Iterable[Row]) -> list[Row]:
    """Those with a speedup, unless that is over a sparse library."""
    return [row for row in rows if row["speedup"] and not row.get("sparse_baseline")]


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def orders(key: str, rows: Sequence[Row]) -> bool:
    """Whether a line can run along it."""
    return not key.endswith(_NO_KNOBS) and any(is_number(row.get(key)) for row in rows)


def is_of_mask(key: str) -> bool:
    return key.partition(".")[0] in ("mask", *MASK_KEYS)


def is_of_kernel(key: str) -> bool:
    """It changes how a problem is solved, and not the problem."""
    return key.partition(".")[0] in _KERNEL_GROUPS


def curves(rows: Sequence[Row], axes: Sequence[str]) -> dict[str, Lines]:
    """For each x axis, its lines in order. The points of a line differ in one swept key only."""
    found = {}
    for x in (axis for axis in axes if not is_of_mask(axis) and orders(axis, rows)):
        own = [row for row in rows if is_number(row.get(x))]
        others = [a for a in axes if a != x and {a, x} != {"threads", "measure.threads"}]
        if count_of(own, [x]) > 1 and not (x == "threads" and "measure.threads" in axes):
            found[x] = _ordered(grouped(own, others), x)
    # Of several grids, one may have a key that no line runs along.
    joined = {x: lines for x, lines in found.items() if any(len(line) > 1 for line in lines)}
    if lines := _sparsity_curves(rows, axes):
        return {"sparsity": lines} | joined
    return joined or dict(list(found.items())[:1])


def _sparsity_curves(rows: Sequence[Row], axes: Sequence[str]) -> Lines:
    """Each kind of mask runs along one number of its own, and a mask without any is one mark."""
    keys = [axis for axis in axes if is_of_mask(axis)]
    rows = [row for row in rows if row.get("sparsity") is not None]
    if not any(count_of(rows, [key]) > 1 for key in keys) or not any(r["sparsity"] for r in rows):
        return []
    numbers = [k for k in keys if any(is_number(row.get(k)) for row in rows)]
    lines: Lines = []
    for kind in grouped(rows, [key for key in keys if key not in numbers]):
        knobs = [k for k in numbers if orders(k, kind) and count_of(kind, [k]) > 1]
        knob = max(knobs, key=lambda k: (k.endswith("sparsity"), count_of(kind, [k])), default="")
        lines += grouped(kind, [axis for axis in axes if axis != knob])
    return _ordered(lines, "sparsity")


def heads_of(lines: Lines, axes: Sequence[str]) -> list[Row]:
    """For each line, the values that all of its points have."""
    return [shared(line, axes) for line in lines]


def line_names(lines: Lines, axes: Sequence[str]) -> list[Row]:
    """For each line, the values that set it apart."""
    heads = heads_of(lines, axes)
    keys = naming(heads, axes)
    return [{key: head[key] for key in keys if key in head} for head in heads]


def _ordered(lines: Lines, x: str) -> Lines:
    return [sorted(line, key=lambda row: row[x]) for line in lines]


@dataclass(frozen=True)
class BreakEven:
    """The sparsity from which a kernel is faster than its dense baseline."""

    line: list[Row]
    sparsity: float
    # Where the curve doesn't cross 1x, `sparsity` is its nearer end. Nothing is extrapolated.
    kind: Literal["at", "at_most", "above"]
    interval: tuple[float, float]  # Where the edges of its band cross, within the swept range.
    name: Row = field(default_factory=dict)  # The values that set its curve apart.

    @property
    def label(self) -> str:
        return label_of(self.name)

    def __str__(self) -> str:
        if self.kind == "above":
            speedup = min(self.line[-1]["speedup"], 0.99)  # Rounding must not make it 1.
            return f"not reached ({speedup:.2g}× at {percent(self.sparsity)})"
        return "at most " * (self.kind == "at_most") + percent(self.sparsity)


def break_evens(rows: Sequence[Row], axes: Sequence[str]) -> list[BreakEven]:
    lines = _sparsity_curves(over_dense(rows), axes)
    found = zip(map(break_even, lines), line_names(lines, axes), strict=True)
    return [dataclasses.replace(one, name=name) for one, name in found if one]


def break_even(line: list[Row]) -> BreakEven | None:
    """`line` is in the order of sparsity."""
    if not line or line[0]["sparsity"] == line[-1]["sparsity"]:
        return None
    low, middle, high = (_crossing(line, side) for side in (1, 0, -1))
    if line[-1]["speedup"] < 1:
        return BreakEven(line, middle, "above", (low, high))
    always = all(row["speedup"] >= 1 for row in line) and middle > 0
    return BreakEven(line, middle, "at_most" if always else "at", (low, high))


def _crossing(line: list[Row], side: int) -> float:
    """The last one. Between two points, a time is taken to be linear in the sparsity."""
    speedups = [max(row["speedup"] + side * (row.get("speedup_ci") or 0), 1e-9) for row in line]
    losing = [at for at, speedup in enumerate(speedups) if speedup < 1]
    if not losing or losing[-1] == len(line) - 1:
        return float(line[-1 if losing else 0]["sparsity"])
    at = losing[-1]
    left, right = line[at]["sparsity"], line[at + 1]["sparsity"]
    slow, fast = 1 / speedups[at], 1 / speedups[at + 1]
    return float(left + (right - left) * (slow - 1) / (slow - fast))
