"""Times attention beside its peers, each with its short list.

    .venv/bin/python benchmarks/attention_peers.py forward | backward | hunyuan

The first two have the ten masks of experiments/attention.yaml, and the five of
attention_held_out.yaml. `forward` also has some of the ten with their tokens in other orders.

It needs a Hopper GPU and the peers extra. An experiment's own sweep compiles the peers one after
the other. Here each mask has a process that compiles and checks its candidates. When all are done,
the harness times one mask at a time, with all of its candidates in turns.
"""

import dataclasses
import functools
import math
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import attention_masks
import torch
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
from orchestrator.masks.formula import spelt_out
from orchestrator.masks.function import Function
from orchestrator.measure.harness import open_bench
from orchestrator.measure.records import Runnable, Timing
from orchestrator.measure.sampling import time_in_turns
from orchestrator.measure.workload import Workload
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Dense, Planner, Tiles
from orchestrator.util import devices

_PEERS = {"FlexAttention": Torch(), "FlashAttention-4": Flash(), "cuDNN": Cudnn(), "SDPA": Torch()}
# For each pass: the targets against the best peer, on each of the ten and in their geometric mean.
_TARGETS = {"forward": (0.97, 1.5), "backward": (0.9, 1.3)}
_TAKE_FORMULAS = "FlexAttention", "FlashAttention-4"
_BY_HAND = "dilated", "natten2d", "video3d"

Times = dict[str, float]  # Each column's best.


class Case(NamedTuple):
    """A point of an experiment, perhaps with another mask."""

    experiment: str
    name: str
    rule: str = ""  # Only our untuned kernel runs such a mask.
    by_formula: bool = False  # Only the peers that can compute the mask, where they look it up.


class Entry(NamedTuple):
    """A candidate, and the column that it counts for."""

    column: str
    backend: Backend
    planner: Planner
    params: Params
    formula: str | None = None  # In place of the tables in which it would look the mask up.


Maker = partial[tuple[Problem, list[Entry]]]


@functools.cache
def _requests(pass_: str, experiment: str) -> dict[str, Request]:
    """The experiment's points for one back end, by case."""
    arguments = [f"+experiment={experiment}", "backend=tvm", f"op.pass={pass_}"]
    loader = config_loader([])
    master = loader.load_configuration("config", arguments, RunMode.MULTIRUN, from_shell=False)
    space = space_of(loader, master, arguments)
    with whole_sweep(master):
        validator = Validator(Composer(loader, master, space, {}), space_settings(master))
        requests = filter(None, map(validator.request, space))
        return {request.config["case"]: request for request in requests}


def _entries_of(column: str, problem: Problem, formula: str | None = None) -> list[Entry]:
    backend, planner = _PEERS.get(column, Tvm()), Dense() if column == "SDPA" else Tiles()
    listed = backend.shortlist(problem, _gpu(), planner)
    listed += [{}] * (column == "FlexAttention")  # Its default is not in its list.
    return [Entry(column, backend, planner, params, formula) for params in listed]


def _case(pass_: str, case: Case) -> tuple[Problem, list[Entry]]:
    request, ours = _requests(pass_, case.experiment)[case.name], Entry("ours", Tvm(), Tiles(), {})
    mask = _rule(case.rule) if case.rule else request.masks["mask"]
    problem = request.op.problem(mask, "bfloat16")
    if case.rule:
        planner = Tiles(reorder="never" if case.rule.endswith("by_hand") else "auto")
        return problem, [ours._replace(planner=planner)]
    if case.by_formula:
        assert isinstance(mask, Function)
        formula = _formula(mask.function.rpartition(":")[2])
        return problem, [e for peer in _TAKE_FORMULAS for e in _entries_of(peer, problem, formula)]
    entries = [ours, Entry("our Triton", Triton(), Tiles(), {})]
    for column in ("ours, tuned", *_PEERS):
        if column != "SDPA" or case.name == "causal":  # Elsewhere it is no faster than dense.
            entries += _entries_of(column, problem)
    return problem, entries


def _video(column: str) -> tuple[Problem, list[Entry]]:
    op = Attention(batch=1, heads=24, q_len=115200, kv_len=115200, head_dim=128)
    problem = op.problem(_rule("hunyuan_mod"), "bfloat16")
    if column not in _PEERS:
        planner = Tiles(reorder="auto" if column == "ours" else "never")
        return problem, [Entry(column, Tvm(), planner, {})]
    entries = _entries_of(column, problem, _formula("hunyuan"))
    return problem, [one for one in entries if int(one.params.get("tile_rows", 64)) >= 64]


def _rule(name: str) -> Function:
    return Function(function=f"{attention_masks.__file__}:{name}", unit="element", args={})


def _formula(name: str) -> str | None:
    return spelt_out(partial(getattr(attention_masks, name), 0), "i", "j")


@functools.cache
def _gpu() -> devices.Device:
    return next(iter(devices.probe().gpus.values()))


