"""What MLflow has yet to be told, kept in the workdir. docs/results.md describes the format.

A running sweep has a journal there, and holds the lock of its key. So a journal whose lock is free
was left by a sweep that was killed or couldn't reach MLflow, and any later one can finish it.
"""

import contextlib
import dataclasses
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from orchestrator.tracking.records import RunRecord
from orchestrator.util import archive
from orchestrator.util.files import write_atomically
from orchestrator.util.keys import digest

FORMAT = 1
_ROOT = f"kernelsweep-outbox/v{FORMAT}"
_OPENING, _CLOSING = "opening.zip", "closing.zip"
_RECORD = TypeAdapter(RunRecord)


def waiting_results(workdir: Path) -> int:
    return sum(1 for _ in (workdir / _ROOT).glob("*/[0-9]*.zip"))


def _destination() -> str:
    """The URI itself may hold a password."""
    return digest(os.environ.get("MLFLOW_TRACKING_URI") or "")


@dataclass(frozen=True)
class Journal:
    """The folder with one command's undelivered runs."""

    folder: Path
    experiment: str
    opening: RunRecord

    @property
    def id(self) -> str:
        return digest(self.folder.name)[:32]

    def keep(self, point: int | None, record: RunRecord) -> None:
        """A point's record, or the one that closes the sweep. Raises OSError."""
        if not (self.folder / _OPENING).exists():
            self.begin()
        _write(self.folder / (_CLOSING if point is None else f"{point}.zip"), record, {})

    def begin(self) -> None:
        about = {"experiment": self.experiment, "destination": _destination()}
        _write(self.folder / _OPENING, self.opening, about)

    def points(self) -> list[int]:
        return sorted(int(p.stem) for p in self.folder.glob("*.zip") if p.stem.isdecimal())

    def record(self, point: int | None) -> RunRecord | None:
        """None if it is missing or damaged. The same command would make it again."""
        with contextlib.suppress(*archive.DAMAGE):
            return _read(self.folder / (_CLOSING if point is None else f"{point}.zip"))[0]
        return None

    def drop(self, point: int) -> None:
        (self.folder / f"{point}.zip").unlink(missing_ok=True)

    def end(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class Outbox(AbstractContextManager["Outbox"]):
    """A workdir's journals, as one sweep sees them."""

    def __init__(self, workdir: Path, sweep: str, on_wait: Callable[[], None]) -> None:
        """Waits while the same sweep runs in this workdir, and then keeps others waiting."""
        self._root, self._sweep = workdir / _ROOT, sweep
        self._own = self._root / f"{time.time_ns()}-{os.getpid()}-{sweep}"
        self._locks: int | None = None
        with contextlib.suppress(OSError):  # A full disk must not keep a sweep from starting.
            self._root.mkdir(parents=True, exist_ok=True)
            self._locks = os.open(self._root / "locks", os.O_RDWR | os.O_CREAT, 0o666)
        while not self._lock(sweep, fcntl.LOCK_EX):
            on_wait()
            time.sleep(0.2)

    def __exit__(self, *_: object) -> None:
        if self._locks is not None:
            os.close(self._locks)
            self._locks = None

    def journal(self, experiment: str, opening: RunRecord) -> Journal:
        journal = Journal(self._own, experiment, opening)
        with contextlib.suppress(OSError):
            journal.begin()
        return journal

    def leftovers(self) -> Generator[Journal, None, None]:
        """Those for the MLflow in force, oldest first. Each is locked while it is out."""
        for folder in sorted(self._root.glob("[0-9]*-*")) if self._locks is not None else ():
            sweep = folder.name.rpartition("-")[2]
            if folder == self._own or not self._lock(sweep, fcntl.LOCK_EX):
                continue
            try:
                if journal := _journal_in(folder):
                    yield journal
            finally:
                if sweep != self._sweep:
                    self._lock(sweep, fcntl.LOCK_UN)

    def _lock(self, sweep: str, how: int) -> bool:
        """A byte of one file for each sweep, so that no lock files pile up."""
        try:
            if self._locks is not None:
                flags = how if how == fcntl.LOCK_UN else how | fcntl.LOCK_NB
                fcntl.lockf(self._locks, flags, 1, int(digest(sweep)[:12], 16))
        except OSError as error:  # Some network file systems have no locks.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True


def _journal_in(folder: Path) -> Journal | None:
    try:
        opening, about = _read(folder / _OPENING)
        own = about["destination"] == _destination()
        return Journal(folder, about["experiment"], opening) if own else None
    except PermissionError:
        return None
    except archive.DAMAGE:
        shutil.rmtree(folder, ignore_errors=True)
        return None


def _write(path: Path, record: RunRecord, about: dict[str, str]) -> None:
    plain = _RECORD.dump_python(dataclasses.replace(record, files={}), mode="json")
    entry = {"format": FORMAT, "record": plain, **about}
    write_atomically(path, archive.packed(entry, record.files), durably=False)


def _read(path: Path) -> tuple[RunRecord, dict[str, Any]]:
    entry, files = archive.unpacked(path)
    return dataclasses.replace(_RECORD.validate_python(entry["record"]), files=files), entry
