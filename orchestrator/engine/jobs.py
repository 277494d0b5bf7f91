"""What passes between the scheduler and a worker process. Every worker imports this."""

import pickle
from dataclasses import dataclass
from typing import Any

from orchestrator.util.attachments import Attachment
from orchestrator.util.errors import Crash, Status

CPU_LOCK = "cpu"  # A GPU's lock is named by its UUID.
_LARGE_BYTES = 100 * 2**10  # From this size on, Ray itself passes a value by reference.
Files = tuple[bytes, ...]


def pickled(value: object) -> tuple[bytes, Files]:
    """Without the large files of its builds, which come second."""
    files = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        owner = buffer.raw().obj  # Or else an array, whose data stays.
        if isinstance(owner, bytes) and len(owner) >= _LARGE_BYTES:
            files.append(owner)
            return False
        return True

    return pickle.dumps(value, 5, buffer_callback=stays_inside), tuple(files)


@dataclass(frozen=True)
class Job:
    """A function for a worker to call, and its limits."""

    stage: str
    work: bytes  # A pickled function, which only the child unpickles.
    timeout: float
    environment: dict[str, str]
    prelude: bytes = b""  # Another, which a new process runs first. Its time isn't the work's.
    most_bytes: int | None = None
    directory: str = ""  # Where it runs, if not where its process started.
    attachment: Attachment | None = None
    files: Files = ()  # Those that `pickled` has left out of the work.


def error_status(stage: str) -> Status:
    return Status.RUNTIME_ERROR if stage == "measure" else Status.COMPILE_ERROR


@dataclass(frozen=True)
class Reply:
    """What became of a job."""

    value: bytes | Crash  # The work's value is pickled, so that only the driver needs its class.
    seconds: float
    taints: bool = False  # The value says that its process shouldn't be used again.
    files: Files = ()  # Those that `pickled` has left out of the value.

    def unpickled(self) -> Any:
        """The work's value, or a `Crash`."""
        if isinstance(self.value, Crash):
            return self.value
        return pickle.loads(self.value, buffers=self.files)
