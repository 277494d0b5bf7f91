"""The process that talks to MLflow.

MLflow takes seconds to import, and its client more time for a run than all the rest of a point.
So neither holds up the driver's interpreter, and a caller's own MLflow is left alone.
"""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.tracking.location import censored, shown_cause
from orchestrator.tracking.outbox import Outbox
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import Failure

Warn = Callable[[str], None]
# A change of these variables restarts the process.
_SETTINGS = "MLFLOW_", "DATABRICKS_", "AWS_", "AZURE_", "GOOGLE_"


class MlflowError(Exception):
    """Its message has no password."""


class MlflowProcess:
    """It starts with its first call, and stays warm until it is closed."""

    def __init__(self) -> None:
        self._sandbox, self._turn = Sandbox(), threading.Lock()
        self._suspensions, self._signalling = 0, threading.Lock()
        self.sweep_lock = threading.RLock()  # It serves one sweep at a time.
        self.postponed: set[Path] = set()  # Workdirs in whose outboxes `tuned` has left results.

    def call(self, warn: Warn, method: str, *arguments: object) -> Any:
        """A method of `Delivery`."""
        variables = {k: v for k, v in copy_of_environment().items() if k.startswith(_SETTINGS)}
        work = pickle.dumps(partial(_call, method, arguments))
        try:
            with self._turn:
                job = Job("logging", work, math.inf, variables, directory=os.getcwd())
                reply = self._sandbox.run(job, self._stop_if_suspended)
        except OSError as error:  # The machine may be short of processes, files or memory.
            raise MlflowError(f"its process did not start: {shown_cause(error)}") from error
        if isinstance(reply, Failure):  # Cutting first could leave a part of a password.
            raise MlflowError(censored(reply.message)[:300])
        value, warnings = reply
        for message in warnings:
            warn(message)
        return value

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """The process takes no CPU time in this block, whatever it is in the middle of."""
        self._suspensions += 1
        try:
            self._stop_if_suspended()
            yield
        finally:
            with self._signalling:
                self._suspensions -= 1
                if not self._suspensions:
                    self._sandbox.send_signal(signal.SIGCONT)

    def _stop_if_suspended(self) -> None:
        """It may have started only now."""
        with self._signalling:
            if self._suspensions:
                self._sandbox.send_signal(signal.SIGSTOP)

    def finish_leftovers(self, workdir: Path, outbox: Outbox, warn: Warn) -> None:
        """Deliver what earlier sweeps have left in the outbox."""
        with contextlib.closing(outbox.leftovers()) as leftovers:
            for journal in leftovers:
                try:
                    self.call(warn, "finish", workdir, journal)
                except MlflowError as error:
                    warn(f"{journal.folder} still waits for MLflow ({error})")

    def deliver_postponed(self) -> None:
        while self.postponed:
            with self.sweep_lock:
                if self.postponed and (workdir := self.postponed.pop()).is_dir():
                    with Outbox(workdir, "postponed", lambda: None) as outbox:
                        self.finish_leftovers(
                            workdir, outbox, partial(print, "warning:", file=sys.stderr)
                        )

    def close(self) -> None:
        """A call that is under way fails."""
        self._sandbox.send_signal(signal.SIGKILL)
        with self._turn:
            self._sandbox.close()


def _call(method: str, arguments: tuple[object, ...]) -> tuple[object, list[str]]:
    from orchestrator.tracking.delivery import DELIVERY

    DELIVERY.warnings = []
    return getattr(DELIVERY, method)(*arguments), DELIVERY.warnings


MLFLOW = MlflowProcess()
os.register_at_fork(after_in_child=MLFLOW.__init__)  # type: ignore[misc]
