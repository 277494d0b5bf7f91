"""A comparison as JSON, and that as a table or as Markdown."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from orchestrator.report.compare.differences import Differences
from orchestrator.report.compare.verdicts import Verdict, Word, is_regression
from orchestrator.report.text import (
    abridged_names,
    counted,
    plain_table,
    shortened,
    shown_time,
    visible,
)
from orchestrator.tracking.sweeps import Sweep

FORMAT = 1
WORDS: tuple[str, ...] = get_args(Word)
_MOST_ROWS, _MOST_VALUES, _LONGEST_TEXT = 60, 3, 90
_HEADERS = "point", "A µs", "B µs", "change", "99% interval", "verdict", "source", "note"
Comparison = dict[str, Any]


def comparison(
    sweeps: Sequence[Sweep],
    verdicts: Sequence[Verdict],
    found: Differences,
    noise: float,
    threshold: float,
) -> Comparison:
    points = []
    for place, verdict in enumerate(verdicts):
        sides = {"a": verdict.pair.a, "b": verdict.pair.b}
        keys = "point", "run_id", "status", "time_us", "time_ci_us", "baseline_time_us", "samples"
        points.append(
            {
                "name": verdict.pair.label,
                "verdict": verdict.word,
                "regression": is_regression(verdict, threshold),
                "change": verdict.change,
                "interval": verdict.interval,
                "note": verdict.note or None,
                **{side: row and {key: row[key] for key in keys} for side, row in sides.items()},
                "source_changed": found.changed.get(place),
                "source_diff": found.diffs.get(place),
            }
        )
    counts = Counter(verdict.word for verdict in verdicts)
    return {
        "format_version": FORMAT,
        **{
            side: {"name": s.name, "run_id": s.run_id} for side, s in zip("ab", sweeps, strict=True)
        },
        "threshold": threshold,
        "noise": noise,
        "counts": {word: counts[word] for word in get_args(Word)},
        "regressions": sum(point["regression"] for point in points),
        "differences": [
            {"key": key, "a": a, "b": b, "points": count}
            for (key, a, b), count in found.values.items()
        ],
        "caveats": found.caveats,
        "points": points,
    }


def as_table(found: Comparison, diffs: bool) -> str:
    lines = [*_heading(found), plain_table(_cells(found), _HEADERS[1:5].__contains__)]
    if others := list(_differences(found, diffs)):
        lines += ["What differs:", *(f"  {line}" for line in others), ""]
    lines += [f"{p['name']}:\n{p['source_diff']}" for p in _with_diffs(found) if diffs]
    return visible("\n".join([*lines, *_ending(found)]))


def as_markdown(found: Comparison, diffs: bool) -> str:
    headers, *rows = _cells(found)
    table = [f"| {' | '.join(map(_escaped, row))} |" for row in (headers, *rows)]
    table.insert(1, "|" + " --- |" * len(headers))
    parts = ["\n".join(f"- {_escaped(line)}" for line in _heading(found)), "\n".join(table)]
    if others := list(_differences(found, diffs)):
        parts += ["What differs:", "\n".join(f"- {_escaped(line)}" for line in others)]
    for point in _with_diffs(found) if diffs else ():
        parts.append(f"{_escaped(point['name'])}:\n\n`````diff\n{point['source_diff']}`````")
    return visible("\n\n".join([*parts, *map(_escaped, _ending(found))]))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*|<\[]|(?<!\w)_)", r"\\\1", text)


def _short(text: str) -> str:
    return shortened(" ".join(text.split()), _LONGEST_TEXT)


def _heading(found: Comparison) -> Iterator[str]:
    for side in "ab":
        run = found[side]["run_id"]
        yield f"{side.upper()}: {found[side]['name']}" + (f" ({run[:8]})" if run else "")


def _with_diffs(found: Comparison) -> list[dict[str, Any]]:
    return [point for point in found["points"] if point["source_diff"]]


def _cells(found: Comparison) -> list[Sequence[str]]:
    """Of a long table, the rows that matter most. Empty columns are left out."""
    points = found["points"]
    if len(points) > _MOST_ROWS:
        points = sorted(points, key=lambda p: (WORDS.index(p["verdict"]), -abs(p["change"] or 0)))
    rows: list[Sequence[str]] = [_HEADERS]
    points = points[:_MOST_ROWS]
    for point, name in zip(points, abridged_names([p["name"] for p in points]), strict=True):
        rows.append(
            (
                name,
                *(shown_time(point[side] and point[side]["time_us"]) for side in "ab"),
                "" if point["change"] is None else f"{point['change']:+.1%}",
                "{:+.1%} to {:+.1%}".format(*point["interval"]) if point["interval"] else "",
                point["verdict"].upper() if point["regression"] else point["verdict"],
                "changed" if point["source_changed"] else "",
                _short(point["note"] or ""),
            )
        )
    columns = (column for column in zip(*rows, strict=True) if any(column[1:]))
    return list(zip(*columns, strict=True))


def _differences(found: Comparison, diffs: bool) -> Iterator[str]:
    paired = sum(bool(point["a"] and point["b"]) for point in found["points"])
    by_key = defaultdict(list)
    for one in found["differences"]:
        by_key[one["key"]].append(one)
    for key, changes in sorted(by_key.items(), key=lambda item: item[0].startswith("kernel.")):
        points = sum(change["points"] for change in changes)
        texts = [f"{_short(change['a'])} → {_short(change['b'])}" for change in changes]
        listed = ", ".join(texts[:_MOST_VALUES] + ["…"] * (len(texts) > _MOST_VALUES))
        yield f"{key}: {listed}" + f" (at {counted(points, 'point')})" * (points < paired)
    if changed := sum(bool(point["source_changed"]) for point in found["points"]):
        hint = "; --diff shows how" * (not diffs)
        yield f"the kernel's source (at {counted(changed, 'point')}{hint})"


def _ending(found: Comparison) -> Iterator[str]:
    if (more := len(found["points"]) - _MOST_ROWS) > 0:
        yield f"--format json has {counted(more, 'more point')}."
    yield from (f"note: {caveat}." for caveat in found["caveats"])
    counts = ", ".join(f"{count} {word}" for word, count in found["counts"].items() if count)
    yield f"{counts}. The noise between runs is taken as {found['noise']:.1%}."
    limit = f"{found['threshold'] * 100:g}%"
    if found["regressions"]:
        yield f"{counted(found['regressions'], 'regression')}: broken, or slower by over {limit}."
    else:
        yield f"No point is broken, or clearly slower by over {limit}."
