"""Rows as CSV, in which a text stays a text."""

import csv
import io
import json
import re

from orchestrator.engine.result import Row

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
