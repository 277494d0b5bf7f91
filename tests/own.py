"""A user's kernel with `args`, taken through the stages in this process."""

import math
import textwrap
from dataclasses import dataclass

from orchestrator.backends.compiler import compiled
from orchestrator.backends.custom.choice import own_backend
from orchestrator.backends.triton.backend import Triton
from orchestrator.masks.patterns import Absent
from orchestrator.measure import harness
from orchestrator.measure.given_workload import GivenWorkload
from orchestrator.measure.records import Runnable, StandIn
from orchestrator.ops.custom.op import Custom
from orchestrator.planning.planners import Layout, Tiles
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import build_files, package_files, read_package
from orchestrator.util import archive, caches
from orchestrator.util.errors import Status, failure_of
from tests import support

HEAD = "import numpy as np\n"


@dataclass
class Own:
    problem: object
    backend: object
    device: object

    def candidate(self, **params):
        return self.backend.generate(self.problem, self.device, Tiles(), params)

    def runnable(self, **params):
        candidate = self.candidate(**params)
        return Runnable(self.backend, candidate.plan, compiled(candidate))

    def workload(self):
        bench, first = harness.open_bench(self.device, support.QUICK), StandIn("", self.runnable())
        return GivenWorkload(bench, self.problem, self.device, support.QUICK, first)

    def checked(self, **params):
        """The relative error or the failure, on both sets of values and without any timing."""
        try:
            workload = self.workload()
            loaded = workload.admit(self.runnable(**params))
            workload.renew_inputs()
            return max(loaded.rel_error, workload.check(loaded))
        except Exception as error:
            return failure_of(error, Status.RUNTIME_ERROR)

    def passes(self, **params):
        found = self.checked(**params)
        assert isinstance(found, float), f"{found.message}\n{found.log}"
        return found < math.inf

    def package(self, updates=None, **params):
        updates = self.workload().updates if updates is None else updates
        runtime, tables = self.backend.runtime(self.device), archive.npz({})
        files = package_files(self.problem, self.device, runtime, Layout.MATRIX, tables, updates)
        return read_package(build_files(self.runnable(**params).build) | files, "it")

    def kernel(self, **params):
        return Kernel(self.package(**params))


def own(folder, text, device=None, mask=None, files=None, **keys):
    """It is validated as the driver does it. `files` lie beside it."""
    caches.forget()
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (folder / "own.py").write_text(HEAD + textwrap.dedent(text))
    sizes = {"seq_len": 32, "batch": 1, "heads": 1, "head_dim": 8} | keys
    op, mask = Custom(path=str(folder / "own.py"), **sizes), mask or Absent()
    op = op.model_copy(update=op.fitted({"mask": mask}))
    problem, triton = op.problem(mask, "float32"), Triton(interpret=True)
    backend, device = (own_backend(op, triton) or ("", triton))[1], device or support.cpu()
    assert backend.unsupported(problem, device) is None
    return Own(problem, backend, device)


def source_for(device, parameters, body):
    """One thread runs the body. Returns the file's lines for the kernel, and its source."""
    if device.kind == "cpu":
        return 'kernel = "it.c"\n', {"it.c": f"void it({parameters}) {{ {body} }}"}
    source = f"__global__ void it({parameters}) {{ {body} }}"
    return 'kernel, grid, block = "it.cu", 1, 1\n', {"it.cu": source}


def native(folder, device, parameters, body, text, **keys):
    lines, files = source_for(device, parameters, body)
    return own(folder, lines + textwrap.dedent(text), device, files=files, **keys)