def _measured(all_checked: Any, turn: Any, make: Maker) -> tuple[Times, float]:
    """With the useful operations of a call."""
    try:
        (problem, entries), device, passed = make(), _gpu(), []
        settings = _requests("forward", "attention")["causal"].options.measure
        workload = Workload(open_bench(device, settings), problem, device, settings, long=True)
        for entry in entries:
            try:
                own = dataclasses.replace(problem, formula=entry.formula or problem.formula)
                candidate = entry.backend.generate(own, device, entry.planner, entry.params)
                runnable = Runnable(entry.backend, candidate.plan, compiled(candidate))
                passed.append((entry, workload.admit(runnable).call))
            except Exception as error:
                print(make.args, entry.column, entry.params, repr(error)[:300], file=sys.stderr)
            torch.cuda.empty_cache()  # The others share the GPU's memory.
        if passed:
            workload.bench.warm_up([passed[0][1]])  # The profiler's first start takes seconds.
    finally:
        all_checked.wait()
    with turn:
        calls = [call for _, call in passed]
        timings = time_in_turns(workload.bench, calls, settings) if calls else []
    times: Times = {}
    for (entry, _), timing in zip(passed, timings, strict=True):
        assert isinstance(timing, Timing), timing
        print(make.args, entry.column, entry.params, f"{timing.median_us:.1f}", file=sys.stderr)
        for column in (entry.column, *["ours, tuned"] * (entry.column == "ours")):
            times[column] = min(times.get(column, math.inf), timing.median_us)
    return times, problem.op.flops(problem) or 0.0


def _each_in_a_process(makers: list[Maker]) -> list[tuple[Times, float]]:
    os.chdir(RUN.parent)  # The experiments name their rules from there.
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(makers), context) as pool:
        work = partial(_measured, manager.Barrier(len(makers)), manager.Lock())
        return list(pool.map(work, makers))


def _suite(pass_: str) -> dict[str, bool]:
    os.chdir(RUN.parent)  # The experiments name their rules from there.
    ten, held_out = (
        [Case(experiment, name) for name in _requests(pass_, experiment)]
        for experiment in ("attention", "attention_held_out")
    )
    orders = [Case("attention", name, f"{name}_by_hand") for name in _BY_HAND]
    orders = [*orders, Case("attention", "dilated", "dilated_shuffled")] * (pass_ == "forward")
    functions = (
        c
        for c in held_out
        if isinstance(_requests(pass_, c.experiment)[c.name].masks["mask"], Function)
    )
    rows = _timed(pass_, ten + orders)  # Together, the two would not fit into 80 GB.
    ratios = _beside_peers({case.name: rows[case] for case in ten})
    rows |= _timed(pass_, held_out + [case._replace(by_formula=True) for case in functions])
    _beside_peers({case.name: rows[case] for case in held_out})
    least, mean = _TARGETS[pass_]
    behind = max(row["ours"] / row["ours, tuned"] for row in rows.values())
    return {
        f"{least} on each of the ten": min(ratios) >= least,
        f"{mean} in their mean": statistics.geometric_mean(ratios) >= mean,
        f"tuning=none is within 10% of our best: {behind:.3f}": behind <= 1.1,
    } | (_beside_other_orders(rows, orders) if orders else {})


def _timed(pass_: str, cases: list[Case]) -> dict[Case, Times]:
    rows: dict[Case, Times] = {}
    found = _each_in_a_process([partial(_case, pass_, case) for case in cases])
    for case, (times, _) in zip(cases, found, strict=True):
        row = rows.setdefault(case._replace(by_formula=False), {})
        row |= {column: min(time, row.get(column, time)) for column, time in times.items()}
    return rows


def _beside_peers(rows: dict[str, Times]) -> list[float]:
    columns = ["ours", "ours, tuned", "our Triton", *_PEERS]
    ratios = [min(row[p] for p in _PEERS if p in row) / row["ours"] for row in rows.values()]
    lines = (
        [case, *(microseconds(row[c]) if c in row else "" for c in columns), f"{ratio:.2f}"]
        for (case, row), ratio in zip(rows.items(), ratios, strict=True)
    )
    table(["mask", *columns, "best peer ÷ ours"], lines)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}\n")
    return ratios


def _beside_other_orders(rows: dict[Case, Times], orders: list[Case]) -> dict[str, bool]:
    times = {
        case.rule: (rows[case._replace(rule="")]["ours"], rows[case]["ours"]) for case in orders
    }
    table(
        ["mask", "as given", "in that order"],
        ([k, *map(microseconds, v)] for k, v in times.items()),
    )
    given, shuffled = times.pop("dilated_shuffled")
    return {
        "within 10% of the order by hand": all(own <= 1.1 * hand for own, hand in times.values()),
        "shuffled takes at most 1.3 times as long": shuffled <= 1.3 * given,
    }


def hunyuan() -> dict[str, bool]:
    """115,200 tokens, and 24 heads of 128. Here each column has a process."""
    columns = "ours", "ours, not reordered", *_TAKE_FORMULAS, "cuDNN"
    found = _each_in_a_process([partial(_video, column) for column in columns])
    rows = {c: (own[c], flops) for c, (own, flops) in zip(columns, found, strict=True) if own}
    lines = ([c, f"{us / 1e3:.1f}", f"{flops / us / 1e6:.0f}"] for c, (us, flops) in rows.items())
    table(["", "ms", "useful TFLOP/s"], lines)
    return {"ours is the fastest": min(rows, key=rows.__getitem__) == "ours"}


if __name__ == "__main__":
    suites = {pass_: partial(_suite, pass_) for pass_ in _TARGETS}
    run_suite(__doc__, suites | {"hunyuan": hunyuan})
