"""The results' folder: results.jsonl, results.csv, and the trials and kernels of points."""

import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from orchestrator.engine.result import Row
from orchestrator.export.standalone import SUMMARY_FILE
from orchestrator.report.artifacts import Artifacts
from orchestrator.report.cells import as_csv
from orchestrator.report.jsonl import RESULTS_FILE, line_of
from orchestrator.runtime.package import MANIFEST_FILE
from orchestrator.util.files import write_atomically


class ResultFiles:
    """Rows are appended as they come, so a killed sweep leaves them, and sorted at the end."""

    def __init__(self, folder: Path, warn: Callable[[str], None], kernels: bool = False) -> None:
        """With `kernels`, each point's whole package is written too."""
        self._folder, self._warn, self._kernels = folder, warn, kernels
        self._size: int | None = None  # Of the whole lines so far.
        self._lock, self._closed = threading.Lock(), False
        self.failure: str | None = None  # Why the closed files aren't whole.

    def add(self, row: Row, artifacts: Artifacts) -> None:
        point = str(row["point"])
        files = {
            f"trials/{n.replace('trials', point)}": data for n, data in artifacts.trials.items()
        }
        kernel = artifacts.package if self._kernels else artifacts.kernel
        files |= {f"kernels/{point}/{name}": data for name, data in kernel.items()}
        with self._lock:
            if self._closed:
                return
            try:
                self._append(line_of(row))
                for name, content in files.items():
                    write_atomically(self._folder / name, content)
            except OSError as error:
                self._warn(self._cannot(error))
                self.failure = self.failure or (self._cannot(error) if files else None)

    def close(self, rows: list[Row], further: dict[str, bytes]) -> dict[str, bytes]:
        """Returns the files."""
        files = {RESULTS_FILE: b"".join(map(line_of, rows)), "results.csv": as_csv(rows)} | further
        with self._lock:
            self._closed = True
            try:
                for name, content in files.items() if rows else ():
                    write_atomically(self._folder / name, content)
            except OSError as error:
                self.failure = self._cannot(error)
        return files

    def _append(self, line: bytes) -> None:
        if self._size is None:
            self._clear()
            self._size = 0
        with (self._folder / RESULTS_FILE).open("ab", buffering=0) as file:
            try:
                while line[file.tell() - self._size :]:
                    file.write(line[file.tell() - self._size :])
                self._size += len(line)
            finally:
                file.truncate(self._size)  # A full disk leaves no half line.

    def _clear(self) -> None:
        """The folder may hold an earlier sweep's files."""
        for name in (RESULTS_FILE, "results.csv", "timesheet.json"):
            (self._folder / name).unlink(missing_ok=True)
        for path in self._folder.glob("trials/*"):
            if re.fullmatch(r"\d+\.(csv|t4\.json)", path.name):
                path.unlink()
        for kernel in self._folder.glob("kernels/*"):
            is_ours = (kernel / SUMMARY_FILE).exists() or (kernel / MANIFEST_FILE).exists()
            if is_ours and kernel.name.isdecimal():
                shutil.rmtree(kernel)

    def _cannot(self, error: OSError) -> str:
        return f"cannot write the results to {self._folder}: {error.strerror}"
