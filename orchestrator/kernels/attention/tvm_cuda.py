"""Attention on a Hopper GPU. The choices here were measured on an H100."""

import numpy as np

from orchestrator.kernels.attention import arguments, tvm_cuda_gradient_kernel, tvm_cuda_kernel
from orchestrator.kernels.attention.call import KernelType, Part, Variant
from orchestrator.kernels.attention.tvm_combine_kernel import combine
from orchestrator.kernels.attention.tvm_cuda_job import Config
from orchestrator.kernels.attention.tvm_sinks_kernel import sink_gradient
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import Kernel, for_any_size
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
        return Space(axes, lambda choice: _resident(part, kind, choice) > 0)

    def shortlist_of(self, part: Part, space: Space) -> list[Params]:
        if part != "attention":
            changes: list[Params] = [{"stages": 2}, {"tile_cols": 128, "stages": 2}]
            return [change for change in changes if space.allows(_DEFAULT | change)]
        return [{"stages": 2}, {"tile_rows": 128}, {"tile_cols": 128, "stages": 2}]

    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        given = {name: int(value) for name, value in params.items()}
        choice = _DEFAULT | given
        if part != "attention":  # A third stage is worth less than another thread block.
            choices = choice, choice | {"stages": 2} | given
            choice = max(choices, key=lambda one: _resident(part, kind, one))
        resident = max(1, _resident(part, kind, choice))
        config = Config(kind.head_dim, run, kind.options, **choice, min_blocks=resident)
        shape = JobShape(choice["tile_rows"], choice["tile_cols"], run)
        if part != "attention":
            types = arguments.gradient_parameters(kind.dtype, kind.options, by_key=part == "dkv")
            main = for_any_size(
                tvm_cuda_gradient_kernel.gradient, part, types, dict(choice), c=config
            )
            return Variant(dict(choice), shape, main, _longest_first)
        types = arguments.forward_parameters(kind.dtype, kind.options)
        own = {name: types[name] for name in _OF_COMBINE if name in types}
        # With small heads, registers are scarcer than shared memory. A tile of Q is a warpgroup's.
        has_room = _resident(part, kind, choice, keeps_q_shared=True) == resident
        is_shared = kind.head_dim <= 64 and choice["tile_rows"] == 64 and has_room
        constants = {"c": config, "keeps_q_shared": is_shared}
        return Variant(
            dict(choice),
            shape,
            for_any_size(tvm_cuda_kernel.attention, part, types, dict(choice), **constants),
            _longest_first,
            slots=device.units * resident,
            combine=for_any_size(combine, "combine", own, head_dim=kind.head_dim),
        )

    def sink_gradient(self) -> Kernel:
        return for_any_size(sink_gradient, "dsinks", arguments.sink_parameters(), on_gpu=True)


KERNELS = _Hopper()
space, shortlist, write = KERNELS.space, KERNELS.shortlist, KERNELS.write


def _longest_first(steps: np.ndarray) -> Order:
    return np.argsort(-steps, kind="stable")


def _resident(part: Part, kind: KernelType, choice: Choice, keeps_q_shared: bool = False) -> int:
    """How many thread blocks a multiprocessor holds, if none spills without the score options."""
    rows, step, padded = choice["tile_rows"], choice["tile_cols"], ceil_div(kind.head_dim, 64) * 64
    if part == "attention":  # The sums, the products and their weights, the queries, and the rest.
        registers = padded // 2 + step * 3 // 4 + ceil_div(kind.head_dim, 32) * 8 + 32
        own_lines = rows * (keeps_q_shared or rows > step)
    else:
        registers, own_lines = (1 + (part == "dkv")) * padded // 2 + step * 5 // 4 + 32, 2 * rows
    if registers > 256:
        return 0
    registers = min(256, registers + 24 * kind.options.changes_scores)
    statistics = 8 * step * choice["stages"] * (part == "dkv")
    shared = 2 * padded * (2 * step * choice["stages"] + own_lines) + statistics
    return min(hopper.REGISTERS // (2 * rows * registers), hopper.SHARED_BYTES // (shared + 1024))
