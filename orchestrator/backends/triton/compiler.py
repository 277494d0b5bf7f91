"""Compiles a Triton kernel for an NVIDIA or AMD GPU that need not be there."""

import dataclasses
import json
import math
import re
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.errors import CompilationError
from triton.runtime.cache import triton_key

from orchestrator.backends.cuda import ptxas
from orchestrator.backends.limits import require_within
from orchestrator.kernels.common.triton_recipe import (
    RECIPE_FILE,
    SOURCE_FILE,
    Recipe,
    shared_limit,
)
from orchestrator.runtime.build import Build, Launch, Manifest, Span
from orchestrator.runtime.scalars import decoded, unannotated_type
from orchestrator.util.errors import StageError, Status
from orchestrator.util.sources import module_of
from orchestrator.util.sources.triton_kernels import layers

_POINTERS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16", "float64": "*fp64"}
_POINTERS |= {"float8_e4m3fn": "*fp8e4nv", "float8_e5m2": "*fp8e5", "bool": "*u1"}
_POINTERS |= {f"{u}int{bits}": f"*{u or 'i'}{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_ALIGNED = [["tt.divisibility", 16]]
# Triton appends these to a kernel's own arguments.
_SCRATCH = "global_scratch", "profile_scratch"

triton_key()  # It hashes all of Triton once, which is no part of a kernel's build.


def build(source: str, recipe: Recipe, arch: str) -> Build:
    function = layers(getattr(module_of(source), recipe.kernel))[-1]
    signature, constants, attributes = _specialised(function, recipe)
    on_amd = arch.startswith("gfx")
    target = GPUTarget("hip", arch, 64) if on_amd else GPUTarget("cuda", int(arch[3:]), 32)
    # Our store is the cache. Triton's own would hide compile times, and fill the home folder.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        try:
            tree = ASTSource(function, signature, constants, attributes)
            options = {"enable_fp_fusion": True, **recipe.options}  # Its default is to change.
            compiled = triton.compile(tree, target=target, options=options)
        except CompilationError as error:
            raise _explained(error, source) from error
        meta, binary = compiled.metadata, "hsaco" if on_amd else "cubin"
        stages = {kind: compiled.asm[kind] for kind in ("ttgir", "amdgcn" if on_amd else "ptx")}
        files = {f"kernel.{kind}": text.encode() for kind, text in stages.items()}
        files[f"kernel.{binary}"] = compiled.asm[binary]
    _require_room(meta, arch)

    args = {name: kind for name, kind in signature.items() if kind != "constexpr"}
    own = dict(zip(args, recipe.buffers(args), strict=True))
    scalars = {own[n]: (k, repr(recipe.scalars[n])) for n, k in args.items() if n in recipe.scalars}
    scratch = getattr(meta, "global_scratch_size", 0) * math.prod(recipe.grid)
    workspace = {_SCRATCH[0]: Span(0, scratch)} if scratch else {}
    scalars |= {name: ("i64", "0") for name in _SCRATCH if name not in workspace}
    threads = meta.num_warps * target.warp_size, 1, 1
    names = *own.values(), *_SCRATCH
    launch = Launch(meta.name, names, recipe.grid, threads, meta.shared, "", scalars)
    used = _amd_resources(stages["amdgcn"]) if on_amd else _resources(files["kernel.cubin"])
    resources = {meta.name: used | {"shared_bytes": meta.shared}}
    manifest = Manifest(f"kernel.{binary}", (launch,), resources, workspace=workspace)
    described = json.dumps(dataclasses.asdict(recipe), indent=1).encode()
    return Build(manifest, {SOURCE_FILE: source.encode(), RECIPE_FILE: described, **files})


def _require_room(meta: Any, arch: str) -> None:
    """Triton checks these only when its own launcher loads a kernel."""
    columns = getattr(meta, "tmem_size", None) or 0
    needs = (
        (meta.shared, shared_limit(arch), "bytes of shared memory"),
        (columns, 576 if arch == "sm_107" else 512, "columns of tensor memory"),  # From Blackwell.
    )
    require_within(needs, arch)


def _specialised(
    function: Any, recipe: Recipe
) -> tuple[dict[str, str], dict[str, object], dict[tuple[int], object]]:
    """Types, constants and alignments, as Triton's JIT would find them in these arguments."""
    signature: dict[str, str] = {}
    constants: dict[str, object] = {}
    attributes: dict[tuple[int], object] = {}
    for index, param in enumerate(function.params):
        name, value = param.name, recipe.scalars.get(param.name)
        special = not param.do_not_specialize
        if name in recipe.tensors:
            signature[name], attributes[index,] = _POINTERS[recipe.tensors[name]], _ALIGNED
        elif kind := recipe.types.get(name) or _unannotated(value, special):
            signature[name] = kind
            aligns = special and not param.do_not_specialize_on_alignment and kind != "u1"
            if aligns and isinstance(value, int) and value % 16 == 0:
                attributes[index,] = _ALIGNED
        else:
            default = param.default if param.has_default else None
            signature[name] = "constexpr"
            constants[name] = decoded((recipe.constants | recipe.scalars).get(name, default))
    return signature, constants, attributes


def _unannotated(value: object, special: bool) -> str | None:
    """A scalar's type, or None where it becomes a constant."""
    if isinstance(value, float) or (type(value) is int and not (special and value == 1)):
        return unannotated_type(value)
    return None


def _explained(error: Any, source: str) -> StageError:
    """Triton's own message starts with a place, and has the cause in its last line."""
    cause = error
    while isinstance(cause.__cause__, CompilationError):
        cause = cause.__cause__
    what = str(cause.error_message or cause.__cause__).strip().splitlines()[0]
    place = ""
    if cause.src and (at := source.find(cause.src.partition("\n")[0])) >= 0:
        line = source.count("\n", 0, at) + getattr(cause.node, "lineno", 1)
        place, what = f"line {line}: ", f"{what}, in: {source.split(chr(10))[line - 1].strip()}"
    return StageError(Status.COMPILE_ERROR, f"Triton: {place}{what}", str(error))


def _resources(cubin: bytes) -> dict[str, int]:
    tool = triton.knobs.nvidia.cuobjdump.path
    report = ptxas.inspected(cubin, tool, "--dump-resource-usage").decode()
    return _found(report, {"registers": r"REG:(\d+)", "stack_bytes": r"STACK:(\d+)"})


def _amd_resources(assembly: str) -> dict[str, int]:
    patterns = {"registers": r"\.vgpr_count:\s+(\d+)", "stack_bytes": r"ScratchSize: (\d+)"}
    return _found(assembly, patterns)


def _found(report: str, patterns: dict[str, str]) -> dict[str, int]:
    return {name: int(m[1]) for name, p in patterns.items() if (m := re.search(p, report))}
