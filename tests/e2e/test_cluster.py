"""Clusters that the command didn't start. Their nodes are real, and their GPUs simulated."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from orchestrator.executors.ray.node import LOOPBACK, QUIET
from tests.e2e.nodes import Network, Nodes
from tests.e2e.project import NO_MLFLOW, QUICK, ROOT, Project, Simulated, overlap
from tests.support import wait_for

JOIN = ("cluster=ray", "cluster.silence=8")
QUICK_TO_SHARE = """
from orchestrator import cli
from orchestrator.engine import scheduler

scheduler._IDLE_S = 1
cli.main()
"""
QUICK_TO_GROW = QUICK_TO_SHARE.replace(
    "scheduler._IDLE_S = 1", "from orchestrator.engine import demand; demand.LEAST_WORK_S = 1"
)
# Writes down, for each job with a large file, whether the driver sent the file or a reference.
NOTING_FILES = """
from orchestrator import cli
from orchestrator.executors.ray import relay

def give(self, order, give=relay._NodeLink._give):
    with open("sent", "a") as log:
        log.writelines(f"{type(file).__name__} " for file in (order.job.files if order.job else ()))
    give(self, order)

relay._NodeLink._give = give
cli.main()
"""
BESIDE_RAY = """
import sys, orchestrator
from orchestrator.executors.ray import addresses
addresses.prepare_for(addresses.reached(sys.argv[1]))
import ray
from orchestrator.executors.ray import connection
with connection.connected(sys.argv[1], connection.node_here(sys.argv[1])):
    frame = orchestrator.sweep(cluster="ray", backend="numpy")
    print(frame.status[0], frame.device_model[0], ray.get(ray.remote(lambda: 42).remote()))
"""
TUNING = """
import sys, numpy as np, orchestrator, pathlib
pathlib.Path("by.h").write_text("#define BY 2")
pathlib.Path("it.c").write_text('''
#include "by.h"
void it(const double* x, double* out, long last) {
  *(volatile double*)(CRASH ? 0 : out) = BY * x[last];
}
''')
x = np.arange(2.0**24)
args = {"x": x, "out": np.empty(1), "last": len(x) - 1}
keys = {"space": {"CRASH": [1, 0]}, "reference": lambda: 2 * x[-1], "cluster": sys.argv[1]}
tuning = orchestrator.tune("it.c", args=args, outputs="out", **keys, overrides=sys.argv[2:])
print(tuning.best, len(tuning.trials), tuning.kernel(x)[0])
"""
OWN_MASK = """
from helper import COLUMNS
from orchestrator.masks.base import Pattern

class Columns(Pattern):
    columns: list[int]

    def keeps(self, i, j):
        return j % COLUMNS == 0
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        nodes.start("first", cpus=2, gpus="AAB")
        nodes.await_("first")
        yield nodes


def joining(nodes, **options):
    """The driver has no GPU."""
    project = Simulated(nodes.folder, **options)
    project.limits, project.env = JOIN, project.env | nodes.env
    (nodes.folder / "events").unlink(missing_ok=True)
    project.runs = len(list(nodes.folder.glob("guard*.log")))
    return project


@pytest.mark.full
def test_code_travels_and_a_cpu_is_timed_alone(nodes):
    project = joining(nodes)
    (nodes.folder / "my_masks.py").write_text(OWN_MASK)
    (nodes.folder / "helper.py").write_text("COLUMNS = 2")
    np.save(nodes.folder / "lower.npy", np.tri(32))
    masks = (
        "mask=intersection",
        "mask@mask.a=columns",
        "mask@mask.b=file",
        "mask.b.path=lower.npy",
    )
    times = ("backend.compile_ms=100", "backend.device_ms=20", "op.k=range(1,21)")
    go_on = project.hold(1)
    variables = "+hydra.job.env_set={SET:'$a b',OMP_NUM_THREADS:77}", "hydra.job.env_copy=[COPIED]"
    driver = project.start(*masks, *times, *variables, env=NO_MLFLOW | {"COPIED": "c"})
    try:
        project.await_(driver, lambda: project.events("held"))
        for name in ("my_masks.py", "helper.py", "lower.npy"):
            (nodes.folder / name).unlink()
    finally:
        go_on()
        outcome = project.finish(driver)
    assert (outcome.code, outcome.column("status")) == (0, ["ok"] * 20)
    compiles, timed = project.events("compile"), project.events("timed")
    assert {event["home"] for event in compiles} == {str(Path.home())}
    assert not any(event["code"].startswith(str(ROOT)) for event in compiles + timed)
    for *users, threads in (event["variables"] for event in compiles + timed):
        assert (users, int(threads) <= 2) == (["$a b", "c"], True)
    assert (nodes.folder / "first/locks/kernelsweep-cpu.lock").exists()
    assert overlap(compiles, compiles)
    assert not overlap(timed, compiles)


