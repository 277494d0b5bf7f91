"""The two ways in which things go wrong: bad input ends the command, a failure is a value."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

# Libraries and compilers report these as ordinary errors.
_NO_MEMORY = re.compile("out.of.memory|cannot allocate memory|bad_alloc|alloc_failed", re.I)
_NO_DISK = re.compile("no space left|disk quota", re.I)


class UsageError(Exception):
    """Bad input. The message is all that the user sees, so it names the cause."""


@contextlib.contextmanager
def as_value_error() -> Iterator[None]:
    """Bad input, as a caller in Python expects it."""
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None


class Status(StrEnum):
    """How a candidate or a point has ended."""

    OK = "ok"
    UNSUPPORTED = "unsupported"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG_RESULT = "wrong_result"


@dataclass(frozen=True)
class Failure:
    """A stage that went wrong. It is a result like any other."""

    status: Status
    message: str
    log: str = ""
    # The machine's state caused it, not the kernel: it may pass, so it is never cached.
    transient: bool = False
    is_usage: bool = False  # Bad input caused it, so other parameters would hardly help.


class StageError(RuntimeError):
    """Raised inside a stage to end it with a particular failure."""

    def __init__(self, status: Status, message: str, log: str = "", transient: bool = False):
        super().__init__(message)
        self.failure = Failure(status, message, log, transient)


def failure_of(error: Exception, status: Status) -> Failure:
    """Classify an exception. `status` is what an ordinary error means in the current stage."""
    if isinstance(error, StageError):
        return error.failure
    text = str(error).strip()
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    summary = f"{kind}{text.splitlines()[0] if text else 'no message'}"
    log = "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return Failure(Status.OUT_OF_MEMORY, summary, log, transient=True)
    transient = isinstance(error, OSError | ImportError) or bool(_NO_DISK.search(text))
    return Failure(status, summary, log, transient, isinstance(error, UsageError))


def cause_of(error: Exception) -> str:
    """One line, for a message."""
    return failure_of(error, Status.RUNTIME_ERROR).message


@dataclass(frozen=True)
class Crash:
    """Work that ended before it had a value."""

    failure: Failure
    part: int | None = None  # The one that was running.


part_listeners: list[Callable[[int | None], None]] = []


def running_part(part: int | None) -> None:
    """Work says which of its parts is running, so that a crash costs that part alone."""
    for listener in part_listeners:
        listener(part)
