"""Builds TVMScript for a CPU with LLVM."""

import re
import shutil
import tempfile
from pathlib import Path

import tvm

from orchestrator.backends.base import Candidate
from orchestrator.backends.tvm.script import parse
from orchestrator.runtime.build import Build, Launch, Manifest


def build(candidate: Candidate) -> Build:
    function, pipeline, buffers, files = parse(candidate)
    module = tvm.tirx.build(function, target=target_of(candidate.arch), pipeline=pipeline)
    assembly = module.inspect_source("asm")
    files["kernel.s"] = assembly.encode()
    if linker := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        binary = "kernel.so"
        with tempfile.TemporaryDirectory() as folder:
            module.export_library(f"{folder}/{binary}", cc=linker)
            files[binary] = Path(folder, binary).read_bytes()
    else:
        # With nothing to link it, the optimised IR travels, and TVM's JIT finishes it on loading.
        binary = "kernel.ll"
        files[binary] = module.inspect_source("ll").encode()
    name = str(function.attrs["global_symbol"])
    shapes = [tuple(map(int, param.shape)) for param in function.params]
    launch = Launch(name, buffers, shapes=tuple(shapes))
    return Build(Manifest(binary, (launch,), {name: _resources(assembly)}), files)


def target_of(arch: str) -> dict[str, object]:
    if arch.startswith("x86-64"):
        return {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": arch}
    return {"kind": "llvm", "mtriple": f"{arch}-linux-gnu"}


def _resources(assembly: str) -> dict[str, int]:
    """Vector registers that the code names, and vectors that it moves to or from the stack."""
    vector = r"%[xyz]mm(\d+)|\b[vq](\d+)\b"
    lines = [line for line in assembly.splitlines() if re.search(vector, line)]
    registers = {x86 or arm for line in lines for x86, arm in re.findall(vector, line)}
    spills = sum(bool(re.search(r"\(%rsp\)|\[sp\b", line)) for line in lines)
    return {"registers": len(registers), "spill_instructions": spills, "shared_bytes": 0}