@pytest.mark.full
def test_a_sweep_from_python_joins_the_callers_ray_and_leaves_it_running(nodes, tmp_path):
    path = os.pathsep.join(map(str, (os.environ["PYTHONPATH"], ROOT)))
    env = os.environ | nodes.env | NO_MLFLOW | {"PYTHONPATH": path, "RAY_ADDRESS": ""}
    command = [sys.executable, "-c", BESIDE_RAY, nodes.address]
    said = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert said.splitlines()[-1] == "unsupported simulated A 42"


@pytest.mark.full
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_users_kernel_and_arrays_travel(nodes, tmp_path, is_shared):
    path = os.pathsep.join(map(str, (os.environ["PYTHONPATH"], ROOT)))
    env = os.environ | (nodes.env if is_shared else {}) | NO_MLFLOW | {"PYTHONPATH": path}
    command = [sys.executable, "-c", TUNING, nodes.address if is_shared else "local", *QUICK]
    said = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert said.splitlines()[-1] == f"{{'CRASH': 0}} 2 {2.0**25 - 2}"


@pytest.mark.full
def test_a_templates_headers_travel(nodes, tmp_path):
    (headers := tmp_path / "include").mkdir()
    (headers / "own.h").write_text('#pragma message "found in " __FILE__\n')
    project = Project(tmp_path, lean=True)
    project.limits = JOIN
    keys = ("backend.includes=[include]", "backend.flags=['-include','own.h']", "device=rocm")
    outcome = project.run("op=softmax", "backend=template", *keys, env=nodes.env)
    if "hipcc was not found" in outcome.rows[0]["error"]:
        pytest.skip("no hipcc")
    log = (project.artifacts(outcome.rows[0]["run_id"]) / "kernel/compiler.log").read_text()
    assert "kernelsweep-folders" in log
    assert str(headers) not in log


@pytest.mark.full
def test_what_the_cluster_cannot_meet_gets_a_message(nodes):
    project = joining(nodes)
    refused = project.run(env={"RAY_AUTH_TOKEN": "wrong"})
    assert refused.code == 2
    assert f"error: cannot join Ray at {nodes.address}: it needs its token" in refused.stderr
    absent = project.run("device_model=C100", device="cuda")
    assert absent.code == 2
    assert "device_model=C100: no node has that; there is simulated A, or" in absent.stderr


@pytest.mark.full
def test_a_sweep_waits_for_what_another_job_holds_and_gives_an_idle_gpu_back(nodes):
    project = joining(nodes, command=(sys.executable, "-c", QUICK_TO_SHARE))
    project.env |= QUIET | LOOPBACK | NO_MLFLOW  # This command imports Ray before it sets them.
    axes = ("device=cuda,cpu", "seq_len=16,24", "sweep.zip=[device,seq_len]", "sweep.seconds=120")
    with nodes.neighbour() as hold:
        hold("CPU", 1)
        hold("GPU", 3)
        driver = project.start(*axes)
        try:
            said = ""
            while not ("for all CPUs of a node" in said and "to time on simulated A" in said):
                said += next(driver.stderr)
            assert project.sizes("timed") == []
            hold("GPU", 0)
            project.await_rows(driver, 1)
            hold("GPU", 3)
            assert (project.sizes("timed"), driver.poll()) == ([16], None)
        finally:
            hold("CPU", 0)
            hold("GPU", 0)
            outcome = project.finish(driver)
    assert (outcome.code, outcome.column("status")) == (0, ["ok", "ok"])
    assert project.sizes("timed") == [16, 24]


@pytest.mark.full
def test_every_gpu_works_while_nodes_come_and_go(nodes):
    project = joining(nodes)
    axes = ("device_model=simulated A,simulated B", "seq_len=range(16,40)", "backend.device_ms=30")
    go_on = project.hold(20)
    driver = project.start(*axes, device="cuda")

    def held():
        return {(event["node"], event["gpu"]) for event in project.events("held")}

    try:
        project.await_(driver, lambda: len(held()) == 3)
        nodes.start("late", gpus="B")
        project.await_(driver, lambda: ("late", "GPU-0") in held())
        nodes.kill("late")
    finally:
        go_on()
        outcome = project.finish(driver)
    assert (outcome.code, outcome.column("status")) == (0, ["ok"] * 48), outcome.stderr
    assert outcome.column("device_model") == ["simulated A"] * 24 + ["simulated B"] * 24
    for gpus in (("GPU-0", "GPU-1"), ("GPU-2",)):
        sizes = sorted(event["size"] for event in project.events("timed") if event["gpu"] in gpus)
        assert sizes == list(range(16, 40))
    sheet = json.loads((project.out / "timesheet.json").read_text())
    assert (len(sheet["devices"]), sheet["jobs_moved"] > 0) == (4, True)


