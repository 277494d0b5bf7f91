"""Winners of every back end as packages, made without a sweep, and their check."""

import functools
import math
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import yaml

from orchestrator.backends.template.backend import Template
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.export.folder import export_files
from orchestrator.masks.patterns import Absent
from orchestrator.masks.token_patterns import Prefix
from orchestrator.measure import harness
from orchestrator.measure.buffers import Inputs
from orchestrator.measure.check import checks_of
from orchestrator.ops.custom.op import Custom
from orchestrator.ops.masked_matmul import Spmm
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import build_files, package_files, read_package
from orchestrator.util import archive
from orchestrator.util.files import write_files
from tests import attentions, dense, expressions, operands, products, support

ROOT = Path(__file__).parents[1]
STATIC = products.Case((96, 80, 288), (16, 16, 16), products.SOME, options={"static_w": True})
GRAPH = products.Graph(edges=2000, nodes=(90, 301))
BY_HEAD = products.CASES["output by head"]
# Its inputs are listed against their order in the code, one holds indices, and names clash.
GATHER = "te.compute((24, 8), lambda i, j: x[X[i], j] * 2)"
GATHERED = {"X": {"shape": [24], "dtype": "int32", "range": [0, 5]}, "x": [5, 8]}
# A grid function, scalars of each type, and an argument that is a keyword of C.
OWN = """
import triton
import triton.language as tl

@triton.jit
def kernel(float, out, n, far, scale, low, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.maximum(tl.load(float + at, at < n), low)
    tl.store(out + at, x * scale + far // 2**33, at < n)

SIZES = {"n": 1001, "scale": -1.5}
SPACE = {"BLOCK": [128]}
shapes = lambda n: {"float": (7, n // 7), "out": (7, n // 7)}
arguments = lambda: {"far": 2**34, "low": -1e999}
grid = lambda n, BLOCK: triton.cdiv(n, BLOCK)
reference = lambda float, scale: float * scale + 2
"""


def own(dtype):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "own.py")).write_text(OWN)
        op = Custom(path=str(path), seq_len=1, batch=1, heads=1, head_dim=1)
    return op.problem(Absent(), dtype)


def instances():
    keys = yaml.safe_load((ROOT / "experiments/instances.yaml").read_text())["backend"]
    paths = {"path": str(ROOT / keys["path"]), "includes": [str(ROOT / keys["includes"][0])]}
    return Template(**keys | paths)


def unmasked(op):
    return lambda dtype: op.problem(Absent(), dtype)


ATTENTION = attentions.Case(40, 72, 16, (16, 16), products.EXACT, heads=4, kv_heads=2, batch=2)
DECODING = attentions.Case(2, 900, 16, (16, 16), Prefix(length=[800, 33]), 4, 2, batch=2)
GRADIENTS = DECODING.having(attentions.BACKWARD, q_len=40, head_dim=32)
TRAINING = ATTENTION.having(attentions.EVERYTHING)
# The problem by dtype, the back end, the plan, and where it runs.
CASES = {
    "tvm by head": (BY_HEAD.problem, Tvm, "tiles", "cpu cuda"),
    "tvm static boxes": (STATIC.problem, Tvm, "cubes", "cpu cuda"),
    "tvm static packed": (products.WEIGHTS["odd, exact"].problem, Tvm, "tiles", "cpu cuda"),
    "tvm compressed rows": (STATIC.problem, Tvm, "csr", "cpu cuda"),
    "tvm bitmaps": (STATIC.problem, Tvm, "bitmap", "cuda"),
    "tvm graph": (functools.partial(GRAPH.problem, Spmm, 8), Tvm, "csr", "cpu cuda"),
    "tvm output by entry": (products.SAMPLED["by head, odd"].problem, Tvm, "csr", "cpu cuda"),
    "tvm all blocks": (products.CASES["shared input"].problem, Tvm, "dense", "cpu cuda"),
    "tvm empty": (products.CASES["empty output"].problem, Tvm, "tiles", "cpu cuda"),
    "tvm attention on the device": (DECODING.problem, Tvm, "device", "cpu cuda"),
    "tvm attention": (ATTENTION.problem, Tvm, "tiles", "cpu cuda"),
    "tvm attention backward": (GRADIENTS.problem, Tvm, "device", "cpu cuda"),
    "tvm clusters": (unmasked(dense.matmul(2040, 4088, 2056, batch=1)), Tvm, "tiles", "cuda"),
    "tvm conv2d": (unmasked(dense.CONVS["3 x 3"]), Tvm, "tiles", "cpu cuda"),
    "tvm expr": (
        functools.partial(expressions.problem, GATHER, GATHERED),
        Tvm,
        "tiles",
        "cpu cuda",
    ),
    "tvm update": (operands.problem, operands.Scatter, "tiles", "cpu"),
    "template by head": (BY_HEAD.problem, Template, "tiles", "cpu cuda"),
    "template layernorm": (unmasked(dense.ROWS["layernorm, ragged"]), Template, "tiles", "cuda"),
    "tvm stats": (unmasked(dense.ROWS["layernorm, stats"]), Tvm, "tiles", "cpu cuda"),
    "template stats": (unmasked(dense.ROWS["layernorm, stats"]), Template, "tiles", "cpu cuda"),
    "triton stats": (unmasked(dense.ROWS["layernorm, stats"]), Triton, "tiles", "cuda"),
    "template with headers": (unmasked(dense.matmul(8, 32, 5)), instances, "tiles", "cpu"),
    "triton static": (STATIC.problem, Triton, "tiles", "cuda"),
    "triton attention on the device": (DECODING.problem, Triton, "device", "cuda"),
    "triton attention": (ATTENTION.problem, Triton, "tiles", "cuda"),
    "triton attention, both passes": (TRAINING.problem, Triton, "tiles", "cuda"),
    "triton bulk": (unmasked(dense.matmul(1024, 1024, 1024)), Triton, "tiles", "cuda"),
    "triton own": (own, Triton, "tiles", "cuda"),
}


