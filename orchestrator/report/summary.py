"""The table with which a sweep ends."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from orchestrator.engine.result import Row
from orchestrator.report.curves import baseline_kind, label_of, shared
from orchestrator.report.text import abridged, plain_table, shown_time
from orchestrator.report.words import USUAL_SIZES, sizes_of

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
    shown = rows[:_MOST_ROWS]
    keys = {
        key: abridged(["" if row[key] is None else str(row[key]) for row in shown])
        for key in axes or (["op"] if rows[0]["mask"] == "none" else ["op", "mask"])
    }
    if any(sizes := _sizes(shown, axes)):
        keys["sizes"] = sizes
    extras = {
        header: cell
        for header, (cell, matters) in _EXTRAS.items()
        if any(matters(row) for row in rows)
    }
    is_sparse = any(row.get("sparse_baseline") for row in rows)
    if is_sparse or len(set(map(baseline_kind, rows)) - {None}) > 1:
        extras["against"] = lambda row: row["baseline_name"] or ""

    def cells(at: int, row: Row) -> Iterator[str]:
        time, speedup = row["time_us"], row["speedup"]
        yield from (column[at] for column in keys.values())
        yield from (row["status"], _share(row["sparsity"]), *(of(row) for of in extras.values()))
        yield from (shown_time(time), f"{row['time_ci_us'] / time:.1%}" if time else "")
        yield shown_time(row["baseline_time_us"])
        yield from (
            (f"{speedup:.2f}x", f"{row['speedup_ci'] / speedup:.1%}") if speedup else ("", "")
        )
        yield flags(row)

    times = "time µs", "±", "baseline µs" if is_sparse else "dense µs", "speedup", "±"
    headers = *keys, "status", "sparsity", *extras, *times, ""
    return plain_table([headers, *map(cells, range(len(shown)), shown)], is_figure=bool)


def _sizes(rows: list[Row], axes: list[str]) -> list[str]:
    """Those that really ran, unless the swept values say as much."""
    sizes = [sizes_of(row) for row in rows]
    same = shared(sizes, sizes[0])

    def is_told(row: Row, own: Row) -> bool:
        swept = [row[key] for key in axes]
        varying = [v for key, v in own.items() if key not in same and v not in swept]
        ran = [*own.values(), *own.get("shape", ())]
        asked = (row[key] for key in axes if key in USUAL_SIZES and row[key] not in (None, 1))
        return not varying and all(value in ran for value in asked)

    return [] if axes and all(map(is_told, rows, sizes)) else [label_of(own) for own in sizes]


def footnotes(rows: list[Row]) -> Iterator[str]:
    if len(rows) > _MOST_ROWS:
        yield f"{len(rows) - _MOST_ROWS} more rows are in results.csv."
    if any(row["noisy"] for row in rows):
        yield "noisy: measure.max_time ran out before measure.precision was reached."
    if any(row["disturbed"] for row in rows):
        yield "disturbed: other work kept the device busy. The same command measures these again."
    yield from (f"note: {note}." for note in notes(rows)[:_MOST_ROWS])


def notes(rows: Sequence[Row]) -> list[str]:
    """The most common is first. One that doesn't hold for all points says for how many."""
    found = Counter(note for row in rows if row["note"] for note in row["note"].split("; "))
    return [
        note + f" (at {points:,} of {len(rows):,} points)" * (points < len(rows))
        for note, points in found.most_common()
    ]


def flags(row: Row) -> str:
    return ", ".join(note for note in ("cached", "noisy", "disturbed") if row[note])


def _share(value: float) -> str:
    """Rounding must not make a mask look empty or full."""
    text = f"{value:.1%}"
    partly = 0 < round(value, 12) < 1  # Beyond the rounding error of a sum of shares.
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if partly else text
