"""Passes the large files of builds from node to node, through Ray's object store.

The node that has built a file keeps it in its store. The driver gets it once, for the cache. A job
that needs it then has only a reference, and its node fetches the file from where it was built.
"""

import asyncio
import hashlib
from typing import Any, NamedTuple

import ray

from orchestrator.engine.jobs import Files

_MOST_BYTES = 2**30  # That a sweep keeps in the stores of all nodes together.
_FETCH_S = 2  # The node that has a file may be cut off, which Ray takes long to notice.


class StoredFile(NamedTuple):
    """A file in the store of the node that has built it."""

    digest: bytes
    size: int
    reference: Any


class FileLostError(Exception):
    """A job's node could not fetch one of its files, so the driver must send them."""


def store(files: Files) -> list[StoredFile]:
    return [StoredFile(_digest(file), len(file), ray.put(file)) for file in files]


async def fetched(files: tuple[Any, ...]) -> Files:
    """Each is a file, or a reference to one."""
    try:
        async with asyncio.timeout(_FETCH_S):
            return tuple([file if isinstance(file, bytes) else await file for file in files])
    except (TimeoutError, ray.exceptions.RayError):
        raise FileLostError from None


class StoredFiles:
    """The driver's list of the files that were built last. Ray frees one that drops out."""

    def __init__(self) -> None:
        self._files: dict[bytes, StoredFile] = {}
        self._bytes = 0

    def add(self, file: StoredFile) -> None:
        self._drop(file.digest)
        self._files[file.digest] = file
        self._bytes += file.size
        while self._bytes > _MOST_BYTES:
            self._drop(next(iter(self._files)))

    def by_reference(self, files: Files) -> tuple[Any, ...]:
        """One that no node has, as from the cache, stays as it is."""
        found = (self._files.get(_digest(file)) for file in files)
        return tuple(s.reference if s else file for s, file in zip(found, files, strict=True))

    def forget(self, files: Files) -> None:
        for file in files:
            self._drop(_digest(file))

    def _drop(self, digest: bytes) -> None:
        if file := self._files.pop(digest, None):
            self._bytes -= file.size


def _digest(file: bytes) -> bytes:
    return hashlib.sha256(file).digest()
