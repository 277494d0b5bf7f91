"""Chooses the results' folder, so that a sweep overwrites no results but its own."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.engine.result import Row
from orchestrator.report.jsonl import RESULTS_FILE, rows_in
from orchestrator.util.errors import UsageError
from orchestrator.util.files import writable_folder, write_atomically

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
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if _takes(descriptor) and _is_free(folder, {sweep, owner}, repeats):
                if folder != wanted:
                    warn(f"{wanted} has another sweep's results, so this one takes {folder}")
                with contextlib.suppress(OSError):  # A full disk is reported with the first row.
                    write_atomically(folder / _OWNER_FILE, owner.encode())
                yield folder
                return
        finally:
            os.close(descriptor)


def _candidates(wanted: Path) -> Iterator[Path]:
    """They lie inside a folder such as `.` or a container's volume, whose parent is not ours."""
    yield wanted
    is_top = Path.cwd().is_relative_to(wanted.resolve()) or os.path.ismount(wanted)
    stem = wanted / "results" if is_top or not os.access(wanted.parent, os.W_OK) else wanted
    yield from (Path(f"{stem}-{number}") for number in itertools.count(2))


def _takes(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems can't lock a folder.
        return not isinstance(error, BlockingIOError)
    return True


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
