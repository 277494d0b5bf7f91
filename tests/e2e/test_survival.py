"""What befalls the driver and its machine."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.e2e.project import ROOT, Simulated, overlap
from tests.support import is_alive, wait_for

SIZES = list(range(16, 40))
SWEEP = "seq_len=range(16,40)"
EXECUTORS = pytest.mark.parametrize(
    "cluster", ["none", pytest.param("local", marks=pytest.mark.full)]
)


@EXECUTORS
def test_the_same_command_finishes_a_sweep_that_was_stopped_at_any_stage(tmp_path, cluster):
    project = Simulated(tmp_path, gpus="A", lean=False)
    command = SWEEP, "cache=refresh", f"cluster={cluster}"

    def stop(how, condition, *further):
        # A process that a shell put in the background would hand down an ignored SIGINT.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        driver = project.start(*command, *further, device="cuda")
        signal.signal(signal.SIGINT, before)
        try:
            project.await_(driver, lambda: condition(driver))
            family = psutil.Process(driver.pid).children(recursive=True)
            sockets = psutil.net_connections()
        finally:
            driver.send_signal(how)
            outcome = project.finish(driver)
        if how == signal.SIGINT:
            assert (outcome.code, outcome.stderr[:11]) == (130, "interrupted")
        wait_for(lambda: not any(is_alive(p.pid) for p in family), 30 * (how == signal.SIGKILL))
        pids = {driver.pid, *(process.pid for process in family)}
        listening = (s for s in sockets if s.pid in pids and s.status == psutil.CONN_LISTEN)
        return {socket.laddr.ip.removeprefix("::ffff:") for socket in listening}

    def has_parent():
        return (tmp_path / "mlflow.db").exists() and project.statuses()["RUNNING"]

    def has_rows(count):
        def condition(driver):
            path = driver.out / "results.jsonl"
            return path.exists() and path.read_text().count("\n") >= count

        return condition

    # While MLflow makes its tables, and Ray starts.
    stop(signal.SIGKILL, lambda _: any(p.stat().st_size for p in tmp_path.glob(".mlflow*.tmp")))
    go_on = project.hold(24)
    assert stop(signal.SIGINT, has_rows(4)) == ({"127.0.0.1"} if cluster == "local" else set())
    go_on()
    go_on = project.hold(32)
    stop(signal.SIGKILL, lambda driver: has_rows(12)(driver) and has_parent())
    assert project.statuses()["RUNNING"] >= 1  # The parent, and any child that was cut short.
    go_on()

    stored, timed = len(list(tmp_path.glob("*/v1/measurements/*/*.zip"))), project.sizes("timed")
    last = project.run(*command, device="cuda")
    assert (last.code, last.stderr, last.column("seq_len")) == (0, "", SIZES)
    assert len(project.events("timed")) - len(timed) == len(SIZES) - stored <= 12
    assert project.statuses() == {"FINISHED": len(SIZES) + 1}
    assert len(set(last.column("run_id"))) == len(SIZES)
    assert [path.name for path in tmp_path.glob("kernelsweep-outbox/v1/*")] == ["locks"]


ORPHANS = """
import ctypes, psutil, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: orphans become our children, and stay.
code = subprocess.call(sys.argv[1:])
print("orphans:", len(psutil.Process().children()))
sys.exit(code)
"""


def test_no_process_outlives_the_command(tmp_path):
    command = sys.executable, "-c", ORPHANS, sys.executable, ROOT / "run.py"
    outcome = Simulated(tmp_path, gpus="A", command=command).run("seq_len=16", device="cuda")
    assert (outcome.code, outcome.stdout.splitlines()[-1]) == (0, "orphans: 0")


@EXECUTORS
def test_sweeps_that_start_at_once_all_finish_and_take_turns_on_the_device(tmp_path, cluster):
    project = Simulated(tmp_path, lean=False)
    common = (
        f"cluster={cluster}",
        "cluster.cpus=1",
        "backend.device_ms=100",
        "backend.compile_ms=50",
    )
    sizes = ("range(16,28)", "range(24,36)", "range(16,28)")  # The last is the first again.
    go_on = project.hold(16)
    drivers = [project.start(f"seq_len={s}", *common, "hydra.sweep.dir=same") for s in sizes]
    try:
        wait_for(lambda: len(list(tmp_path.glob("same*"))) == 3 and project.events("held"))
        if cluster == "local":
            wait_for(lambda: sum("import ray" in d.guard_log.read_text() for d in drivers) == 2)
    finally:
        go_on()
        outcomes = [project.finish(driver) for driver in drivers]
    assert [outcome.code for outcome in outcomes] == [0, 0, 0]
    assert sum("the same sweep is running" in outcome.stderr for outcome in outcomes) == 1
    tables = [path.read_text().splitlines() for path in tmp_path.glob("same*/results.jsonl")]
    assert sorted(json.loads(lines[0])["seq_len"] for lines in tables) == [16, 16, 24]
    assert [len(lines) for lines in tables] == [12] * 3
    timed = project.events("timed")
    assert len({event["pid"] for event in timed}) == 2
    assert not overlap(timed, timed + project.events("compile"))
    assert project.statuses() == {"FINISHED": 2 * 13}


@contextlib.contextmanager
def small_disk(folder):
    """Gives the words that put a command where `folder` has 8 MiB, and our own way into it."""
    script = 'mount -t tmpfs -o size=8m none "$0" && echo && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("no mount namespaces")
        enter = ["nsenter", f"-t{holder.pid}", "-U", "-m", "--preserve-credentials"]
        yield [*enter, f"--wdns={folder.parent}"], type(folder)(f"/proc/{holder.pid}/root{folder}")


def test_a_disk_that_fills_up_costs_no_figure_and_says_so(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    with small_disk(disk) as (enter, inside):
        project = Simulated(tmp_path, command=(*enter, sys.executable, ROOT / "run.py"))
        (inside / "mlflow.db").write_bytes((tmp_path / "mlflow.db").read_bytes())
        command, go_on = (SWEEP, "workdir=disk", "hydra.sweep.dir=disk/out"), project.hold(20)
        driver = project.start(*command)
        driver.out = inside / "out"
        try:
            project.await_rows(driver, 2)
            with contextlib.suppress(OSError):
                (inside / "ballast").write_bytes(bytes(2**23))
        finally:
            go_on()
            full = project.finish(driver)
        assert full.code == 2
        for words in ("write to the cache", "MLflow failed", "error: cannot write the results"):
            assert words in full.stderr
        assert "No space left on device" in full.stderr
        assert "[24/24]" in full.stdout

        (inside / "ballast").unlink()
        driver = project.start(*command)
        driver.out = inside / "out"
        mended = project.finish(driver)
        (tmp_path / "mlflow.db").write_bytes((inside / "mlflow.db").read_bytes())
    assert (mended.code, mended.stderr) == (0, "")
    assert mended.column("time_us") == [1 + 120 - size for size in SIZES]
    assert 2 <= sum(mended.column("cached")) < len(SIZES)
    assert project.statuses() == {"FINISHED": len(SIZES) + 1}
