"""Runs sweeps in a folder: as the real command, or in this process on workers that stay warm."""

import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from orchestrator.api.call import SweepCall
from tests.support import wait_for

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
QUICK = ("measure.min_time=0", "measure.max_time=0.2", "measure.precision=0.5", "heads=3")

SIMULATED = ROOT / "benchmarks" / "simulated"
# Points that take no time, on simulated devices. `seq_len` tells them apart.
SCRIPTED = ("backend=scripted", "plan=tiles", "baseline=own", "dtype=float32", "head_dim=4")

# Spares a test that reads only the result files the time to log its many points.
NO_MLFLOW = {"MLFLOW_TRACKING_URI": "nowhere://"}


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str
    rows: list
    notes: list | None  # What the guard saw of a command.

    def column(self, name):
        return [row[name] for row in self.rows]


def rows_in(folder):
    path = folder / "results.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@functools.cache
def empty_database():
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as folder:
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
        return Path(folder, "mlflow.db").read_bytes()


class Project:
    def __init__(self, folder, command=(sys.executable, ROOT / "run.py"), path=ROOT, lean=False):
        """A lean one starts seconds sooner: without Ray, on one CPU, and with MLflow's tables."""
        self.folder, self.command, self.path = Path(folder), command, path
        self.env = {}
        self.runs, self.limits = 0, ("cluster=none", "cluster.cpus=1") if lean else ()
        if lean:
            (self.folder / "mlflow.db").write_bytes(empty_database())

    def arguments(self, own, device):
        """Those of the next sweep, which gets a results' folder of its own."""
        self.runs += 1
        self.out = self.folder / f"out{self.runs}"
        return [
            f"--config-dir={HERE / 'conf'}",
            *(a for a in own if a == "-m"),
            *QUICK,
            *self.limits,
            f"device={device}",
            f"hydra.sweep.dir={self.out.name}",
            f"hydra.run.dir={self.out.name}",
            *(a for a in own if a != "-m"),
        ]

    def sweep(self, *arguments, device="cpu"):
        """As `run` with -m, but in this process. A change of `env` restarts the workers."""
        arguments = [a for a in self.arguments(arguments, device) if a != "-m"]
        call = SweepCall(arguments, self.folder, "sweep", directory=str(self.folder))
        with (
            pytest.MonkeyPatch.context() as patch,
            redirect_stdout(io.StringIO()) as stdout,
            redirect_stderr(io.StringIO()) as stderr,
        ):
            for name, value in self.env.items():
                patch.setenv(name, value)
            code = int(not call.run().succeeded)
        return Outcome(code, stdout.getvalue(), stderr.getvalue(), rows_in(self.out), None)

    def start(self, *arguments, device="cpu", env=None):
        command = [*self.command, *self.arguments(arguments, device)]
        self.guard_log = self.folder / f"guard{self.runs}.log"
        self.guard_log.touch()
        paths = [HERE / "guard", SIMULATED, self.path, self.folder, os.environ.get("PYTHONPATH")]
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(str(p) for p in paths if p)}
            | {"GUARD_LOG": str(self.guard_log), "KERNELSWEEP_LOCKS": str(self.folder)}
            | self.env
            | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        process.out, process.guard_log = self.out, self.guard_log
        return process

    def finish(self, process):
        try:
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
        print(stderr, file=sys.stderr)  # pytest shows it with a failure.
        notes = process.guard_log.read_text().splitlines()
        assert [note for note in notes if note.startswith("outside")] == []
        assert "Traceback" not in stderr, stderr
        return Outcome(process.returncode, stdout, stderr, rows_in(process.out), notes)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.folder}/mlflow.db")

    def parent_of(self, outcome):
        client = self.mlflow()
        runs = [client.get_run(run_id) for run_id in outcome.column("run_id")]
        (parent,) = {run.data.tags["mlflow.parentRunId"] for run in runs}
        return client.get_run(parent)

    def children_of(self, parent):
        query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
        return self.mlflow().search_runs([parent.info.experiment_id], query)

    def artifacts(self, run_id):
        return self.folder / "mlartifacts" / run_id / "artifacts"

    def statuses(self):
        """Of all runs that aren't deleted."""
        runs = self.mlflow().search_runs(["1"], max_results=5000)
        return Counter(run.info.status for run in runs)


class Simulated(Project):
    """Its points are `SCRIPTED`. The executor, MLflow, the cache and the check are real."""

    def __init__(self, folder, gpus="", lean=True, **options):
        super().__init__(folder, lean=lean, **options)
        self.env = {"SIMULATED_GPUS": gpus}

    def arguments(self, own, device):
        return super().arguments(("-m", *SCRIPTED, *own), device)

    def start(self, *arguments, env=None, **options):
        env = {"SCRIPTED_LOG": str(self.folder)} | (env or {})
        return super().start(*arguments, env=env, **options)

    def events(self, event):
        path = self.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def sizes(self, event):
        return sorted(entry["size"] for entry in self.events(event))

    def hold(self, size):
        """Timing from this size on waits. Returns the way to let it go on."""
        (path := self.folder / f"hold-{size}").touch()
        return path.unlink

    def await_rows(self, process, count):
        path = process.out / "results.jsonl"
        self.await_(process, lambda: path.exists() and path.read_text().count("\n") >= count)

    def await_(self, process, condition):
        wait_for(lambda: condition() or process.poll() is not None, seconds=90)
        assert condition(), process.communicate()


def overlap(events, others):
    return any(
        a is not b and a["start"] < b["end"] and b["start"] < a["end"]
        for a in events
        for b in others
    )
