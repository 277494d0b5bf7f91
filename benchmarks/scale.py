"""Measures what the framework itself costs, for docs/performance.md.

    .venv/bin/python benchmarks/scale.py overhead | devices [COUNT...] | large | mlflow | idle

`overhead` needs hydra-ray-launcher, which pins an old cloudpickle. So install it apart, with
`pip install --no-deps --target DIR hydra-ray-launcher`, and give DIR as --peer. `idle` needs a GPU,
and `mlflow` takes an empty PostgreSQL database as --postgresql URI.
It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import secrets
import shutil
import socket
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
from orchestrator.util.threads import in_thread

_SIMULATED = Path(__file__).resolve().parent / "simulated"
_SHAPES = "seq_len=32,40,48,56"
_DEVICE_MS, _NODE_GPUS = 500, 8
Sheet = dict[str, Any]


def profile(folder: str) -> Sheet:
    sheet: Sheet = json.loads(Path(folder, "out", "timesheet.json").read_text())
    return sheet


def _simulating(gpus: str = "") -> dict[str, str]:
    path = os.pathsep.join([str(_SIMULATED), *sys.path])
    return os.environ | {"SIMULATED_GPUS": gpus, "PYTHONPATH": path}


def _empty_command(points: int, *overrides: str) -> list[str]:
    axes = _SHAPES, f"mask.seed=range({points // 4})", "hydra.sweep.dir=out"
    conf = f"--config-dir={_SIMULATED}/conf"
    return [sys.executable, str(RUN), conf, "-m", "+experiment=empty", *axes, *overrides]


@contextlib.contextmanager
def running(folder: str, points: int, *overrides: str) -> Iterator[psutil.Popen]:
    """An empty sweep, which is killed at the end of the block."""
    command, env = _empty_command(points, *overrides), _simulating()
    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE) as driver:
        try:
            yield driver
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                driver.kill()


def new_results(driver: psutil.Popen) -> Iterator[bytes]:
    """The terminal's line for each point that was measured."""
    return (line for line in driver.stdout if line.startswith(b"[") and b"cached" not in line)


def empty_sweep(points: int, *overrides: str) -> Sheet:
    """Its profile, with the wall time as seen from outside."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run(
            _empty_command(points, *overrides),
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


@contextlib.contextmanager
def cluster(count: int) -> Iterator[list[str]]:
    """Real nodes on loopback, each with a CPU and up to 8 simulated GPUs. Gives a sweep's keys."""
    gpus = [min(_NODE_GPUS, count - before) for before in range(0, count, _NODE_GPUS)]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    os.environ["RAY_AUTH_TOKEN"], address = secrets.token_hex(32), f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        for number, own in enumerate(gpus):
            locks = {"KERNELSWEEP_LOCKS": stack.enter_context(tempfile.TemporaryDirectory())}
            node = subprocess.Popen(
                [sys.executable, str(RUN), "node", address, "--cpus=1", *["--head"] * (not number)],
                env=_simulating(",".join(["GPU"] * own)) | locks,
                stdout=subprocess.PIPE,
            )
            stack.callback(node.communicate)
            stack.callback(node.terminate)
            assert node.stdout
            assert number or node.stdout.readline()
        joined = "cluster=ray", f"cluster.address='{address}'", f"cluster.min_nodes={len(gpus)}"
        yield [*joined, f"backend.device_ms={_DEVICE_MS}"]


def _cpu_s(process: psutil.Process) -> float:
    """Of all its threads."""
    return float(sum(process.cpu_times()[:2]))


def devices(counts: list[int]) -> dict[str, bool]:
    """The rate leaves out the first third of the results, in which the devices start, and the last
    tenth. The driver's time counts from the first result to the last, and so includes planning.
    """
    lines = []
    for count in counts:
        points = 120 * count
        with (
            cluster(count) as keys,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            running(folder, points, *keys) as driver,
        ):
            times, first_cpu_s = [], 0.0
            for _ in itertools.islice(new_results(driver), points):
                times.append(time.perf_counter())
                first_cpu_s = first_cpu_s or _cpu_s(driver)
            driver_ms = (_cpu_s(driver) - first_cpu_s) / points * 1e3
        start, end = points // 3, points * 9 // 10
        rate, ideal = (end - start) / (times[end] - times[start]), count / _DEVICE_MS * 1e3
        whole = points / (times[-1] - times[0])
        shares = f"{rate / ideal:.0%}", f"{whole / ideal:.0%}"
        lines.append([count, f"{points:,}", f"{rate:.1f}", *shares, f"{driver_ms:.1f}"])
        print(lines[-1], file=sys.stderr)
    print(f"Simulated devices, {_DEVICE_MS} ms a point, on {len(os.sched_getaffinity(0))} cores\n")
    rates = "points a second", "of the ideal", "with start and end"
    table(["devices", "points", *rates, "driver's CPU, ms a point"], lines)
    return {
        "the largest run reaches 90% of the ideal": rate >= 0.9 * ideal,
        "the driver takes at most 4 ms a point": driver_ms <= 4,
    }


