"""Measures what the framework itself costs, for docs/performance.md.

    .venv/bin/python benchmarks/scale.py overhead | growth | devices | idle

`overhead` needs hydra-ray-launcher, which pins an old cloudpickle. So install it apart, with
`pip install --no-deps --target DIR hydra-ray-launcher`, and give DIR as --peer. `idle` needs a GPU.
It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import contextlib
import json
import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from sweeps import RUN, finish, sweep, table

from orchestrator.executors.ray.node import LocalNode, NodeSpec

_SIMULATED = Path(__file__).resolve().parent / "simulated"
_SHAPES = "seq_len=32,40,48,56"
_DEVICE_MS = 500
Sheet = dict[str, Any]


def profile(folder: str) -> Sheet:
    sheet: Sheet = json.loads(Path(folder, "out", "timesheet.json").read_text())
    return sheet


def _simulating(gpus: str = "") -> dict[str, str]:
    path = os.pathsep.join([str(_SIMULATED), *sys.path])
    return os.environ | {"SIMULATED_GPUS": gpus, "PYTHONPATH": path}


def _empty_command(points: int) -> list[str]:
    axes = _SHAPES, f"mask.seed=range({points // 4})", "hydra.sweep.dir=out"
    conf = f"--config-dir={_SIMULATED}/conf"
    return [sys.executable, str(RUN), conf, "-m", "+experiment=empty", *axes]


def interrupted(points: int, after: int) -> float:
    """The seconds from Ctrl-C, after so many results, until no process of the sweep is left."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or the child might ignore it.
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            _empty_command(points), cwd=folder, env=_simulating(), stdout=subprocess.PIPE
        ) as driver,
    ):
        assert driver.stdout
        assert any(line.startswith(f"[{after}/".encode()) for line in driver.stdout)
        family, started = psutil.Process(driver.pid).children(recursive=True), time.perf_counter()
        driver.send_signal(signal.SIGINT)
        driver.communicate()
        psutil.wait_procs(family)
        return time.perf_counter() - started


def empty_sweep(points: int, *overrides: str) -> Sheet:
    """Its profile, with the wall time as seen from outside."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run(
            [*_empty_command(points), *overrides],
            cwd=folder,
            env=_simulating(),
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds = time.perf_counter() - started
        rows = map(json.loads, Path(folder, "out", "results.jsonl").read_text().splitlines())
        assert len({row["run_id"] for row in rows if not row["cached"]} - {None}) == points
        return profile(folder) | {"seconds": seconds}


def peer_sweep(points: int, plugin: str) -> float:
    """The wall time, without the start of Ray and the making of MLflow's tables."""
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "ERROR"}
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        uri = f"sqlite:///{folder}/mlflow.db"
        experiment = MlflowClient(uri).create_experiment("peer", f"{folder}/artifacts")
        stack.callback(sys.path.remove, plugin)
        sys.path.append(plugin)
        os.environ |= {"MLFLOW_TRACKING_URI": uri, "EXPERIMENT": experiment}
        stack.callback(os.environ.pop, "MLFLOW_TRACKING_URI")
        node = LocalNode(NodeSpec(len(os.sched_getaffinity(0)), []))
        stack.callback(node.stop)
        ray = [f"hydra.launcher.ray.init.address='{node.address()}'", "hydra/launcher=ray"]
        ray.append("+hydra.launcher.ray.init.object_store_memory=null")
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, str(_SIMULATED / "peer.py"), "-m", f"+point=range({points})", *ray],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds = time.perf_counter() - started
        assert len(MlflowClient(uri).search_runs([experiment])) == points
        return seconds


def overhead(plugin: str) -> dict[str, bool]:
    """A point's cost is the slope between two sizes, so no start counts on either side."""
    few, many = 40, 440
    sides: dict[str, Callable[[int], float]] = {
        "kernelsweep": lambda points: empty_sweep(points)["seconds"],
        "Hydra, hydra-ray-launcher and MLflow": lambda points: peer_sweep(points, plugin),
    }
    times = {name: (run(few), run(many)) for name, run in sides.items()}
    costs = {name: (b - a) / (many - few) * 1e3 for name, (a, b) in times.items()}
    table(
        ["", f"{few} points, s", f"{many} points, s", "ms a point"],
        ([name, f"{a:.1f}", f"{b:.1f}", f"{costs[name]:.0f}"] for name, (a, b) in times.items()),
    )
    ours, theirs = costs.values()
    return {f"at most a quarter of the peer's cost ({ours / theirs:.2f})": ours <= theirs / 4}


