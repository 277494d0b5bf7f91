"""Small builders and helpers that the tests share."""

import functools
import pickle
import shutil
import time

import numpy as np
import psutil
import pytest

from orchestrator.backends.compiler import link
from orchestrator.backends.library.backend import Library
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.masks.patterns import Stride
from orchestrator.measure import contention, harness, nvml
from orchestrator.measure.buffers import Workspace, outputs_of
from orchestrator.measure.cpu import environment
from orchestrator.measure.records import MeasureSettings, Runnable
from orchestrator.measure.workload import Workload
from orchestrator.ops.masked_matmul import Sddmm
from orchestrator.planning.planners import Tiles
from orchestrator.runtime.launcher import Returning
from orchestrator.util import devices
from orchestrator.util.errors import Failure, Status, failure_of

QUICK = MeasureSettings(
    precision=0.5,
    min_samples=6,
    min_time=0,
    max_time=0.01,
    l2="cold",
    timer="auto",
    threads=None,
    seed=0,
)
# Tests run side by side, and would drop each other's times. One that wants these puts them back.
DISTURBANCE, contention.disturbance = contention.disturbance, lambda *evidence: ""
GPU_PROCESSES, nvml.Gpu.processes = nvml.Gpu.processes, lambda gpu: 1
STRIDE = Stride(**{"local": 2, "global": 1, "stride": 4})


@functools.cache
def machine():
    return devices.probe()


def cpu():
    """With as many threads as this process's BLAS has, which is fixed by now."""
    device = machine().cpu
    threads = devices.numpy_blas()[0]["num_threads"]
    return devices.Device("cpu", device.model, device.arch, threads, device.versions)


def gpu():
    return None if machine().missing else next(iter(machine().gpus.values()), None)


def problem(m=128, n=None, k=64, block=16, pattern=STRIDE, dtype="float32", heads=3):
    bm, bn = block if isinstance(block, tuple) else (block, block)
    op = Sddmm(batch=1, heads=heads, m=m, n=n or m, k=k, block_m=bm, block_n=bn)
    return op.problem(pattern, dtype)


BUILDS = {}
SANDBOX = Sandbox()


def built(candidate):
    """Tests share TVM's builds. Some hide the linker, which no key covers."""
    if candidate.assembly:
        parts = candidate.assembly.parts
        return link(candidate.assembly, {name: built(part) for name, part in parts.items()})
    if not isinstance(candidate.backend, Tvm):
        return candidate.backend.compile(candidate)
    if (key := (candidate.build_key, shutil.which("cc"))) not in BUILDS:
        BUILDS[key] = candidate.backend.compile(candidate)
    return BUILDS[key]


def runnable(problem, device, backend=None, planner=None, **params):
    backend = backend or Tvm()
    candidate = backend.generate(problem, device, planner or Tiles(), params)
    return Runnable(backend, candidate.plan, built(candidate))


def outcomes(problem, device, *runnables, settings=QUICK):
    """With the usual settings only the checks matter, so a CPU's turns are a few calls long."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_WARM_UP_S", "_LEAD_IN_S", "_TURN_S") if settings is QUICK else ():
            patch.setattr(f"orchestrator.measure.cpu.{name}", 0.0005)
        return harness.measure(problem, device, settings, runnables).outcomes


def checked(problem, device, entry):
    """The relative error or the failure, with the hard inputs and without any timing."""
    workload = Workload(harness.open_bench(device, QUICK), problem, device, QUICK, long=False)
    try:
        loaded = workload.admit(entry)
        for hard in problem.op.hard_inputs(problem):
            workload.renew_inputs(hard)
            workload.check_hard(loaded, hard)
        return float(loaded.rel_error)
    except Exception as error:
        return failure_of(error, Status.RUNTIME_ERROR)


def dtypes_of(device):
    return ("float32",) if device.kind == "cpu" else ("float16", "bfloat16", "float32")


def arrays_after_a_call(problem, device, entry, scale=1):
    """The inputs and the output, in float64. The inputs change between the set-up and the call."""
    bench, shapes = harness.open_bench(device, QUICK), problem.op.input_shapes()
    inputs = {name: bench.normal(shape, problem.dtype) for name, shape in shapes.items()}
    outputs = {n: out.array for n, out in outputs_of(bench, problem, entry.plan.layout).items()}
    tables = {name: bench.host.upload(table) for name, table in entry.plan.tables.items()}
    spans = Workspace(bench, entry.build.manifest.workspace).spans
    buffers = inputs | tables | spans | outputs
    call = entry.backend.prepare(entry.build, problem, device, buffers)
    for name in sorted(shapes.keys() - problem.op.static_operands):
        inputs[name][...] = bench.normal(shapes[name], problem.dtype) * scale
    bench.run(call.copied_into(outputs) if isinstance(call, Returning) else call)
    arrays = *inputs.values(), outputs["O"]
    return [np.array(array.tolist()).reshape(array.shape) for array in arrays]


def with_triton(device, function, *args, **options):
    """On a CPU, call it in a process that has Triton's interpreter on."""
    if device.kind == "cuda":
        return function(*args, **options)
    work = pickle.dumps(functools.partial(function, *args, **options))
    variables = environment(device.units) | {"TRITON_INTERPRET": "1"}
    reply = SANDBOX.run(Job("measure", work, 300, variables))
    assert not isinstance(reply, Failure), f"{reply.message}\n{reply.log}"
    return reply


def gpu_model(arch):
    return devices.absent(arch, machine().cpu.versions)


def assert_runs_wgmma_freely(build, spill_bytes=0):
    """Short of registers, ptxas spills, or makes each wgmma wait for the last."""
    texts = b"".join(text for name, text in build.files.items() if name.endswith((".ptx", ".log")))
    assert b"wgmma.mma_async.sync" in texts
    assert b"serialized" not in texts
    assert all(use["spill_store_bytes"] <= spill_bytes for use in build.manifest.resources.values())


def library(problem, device):
    return runnable(problem, device, Library())


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
