"""The files of an export. Each target is the C library, with its own wrapper around that."""

import hashlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.template.rendering import headers_in
from orchestrator.export.interface import functions_of
from orchestrator.export.rendering import rendered
from orchestrator.kernels.common import hopper
from orchestrator.runtime import buffers as bases
from orchestrator.runtime.library import ASSEMBLY_FILE, ENTRY
from orchestrator.runtime.package import Package
from orchestrator.runtime.template import CALL_FILE
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest

FORMAT = 1
# Each target's own templates, with the names of their files.
TARGETS = {
    "c": {"example.c": "example.c"},
    "torch": {"torch_op.py": "{}.py", "torch_example.py": "example.py"},
    "tensorflow": {"tf_op.cc": "{}_op.cc", "tf_op.py": "{}.py", "tf_example.py": "example.py"},
}
_SHARED = {"header.h": "{}.h", "library.cpp": "{}.cpp", "data.S": "data.S"}
_SHARED |= {"Makefile": "Makefile", "README.md": "README.md"}
# NVRTC's cubins, and Triton's for recent GPUs, are CUDA 13's, which no earlier driver loads.
_LEAST_CUDA, _LEAST_DRIVER = (13, 0), 580
_CPU_FEATURES = {
    "x86-64-v2": ("sse4.2",),
    "x86-64-v3": ("avx2", "fma"),
    "x86-64-v4": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
}


def export_files(package: Package, target: str, name: str) -> dict[str, bytes]:
    signature, build, buffers = package.signature, package.build, bases.buffer_layout(package)
    kind, manifest = signature.runtime.kind, build.manifest
    if kind == "interpreter":
        raise UsageError("this run used Triton's interpreter, and has no binary: run it on a GPU")
    if kind == "function":
        raise UsageError("this run's kernel is a Python callable, which only load takes")
    if target != "c" and not signature.inputs:
        raise UsageError(f"the kernel has no input array, which an op of {target} needs: use c")
    if target == "tensorflow" and (strided := [o for o in signature.operands if o.strides]):
        raise UsageError(f"{strided[0].name} has strides, and TensorFlow's tensors have none")
    if target == "tensorflow" and (updated := set(signature.inputs) & set(signature.outputs)):
        raise UsageError(
            f"the kernel updates {updated.pop().name}, and TensorFlow's tensors can't be"
        )
    launches = *manifest.setup, *manifest.launches
    binaries = list(dict.fromkeys(launch.binary or manifest.binary for launch in launches))
    sources = (text.decode("latin-1") for path, text in build.files.items() if path.endswith(".cu"))
    values: dict[str, Any] = {
        "format": FORMAT,
        "name": name,
        "target": target,
        "signature": signature,
        "kind": kind,
        "on_gpu": signature.device.kind == "cuda",
        "features": _CPU_FEATURES.get(signature.device.arch, ()),
        "functions": functions_of(package, buffers),
        "manifest": manifest,
        "buffers": buffers,
        "bases": bases,
        "least": {
            "cuda": _LEAST_CUDA,
            "driver": _LEAST_DRIVER,
            "nvcc": _cuda_for_cubins(build.files),
        },
        "binaries": binaries,
        "most_arguments": max([1, *(len(launch.args) for launch in launches)]),
        "has_tensor_maps": any(launch.tensor_maps for launch in launches),
        "most_axes": max([1, *(len(shape) for launch in launches for shape in launch.shapes)]),
        "files": build.files,
        "arch": hopper.target(signature.device.arch, *sources),
        "blocks": None if package.blocks is None else len(package.blocks),
    }
    files = {f"kernel/{path}": content for path, content in build.files.items()}
    files["tables.bin"] = buffers.tables
    if package.blocks is not None:
        files["blocks.bin"] = package.blocks.astype(np.int32).tobytes()
    if kind == "tvm":
        for number, binary in enumerate(binaries):
            assembly = build.files[str(Path(binary).with_suffix(".s"))].decode()
            files[f"kernel{number}.s"] = standalone(assembly, name, f"{name}_{number}").encode()
    if kind == "library":
        files["kernel0.s"] = build.files[ASSEMBLY_FILE].replace(
            ENTRY.encode(), f"{name}_kernel".encode()
        )
        values["command"] = _command(package)
    if kind == "template":
        files |= _headers(signature.runtime.includes)
        values |= {"call": json.loads(build.files[CALL_FILE]), "command": _command(package)}
    unnamed = files | _rendered(target, name, values | {"identity": ""})
    hashes = {path: hashlib.sha256(content).hexdigest() for path, content in unnamed.items()}
    return files | _rendered(target, name, values | {"identity": digest(hashes)[:12]})


def _rendered(target: str, name: str, values: dict[str, Any]) -> dict[str, bytes]:
    return {
        file.format(name): rendered(template, values)
        for template, file in (_SHARED | TARGETS[target]).items()
    }


def _cuda_for_cubins(files: dict[str, bytes]) -> tuple[int, int]:
    """The earliest toolkit that builds the cubins again. nvcc refuses PTX of a later one."""
    needs = [_LEAST_CUDA]
    for path, content in files.items():
        is_source = path.endswith(".ptx") and f"{path.removesuffix('.ptx')}.cu" not in files
        if is_source and (version := re.search(rb"^\.version (\d+)\.(\d+)", content, re.M)):
            needs.append((int(version[1]) + 4, int(version[2])))  # PTX 9.x came with CUDA 13.x.
    return max(needs)


def _headers(includes: tuple[str, ...]) -> dict[str, bytes]:
    files = {}
    for number, folder in enumerate(map(Path, includes)):
        if not folder.is_dir():
            raise UsageError(f"the template's headers were in {folder}, which is not here")
        for path in headers_in(folder):
            files[f"include{number}/{path.relative_to(folder)}"] = path.read_bytes()
    return files


def _command(package: Package) -> tuple[str, str]:
    """The compiler and its arguments, as make wants them."""
    runtime = package.signature.runtime
    compiler, *words = (re.sub(r"^(?=profiler\.c)", "kernel/", word) for word in runtime.command)
    words += [f"-Iinclude{number}" for number in range(len(runtime.includes))]
    return shlex.quote(compiler), shlex.join(words).replace("$", "$$").replace("#", r"\#")


_SECTION = re.compile(r"\s*\.(section\s|text\b|data\b|bss\b)")
_DEBUG_LINE = re.compile(r"\s*\.(file\s+\d|loc\s|cfi_sections|addrsig)")


def standalone(assembly: str, library: str, part: str) -> str:
    """Its functions start with `part`, and what it needs of TVM's runtime with `library`.

    The debug information goes, because GNU's assembler doesn't take LLVM's form of it.
    """
    lines, debug = [], False
    for line in assembly.splitlines():
        if _SECTION.match(line):
            debug = ".debug_" in line
        if not (debug or _DEBUG_LINE.match(line)):
            lines.append(line)
    text = re.sub(r"\b__tvm_ffi_", f"{part}_", "\n".join(lines))
    return re.sub(r"\b(?:__)?(TVM(?:Backend|FFI)\w+)", rf"{library}_\1", text) + "\n"
