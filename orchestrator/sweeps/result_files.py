"""The results' folder, in which a sweep overwrites no results but its own, and its files."""

import contextlib
import itertools
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.engine.result import Row
from orchestrator.export.standalone import SUMMARY_FILE
from orchestrator.report.rows import RESULTS_FILE, as_csv, line_of, rows_in
from orchestrator.runtime.package import MANIFEST_FILE
from orchestrator.util.errors import UsageError
from orchestrator.util.files import locked_folder, writable_folder, write_atomically

_OWNER_FILE = ".kernelsweep"  # The key of the sweep that writes to the folder.
_WITH_KERNELS = " with kernels"


@contextlib.contextmanager
def own_folder(
    wanted: Path,
    sweep: str,
    kernels: bool,
    repeats: Callable[[list[Row]], bool],
    warn: Callable[[str], None],
) -> Iterator[Path]:
    """The first of FOLDER, FOLDER-2 and so on that is not in use and has nothing to lose.

    `sweep` is the sweep's key, and `kernels` whether it writes every point's kernel. `repeats`
    says whether it will give these rows of its earlier run again.
    """
    wanted, owner = Path(os.path.abspath(wanted)), sweep + _WITH_KERNELS * kernels
    for name in _candidates(wanted):
        folder = writable_folder(name, "the results' folder")
        with locked_folder(folder, wait=False) as is_ours:
            if is_ours and _is_free(folder, {sweep, owner}, repeats):
                if folder != wanted:
                    warn(f"{wanted} has another sweep's results, so this one takes {folder}")
                with contextlib.suppress(OSError):  # A full disk is reported with the first row.
                    write_atomically(folder / _OWNER_FILE, owner.encode())
                yield folder
                return


def _candidates(wanted: Path) -> Iterator[Path]:
    """They lie inside a folder such as `.` or a container's volume, whose parent is not ours."""
    yield wanted
    is_top = Path.cwd().is_relative_to(wanted.resolve()) or os.path.ismount(wanted)
    stem = wanted / "results" if is_top or not os.access(wanted.parent, os.W_OK) else wanted
    yield from (Path(f"{stem}-{number}") for number in itertools.count(2))


def _is_free(folder: Path, owners: set[str], repeats: Callable[[list[Row]], bool]) -> bool:
    results = folder / RESULTS_FILE
    if not (results.exists() or (folder / "results.csv").exists()):
        return True
    try:
        if (folder / _OWNER_FILE).read_text(errors="replace") not in owners:
            return False
        has_ended = (folder / "timesheet.json").exists()
        return not has_ended or repeats(rows_in(results.read_bytes(), str(results)))
    except (OSError, UsageError):
        return False


class ResultFiles:
    """Rows are appended as they come, so a killed sweep leaves them, and sorted at the end."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = folder, warn
        self._size: int | None = None  # Of the whole lines so far.
        self._lock, self._closed = threading.Lock(), False

    def add(self, rows: list[Row]) -> None:
        with self._lock:
            try:
                if rows and not self._closed:
                    self._append(b"".join(map(line_of, rows)))
            except OSError as error:
                self._warn(cannot_write(self.folder, error))

    def close(self) -> None:
        """No more rows are added, so that the sorted tables can take their place."""
        with self._lock:
            self._closed = True

    def _append(self, lines: bytes) -> None:
        if self._size is None:
            self._clear()
            self._size = 0
        with (self.folder / RESULTS_FILE).open("ab", buffering=0) as file:
            try:
                while lines[file.tell() - self._size :]:
                    file.write(lines[file.tell() - self._size :])
                self._size += len(lines)
            finally:
                file.truncate(self._size)  # A full disk leaves no half line.

    def _clear(self) -> None:
        """The folder may hold an earlier sweep's files."""
        for name in (RESULTS_FILE, "results.csv", "timesheet.json"):
            (self.folder / name).unlink(missing_ok=True)
        for path in self.folder.glob("trials/*"):
            if re.fullmatch(r"\d+\.(csv|t4\.json)", path.name):
                path.unlink()
        for kernel in self.folder.glob("kernels/*"):
            is_ours = (kernel / SUMMARY_FILE).exists() or (kernel / MANIFEST_FILE).exists()
            if is_ours and kernel.name.isdecimal():
                shutil.rmtree(kernel)


def tables(rows: list[Row]) -> dict[str, bytes]:
    return {RESULTS_FILE: b"".join(map(line_of, rows)), "results.csv": as_csv(rows)}


def write_tables(folder: Path, rows: list[Row], further: dict[str, bytes]) -> str | None:
    """Returns why it couldn't."""
    try:
        for name, content in (tables(rows) | further).items() if rows else ():
            write_atomically(folder / name, content)
    except OSError as error:
        return cannot_write(folder, error)
    return None


def cannot_write(folder: Path, error: OSError) -> str:
    return f"cannot write the results to {folder}: {error.strerror}"
