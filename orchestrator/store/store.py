"""The cache on the driver's disk. docs/results.md describes its format."""

import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from orchestrator.backends.base import Build, Manifest
from orchestrator.errors import Failure
from orchestrator.files import write_atomically
from orchestrator.measure.records import Measurement
from orchestrator.result import Verdict
from orchestrator.store.records import Page, Winner

FORMAT = 1
T = TypeVar("T")

_BUILD: TypeAdapter[Manifest | Failure] = TypeAdapter(Manifest | Failure)
_MEASUREMENT = TypeAdapter(Measurement)
_VERDICT = TypeAdapter(Verdict)
_LOGBOOK = TypeAdapter(list[Page])
_WINNER = TypeAdapter(Winner)
_NOTHING: TypeAdapter[None] = TypeAdapter(None)
# What zipfile, json and pydantic raise for a damaged entry.
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, RuntimeError)


class Store:
    """An entry is one zip file, whose checksums turn any damage into a miss."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._root = folder / f"v{FORMAT}"
        self._warn = warn

    def build(self, key: str) -> Build | Failure | None:
        record, files = self._read("builds", key, _BUILD)
        return Build(record, files) if isinstance(record, Manifest) else record

    def put_build(self, key: str, build: Build | Failure) -> None:
        if isinstance(build, Build):
            self._write("builds", key, _BUILD, build.manifest, build.files)
        else:
            self._write("builds", key, _BUILD, build, {})

    def measurement(self, key: str, kind: str = "measurements") -> Measurement | None:
        """The database of costs is the kind `costs`."""
        return self._read(kind, key, _MEASUREMENT)[0]

    def put_measurement(self, key: str, found: Measurement, kind: str = "measurements") -> None:
        self._write(kind, key, _MEASUREMENT, found, {})

    def picture(self, key: str) -> bytes | None:
        return self._read("plans", key, _NOTHING)[1].get("plan.png")

    def put_picture(self, key: str, png: bytes) -> None:
        self._write("plans", key, _NOTHING, None, {"plan.png": png})

    def verdict(self, key: str) -> Verdict | None:
        return self._read("verdicts", key, _VERDICT)[0]

    def put_verdict(self, key: str, verdict: Verdict) -> None:
        self._write("verdicts", key, _VERDICT, verdict, {})

    def drop_verdict(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._path("verdicts", key).unlink()

    def logbook(self, key: str) -> list[Page]:
        return self._read("logbooks", key, _LOGBOOK)[0] or []

    def put_logbook(self, key: str, pages: list[Page]) -> None:
        self._write("logbooks", key, _LOGBOOK, pages, {})

    def winners(self, family: str) -> list[Winner]:
        paths = sorted(self._path("winners", family).parent.glob(f"{family}-*.zip"))
        return [found for path in paths if (found := self._read("winners", path.stem, _WINNER)[0])]

    def put_winner(self, family: str, key: str, winner: Winner) -> None:
        self._write("winners", f"{family}-{key}", _WINNER, winner, {})

    def _path(self, kind: str, key: str) -> Path:
        return self._root / kind / key[:2] / f"{key}.zip"

    def _read(
        self, kind: str, key: str, adapter: TypeAdapter[T]
    ) -> tuple[T | None, dict[str, bytes]]:
        path = self._path(kind, key)
        try:
            with zipfile.ZipFile(path) as archive:
                entry = json.loads(archive.read("entry.json"))
                if (entry["format"], entry["key"]) != (FORMAT, key):
                    raise ValueError("it is another entry")
                files = {name: archive.read(f"files/{name}") for name in entry["files"]}
            return adapter.validate_python(entry["record"]), files
        except (FileNotFoundError, NotADirectoryError):
            return None, {}
        except _DAMAGE:
            self._warn(f"{path} is damaged, and will be made again")
            return None, {}

    def _write(
        self, kind: str, key: str, adapter: TypeAdapter[T], record: T, files: dict[str, bytes]
    ) -> None:
        plain = adapter.dump_python(record, mode="json")
        entry = {"format": FORMAT, "key": key, "record": plain, "files": list(files)}
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("entry.json", json.dumps(entry))
            for name, data in files.items():
                archive.writestr(f"files/{name}", data)
        try:
            write_atomically(self._path(kind, key), content.getvalue())
        except OSError as error:
            self._warn(f"cannot write to the cache in {self._root}: {error.strerror}")
