"""results.jsonl, results.csv, and the trials and kernels of the points that have such files."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

from orchestrator.backends.base import SUMMARY_FILE
from orchestrator.files import write_atomically
from orchestrator.result import Row


class ResultFiles:
    """Rows are appended as they come, so a killed sweep leaves them, and sorted at the end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if len(self.rows) == 1:  # The folder may hold an earlier sweep's files.
            (self._folder / "results.csv").unlink(missing_ok=True)
            for path in self._folder.glob("trials/*"):
                if re.fullmatch(r"\d+\.(csv|t4\.json)", path.name):
                    path.unlink()
            for mark in self._folder.glob(f"kernels/*/{SUMMARY_FILE}"):
                if mark.parent.name.isdecimal():
                    shutil.rmtree(mark.parent)
        with (self._folder / "results.jsonl").open("ab" if len(self.rows) > 1 else "wb") as file:
            file.write(_line(row))

    def close(self) -> None:
        self.rows.sort(key=lambda row: row["point"])
        if self.rows:
            for name, content in self.contents().items():
                write_atomically(self._folder / name, content)

    def contents(self) -> dict[str, bytes]:
        return {"results.jsonl": b"".join(map(_line, self.rows)), "results.csv": as_csv(self.rows)}

    def add_trials(self, point: int, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            write_atomically(self._folder / "trials" / name.replace("trials", str(point)), content)

    def add_kernel(self, point: int, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            write_atomically(self._folder / "kernels" / str(point) / name, content)


def as_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict | list | bool) else value
