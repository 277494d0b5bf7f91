import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest

from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.util import devices, memory
from orchestrator.util.attachments import Attachment
from orchestrator.util.errors import Status
from tests.support import is_alive, wait_for


@pytest.fixture
def run():
    sandbox = Sandbox()

    def call(function, *args, stage="measure", timeout=60, **environment):
        work = pickle.dumps(functools.partial(function, *args))
        return sandbox.run(Job(stage, work, timeout, environment))

    yield call
    sandbox.close()


def instruction_sets():
    import numpy as np
    import torch

    features = np._core._multiarray_umath.__cpu_features__
    return devices.probe(gpus=False).cpu, torch.backends.cpu.get_cpu_capability(), features


def test_libraries_get_the_best_instruction_set_whatever_the_shell_says(run, monkeypatch):
    limits = {"OPENBLAS_CORETYPE": "Nehalem", "ATEN_CPU_CAPABILITY": "default"}
    best = run(instruction_sets)
    for name, value in limits.items():
        monkeypatch.setenv(name, value)
    assert run(instruction_sets, NPY_DISABLE_CPU_FEATURES="X86_V3 AVX2") == best


def test_the_process_is_kept_until_its_environment_changes(run):
    first = run(os.getpid)
    assert run(os.getpid) == first != os.getpid()
    assert run(os.getenv, "THREADS", THREADS="3") == "3"
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("work", "status", "transient", "words"),
    [
        ((os.abort,), Status.RUNTIME_ERROR, False, "Aborted"),
        ((signal.raise_signal, signal.SIGSEGV), Status.RUNTIME_ERROR, False, "Segmentation"),
        ((signal.raise_signal, signal.SIGKILL), Status.OUT_OF_MEMORY, True, "SIGKILL"),
        ((signal.raise_signal, signal.SIGTERM), Status.RUNTIME_ERROR, True, "Terminated"),
        ((os._exit, 3), Status.RUNTIME_ERROR, True, "code 3"),
        ((int, "x"), Status.RUNTIME_ERROR, False, "ValueError"),
        ((bytearray, 2**60), Status.OUT_OF_MEMORY, True, "MemoryError"),
        ((open, "/no/such/file"), Status.RUNTIME_ERROR, True, "FileNotFoundError"),
    ],
)
def test_every_death_is_a_value_and_the_next_job_runs(run, work, status, transient, words):
    run(print, "from an earlier job")
    failure = run(*work)
    assert (failure.status, failure.transient) == (status, transient)
    assert words in failure.message
    assert "earlier job" not in failure.log
    assert run(pow, 2, 5) == 32


@pytest.mark.parametrize("files", [memory._V1, memory._V2], ids=["cgroup1", "cgroup2"])
def test_a_node_short_of_memory_ends_a_large_job_only(run, tmp_path, monkeypatch, files):
    monkeypatch.setattr(memory, "_limits", lambda: [(tmp_path, files, 2**29)])
    (tmp_path / files[1]).write_text(str(2**29))

    def eat(mib, seconds, reclaimable_mib):
        (tmp_path / "memory.stat").write_text(f"{files[2]} {reclaimable_mib * 2**20}\n")
        return run(exec, f"import time; eaten = b'x' * ({mib} << 20); time.sleep({seconds})", {})

    assert eat(1, 0.3, reclaimable_mib=0) is None
    assert eat(128, 0.3, reclaimable_mib=64) is None
    failure = eat(128, 600, reclaimable_mib=32)
    assert (failure.status, failure.transient) == (Status.OUT_OF_MEMORY, True)
    assert "about to exhaust" in failure.message


def test_a_hang_ends_with_what_it_started(run, tmp_path):
    run(os.getpid)
    pid_file = tmp_path / "pid"
    compiler = ["sh", "-c", 'echo $$ > "$0"; echo compiling; exec sleep 600', pid_file]
    failure = run(subprocess.call, compiler, stage="compile", timeout=2)
    assert (failure.status, failure.transient, failure.log) == (Status.TIMEOUT, True, "compiling\n")
    assert "timeout.compile" in failure.message
    wait_for(lambda: not is_alive(int(pid_file.read_text())))


def test_a_hung_compiler_ends_with_a_supervisor_that_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    compiler = ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(pid_file)]
    job = Job("compile", pickle.dumps(functools.partial(subprocess.call, compiler)), 600, {})
    code = "import pickle, sys; job = pickle.load(sys.stdin.buffer); "
    code += f"from {Sandbox.__module__} import Sandbox; Sandbox().run(job)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as supervisor:
        supervisor.stdin.write(pickle.dumps(job))
        supervisor.stdin.close()
        wait_for(lambda: pid_file.exists() and pid_file.read_text())
        supervisor.kill()
    wait_for(lambda: not is_alive(int(pid_file.read_text())), seconds=20)


def test_a_new_processs_imports_do_not_count_against_the_limit():
    prelude, work = (pickle.dumps(functools.partial(time.sleep, s)) for s in (1.2, 0))
    with contextlib.closing(Sandbox()) as sandbox:
        assert sandbox.run(Job("measure", work, 1, {}, prelude)) is None


def test_a_process_is_sent_an_attachment_once_and_its_successor_again():
    def read(content):
        job = Job("measure", pickle.dumps(Attachment("it").read), 60, {})
        return sandbox.run(dataclasses.replace(job, attachment=Attachment("it", content)))

    with contextlib.closing(Sandbox()) as sandbox:
        assert (read(b"first"), read(b"never sent")) == (b"first", b"first")
        sandbox.close()
        assert read(b"again") == b"again"
