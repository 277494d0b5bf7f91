"""`kernelsweep doctor`: what works on this machine, found by trying it. It starts no Ray."""

import argparse
import pickle
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import compiled
from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.template import compilers
from orchestrator.backends.template.backend import Template
from orchestrator.backends.torch.backend import Torch
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.masks.patterns import Absent
from orchestrator.measure import cpu, harness
from orchestrator.measure.records import MeasureSettings, Runnable
from orchestrator.ops.base import Problem
from orchestrator.ops.norm import Softmax
from orchestrator.planning.planners import Tiles
from orchestrator.util import devices
from orchestrator.util.devices import Device, Machine
from orchestrator.util.errors import Failure, StageError

_TIMEOUT_S = 120
_BRIEF = MeasureSettings(precision=0.5, max_time=0.01, l2="warm", timer="events")
# What each is for, and the extra that has it.
_PACKAGES = {
    "apache-tvm": ("backend=tvm", "."),
    "xgboost-cpu": ("MetaSchedule's cost model", "."),
    "cuda-bindings": ("TVM's CUDA kernels", ".[cuda]"),
    "torch": ("backend=torch, and any GPU", ".[triton]"),
    "triton": ("backend=triton", ".[triton]"),
    "flash-attn-4": ("backend=flash", ".[peers]"),
    "nvidia-cudnn-frontend": ("backend=cudnn", ".[peers]"),
    "mkl": ("backend=mkl", ".[mkl]"),
}
_Line = tuple[str, str, str]  # A name, its state, and a remark.
_NEEDS = {"tvm": ["cuda-bindings"], "triton": ["torch", "triton"], "torch": ["torch"]}


def main(arguments: list[str]) -> None:
    description = "List the devices, compilers and back ends that work here, and what to install."
    argparse.ArgumentParser("kernelsweep doctor", description=description).parse_args(arguments)
    machine = devices.probe()
    print(f"Python {platform.python_version()} on {machine.host}")
    for title, lines in (
        ("Devices", _devices(machine)),
        ("Compilers", _compilers()),
        ("Packages", _packages()),
        ("Back ends, each tried on a small softmax", _back_ends(machine)),
    ):
        print(f"\n{title}")
        for name, state, remark in lines:
            print(f"  {name:<23}{state:<13}{remark}".rstrip(), flush=True)


def _devices(machine: Machine) -> Iterator[_Line]:
    yield ("cpu", "found", f"{machine.cpu.model}, {machine.cpu.arch}, {machine.cpus} CPUs")
    for gpu in machine.gpus.values():
        about = f"{gpu.model}, {gpu.arch}, driver {gpu.versions['driver']}"
        lacks = f"; it needs {', '.join(machine.missing)}: pip install '.[gpu]'"
        yield ("cuda", *(("unusable", about + lacks) if machine.missing else ("found", about)))
    if not machine.gpus:
        yield ("cuda", "missing", "no NVIDIA GPU answers; one needs driver 580 or later")
    yield ("rocm", "builds only", "kernelsweep runs nothing on AMD GPUs")


def _compilers() -> Iterator[_Line]:
    for language in compilers.LANGUAGES.values():
        name = language.compilers[0]
        if path := compilers.find(language):
            yield (name, "found", f"{path}: {compilers.version(language)}")
        else:
            yield (name, "missing", f"for templates in .{language.suffix}: {language.remedy}")


def _packages() -> Iterator[_Line]:
    for name, (use, extra) in _PACKAGES.items():
        if (version := devices.version(name)) == "absent":
            yield (name, "missing", f"for {use}: pip install '{extra}'")
        else:
            yield (name, "found", version)


def _back_ends(machine: Machine) -> Iterator[_Line]:
    """Without its device, a back end may still build for one."""
    gpu = None if machine.missing else next(iter(machine.gpus.values()), None)
    versions = machine.cpu.versions
    targets = {
        "cpu": (machine.cpu, (Tvm, Template, Torch, Numpy)),
        "cuda": (gpu or devices.absent("sm_90", versions), (Tvm, Triton, Template, Torch)),
        "rocm": (devices.absent("gfx90a", versions), (Triton, Template)),
    }

    def lines(kind: str) -> list[_Line]:
        (device, classes), runs = targets[kind], kind == "cpu" or (kind == "cuda" and bool(gpu))
        with closing(Sandbox()) as sandbox:
            return [
                _tried(sandbox, cls(), device, runs) for cls in classes if runs or cls is not Torch
            ]

    with ThreadPoolExecutor(len(targets)) as threads:
        for found in threads.map(lines, targets):
            yield from found


def _tried(sandbox: Sandbox, backend: Backend, device: Device, runs: bool) -> _Line:
    own = type(backend).__name__.lower()
    name = f"{own} on {device.kind}"
    needs = _NEEDS.get(own, []) if (own, device.kind) != ("tvm", "cpu") else []
    if lacking := [package for package in needs if devices.version(package) == "absent"]:
        return (name, "missing", f"pip install '{_PACKAGES[lacking[0]][1]}'")
    problem = Softmax(shape=[8, 64]).problem(Absent(), "float32")
    environment = cpu.environment(device.units) if device.kind == "cpu" else {}
    work = pickle.dumps(partial(_run, backend, problem, device, runs))
    failure = sandbox.run(Job("measure", work, _TIMEOUT_S, environment))
    if isinstance(failure, Failure):
        state = "missing" if "not found" in failure.message else "fails"
        return (name, state, failure.message)
    return (name, "works", "") if runs else (name, "builds only", f"for {device.arch}")


def _run(backend: Backend, problem: Problem, device: Device, runs: bool) -> Failure | None:
    try:
        candidate = backend.generate(problem, device, Tiles(), {})
        runnable = Runnable(backend, candidate.plan, compiled(candidate))
    except StageError as error:
        return error.failure
    outcomes = harness.measure(problem, device, _BRIEF, [runnable]).outcomes if runs else ()
    return next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