@pytest.mark.full
def test_a_cut_link_moves_the_work_and_the_last_one_names_the_failure(tmp_path):
    hosts = ["head", "other", "driver"]
    with Network(hosts) as network, Nodes(tmp_path, network.address("head")) as nodes:
        for host in hosts[:2]:
            nodes.start(host, 2, "A", enter=network.enter(host))
            nodes.await_(host)
        project = joining(
            nodes, command=(*network.enter("driver"), sys.executable, ROOT / "run.py")
        )
        go_on = project.hold(16)
        # The last point's build takes until the end.
        faults = f"backend.fault={'none,' * 4}compiler_hang", "sweep.zip=[seq_len,backend.fault]"
        driver = project.start("seq_len=range(16,21)", *faults, "cluster.wait=1", device="cuda")
        try:
            project.await_(driver, lambda: len({e["node"] for e in project.events("held")}) == 2)
            network.cut("other")
            go_on()
            project.await_rows(driver, 4)
            network.cut("head")
        finally:
            outcome = project.finish(driver)
    assert (outcome.code, outcome.column("status")) == (1, ["ok"] * 4 + ["compile_error"])
    assert (
        "found no node to build for simulated A in 1 s (cluster.wait)" in outcome.rows[4]["error"]
    )
    assert "is silent; its work runs elsewhere" in outcome.stderr
    assert project.statuses() == {"FINISHED": 4, "FAILED": 2}


@pytest.mark.full
def test_builds_go_from_node_to_node_or_else_through_the_driver(tmp_path):
    with Nodes(tmp_path) as nodes:
        nodes.start("gpu", cpus=0, gpus="A")
        nodes.start("builder")
        nodes.await_("builder")
        project = joining(nodes, command=(sys.executable, "-c", NOTING_FILES))
        project.env |= QUIET | LOOPBACK | NO_MLFLOW
        go_on = project.hold(20)
        keys = "seq_len=range(16,32)", "backend.build_kib=200", "cluster.min_nodes=2"
        driver = project.start(*keys, "backend.device_ms=200", device="cuda")
        try:
            project.await_(driver, lambda: len(project.events("compile")) == 32)
            project.await_(driver, lambda: project.events("held"))
            before = (tmp_path / "sent").read_text().split()
            nodes.start("spare")
            nodes.kill("builder")
        finally:
            go_on()
            outcome = project.finish(driver)
    assert (outcome.code, outcome.column("status")) == (0, ["ok"] * 16)
    assert set(before) == {"ObjectRef"}
    assert "bytes" in (tmp_path / "sent").read_text().split()
    assert project.sizes("timed") == list(range(16, 32))


@pytest.mark.full
@pytest.mark.parametrize("version", [1, 2])
def test_the_autoscaler_starts_nodes_for_the_queue_and_takes_them_back(tmp_path, version):
    with Nodes(tmp_path) as nodes, nodes.autoscaled(version) as count:
        project = joining(nodes, command=(sys.executable, "-c", QUICK_TO_GROW))
        project.env |= QUIET | LOOPBACK | NO_MLFLOW
        refused = project.run(device="cuda")
        assert (refused.code, "cluster.min_gpus=1" in refused.stderr, count()) == (2, True, 1)
        go_on = project.hold(20)
        keys = "seq_len=range(16,48)", "backend.device_ms=200", "cluster.min_gpus=1"
        driver = project.start(*keys, "cluster.wait=60", device="cuda")
        try:
            project.await_(driver, lambda: count() == 3)
            project.await_(driver, lambda: len({e["pid"] for e in project.events("held")}) == 2)
        finally:
            go_on()
            outcome = project.finish(driver)
        assert (outcome.code, outcome.column("status")) == (0, ["ok"] * 32)
        assert len({event["pid"] for event in project.events("timed")}) == 2
        wait_for(lambda: count() == 1, seconds=90)


def test_an_address_where_nothing_answers(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Bound and not listening.
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        outcome = Project(tmp_path).run("cluster=ray", f"cluster.address='{address}'")
    assert outcome.code == 2
    assert outcome.stderr.startswith(f"error: no Ray cluster answers at {address}")
