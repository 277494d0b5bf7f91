"""Pairs the points of two sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.engine.result import Row
from orchestrator.report import curves
from orchestrator.report.curves import count_of, is_number, label_of, telling, text_of
from orchestrator.tracking.sweeps import Sweep, typed
from orchestrator.util.errors import UsageError

_PROBLEM = "op", "seq_len", "batch", "heads", "head_dim", "block"
_SETTING = "backend", "plan", "tuning", "dtype", "device", "device_model", "threads", "baseline"
_CODE = "op.path", "op.text"  # Two versions of a user's kernel are what one compares.
# Stored rows from before these keys existed mean their defaults.
_DEFAULTS: dict[str, Row] = {
    "attention": {"op.pass": "forward", "op.scale": None, "op.softcap": None}
    | dict.fromkeys(("op.lse", "op.alibi", "op.bias", "op.sinks"), False)
}


@dataclass(frozen=True)
class Pair:
    """One point in sweep A and in sweep B. Either may lack it."""

    label: str
    a: Row | None
    b: Row | None


def matched(a: Sweep, b: Sweep, ignored: Sequence[str]) -> list[Pair]:
    """Points match in all of their keys.

    A key that says how a problem is solved is left out where each sweep has one value for it.
    """
    swept = list(dict.fromkeys([*curves.axes_of(a.rows), *curves.axes_of(b.rows)]))
    swept = [key for key in swept if key != "baseline_name"]  # It follows from the other keys.
    left, right = (_completed(sweep, swept) for sweep in (a, b))
    own = [{k for row in rows for k in row if _poses_problem(k)} for rows in (left, right)]
    keys = list(dict.fromkeys([*swept, *_PROBLEM, *_SETTING, *sorted(own[0] & own[1])]))
    for key in ignored:
        if not any(_is_under(known, key) for known in keys):
            raise UsageError(f"--ignore {key}: the points have no such key")
    keys = [
        key
        for key in keys
        if not any(_is_under(key, other) for other in ignored)
        if _poses_problem(key) or count_of(left, [key]) > 1 or count_of(right, [key]) > 1
    ]
    shown = telling([*left, *right], keys)
    waiting: dict[tuple[str, ...], list[Row]] = {}
    for row in right:
        waiting.setdefault(_mark(row, keys), []).append(row)
    pairs = []
    for row in left:
        twins, label = waiting.get(_mark(row, keys)), label_of(row, shown) or row["name"]
        pairs.append(Pair(label, row, twins.pop(0) if twins else None))
    if not any(pair.b for pair in pairs):
        raise UsageError(_why_none(left, right, keys))
    alone = (row for rows in waiting.values() for row in rows)
    return pairs + [Pair(label_of(row, shown) or row["name"], None, row) for row in alone]


def _poses_problem(key: str) -> bool:
    is_ours = key in _PROBLEM or curves.is_of_mask(key) or key.startswith("op.")
    return is_ours and key not in _CODE and not curves.is_of_kernel(key)


def _is_under(key: str, group: str) -> bool:
    return key == group or key.startswith(f"{group}.")


def _completed(sweep: Sweep, keys: Sequence[str]) -> list[Row]:
    """A key that only the other one swept is among the parent run's params."""
    known = {key: typed(sweep.params[key]) for key in keys if key in sweep.params}
    return [known | _DEFAULTS.get(row["op"], {}) | row for row in sweep.rows]


def _mark(row: Row, keys: Sequence[str]) -> tuple[str, ...]:
    """0 and 0.0 are one value, and so are a missing one and null."""
    values = (row.get(key) for key in keys)
    return tuple(repr(1.0 * v) if is_number(v) else text_of(v) for v in values)


def _why_none(left: list[Row], right: list[Row], keys: Sequence[str]) -> str:
    for key in sorted(keys, key=lambda key: "." in key):
        if not {_mark(row, [key]) for row in left} & {_mark(row, [key]) for row in right}:
            one, other = (
                ", ".join(list(dict.fromkeys(text_of(row.get(key)) for row in rows))[:6])
                for rows in (left, right)
            )
            hint = f"--ignore {key} pairs them anyway"
            return f"the sweeps share no point: {key} is {one} in A, and {other} in B. {hint}"
    return "the sweeps share no point: each combines its keys in other ways"
