"""The cache on the driver's disk. docs/results.md describes its format."""

import contextlib
import functools
import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from orchestrator.backends.dependencies import Dependencies, file_digest
from orchestrator.kernels.common.space import Params
from orchestrator.masks.mask import Mask, Pair
from orchestrator.measure.records import Measurement, Timing
from orchestrator.planning.planners import Layout, Plan
from orchestrator.runtime.build import Build, Manifest
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.store.epochs import Epoch
from orchestrator.store.winners import Winner
from orchestrator.util import archive
from orchestrator.util.errors import Failure
from orchestrator.util.files import write_atomically


@dataclass(frozen=True)
class TrialRecord:
    """One entry of a search's study."""

    planner: str  # Its key.
    params: Params  # As they were proposed.
    trial: Trial


FORMAT = 1
FOLDER = "kernelsweep-cache"

_MEASUREMENT = TypeAdapter(Measurement)
_RECORDS: dict[str, TypeAdapter[Any]] = {
    "builds": TypeAdapter(Manifest | Failure),
    "dependencies": TypeAdapter(dict[str, str]),
    "measurements": _MEASUREMENT,
    "screenings": _MEASUREMENT,
    "costs": _MEASUREMENT,
    "logbooks": TypeAdapter(list[TrialRecord]),  # The studies.
    "winners": TypeAdapter(Winner),
    "plans": TypeAdapter(None),
    "masks": TypeAdapter(tuple[Pair, Pair]),  # Of rules: the shape and the block.
    "tables": TypeAdapter(Layout),
    "verdicts": TypeAdapter(Verdict),
}
KINDS = tuple(_RECORDS)
# A refresh measures these again. It keeps the costs, so that it measures the same plans.
_TIMED = "measurements", "screenings", "logbooks", "verdicts"
_REPORTED = "measurements", "verdicts"  # A retry measures the noisy ones of these again.

# A sweep writes each of these once, so they may reach the disk in any order.
_DEFERRED = "builds", "measurements", "screenings", "costs", "plans", "tables", "verdicts"
_MOST_DEFERRED_BYTES, _RECORD_BYTES = 2**28, 2**13  # Past that, the caller does its own writing.
_SHARE_BYTES = 2**21  # Less is not worth a further writer.


class Entry(NamedTuple):
    """What is to be written to one file."""

    path: str
    kind: str
    key: str
    record: Any
    files: dict[str, bytes]

    @property
    def size(self) -> int:
        return _RECORD_BYTES + sum(map(len, self.files.values()))


def write_entries(entries: Iterable[Entry]) -> set[str]:
    """Returns the warnings."""
    warnings = set()
    for name, kind, key, record, files in entries:
        plain, path = _RECORDS[kind].dump_python(record, mode="json"), Path(name)
        content = archive.packed({"format": FORMAT, "key": key, "record": plain}, files)
        try:
            write_atomically(path, content, durably=False)
        except OSError as error:
            warnings.add(f"cannot write to the cache in {path.parents[2]}: {error.strerror}")
    return warnings


