"""Times the ten masks of experiments/attention.yaml beside the peers, each with its short list.

    .venv/bin/python benchmarks/attention_peers.py forward | backward

It needs a Hopper GPU and the peers extra. The experiment's own sweep compiles the peers one after
the other. Here each mask has a process that compiles and checks its candidates. When all are done,
the harness times one mask at a time, with all of its candidates in turns.
"""

import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from hydra.types import RunMode
from sweeps import RUN, microseconds, run_suite, table

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import compiled
from orchestrator.backends.cudnn.backend import Cudnn
from orchestrator.backends.flash.backend import Flash
from orchestrator.backends.torch.backend import Torch
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.config.compose import Composer
from orchestrator.config.job import whole_sweep
from orchestrator.config.launch import space_of
from orchestrator.config.loader import config_loader
from orchestrator.config.validate import Validator, space_settings
from orchestrator.engine.point import Request
from orchestrator.kernels.common.space import Params
from orchestrator.measure.harness import open_bench
from orchestrator.measure.records import Runnable, Timing
from orchestrator.measure.sampling import time_in_turns
from orchestrator.measure.workload import Workload
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Dense, Planner, Tiles
from orchestrator.util import devices

_PEERS = {"FlexAttention": Torch(), "FlashAttention-4": Flash(), "cuDNN": Cudnn(), "SDPA": Torch()}
_LEAST, _MEAN = 0.75, 1.15  # The backward pass's targets, against the best peer.


class Entry(NamedTuple):
    """A candidate, and the column that it counts for."""

    column: str
    backend: Backend
    planner: Planner
    params: Params


def _requests(pass_: str) -> dict[str, Request]:
    """The experiment's points for one back end, by case."""
    arguments = ["+experiment=attention", "backend=tvm", f"op.pass={pass_}"]
    loader = config_loader([])
    master = loader.load_configuration("config", arguments, RunMode.MULTIRUN, from_shell=False)
    space = space_of(loader, master, arguments)
    with whole_sweep(master):
        validator = Validator(Composer(loader, master, space, {}), space_settings(master))
        requests = filter(None, map(validator.request, space))
        return {request.config["case"]: request for request in requests}


def _problem(request: Request) -> Problem:
    assert request.options.dtype != "auto"
    return request.op.problem(request.masks["mask"], request.options.dtype)


def _entries(case: str, problem: Problem, device: devices.Device) -> list[Entry]:
    entries = [Entry("ours", Tvm(), Tiles(), {}), Entry("our Triton", Triton(), Tiles(), {})]
    for column, backend in ({"ours, tuned": Tvm()} | _PEERS).items():
        if column != "SDPA" or case == "causal":  # With any other mask it is no faster than dense.
            planner = Dense() if column == "SDPA" else Tiles()
            listed = backend.shortlist(problem, device, planner)
            listed += [{}] * (column == "FlexAttention")  # Its default is not in its list.
            entries += [Entry(column, backend, planner, params) for params in listed]
    return entries


def _measured(pass_: str, all_checked: Any, turn: Any, case: str) -> dict[str, float]:
    """Each column's best time."""
    try:
        device = next(iter(devices.probe().gpus.values()))
        request = _requests(pass_)[case]
        problem, settings = _problem(request), request.options.measure
        workload = Workload(open_bench(device, settings), problem, device, settings, long=True)
        passed = []
        for entry in _entries(case, problem, device):
            try:
                candidate = entry.backend.generate(problem, device, entry.planner, entry.params)
                loaded = workload.admit(
                    Runnable(entry.backend, candidate.plan, compiled(candidate))
                )
                passed.append((entry, loaded.call))
            except Exception as error:
                print(case, entry.column, entry.params, repr(error)[:300], file=sys.stderr)
        assert passed, f"{case}: no candidate has passed the check"
        workload.bench.warm_up([passed[0][1]])  # The profiler's first start takes seconds.
    finally:
        all_checked.wait()
    with turn:
        timings = time_in_turns(workload.bench, [call for _, call in passed], settings)
    times: dict[str, list[float]] = {}
    for (entry, _), timing in zip(passed, timings, strict=True):
        assert isinstance(timing, Timing), timing
        print(case, entry.column, entry.params, f"{timing.median_us:.1f}", file=sys.stderr)
        times.setdefault(entry.column, []).append(timing.median_us)
    times["ours, tuned"] += times["ours"]
    return {column: min(own) for column, own in times.items()}


def _suite(pass_: str) -> dict[str, bool]:
    os.chdir(RUN.parent)  # The experiment names its rules from there.
    context, cases = multiprocessing.get_context("spawn"), list(_requests(pass_))
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        work = partial(_measured, pass_, manager.Barrier(len(cases)), manager.Lock())
        rows = dict(zip(cases, pool.map(work, cases), strict=True))
    columns = ["ours", "ours, tuned", "our Triton", *_PEERS]
    ratios = [min(row[p] for p in _PEERS if p in row) / row["ours"] for row in rows.values()]
    lines = (
        [case, *(microseconds(row[c]) if c in row else "" for c in columns), f"{ratio:.2f}"]
        for (case, row), ratio in zip(rows.items(), ratios, strict=True)
    )
    table(["mask", *columns, "best peer ÷ ours"], lines)
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean: {mean:.2f}")
    if pass_ == "forward":
        return {}
    return {f"{_LEAST} on each": min(ratios) >= _LEAST, f"{_MEAN} in the mean": mean >= _MEAN}


if __name__ == "__main__":
    run_suite(__doc__, {pass_: partial(_suite, pass_) for pass_ in ("forward", "backward")})
