"""The report: one HTML file that needs no network."""

import base64
import functools
import gzip
import html
import importlib.util
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.engine.result import Row
from orchestrator.report import words
from orchestrator.report.curves import BreakEven, shared, telling, text_of
from orchestrator.report.drawing import COLOURS, DASHES, GREY, PALE, Chart, legend
from orchestrator.report.summary import notes
from orchestrator.report.text import percent

_HERE = Path(__file__).parent
_FIGURES = "speedup", "speedup_ci", "time_us", "time_ci_us", "baseline_time_us", "sparsity"
_REMARKS = "status", "baseline_name", "noisy", "plan_used", "error", "note", "run_id"
_MOST_NOTES = 10


def page(
    name: str,
    rows: Sequence[Row],
    axes: Sequence[str],
    charts: Sequence[Chart],
    crossings: Sequence[BreakEven],
) -> bytes:
    columns = dict.fromkeys(["point", *(telling(rows, axes) or ["name"]), *_FIGURES, *_REMARKS])
    working, noisy = (sum(bool(row[key]) for row in rows) for key in ("time_us", "noisy"))
    setting, remarks = ", ".join(words.setting(rows)), notes(rows)
    data = {
        "setting": setting,
        "summary": [
            f"{len(rows):,} points, of which {working:,} have a time and {noisy:,} are noisy.",
            *(f"Note: {note}." for note in remarks[:_MOST_NOTES]),
            *["The table of points has further notes."] * (len(remarks) > _MOST_NOTES),
        ],
        "looks": {"colours": COLOURS, "grey": GREY, "pale": PALE, "dashes": DASHES},
        "shared": {key: _cell(value) for key, value in shared(rows, rows[0]).items()},
        "charts": [vars(chart) | {"legend": legend(chart.panels)} for chart in charts],
        "points": _table(rows, list(columns), axes),
        "breakEvens": _break_evens(crossings),
    }
    parts = {
        "PLOTLY": _plotly(),
        "DATA": _packed(json.dumps(data, default=_fields, separators=(",", ":")).encode()),
        "SCRIPT": (_HERE / "page.js").read_text(encoding="utf-8"),
        "TITLE": html.escape(name),  # It comes last, since it is the user's text.
    }
    text = (_HERE / "page.html").read_text(encoding="utf-8")
    for key, value in parts.items():
        text = text.replace(f"@{key}@", value)
    return text.encode(errors="replace")


def chart_names(content: bytes) -> list[str]:
    """Of a page that was written earlier. Any other file has none."""
    packed = re.search(rb'id="data">([^<]*)<', content)
    try:
        data = json.loads(gzip.decompress(base64.b64decode(packed[1] if packed else b"")))
        return [str(chart["name"]) for chart in data["charts"]]
    except (ValueError, OSError, EOFError, KeyError, TypeError, zlib.error):
        return []


def _fields(part: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if value is not None}


def _cell(value: object) -> object:
    return text_of(value) if isinstance(value, list | dict) else value


def _table(rows: Sequence[Row], columns: list[str], axes: Sequence[str] = ()) -> dict[str, Any]:
    """The axes that are no columns come after those, for the filter alone."""
    columns = [key for key in columns if any(row.get(key) is not None for row in rows)]
    keys = list(dict.fromkeys([*columns, *axes]))
    cells = [[_cell(row.get(key)) for key in keys] for row in rows]
    return {"columns": columns, "keys": keys, "rows": cells}


def _break_evens(crossings: Sequence[BreakEven]) -> dict[str, Any]:
    rows = [
        one.name
        | {"break-even sparsity": str(one)}
        | {"95% interval": " to ".join(map(percent, one.interval)) if one.kind == "at" else None}
        for one in crossings
    ]
    keys = dict.fromkeys(key for one in crossings for key in one.name)
    return _table(rows, [*keys, "break-even sparsity", "95% interval"])


@functools.cache
def _plotly() -> str:
    """Importing the package would take a second."""
    spec = importlib.util.find_spec("plotly")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("a report needs plotly: install kernelsweep again")
    return _packed((Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes())


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 2, mtime=0)).decode()