class Store:
    """An entry is one archive. A damaged one is a miss, as is one that the epoch doubts."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.root = folder / f"v{FORMAT}"
        self.epoch = Epoch()
        self._warn = warn
        self._current: dict[str, bool] = {"": True}  # By the keys of dependencies.
        self._file_digest = functools.cache(file_digest)
        self.defers_writes = False  # If so, its owner must take them from `deferred`.
        self._deferred: dict[str, Entry] = {}  # By their paths.
        self._deferred_bytes, self._counting = 0, threading.Lock()

    def build(self, key: str) -> Build | Failure | None:
        record, files = self._read("builds", key)
        return Build(record, files) if isinstance(record, Manifest) else record

    def put_build(self, key: str, build: Build | Failure) -> None:
        if isinstance(build, Build):
            self._write("builds", key, build.manifest, build.files)
        else:
            self._write("builds", key, build, {})

    def put_dependencies(self, dependencies: Dependencies) -> None:
        if not self._is_current(dependencies.key):
            self._write("dependencies", dependencies.key, dependencies.as_on_driver(), {})
            self._current[dependencies.key] = True

    def measurement(self, key: str, kind: str = "measurements") -> Measurement | None:
        """The database of costs is the kind `costs`."""
        found: Measurement | None = self._read(kind, key)[0]
        return found

    def put_measurement(self, key: str, found: Measurement, kind: str = "measurements") -> None:
        self._write(kind, key, found, {})

    def picture(self, key: str) -> bytes | None:
        return self._read("plans", key)[1].get("plan.png")

    def put_picture(self, key: str, png: bytes) -> None:
        self._write("plans", key, None, {"plan.png": png})

    def tables(self, key: str) -> tuple[Layout, bytes] | None:
        """Of a candidate that has won, as an .npz file."""
        layout, files = self._read("tables", key)
        return (layout, files["tables.npz"]) if layout else None

    def put_tables(self, key: str, plan: Plan) -> None:
        self._write("tables", key, plan.layout, {"tables.npz": archive.npz(plan.tables)})

    def mask(self, key: str) -> Mask | None:
        sides, files = self._read("masks", key)
        arrays = {name: np.load(io.BytesIO(content)) for name, content in files.items()}
        return Mask.unpacked(sides[0], sides[1], arrays) if sides else None

    def put_mask(self, key: str, mask: Mask) -> None:
        files = {name: archive.npy(array) for name, array in mask.packed().items()}
        self._write("masks", key, (mask.shape, mask.block), files)

    def verdict(self, key: str) -> Verdict | None:
        found: Verdict | None = self._read("verdicts", key)[0]
        trials = (found.winner, *found.trials) if found else ()
        return found if all(self._is_current(trial.dependencies_key) for trial in trials) else None

    def put_verdict(self, key: str, verdict: Verdict) -> None:
        self._write("verdicts", key, verdict, {})

    def drop_verdict(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path("verdicts", key))

    def study(self, key: str) -> list[TrialRecord]:
        records = self._read("logbooks", key)[0] or []
        return [record for record in records if self._is_current(record.trial.dependencies_key)]

    def put_study(self, key: str, records: list[TrialRecord]) -> None:
        self._write("logbooks", key, records, {})

    def winners(self, family: str) -> list[Winner]:
        paths = sorted(Path(self._path("winners", family)).parent.glob(f"{family}-*.zip"))
        found = (self._read("winners", path.stem)[0] for path in paths)
        return [one for one in found if one and self._is_current(one.dependencies_key)]

    def put_winner(self, family: str, key: str, winner: Winner) -> None:
        self._write("winners", f"{family}-{key}", winner, {})

    def state(self, kind: str, key: str) -> Literal["good", "failure", "damaged"]:
        """Looking doesn't count as a use."""
        try:
            return "failure" if _failed(self._opened(kind, key, used=False)[0]) else "good"
        except archive.DAMAGE:
            return "damaged"

    @contextlib.contextmanager
    def deferred(self, writers: int) -> Iterator[list[list[Entry]]]:
        """A share of the deferred entries for each writer. They are read from memory meanwhile."""
        entries = list(self._deferred.values())
        count = min(writers, -(-self._deferred_bytes // _SHARE_BYTES), len(entries))
        yield [entries[share::count] for share in range(count)]
        with self._counting:
            for entry in entries:
                if self._deferred.get(entry.path) is entry:
                    self._deferred_bytes -= self._deferred.pop(entry.path).size

    def write_deferred(self) -> None:
        with self.deferred(1) as shares:
            for share in shares:
                self._write_now(share)

    def _is_current(self, key: str) -> bool:
        """Whether the files that a compiler read are unchanged. Without their list, they aren't.

        Verdicts, studies and winners need this: their keys are known before any source is.
        """
        if key not in self._current:
            files = self._read("dependencies", key)[0]
            self._current[key] = files is not None and all(
                self._file_digest(path) == content for path, content in files.items()
            )
        return self._current[key]

    def _path(self, kind: str, key: str) -> str:
        return f"{self.root}/{kind}/{key[:2]}/{key}.zip"

    def _read(self, kind: str, key: str) -> tuple[Any, dict[str, bytes]]:
        if entry := self._deferred.get(self._path(kind, key)):
            return entry.record, entry.files
        try:
            record, files, written = self._opened(kind, key, used=True)
        except (FileNotFoundError, NotADirectoryError):
            return None, {}
        except archive.DAMAGE:
            self._warn(f"{self._path(kind, key)} is damaged, and will be made again")
            return None, {}
        poor = _failed(record) or (kind in _REPORTED and _is_noisy(record))
        if (kind in _TIMED or poor) and self.epoch.doubts(written, poor):
            return None, {}
        if kind == "logbooks" and self.epoch.doubts(written, poor=True):
            return [record for record in record if not _failed(record.trial.outcome)], {}
        return record, files

    def _opened(self, kind: str, key: str, used: bool) -> tuple[Any, dict[str, bytes], int]:
        """With the time of its writing."""
        with open(self._path(kind, key), "rb") as file:
            stat = os.fstat(file.fileno())
            entry, files = archive.unpacked(file)
            with contextlib.suppress(OSError):  # Pruning goes by it, and mounts seldom keep it.
                read_ns = time.time_ns() if used else stat.st_atime_ns
                os.utime(file.fileno(), ns=(read_ns, stat.st_mtime_ns))
        if (entry["format"], entry["key"]) != (FORMAT, key):
            raise ValueError("it is another entry")
        return _RECORDS[kind].validate_python(entry["record"]), files, stat.st_mtime_ns

    def _write(self, kind: str, key: str, record: object, files: dict[str, bytes]) -> None:
        entry = Entry(self._path(kind, key), kind, key, record, files)
        has_room = self._deferred_bytes < _MOST_DEFERRED_BYTES or entry.path in self._deferred
        if not (self.defers_writes and kind in _DEFERRED and has_room):
            return self._write_now([entry])
        with self._counting:
            earlier, self._deferred[entry.path] = self._deferred.get(entry.path), entry
            self._deferred_bytes += entry.size - (earlier.size if earlier else 0)

    def _write_now(self, entries: list[Entry]) -> None:
        for warning in write_entries(entries):
            self._warn(warning)


def _is_noisy(record: Measurement | Verdict) -> bool:
    if isinstance(record, Verdict):
        return record.is_noisy
    return any(isinstance(outcome, Timing) and outcome.noisy for outcome in record.outcomes)


def _failed(record: object) -> bool:
    if isinstance(record, Measurement):
        return any(map(_failed, record.outcomes))
    return isinstance(record.failure if isinstance(record, Verdict) else record, Failure)
