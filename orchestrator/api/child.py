"""Runs a sweep in a child process, which leaves the caller's Ray, TVM and signals alone."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.api.call import SweepCall
from orchestrator.sweeps.run import Finished
from orchestrator.tracking.process import MLFLOW
from orchestrator.util.callables import pickled
from orchestrator.util.errors import as_value_error
from orchestrator.util.instruction_sets import lift_limits
from orchestrator.util.threads import in_thread


def run_in_child(call: SweepCall) -> Finished:
    """Raises ValueError for bad input."""
    with as_value_error():
        work = pickled(call.run, "the sweep").payload
    lift_limits(variables := dict(os.environ))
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
