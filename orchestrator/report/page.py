"""The report: one HTML file that needs no network."""

import base64
import functools
import gzip
import html
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.engine.result import Row
from orchestrator.report.charts import setting
from orchestrator.report.curves import break_evens, telling, text_of
from orchestrator.report.drawing import COLOURS, Chart

_HERE = Path(__file__).parent
_FIGURES = "sparsity", "time_us", "time_ci_us", "baseline_time_us", "speedup", "speedup_ci"


def page(name: str, rows: Sequence[Row], axes: Sequence[str], charts: Sequence[Chart]) -> bytes:
    keys = telling(rows, axes) or ["name"]
    columns = ["point", *keys, "status", *_FIGURES, "baseline_name", "noisy", "plan_used"]
    columns += ["error", "run_id"]
    columns = [key for key in dict.fromkeys(columns) if any(r.get(key) is not None for r in rows)]
    working, noisy = (sum(bool(row[key]) for row in rows) for key in ("time_us", "noisy"))
    notes = dict.fromkeys(n for row in rows if row["note"] for n in row["note"].split("; "))
    data = {
        "summary": [
            *setting(rows).splitlines(),
            f"{len(rows):,} points, of which {working:,} have a time and {noisy:,} are noisy.",
            *(f"Note: {note}." for note in list(notes)[:10]),
        ],
        "colours": COLOURS,
        "charts": charts,
        "keys": keys,
        "points": {"columns": columns, "rows": [[_cell(r.get(k)) for k in columns] for r in rows]},
        "breakEvens": _break_evens(rows, axes),
    }
    parts = {
        "PLOTLY": _plotly(),
        "DATA": _packed(json.dumps(data, default=vars, separators=(",", ":")).encode()),
        "SCRIPT": (_HERE / "page.js").read_text(encoding="utf-8"),
        "TITLE": html.escape(name),  # It comes last, since it is the user's text.
    }
    text = (_HERE / "page.html").read_text(encoding="utf-8")
    for key, value in parts.items():
        text = text.replace(f"@{key}@", value)
    return text.encode(errors="replace")


def _cell(value: object) -> object:
    return text_of(value) if isinstance(value, list | dict) else value


def _break_evens(rows: Sequence[Row], axes: Sequence[str]) -> dict[str, Any]:
    table = []
    for one in break_evens(rows, axes):
        interval = "{:.1%} to {:.1%}".format(*one.interval) if one.kind == "at" else None
        table.append([one.label or "kernel", str(one), interval])
    return {"columns": ["curve", "break-even sparsity", "95% interval"], "rows": table}


@functools.cache
def _plotly() -> str:
    """Importing the package would take a second."""
    spec = importlib.util.find_spec("plotly")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("a report needs plotly: install kernelsweep again")
    return _packed((Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes())


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 2, mtime=0)).decode()
