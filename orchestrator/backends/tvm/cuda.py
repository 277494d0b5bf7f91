"""Builds TVMScript for an NVIDIA GPU: TVM writes CUDA C++, and NVRTC compiles it."""

import os

import tvm
import tvm_ffi

from orchestrator.backends.base import Build, Launch, Manifest
from orchestrator.backends.tvm.script import PIPELINE, SOURCE_FILE, parse


def build(source: str, arch: str) -> Build:
    from orchestrator.backends.cuda.nvrtc import compile_cuda

    # Otherwise TVM compiles by itself wherever it finds a CUDA runtime, with its own flags.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
    lower, _, finish = tvm.tirx.get_tir_pipeline(PIPELINE)
    with target:
        module = tvm.IRModule.from_expr(parse(source))
        module = lower(tvm.tirx.transform.BindTarget(target)(module))
        kernels = finish()(tvm.tirx.transform.Filter(_runs_on_device)(module))
        code = tvm.get_global_func("target.build.cuda")(kernels, target).inspect_source("cuda")
    compiled = compile_cuda(code, arch)
    manifest = Manifest("kernel.cubin", _launches(module), compiled.resources)
    return Build(manifest, {SOURCE_FILE: source.encode(), **compiled.files})


def _runs_on_device(function: tvm.tirx.PrimFunc) -> bool:
    return bool(function.attrs["target"].kind.name == "cuda")


def _launches(module: tvm.IRModule) -> tuple[Launch, ...]:
    """Read each launch from the call that the host function makes."""
    launches = []

    def visit(node: tvm.ir.Call) -> None:
        if node.op.name != "tirx.call_ffi_kernel":
            return
        name = node.args[0].value
        kernel = module[name]
        args = tuple(param.name.removesuffix("_ptr") for param in kernel.params)
        tags = kernel.attrs["tirx.kernel_launch_params"]
        values = node.args[1 + len(args) :]
        sizes = {str(tag): int(value) for tag, value in zip(tags, values, strict=True)}

        def extent(of: str) -> tuple[int, int, int]:
            return sizes.get(f"{of}.x", 1), sizes.get(f"{of}.y", 1), sizes.get(f"{of}.z", 1)

        shared = sizes.get("tirx.use_dyn_shared_memory", 0)
        launches.append(Launch(name, args, extent("blockIdx"), extent("threadIdx"), shared))

    for function in module.functions.values():
        if not _runs_on_device(function):
            tvm_ffi.structural_walk(function.body, (tvm.ir.Call, visit))
    return tuple(launches)
