"""Keeps the sweeps on one machine out of each other's timing, whichever Ray they use.

Timing a GPU locks that GPU. Timing the CPU locks the machine, and all other jobs share that lock.
The system frees the locks of a process that dies.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack

from orchestrator.engine.jobs import CPU_LOCK

# Not TMPDIR, which differs from job to job.
FOLDER_VARIABLE, _FOLDER = "KERNELSWEEP_LOCKS", "/tmp"
_PAUSE_S = 0.01


class Locks:
    """One holder's. It keeps the files open, since a GPU stands idle while they are opened."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def acquire(self, device: str | None, held: ExitStack) -> Iterator[None]:
        """For timing `CPU_LOCK` or a GPU's UUID, or for other work. It yields while it waits."""
        if device not in (None, CPU_LOCK):
            yield from self._in_turn(str(device), fcntl.LOCK_EX, held)
        mode = fcntl.LOCK_EX if device == CPU_LOCK else fcntl.LOCK_SH
        yield from self._in_turn(CPU_LOCK, mode, held)

    def _in_turn(self, name: str, mode: int, held: ExitStack) -> Iterator[None]:
        """Whoever waits holds the gate, so that later comers can't keep the lock from it."""
        with ExitStack() as gate:
            yield from self._lock(f"{name}-gate", fcntl.LOCK_EX, gate)
            yield from self._lock(name, mode, held)

    def _lock(self, name: str, mode: int, held: ExitStack) -> Iterator[None]:
        if name not in self._files:
            folder = os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or _FOLDER)
            if not os.path.isabs(folder):  # Each sweep's workers start in a folder of their own.
                raise OSError(f"{FOLDER_VARIABLE}={folder}: on this node it must be a full path")
            try:
                os.makedirs(folder, exist_ok=True)
                self._files[name] = _opened(os.path.join(folder, f"kernelsweep-{name}.lock"))
            except OSError as error:
                message = f"cannot lock in {folder} ({error.strerror}): set {FOLDER_VARIABLE}"
                raise OSError(message) from None
        held.callback(fcntl.flock, self._files[name], fcntl.LOCK_UN)
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._files[name], mode | fcntl.LOCK_NB)
            yield
            time.sleep(_PAUSE_S)


def _opened(path: str) -> int:
    """The file may be another user's, and Linux refuses O_CREAT on those in /tmp."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    while True:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, flags)
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
            return descriptor
