"""How far a sweep has got, as a file that another terminal and the next command can read."""

import contextlib
import platform
import time
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from orchestrator.util.files import write_atomically

EVERY_S = 2
_SILENT_S = 30  # A sweep that hasn't written for so long has ended.
_MOST_FILES = 100
_FOLDER = "kernelsweep-cache/status"


class DeviceStatus(BaseModel):
    """One device that the sweep has used."""

    host: str
    model: str
    jobs: int
    busy: float  # The share of the time since the sweep took it.


class SweepStatus(BaseModel):
    """Times are seconds since 1970. A file in another format is passed over."""

    format_version: Literal[1] = 1
    name: str
    run_id: str | None
    folder: str
    host: str
    pid: int
    started: float
    updated: float
    state: Literal["running", "logging", "finished", "stopped"]
    total: int
    is_planned: bool  # Until then, `total` is a bound.
    ok: int
    cached: int
    failed: int
    unsupported: int
    waiting_for_mlflow: int
    seconds_left: float | None
    first_unfinished: int  # The point at which the same command goes on.
    devices: list[DeviceStatus]

    @property
    def left(self) -> int:
        return self.total - self.ok - self.failed - self.unsupported

    @property
    def is_alive(self) -> bool:
        if self.state in ("finished", "stopped") or time.time() - self.updated > _SILENT_S:
            return False
        return self.host != platform.node() or psutil.pid_exists(self.pid)

    def write(self, workdir: Path, sweep: str) -> None:
        with contextlib.suppress(OSError):  # A full disk has its warnings already.
            content = self.model_dump_json().encode()
            write_atomically(workdir / _FOLDER / f"{sweep}.json", content, durably=False)


def status_of(workdir: Path, sweep: str) -> SweepStatus | None:
    return _read(workdir / _FOLDER / f"{sweep}.json")


def all_statuses(workdir: Path) -> list[SweepStatus]:
    """The last to be started comes first."""
    found = filter(None, map(_read, (workdir / _FOLDER).glob("*.json")))
    return sorted(found, key=lambda status: -status.started)


def drop_oldest(workdir: Path) -> None:
    with contextlib.suppress(OSError):
        paths = sorted((workdir / _FOLDER).glob("*.json"), key=lambda path: path.stat().st_mtime)
        for path in paths[:-_MOST_FILES]:
            path.unlink()


def _read(path: Path) -> SweepStatus | None:
    try:
        return SweepStatus.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
