"""What passes between the scheduler and a worker process. Every worker imports this."""

from dataclasses import dataclass

from orchestrator.util.attachments import Attachment
from orchestrator.util.errors import Crash, Status

CPU_LOCK = "cpu"  # A GPU's lock is named by its UUID.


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


def error_status(stage: str) -> Status:
    return Status.RUNTIME_ERROR if stage == "measure" else Status.COMPILE_ERROR


@dataclass(frozen=True)
class Reply:
    """What became of a job."""

    value: bytes | Crash  # The work's value is pickled, so that only the driver needs its class.
    seconds: float
    taints: bool = False  # The value says that its process shouldn't be used again.
