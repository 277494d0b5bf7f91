"""A build's key, its logged source, and what generating and compiling import."""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common import tvm_recipe
from orchestrator.masks.patterns import Absent
from orchestrator.ops.masked_matmul import Spmm
from orchestrator.planning.planners import Bitmap, Csr, OnDevice, Tiles
from tests import attentions, dense, products, support
from tests.e2e.project import ROOT

HOPPER = support.gpu_model("sm_90")


def jobs():
    """Between them they have every kernel."""
    for device, dtype in ((support.cpu(), "float32"), (HOPPER, "float16"), (HOPPER, "float32")):
        names = "TT, whole", "3 x 3", "softmax, short", "layernorm, stats"
        problems = [dense.CASES[name].problem(Absent(), dtype) for name in names]
        cases = (products.CASES[name] for name in ("empty output", "weight, 16", "no mask"))
        cases = *cases, products.WEIGHTS["odd, exact"], attentions.CASES["stride"]
        cases = *cases, attentions.CASES["nothing"].having(attentions.EVERYTHING)
        for problem in problems + [case.problem(dtype) for case in cases]:
            if not Tvm().unsupported(problem, device):
                yield problem, device, Tiles(), {}
        for case in (products.WEIGHTS["odd, exact"], *list(products.SAMPLED.values())[:1]):
            yield case.problem(dtype), device, Csr(), {}
        graph = products.Graph(edges=60_000, nodes=(900, 9001))
        yield graph.problem(Spmm, 72, dtype), device, Csr(), {}
        if dtype == "float16":
            static = dataclasses.replace(products.WEIGHTS["odd, exact"], options=products.STATIC)
            yield static.problem(dtype), device, Bitmap(), {}
            yield (
                attentions.CASES["few queries on many keys"].problem(dtype),
                device,
                OnDevice(),
                {},
            )
            yield (
                attentions.CASES["stride"].having({}, heads=400).problem(dtype),
                device,
                Tiles(),
                {},
            )
        boxed = products.CASES["output by head"].problem(dtype)
        yield boxed, device, products.planner("cubes", boxed, 2), {}


@pytest.fixture(scope="module")
def candidates():
    """One for each kernel's module."""
    wholes = [Tvm().generate(*job) for job in jobs()]
    parts = [p for c in wholes for p in (c.assembly.parts.values() if c.assembly else [c])]
    return {part.recipe.kernel.__module__: part for part in parts}


def in_a_new_process(code, value, cwd=ROOT):
    command = [
        sys.executable,
        "-c",
        f"import pickle, sys; it = pickle.load(sys.stdin.buffer)\n{code}",
    ]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, input=pickle.dumps(value), cwd=cwd, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_the_jobs_reach_every_kernel(candidates):
    files = (ROOT / "orchestrator/kernels").glob("*/tvm_*_kernel.py")
    assert set(candidates) == {f"orchestrator.kernels.{p.parent.name}.{p.stem}" for p in files}


def test_generating_imports_no_tvm_and_compiling_no_torch():
    code = """
from orchestrator.backends.tvm.backend import Tvm
found = [Tvm().generate(*job) for job in it]
print(bool(found[0].build_key), "tvm" in sys.modules)
for device in ("x86", "sm_"):
    Tvm().compile([c for c in found if c.recipe and (c.arch[:3] == "sm_") == (device == "sm_")][0])
print("tvm" in sys.modules, "torch" in sys.modules)
"""
    assert in_a_new_process(code, list(jobs())) == ["True", "False", "True", "False"]


def changed(value):
    """Copies in which one number, flag or name differs, however deep it lies."""
    if dataclasses.is_dataclass(value):
        for name, field in vars(value).items():
            yield from (dataclasses.replace(value, **{name: other}) for other in changed(field))
    elif isinstance(value, dict):
        for name, field in value.items():
            yield from (value | {name: other} for other in changed(field))
    elif isinstance(value, tuple):
        for at, field in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in changed(field))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int | float | str):
        yield value + ("x" if isinstance(value, str) else 1)


def test_every_constant_and_buffer_is_in_the_key(candidates):
    for candidate in candidates.values():
        others = [dataclasses.replace(candidate, recipe=r) for r in changed(candidate.recipe)]
        assert len(others) >= 2 + len(candidate.recipe.constants) + len(candidate.recipe.buffers)
        assert len({c.build_key for c in (candidate, *others)}) == len(others) + 1


def test_every_module_that_runs_while_a_kernel_is_traced_is_in_its_key(candidates, monkeypatch):
    from orchestrator.backends.tvm import build

    read = tvm_recipe._module
    for recipe in (candidate.recipe for candidate in candidates.values()):
        ran = set()
        sys.setprofile(lambda frame, *_, ran=ran: ran.add(frame.f_globals["__name__"]))
        try:
            build._traced(recipe)
        finally:
            sys.setprofile(None)
        tracing = {build.__name__, "orchestrator.util.keys"}
        for name in {name for name in ran if name.startswith("orchestrator")} - tracing:
            with monkeypatch.context() as patch:
                edit = lambda own, name=name: (read(own)[0] + "#" * (own == name), read(own)[1])  # noqa: E731
                patch.setattr(tvm_recipe, "_module", edit)
                assert tvm_recipe.code_of(recipe.kernel) != recipe.code, (recipe.name, name)


def test_a_worker_with_another_helper_builds_nothing_under_this_key(candidates, tmp_path):
    shutil.copytree(ROOT / "orchestrator", tmp_path / "orchestrator")
    with (tmp_path / "orchestrator/kernels/common/vectors.py").open("a") as file:
        file.write("_TERMS = _TERMS[1:]\n")
    code = """
from orchestrator.util.errors import StageError
try:
    it.backend.compile(it)
except StageError as error:
    print(error.failure.transient, "edited" in str(error))
"""
    candidate = candidates["orchestrator.kernels.norm.tvm_cpu_kernel"]
    assert in_a_new_process(code, candidate, tmp_path) == ["True", "True"]


def test_a_build_has_the_kernel_as_written_and_as_traced(candidates):
    candidate = candidates["orchestrator.kernels.norm.tvm_cpu_kernel"]
    files = support.built(candidate).files
    module = (ROOT / "orchestrator/kernels/norm/tvm_cpu_kernel.py").read_text()
    written, traced = files["kernel.py"].decode(), files["kernel.tvm.py"].decode()
    assert written.endswith(module)
    assert "#   n = 203\n" in written
    assert all(f" {name}: " in traced for name in ("shift", "row_mean", "mean_error", "correction"))
