"""The sparsity from which a kernel is faster than its dense baseline."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.engine.result import Row
from orchestrator.report.axes import count_of, line_labels, sparsity_curves


@dataclass(frozen=True)
class BreakEven:
    line: list[Row]
    sparsity: float
    # Where the curve doesn't cross 1x, `sparsity` is its nearer end. Nothing is extrapolated.
    kind: Literal["at", "at_most", "above"]
    interval: tuple[float, float]  # Where the edges of its band cross, within the swept range.
    label: str = ""  # What sets its curve apart.

    def __str__(self) -> str:
        words = {"at": "", "at_most": "at most ", "above": "above "}[self.kind]
        return f"{words}{self.sparsity:.1%}"


def break_evens(rows: Sequence[Row], axes: Sequence[str]) -> list[BreakEven]:
    lines = sparsity_curves([row for row in rows if row["speedup"]], axes)
    labels = line_labels(lines, axes)
    found = zip(map(break_even, lines), labels, strict=True)
    return [dataclasses.replace(one, label=label) for one, label in found if one]


def break_even(line: list[Row]) -> BreakEven | None:
    """`line` is in the order of sparsity."""
    if count_of(line, ["sparsity"]) < 2:
        return None
    low, middle, high = (_crossing(line, side) for side in (1, 0, -1))
    if line[-1]["speedup"] < 1:
        return BreakEven(line, middle, "above", (low, high))
    always = all(row["speedup"] >= 1 for row in line) and middle > 0
    return BreakEven(line, middle, "at_most" if always else "at", (low, high))


def _crossing(line: list[Row], side: int) -> float:
    """The last one. Between two points, a time is taken to be linear in the sparsity."""
    speedups = [max(row["speedup"] + side * (row["speedup_ci"] or 0), 1e-9) for row in line]
    losing = [at for at, speedup in enumerate(speedups) if speedup < 1]
    if not losing or losing[-1] == len(line) - 1:
        return float(line[-1 if losing else 0]["sparsity"])
    at = losing[-1]
    left, right = line[at]["sparsity"], line[at + 1]["sparsity"]
    slow, fast = 1 / speedups[at], 1 / speedups[at + 1]
    return float(left + (right - left) * (slow - 1) / (slow - fast))