def growth() -> dict[str, bool]:
    sheets = {points: empty_sweep(points) for points in (12, 1000, 10_000)}
    small = [sheets[12], empty_sweep(12), empty_sweep(12)]

    def cost(points: int) -> float:
        """Without the start, which would flatter the larger sweep."""
        start = statistics.median(sheet["seconds"] for sheet in small)
        return float(sheets[points]["seconds"] - start) / (points - 12) * 1e3

    firsts = sorted(sheet["first_result_s"] for sheet in small)
    table(
        ["points", "wall s", "ms a point", "first result, s", "driver's peak, MiB"],
        (
            [
                f"{points:,}",
                f"{sheet['seconds']:.0f}",
                f"{cost(points):.1f}" if points > 12 else "",
                ", ".join(
                    f"{s:.1f}" for s in (firsts if points == 12 else [sheet["first_result_s"]])
                ),
                f"{sheet['driver_peak_mib']:.0f}",
            ]
            for points, sheet in sheets.items()
        ),
    )
    large, ratio = sheets[10_000], cost(10_000) / cost(1000)
    stop = interrupted(10_000, after=500)
    return {
        f"Ctrl-C ends every process within 5 s ({stop:.1f})": stop <= 5,
        f"a point's time grows by at most 20% ({ratio - 1:+.0%})": ratio <= 1.2,
        "the driver stays under 1 GiB": large["driver_peak_mib"] < 1024,
        "the first result is within 10% of a small sweep's": large["first_result_s"]
        <= 1.1 * firsts[-1],
    }


@contextlib.contextmanager
def cluster(gpus: list[int]) -> Iterator[str]:
    """Real nodes on loopback, each with one CPU and so many simulated GPUs. Gives the address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    os.environ["RAY_AUTH_TOKEN"], address = secrets.token_hex(32), f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        for number, count in enumerate(gpus):
            locks = {"KERNELSWEEP_LOCKS": stack.enter_context(tempfile.TemporaryDirectory())}
            node = subprocess.Popen(
                [sys.executable, str(RUN), "node", address, "--cpus=1", *["--head"] * (not number)],
                env=_simulating(",".join(["GPU"] * count)) | locks,
                stdout=subprocess.PIPE,
            )
            stack.callback(node.communicate)
            stack.callback(node.terminate)
            assert node.stdout
            assert node.stdout.readline()
        yield address


def devices() -> dict[str, bool]:
    """The rate is taken between the sweep's first quarter and its end, once all devices are up."""
    lines, rates, limits = [], {}, {}
    for count in (1, 2, 4, 8, 16):
        nodes = [min(count, 4)] * max(1, count // 4)
        with cluster(nodes) as address:
            joined = (
                "cluster=ray",
                f"cluster.address='{address}'",
                f"cluster.min_nodes={len(nodes)}",
            )
            small, large = (
                empty_sweep(points * count, *joined, f"backend.device_ms={_DEVICE_MS}")
                for points in (24, 72)
            )
        rates[count] = 48 * count / (large["wall_s"] - small["wall_s"])
        driver_ms = (large["driver_cpu_s"] - small["driver_cpu_s"]) / 48 / count * 1e3
        limits[count] = _DEVICE_MS / driver_ms
        share = rates[count] * _DEVICE_MS / 1e3 / count
        used = sum(device["jobs"] > 0 for device in large["devices"])
        lines.append([used, len(nodes), f"{rates[count]:.1f}", f"{share:.0%}", f"{driver_ms:.0f}"])
    print(f"Simulated devices, {_DEVICE_MS} ms a point, on {len(os.sched_getaffinity(0))} cores\n")
    table(
        ["devices", "nodes", "points a second", "of the ideal", "driver's CPU, ms a point"], lines
    )
    print(f"One core of the driver serves {limits[16]:.0f} such devices.\n")
    return {}


def idle() -> dict[str, bool]:
    large = "device=cuda", "heads=32", "seq_len=4096", "plan=tiles", "tuning=full"
    cases = {
        "Triton": ("backend=triton", "op=sddmm,attention", "mask=stride,fixed", "tuning.trials=64"),
        "TVM": ("backend=tvm", "mask=stride,fixed,window", "block=16,64", "tuning.trials=64"),
        "Triton, whole spaces": ("backend=triton", "op=sddmm,attention", "mask=stride,fixed"),
    }
    lines, worst = [], 0.0
    for name, overrides in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            rows, _ = sweep(folder, *large, *overrides)
            sheet = profile(folder)
        (device,), wall = sheet["devices"], sheet["wall_s"]
        parts = "busy_s", "idle_with_work_s", "starting_s", "idle_s"
        shares = [device[key] / wall for key in parts]
        counts = len(rows), sum(row["trials"] for row in rows)
        lines.append([name, *counts, f"{wall:.0f}", *(f"{share:.1%}" for share in shares)])
        worst = max(worst, shares[1])
    print(f"{rows[0]['device_model']}\n")
    table(
        [
            "back end",
            "points",
            "trials",
            "wall s",
            "busy",
            "idle, work ready",
            "of it, starting",
            "idle, no work",
        ],
        lines,
    )
    return {f"idle with a build ready for at most 5% ({worst:.1%})": worst <= 0.05}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["overhead", "growth", "devices", "idle"])
    parser.add_argument("--peer", metavar="DIR", help="where hydra-ray-launcher is installed")
    options = parser.parse_args()
    if options.suite != "overhead":
        finish({"growth": growth, "devices": devices, "idle": idle}[options.suite]())
    if not options.peer:
        parser.error("overhead needs --peer")
    finish(overhead(os.path.abspath(options.peer)))


if __name__ == "__main__":
    main()
