"""The table with which a sweep ends."""

from collections import Counter
from collections.abc import Callable, Iterator

from orchestrator.engine.result import Row
from orchestrator.report.curves import baseline_kind
from orchestrator.report.text import counted, plain_table, shown_time

_MOST_ROWS = 60
# Columns that appear once a row has something to say in them: the cell, and whether it has.
_EXTRAS: dict[str, tuple[Callable[[Row], str], Callable[[Row], bool]]] = {
    "by block": (
        lambda row: _share(row["block_sparsity"]),
        lambda row: abs(row["block_sparsity"] - row["sparsity"]) >= 5e-4,
    ),
    "skipped": (
        lambda row: _share(row["skipped_work"]),
        lambda row: abs(row["skipped_work"] - row["block_sparsity"]) >= 5e-4,
    ),
    "ran as": (
        lambda row: row["plan_used"] or "",
        lambda row: row["plan_used"] not in (None, "tiles", row["plan"]),
    ),
    "threads": (
        lambda row: str(row["threads"] or ""),
        lambda row: bool(row["disturbed"] and row["threads"]),
    ),
    "of roofline": (
        lambda row: f"{row['roofline_share']:.0%}" if row["roofline_share"] else "",
        lambda row: bool(row["roofline_share"]),
    ),
    "boxes": (lambda row: str(row["boxes"] or ""), lambda row: bool(row["boxes"])),
}


def table(rows: list[Row], axes: list[str]) -> str:
    if not axes:  # An op without a mask may have sizes of its own.
        masked = rows[0]["mask"] != "none"
        axes = ["op", "mask", *(["seq_len"] if rows[0]["seq_len"] else [])] if masked else ["op"]
    extras = {
        header: cell
        for header, (cell, matters) in _EXTRAS.items()
        if any(matters(row) for row in rows)
    }
    is_sparse = any(row.get("sparse_baseline") for row in rows)
    if is_sparse or len(set(map(baseline_kind, rows)) - {None}) > 1:
        extras["against"] = lambda row: row["baseline_name"] or ""

    def cells(row: Row) -> Iterator[str]:
        time, speedup = row["time_us"], row["speedup"]
        yield from ("" if row[axis] is None else str(row[axis]) for axis in axes)
        yield from (row["status"], _share(row["sparsity"]), *(of(row) for of in extras.values()))
        yield from (shown_time(time), f"{row['time_ci_us'] / time:.1%}" if time else "")
        yield shown_time(row["baseline_time_us"])
        yield from (
            (f"{speedup:.2f}x", f"{row['speedup_ci'] / speedup:.1%}") if speedup else ("", "")
        )
        yield flags(row)

    times = "time µs", "±", "baseline µs" if is_sparse else "dense µs", "speedup", "±"
    headers = *axes, "status", "sparsity", *extras, *times, ""
    return plain_table([headers, *map(cells, rows[:_MOST_ROWS])], is_figure=bool)


def footnotes(rows: list[Row]) -> Iterator[str]:
    if len(rows) > _MOST_ROWS:
        yield f"{len(rows) - _MOST_ROWS} more rows are in results.csv."
    if any(row["noisy"] for row in rows):
        yield "noisy: measure.max_time ran out before measure.precision was reached."
    if any(row["disturbed"] for row in rows):
        yield "disturbed: other work kept the device busy. The same command measures these again."
    notes = Counter(note for row in rows if row["note"] for note in row["note"].split("; "))
    for note, points in notes.most_common(_MOST_ROWS):
        where = "" if points == len(rows) else f" (at {counted(points, 'point')})"
        yield f"note: {note}{where}."


def flags(row: Row) -> str:
    return ", ".join(note for note in ("cached", "noisy", "disturbed") if row[note])


def _share(value: float) -> str:
    """Rounding must not make a mask look empty or full."""
    text = f"{value:.1%}"
    partly = 0 < round(value, 12) < 1  # Beyond the rounding error of a sum of shares.
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if partly else text
