"""Runs a sweep for a caller in Python, and looks after the processes that stay warm in between."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.arguments import spelt
from orchestrator.config.compose import PythonValues
from orchestrator.config.launch import launch_arguments
from orchestrator.executors.local import end_workers
from orchestrator.sweeps.run import Finished, Invocation
from orchestrator.tracking.process import MLFLOW
from orchestrator.util import caches
from orchestrator.util.errors import as_value_error

_IDLE_S = 300
_idle = threading.Timer(0, print)


@dataclass(frozen=True)
class SweepCall:
    """A command line, and the Python objects that some of its values stand for."""

    arguments: Sequence[str]
    workdir: Path
    how: Invocation
    values: PythonValues = field(default_factory=dict)
    directory: str = "."  # Relative paths count from here.

    def run(self) -> Finished:
        """Raises ValueError for bad input."""
        global _idle
        given = {argument.partition("=")[0] for argument in self.arguments}
        own = {"cluster": "none", "workdir": self.workdir}
        defaults = overrides_of({key: value for key, value in own.items() if key not in given})
        with MLFLOW.sweep_lock, as_value_error(), chdir(self.directory):
            _idle.cancel()
            caches.forget()
            try:
                return launch_arguments([*defaults, *self.arguments], self.how, self.values)
            finally:
                _idle = threading.Timer(_IDLE_S, _end_processes)
                _idle.daemon = True
                _idle.start()


def overrides_of(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={spelt(value, literal=True)}" for key, value in keys.items()]


@atexit.register
def _end_processes() -> None:
    with MLFLOW.sweep_lock:
        end_workers()
        MLFLOW.deliver_postponed()
        MLFLOW.close()
