"""Attention on a Hopper GPU. The choices here were measured on an H100."""

import numpy as np

from orchestrator.kernels.attention import arguments, tvm_cuda_gradient_kernel, tvm_cuda_kernel
from orchestrator.kernels.attention.call import KernelType, Part, Variant
from orchestrator.kernels.attention.tvm_combine_kernel import combine
from orchestrator.kernels.attention.tvm_cuda_job import Config
from orchestrator.kernels.attention.tvm_sinks_kernel import sink_gradient
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import for_any_size
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div
from orchestrator.ops.base import Problem
from orchestrator.planning.attention import JobShape
from orchestrator.planning.similarity import Order
from orchestrator.util.devices import Device

_LARGEST_HEAD = 128
_OF_COMBINE = "O", "LSE", "partial", "blocks", "splits", "has_lse", "heads", "head_rows", "sinks"
# Small thread blocks win: while one waits at its barrier, the others keep the tensor cores busy.
_DEFAULT = {"tile_rows": 64, "tile_cols": 64, "stages": 3}


def unsupported(problem: Problem, device: Device) -> str | None:
    if not hopper.multiplies(device, problem.dtype):
        needs = "an sm_90 GPU, and float16 or bfloat16"
    elif problem.sizes["k"] % 8 or problem.sizes["k"] > _LARGEST_HEAD:
        needs = f"a head size that is a multiple of 8, up to {_LARGEST_HEAD}"
    else:
        return None
    return f"on a GPU, TVM's attention needs {needs}: use backend=triton, or device=cpu"


class _Hopper(Kernels):
    def space_of(self, part: Part, kind: KernelType, rows: int, device: Device) -> Space:
        axes = {"tile_rows": (64, 128), "tile_cols": (64, 128), "stages": (2, 3, 4)}
        return Space(axes, lambda choice: _residence(part, kind, choice)[0] > 0)

    def shortlist_of(self, part: Part, space: Space) -> list[Params]:
        if part != "attention":
            return [{"stages": 2}, {"tile_rows": 128, "stages": 3}]
        return [{"stages": 2}, {"tile_rows": 128}, {"tile_cols": 128, "stages": 2}]

    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        given = {name: int(value) for name, value in params.items()}
        forced = {n: given.pop(n) for n in ("min_blocks", "keeps_rows_shared") if n in given}
        choice = _DEFAULT | given
        if (
            _residence(part, kind, choice | {"stages": 2} | given)[0]
            > _residence(part, kind, choice)[0]
            and part != "attention"
        ):
            choice["stages"] = 2
        resident, is_shared = _residence(part, kind, choice)
        config = Config(
            kind.head_dim,
            run,
            kind.options,
            **choice,
            **({"min_blocks": max(1, resident), "keeps_rows_shared": is_shared} | forced),
        )
        shape = JobShape(choice["tile_rows"], choice["tile_cols"], run)
        if part != "attention":
            types = arguments.gradient_parameters(kind.dtype, kind.options, by_key=part == "dkv")
            main = for_any_size(
                tvm_cuda_gradient_kernel.gradient, part, types, dict(choice), c=config
            )
            sinks = for_any_size(sink_gradient, "dsinks", arguments.sink_parameters(), on_gpu=True)
            has_sinks = kind.options.sinks and part == "dq"
            return Variant(
                dict(choice), shape, main, _longest_first, sinks=sinks if has_sinks else None
            )
        types = arguments.forward_parameters(kind.dtype, kind.options)
        own = {name: types[name] for name in _OF_COMBINE if name in types}
        return Variant(
            dict(choice),
            shape,
            for_any_size(tvm_cuda_kernel.attention, part, types, dict(choice), c=config),
            _longest_first,
            slots=device.units * config.min_blocks,
            combine=for_any_size(combine, "combine", own, head_dim=kind.head_dim),
        )


KERNELS = _Hopper()
space, shortlist, write = KERNELS.space, KERNELS.shortlist, KERNELS.write


def _longest_first(steps: np.ndarray) -> Order:
    return np.argsort(-steps, kind="stable")


def _residence(part: Part, kind: KernelType, choice: Choice) -> tuple[int, bool]:
    """How many thread blocks a multiprocessor holds if none of them spills, and whether a job's own
    operands stay in shared memory for that."""
    rows, step, padded = choice["tile_rows"], choice["tile_cols"], ceil_div(kind.head_dim, 64) * 64
    own, sums = {"attention": (1, 1), "dq": (2, 1), "dkv": (2, 2)}[part]

    def resident(is_shared: bool) -> int:
        in_registers = 0 if is_shared and part != "attention" else ceil_div(kind.head_dim, 32) * 8
        # The sums, the products and their weights, a job's own operands, and the rest.
        registers = sums * padded // 2 + own * (step // 2 + in_registers) + step // 4 + 32
        registers += 24 * kind.options.changes_scores
        shared = (
            2 * padded * (2 * step * choice["stages"] + own * rows * (is_shared or rows > step))
        )
        shared += 8 * step * choice["stages"] * (part == "dkv")
        if registers > 256 + 24 * kind.options.changes_scores:
            return 0
        return min(
            hopper.REGISTERS // (2 * rows * min(registers, 256)),
            hopper.SHARED_BYTES // (shared + 1024),
        )

    if part == "attention":  # With small heads, registers are scarcer than shared memory.
        return resident(False), kind.head_dim <= 64 and rows == 64 and resident(True) == resident(
            False
        )
    return max(resident(False), resident(True)), resident(True) > resident(False)
