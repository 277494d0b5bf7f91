"""Rows as JSON lines and as CSV. What is read may have been edited, so it is checked."""

import csv
import io
import json
import math
import re

from orchestrator.engine.result import FIGURES, ROW_FORMAT, Row
from orchestrator.report.curves import is_number
from orchestrator.util.errors import UsageError

RESULTS_FILE = "results.jsonl"
_NEEDED = "point", "name", "op", "backend", "status", "time_us"
_OPTIONAL = (
    *FIGURES,
    *("error", "note", "noisy", "disturbed", "run_id"),
    *("device_model", "threads", "baseline", "baseline_name", "sparse_baseline"),
)


def line_of(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def rows_in(content: bytes, origin: str) -> list[Row]:
    try:
        lines = content.decode(json.detect_encoding(content)).split("\n")
    except UnicodeError as error:
        raise UsageError(f"{origin} is not text in UTF-8") from error
    return [_row(line, f"{origin}, line {at}") for at, line in enumerate(lines, 1) if line.strip()]


def _row(line: str, place: str) -> Row:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise UsageError(f"{place}: it is no row of results ({error})") from error
    if not isinstance(row, dict) or (missing := [key for key in _NEEDED if key not in row]):
        lack = f"it has no {missing[0]}" if isinstance(row, dict) else "it is no object"
        raise UsageError(f"{place}: it is no row of results ({lack})")
    for key in ("point", "format_version", *FIGURES):
        least = -math.inf if key == "time_saved" else -1e-9  # A sum of shares has its rounding.
        is_figure = is_number(value := row.get(key)) and least < value < math.inf
        if not is_figure and (value is not None or key == "point"):
            raise UsageError(f"{place}: {key} should be a number, and is {value!r}")
    for key in ("name", "status", "error", "note", "run_id"):
        if not isinstance(row.get(key), str if key in _NEEDED else str | None):
            raise UsageError(f"{place}: {key} should be a text, and is {row[key]!r}")
    if (row.get("format_version") or 0) > ROW_FORMAT:
        raise UsageError(f"{place}: format {row['format_version']} needs a later kernelsweep")
    return row | {key: None for key in _OPTIONAL if key not in row}


_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_csv(rows: list[Row]) -> bytes:
    text, keys = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text)
    writer.writerow(map(_cell, keys))
    writer.writerows([_cell(row.get(key)) for key in keys] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, str):  # A spreadsheet would run it, and an apostrophe stops that.
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return json.dumps(value) if isinstance(value, dict | list | bool) else value