def _peak_mib(process: psutil.Process) -> float:
    """Watches it until it ends."""
    peak = 0.0
    with contextlib.suppress(OSError, IndexError):
        while status := Path(f"/proc/{process.pid}/status").read_text():
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
            time.sleep(0.05)
    return peak


def large(count: int, points: int) -> dict[str, bool]:
    """The driver is killed after nine tenths of the points, and the same command then ends them."""
    with cluster(count) as keys, tempfile.TemporaryDirectory() as folder:
        firsts, peaks = [], []
        for most in (points * 9 // 10, None):
            started = time.perf_counter()
            with running(folder, points, *keys) as driver:
                peak = in_thread(functools.partial(_peak_mib, driver))
                results = itertools.islice(new_results(driver), most)
                next(results)
                firsts.append(time.perf_counter() - started)
                collections.deque(results, maxlen=0)
                assert most or driver.wait() == 0
            peaks.append(peak.result())
            print(firsts, peaks, f"{time.perf_counter() - started:.0f} s", file=sys.stderr)
        out = max(Path(folder).glob("out*"), key=lambda path: path.stat().st_mtime)
        with (out / "results.jsonl").open() as rows:
            assert len({json.loads(row)["run_id"] for row in rows} - {None}) == points
    names = "the first command", "the same after SIGKILL"
    table(
        [f"{points:,} points", "first new result, s", "driver's peak, MiB"],
        ([n, f"{s:.1f}", f"{mib:.0f}"] for n, s, mib in zip(names, firsts, peaks, strict=True)),
    )
    return {
        "the driver stays under 1 GiB": max(peaks) < 1024,
        "a rerun has its first new result within 30 s": firsts[1] <= 30,
    }


def mlflow(postgresql: str | None, points: int = 2000) -> dict[str, bool]:
    """A sweep fills the cache. Its rerun into an empty database waits only for MLflow."""
    lines = []
    with tempfile.TemporaryDirectory() as folder:

        def timed(uri: str) -> Sheet:
            for name in ("out", "kernelsweep-outbox"):
                shutil.rmtree(Path(folder, name), ignore_errors=True)
            env = _simulating("GPU") | {"MLFLOW_TRACKING_URI": uri}
            command = _empty_command(points, "cluster=none")
            subprocess.run(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, check=True)
            return profile(folder)

        timed("nowhere://")
        uris = {"SQLite": f"sqlite:///{folder}/mlflow.db", "PostgreSQL": postgresql}
        for name, uri in uris.items():
            if uri:
                lines.append([name, f"{points / timed(uri)['wall_s']:.0f}"])
    table([f"{points:,} runs", "runs a second"], lines)
    return {}


def idle(names: list[str]) -> dict[str, bool]:
    """Tuning sweeps of ten points, from their first build to their last result."""
    common = "device=cuda", "heads=32", "seq_len=4096", "plan=tiles", "tuning=full"
    masks = "mask=stride,fixed,window,bigbird,longformer"
    cases = {
        "tvm": ("backend=tvm", masks, "block=16,64", "tuning.trials=64"),
        "triton": ("backend=triton", masks, "op=sddmm,attention", "tuning.trials=64"),
    }
    lines, worst = [], 1.0
    for name in names or cases:
        with tempfile.TemporaryDirectory() as folder:
            rows, _ = sweep(folder, *common, *cases[name])
            sheet = profile(folder)
        (device,), span = sheet["devices"], sheet["last_result_s"] - sheet["first_build_s"]
        shares = [device[key] / span for key in ("busy_s", "idle_with_work_s")]
        seconds = f"{sheet['first_build_s']:.1f}", f"{span:.1f}"
        trials = sum(row["trials"] for row in rows)
        lines.append([name, len(rows), trials, *seconds, *(f"{share:.1%}" for share in shares)])
        worst = min(worst, shares[0])
    print(f"{rows[0]['device_model']}\n")
    headers = "back end", "points", "trials", "first build, s", "from then on, s", "busy"
    table([*headers, "idle with work ready"], lines)
    return {"the GPU is busy for at least 85%": worst >= 0.85}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = parser.add_subparsers(required=True)

    def suite(function: Callable[..., dict[str, bool]]) -> argparse.ArgumentParser:
        (own := suites.add_parser(function.__name__)).set_defaults(suite=function)
        return own

    suite(overhead).add_argument("--peer", dest="plugin", required=True, type=os.path.abspath)
    suite(devices).add_argument("counts", nargs="*", type=int, default=[8, 16])
    (own := suite(large)).add_argument("--devices", dest="count", type=int, default=16)
    own.add_argument("--points", type=int, default=100_000)
    suite(mlflow).add_argument("--postgresql", metavar="URI")
    suite(idle).add_argument("names", nargs="*")
    options = vars(parser.parse_args())
    finish(options.pop("suite")(**options))


if __name__ == "__main__":
    main()
