"""A back end of your own: it writes C, and tunes how far the loop is unrolled."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from orchestrator.extend import Backend, Build, Candidate, Layout, Plan, Space, StageError, Status

SOURCE = """\
void softsign(const float* restrict x, float* restrict o) {{
#pragma GCC unroll {unroll}
  for (long at = 0; at < {count}; ++at) o[at] = x[at] / (1 + __builtin_fabsf(x[at]));
}}
"""


class PlainC(Backend):
    compiler: str

    def unsupported(self, problem, device):
        if (problem.op.name, device.kind, problem.dtype) != ("softsign", "cpu", "float32"):
            return "plain_c runs softsign in float32 on a CPU"
        return None

    def space(self, problem, device, planner):
        return Space({"unroll": [1, 4]})

    def generate(self, problem, device, planner, params):
        params = {"unroll": 1} | params
        source = SOURCE.format(count=problem.op.rows * problem.op.cols, **params)
        toolchain = {"cc": subprocess.check_output([self.compiler, "--version"], text=True)}
        plan = Plan(planner.name, Layout.MATRIX)
        return Candidate(self, plan, source, params, device.arch, toolchain)

    def compile(self, candidate):
        with tempfile.TemporaryDirectory() as folder:
            command = [self.compiler, "-O3", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/it"]
            done = subprocess.run(command, input=candidate.source, capture_output=True, text=True)
            if done.returncode:
                raise StageError(Status.COMPILE_ERROR, f"{self.compiler} failed", done.stderr)
            library = Path(folder, "it").read_bytes()
        return Build(files={"kernel.c": candidate.source.encode(), "kernel.so": library})

    def prepare(self, build, problem, device, buffers):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "it").write_bytes(build.files["kernel.so"])
            library = ctypes.CDLL(f"{folder}/it")
        return functools.partial(library.softsign, buffers["X"].ctypes, buffers["O"].ctypes)
