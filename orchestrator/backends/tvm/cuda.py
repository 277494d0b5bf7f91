"""Builds TVMScript for an NVIDIA GPU: TVM writes CUDA C++, and NVRTC compiles it."""

import math
import os

import tvm
import tvm_ffi

from orchestrator.backends.base import Candidate
from orchestrator.backends.tvm.script import parse
from orchestrator.kernels.common.program import Program
from orchestrator.runtime.build import Build, Launch, Manifest, Span


def build(candidate: Candidate) -> Build:
    from orchestrator.backends.cuda.nvrtc import compile_cuda

    # Otherwise TVM compiles by itself wherever it finds a CUDA runtime, with its own flags.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    function, pipeline, buffers, files = parse(candidate)
    target = tvm.target.Target({"kind": "cuda", "arch": candidate.arch}, host="llvm")
    lower, _, finish = tvm.tirx.get_tir_pipeline(pipeline)
    with target:
        module = lower(tvm.tirx.transform.BindTarget(target)(tvm.IRModule.from_expr(function)))
        kernels = finish()(tvm.tirx.transform.Filter(_runs_on_device)(module))
        code = tvm.get_global_func("target.build.cuda")(kernels, target).inspect_source("cuda")
    compiled = compile_cuda(code, candidate.arch)
    (host,) = (f for f in module.functions.values() if not _runs_on_device(f))
    names = dict(zip((param.name for param in function.params), buffers, strict=True))
    launches, workspace = _launches(module, host, names), _workspace(host)
    manifest = Manifest("kernel.cubin", launches, compiled.resources, workspace=workspace)
    return Build(manifest, files | compiled.files)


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


def _launches(
    module: tvm.IRModule, host: tvm.tirx.PrimFunc, names: dict[str, str]
) -> tuple[Launch, ...]:
    """Read each launch from the call that the host function makes."""
    launches = []

    def visit(node: tvm.ir.Call) -> None:
        if node.op.name != "tirx.call_ffi_kernel":
            return
        name = node.args[0].value
        kernel = module[name]
        own = (param.name.removesuffix("_ptr") for param in kernel.params)
        args = tuple(names.get(buffer, buffer) for buffer in own)
        tags = kernel.attrs["tirx.kernel_launch_params"]
        values = node.args[1 + len(args) :]
        sizes = {str(tag): int(value) for tag, value in zip(tags, values, strict=True)}

        def extent(of: str) -> tuple[int, int, int]:
            return sizes.get(f"{of}.x", 1), sizes.get(f"{of}.y", 1), sizes.get(f"{of}.z", 1)

        shared = sizes.get("tirx.use_dyn_shared_memory", 0)
        launches.append(Launch(name, args, extent("blockIdx"), extent("threadIdx"), shared))

    tvm_ffi.structural_walk(host.body, (tvm.ir.Call, visit))
    return tuple(launches)