def _gpu_mark(name):
    return (
        pytest.mark.hopper
        if name.startswith(("tvm attention", "tvm clusters"))
        else pytest.mark.gpu
    )


ON_DEVICES = [
    pytest.param(name, kind, marks=[_gpu_mark(name)] * (kind == "cuda"))
    for name, case in CASES.items()
    for kind in case[3].split()
]


@dataclass
class Winner:
    problem: object
    device: object
    files: dict

    @functools.cached_property
    def package(self):
        return read_package(self.files, "it")

    @functools.cached_property
    def bench(self):
        return harness.open_bench(self.device, support.QUICK)

    @functools.cached_property
    def _inputs(self):
        return Inputs(self.bench, self.problem, 0)

    @property
    def inputs(self):
        """One that a call updates is a new copy each time."""
        signature, arrays = self.package.signature, self._inputs.arrays
        return [
            self.bench.host.upload(arrays[o.buffer]) if o in signature.outputs else arrays[o.buffer]
            for o in signature.inputs
        ]

    def check(self, out):
        """Against the float64 reference, as in a sweep. `out` is what a kernel returns."""
        signature, outs = self.package.signature, out if isinstance(out, tuple) else (out,)
        assert [tuple(one.shape) for one in outs] == [one.shape for one in signature.outputs]
        self._inputs.verify_unchanged()
        checks = checks_of(self.bench, self.problem, signature.layout, self._inputs.values.masked)
        for check, one in zip(checks.values(), outs, strict=True):
            check.relative_error(one)

    def exported(self, folder, target, name="it", *make):
        write_files(folder, export_files(self.package, target, name))
        run("make", "-j2", *make, cwd=folder)
        return folder

    def through_files(self, folder, *command):
        """Runs a program that reads raw inputs and writes raw outputs."""
        signature, outs = self.package.signature, []
        names = {operand: f"{index}.bin" for index, operand in enumerate(signature.operands)}
        for operand, array in zip(signature.inputs, self.inputs, strict=True):
            (folder / names[operand]).write_bytes(raw(array))
        said = run(*command, *names.values(), cwd=folder)
        for output in signature.outputs:
            content = self.bench.host.upload(np.fromfile(folder / names[output], np.uint8))
            out = self.bench.full(math.prod(output.shape), 0, output.dtype)
            out[...] = content.view(out.dtype) if len(content) else 0
            outs.append(out.reshape(output.shape))
        self.check(tuple(outs))
        return said


def raw(array):
    if isinstance(array, np.ndarray):
        return array.tobytes()
    import torch

    return array.cpu().view(torch.uint8).numpy().tobytes()


def run(*command, cwd, **env):
    """Without a way to this project."""
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | env
    done = subprocess.run(command, cwd=cwd, env=own, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def packed(problem, device, backend, plan="tiles"):
    planner = products.planner(plan, problem, 6)
    entry = support.runnable(problem, device, backend, planner)
    tables = archive.npz(entry.plan.tables)
    described = package_files(problem, device, backend.runtime(device), entry.plan.layout, tables)
    return Winner(problem, device, build_files(entry.build) | described)


@functools.cache
def winner(name, kind):
    """`kind` may also be a GPU that isn't there."""
    known = {"cpu": support.cpu, "cuda": support.gpu}
    device = known[kind]() if kind in known else support.gpu_model(kind)
    problem, backend, plan, _ = CASES[name]
    dtype = "float32" if kind == "cpu" else "bfloat16" if "attention" in name else "float16"
    return packed(problem(dtype), device, backend(), plan)


def interpreted():
    it = packed(STATIC.problem("float32"), support.cpu(), Triton(interpret=True))
    it.check(Kernel(it.package).prepare(it.inputs[0])(it.inputs[1]))
    return it.files
