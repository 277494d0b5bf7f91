"""The files that a compiler reads for a build, beside its source."""

import functools
import hashlib
import os
import stat
from dataclasses import dataclass

from orchestrator.util.keys import digest

ABSENT = ""
_LARGE_BYTES = 2**22


@dataclass(frozen=True)
class Dependencies:
    """Their contents at the time of the build, which are part of its key."""

    # Each file's digest, by its path on the driver. ABSENT marks a place where a new file would be
    # read instead of one of the others.
    files: dict[str, str]
    # Those that a node of a cluster has read from its own disk, such as the system's headers.
    on_node: frozenset[str] = frozenset()

    @functools.cached_property
    def key(self) -> str:
        return digest(self.files)

    def as_on_driver(self) -> dict[str, str]:
        """What the driver's disk must show for the build to stand. Call it on the driver."""
        return self.files | {path: file_digest(path) for path in self.on_node}


def file_digest(path: str) -> str:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return ABSENT
        if found.st_size < _LARGE_BYTES:
            return _hashed(path)
        return _hashed_once(path, found.st_ino, found.st_size, found.st_ctime_ns)
    except (OSError, ValueError):  # The latter: a null byte in the path.
        return ABSENT


def _hashed(path: str, *state: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_hashed_once = functools.cache(_hashed)  # For each state of a file.
