"""Builds TVM's IR: with LLVM for a CPU, and through CUDA C++ and NVRTC for an NVIDIA GPU."""

import dataclasses
import functools
import itertools
import math
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm.contrib.tvmjs  # `export_library` would import it later, and then with ml_dtypes.
import tvm_ffi

from orchestrator.backends.base import Candidate
from orchestrator.backends.tvm.expr import RECORD_FILE, SOURCE_FILE, Scheduled
from orchestrator.kernels.common.ir import trace
from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.tvm_recipe import WRITTEN_FILE, Parameters, Recipe, Scalar, code_of
from orchestrator.runtime.build import Build, Launch, Manifest, Span, TensorMap
from orchestrator.util.errors import StageError, Status

# Under NVRTC, TVM leaves out cuda.h and with it this type.
_TENSOR_MAP = """#ifdef __CUDACC_RTC__
struct alignas(128) CUtensorMap { unsigned long long opaque[16]; };
#endif
"""
# TVM includes this in every kernel, and parsing it takes NVRTC several times as long as the rest.
_TYPE_TRAITS = re.compile(r" *#include <cuda/std/type_traits>\n *namespace std \{.*?\}\n", re.S)
# To allocate, TVM must know the device. It otherwise reads that from a tensor.
_THIS_CPU = {"device_type": 1, "device_id": 0}


def build(candidate: Candidate) -> Build:
    recipe, source = candidate.recipe, candidate.source.encode()
    if scheduled := isinstance(recipe, Scheduled):
        function, buffers = tvm.ir.load_json(recipe.function), recipe.buffers
        files = {SOURCE_FILE: source, RECORD_FILE: recipe.record.encode()}
    else:
        function, buffers = _traced(recipe), tuple(recipe.buffers)
        files = {WRITTEN_FILE: source, SOURCE_FILE: function.script().encode()}
    # The other pipeline would add barriers to hand-scheduled code, and move its buffers.
    pipeline = "s_tir" if scheduled else "tirx"
    for_device = _for_cuda if candidate.arch.startswith("sm_") else _for_cpu
    made = for_device(function, buffers, candidate.arch, pipeline)
    manifest = made.manifest if scheduled else _with_scalars(made.manifest, recipe.buffers)
    return Build(manifest, files | made.files)


def _with_scalars(manifest: Manifest, types: Parameters) -> Manifest:
    """Each is zero until a call gives it."""
    zeros = {n: (kind.launch_type, "0") for n, kind in types.items() if isinstance(kind, Scalar)}
    launches = (
        dataclasses.replace(one, scalars={name: zeros[name] for name in one.args if name in zeros})
        for one in manifest.launches
    )
    return dataclasses.replace(manifest, launches=tuple(launches))


def _traced(recipe: Recipe) -> tvm.tirx.PrimFunc:
    if code_of(recipe.kernel) != recipe.code:  # The build's key names that code.
        message = f"{recipe.kernel.__module__} or a helper of it was edited during the sweep"
        raise StageError(Status.COMPILE_ERROR, message, transient=True)
    return trace(functools.partial(recipe.kernel, **recipe.constants), recipe.name, recipe.buffers)


def _for_cpu(
    function: tvm.tirx.PrimFunc, buffers: tuple[str, ...], arch: str, pipeline: str
) -> Build:
    shapes = [tuple(map(int, param.shape)) for param in function.params if hasattr(param, "shape")]
    for key, value in () if shapes else _THIS_CPU.items():
        function = function.with_body(tvm.tirx.AttrStmt("default", key, value, function.body))
    module = tvm.tirx.build(function, target=target_of(arch), pipeline=pipeline)
    assembly = module.inspect_source("asm")
    files = {"kernel.s": assembly.encode()}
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


