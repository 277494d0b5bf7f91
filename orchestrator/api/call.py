"""Runs a sweep for a caller in Python: here, with workers that stay warm, or in a child process."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.arguments import spelt
from orchestrator.config.compose import PythonValues
from orchestrator.config.launch import launch_arguments
from orchestrator.sweeps.run import Finished, Invocation, end_processes
from orchestrator.tracking.process import MLFLOW
from orchestrator.util import caches
from orchestrator.util.callables import pickled
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import as_value_error
from orchestrator.util.instruction_sets import lift_limits
from orchestrator.util.threads import in_thread

_IDLE_S = 300
_idle = threading.Timer(0, print)
atexit.register(end_processes)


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
                caches.forget()  # They may hold copies of a caller's arrays.
                _idle = threading.Timer(_IDLE_S, end_processes)
                _idle.daemon = True
                _idle.start()


def overrides_of(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={spelt(value, literal=True)}" for key, value in keys.items()]


def run_in_child(call: SweepCall) -> Finished:
    """Raises ValueError for bad input."""
    with as_value_error():
        work = pickled(call.run, "the sweep").payload
    lift_limits(variables := copy_of_environment())
    variables |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONUTF8": "1"}
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "call")).write_bytes(work)
        command = [sys.executable, "-Pc", f"import {__name__} as c; c.serve()", str(file)]
        # The end of its input interrupts it, so it ends with this process, whatever ends that.
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, process_group=0
        ) as child:
            try:
                child.wait()
            finally:
                child.communicate()
        if child.returncode:
            raise RuntimeError(f"the sweep's process ended with code {child.returncode}")
        outcome: Finished | ValueError = pickle.loads(file.read_bytes())
    if isinstance(outcome, ValueError):
        raise outcome
    return outcome


def serve() -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    input_end = in_thread(lambda: os.read(0, 1))
    input_end.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGINT))
    file = Path(sys.argv[1])
    try:
        outcome = pickle.loads(file.read_bytes())()
        MLFLOW.deliver_postponed()
    except ValueError as error:
        outcome = ValueError(str(error))
    except KeyboardInterrupt:
        os._exit(130)
    file.write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # A thread may still be waiting for a cluster that has gone.