def _for_cuda(
    function: tvm.tirx.PrimFunc, buffers: tuple[str, ...], arch: str, pipeline: str
) -> Build:
    from orchestrator.backends.cuda.nvrtc import compile_cuda

    # Otherwise TVM compiles by itself wherever it finds a CUDA runtime, with its own flags.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
    lower, _, finish = tvm.tirx.get_tir_pipeline(pipeline)
    with target:
        module = lower(tvm.tirx.transform.BindTarget(target)(tvm.IRModule.from_expr(function)))
        kernels = finish()(tvm.tirx.transform.Filter(_runs_on_device)(module))
        code = tvm.get_global_func("target.build.cuda")(kernels, target).inspect_source("cuda")
    before, *after = _TYPE_TRAITS.split(code, maxsplit=1)
    if after and "std::" not in after[0]:
        code = before + after[0]
    compiled = compile_cuda(_TENSOR_MAP * ("CUtensorMap" in code) + code, arch)
    (host,) = (f for f in module.functions.values() if not _runs_on_device(f))
    names = dict(zip((param.name for param in function.params), buffers, strict=True))
    launches = tuple(launch.renamed(names) for launch in _launches(module, host))
    manifest = dataclasses.replace(compiled.manifest, launches=launches, workspace=_workspace(host))
    return Build(manifest, compiled.files)


def _runs_on_device(function: tvm.tirx.PrimFunc) -> bool:
    return bool(function.attrs["target"].kind.name == "cuda")


def _workspace(host: tvm.tirx.PrimFunc) -> dict[str, Span]:
    """The tensors that the host function allocates, to pass from kernel to kernel."""
    program = Program()

    def visit(node: tvm.tirx.AllocBuffer) -> None:
        size, kind = math.prod(map(int, node.buffer.shape)), tvm.DataType(str(node.buffer.dtype))
        program.reserve(node.buffer.name, size, -(-kind.bits // 8) * kind.lanes, [])

    tvm_ffi.structural_walk(host.body, (tvm.tirx.AllocBuffer, visit))
    return program.spans


def _launches(module: tvm.IRModule, host: tvm.tirx.PrimFunc) -> list[Launch]:
    """Read each launch, and its tensor maps, from the calls that the host function makes."""
    launches, maps = [], {}

    def visit(node: tvm.ir.Call) -> None:
        if node.op.name == "tirx.tensormap_encode_tiled":
            maps[node.args[0].name] = _tensor_map(node)
        if node.op.name != "tirx.call_ffi_kernel":
            return
        name = node.args[0].value
        kernel = module[name]
        args = tuple(param.name.removesuffix("_ptr") for param in kernel.params)
        tags = kernel.attrs["tirx.kernel_launch_params"]
        values = node.args[1 + len(args) :]
        extents = zip(map(str, tags), values, strict=True)  # A grid may be left to each call.
        sizes = {tag: int(value) for tag, value in extents if isinstance(value, tvm.tirx.IntImm)}

        def extent(of: str) -> tuple[int, int, int]:
            return sizes.get(f"{of}.x", 1), sizes.get(f"{of}.y", 1), sizes.get(f"{of}.z", 1)

        cluster = extent("clusterCtaIdx")
        launch = Launch(
            name,
            args,
            extent("blockIdx"),
            extent("threadIdx"),
            sizes.get("tirx.use_dyn_shared_memory", 0),
            cluster=cluster if math.prod(cluster) > 1 else None,
            tensor_maps={arg: maps[arg] for arg in args if arg in maps},
        )
        launches.append(launch)

    tvm_ffi.structural_walk(host.body, (tvm.ir.Call, visit))
    return launches


def _number_or_name(value: Any) -> Any:
    """That of a scalar, which for a stride is multiplied by the bytes of an element."""
    if isinstance(value, tvm.tirx.IntImm):
        return int(value)
    (scalar,) = tvm.tirx.analysis.undefined_vars(value)
    return str(scalar.name)


def _tensor_map(call: tvm.ir.Call) -> TensorMap:
    (_, data, *values), options = call.args, call.attrs
    numbers, rank = map(_number_or_name, values), int(options.rank)
    sizes, strides, box, steps = (
        tuple(itertools.islice(numbers, count)) for count in (rank, rank - 1, rank, rank)
    )
    enums = options.interleave, options.swizzle, options.l2_promotion, options.oob_fill
    buffer, dtype = data.args[0].name, str(options.descriptor_dtype)
    return TensorMap(buffer, dtype, sizes, strides, box, steps, *map(int, enums))
