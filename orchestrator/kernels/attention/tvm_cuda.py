"""Attention on a Hopper GPU. The choices here were measured on an H100."""

from collections.abc import Iterator

import numpy as np

from orchestrator.kernels.attention import arguments
from orchestrator.kernels.attention.call import KernelType, Part, Variant
from orchestrator.kernels.attention.tvm_clear_kernel import clear
from orchestrator.kernels.attention.tvm_combine import combine_for
from orchestrator.kernels.attention.tvm_cuda_config import Config
from orchestrator.kernels.attention.tvm_cuda_gradient_kernel import gradient
from orchestrator.kernels.attention.tvm_cuda_kernel import attention
from orchestrator.kernels.attention.tvm_sinks_kernel import sink_gradient
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import Kernel, for_any_size
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div
from orchestrator.kernels.common.tvm_recipe import Pointer, Scalar
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Problem
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import LONGEST_RUN, JobShape
from orchestrator.planning.copies import padded
from orchestrator.planning.similarity import Order
from orchestrator.util.devices import Device

_LARGEST_HEAD = 128
_STAGES = 4
# For a part and a head of up to 64 or 128 values, and then by tile: the nanoseconds that a
# multiprocessor takes for a step, and for the rest of a job. The planner chooses among these tiles.
_TIMES = {
    ("attention", 64): {(64, 64): (270, 900), (64, 128): (520, 1200), (192, 64): (730, 2600)},
    ("attention", 128): {(64, 64): (427, 2200), (128, 128): (1300, 4300), (192, 64): (975, 5300)},
    ("dq", 64): {(64, 64): (320, 1400), (64, 128): (630, 1600)},
    ("dq", 128): {(64, 64): (535, 3000), (128, 64): (990, 6500)},
    ("dkv", 64): {(64, 64): (475, 1400), (128, 64): (920, 2400)},
    ("dkv", 128): {(64, 64): (725, 2900), (128, 64): (1370, 4400)},
}
_GATHERING = 1.05  # A step without TMA, over one with it.
_LONE_STEP = {1: 1.0, 2: 1.3, 3: 1.7}  # For one of so many thread blocks, over its share of a step.
_MERGE_NS, _MERGED_VALUE_NS = 4000, 5e-4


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
        def allows(choice: Choice) -> bool:
            config = _config(part, kind, LONGEST_RUN, choice)
            return config.has_registers and config.tiles > 2 * choice["stages"] - 2

        heights = (64, 128, 192) if part == "attention" else (64, 128)
        return Space({"tile_rows": heights, "tile_cols": (64, 128), "stages": (2, 3, 4)}, allows)

    def shortlist_of(self, part: Part, space: Space) -> list[Params]:
        """Each tile, with the most stages."""
        return list({(one["tile_rows"], one["tile_cols"]): one for one in space}.values())

    def suggest(self, part: Part, kind: KernelType, mask: Mask, device: Device) -> list[Params]:
        return list(_tiles(part, kind))

    def suggest_for_form(self, part: Part, kind: KernelType, has_large_tiles: bool) -> Params:
        """Small heads gain little from tall tiles."""
        tall = (tile for tile in _tiles(part, kind) if tile["tile_rows"] == 128)
        return next(tall, {}) if has_large_tiles and kind.head_dim > 64 else {}

    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        choice = {"tile_rows": 64, "tile_cols": 64} | {name: int(v) for name, v in params.items()}
        config = _config(part, kind, run, choice)
        choice["stages"] = ceil_div(config.tiles, 2)
        if is_forward := part == "attention":
            kernel, types = attention, arguments.forward_parameters(kind.dtype, kind.options)
        else:
            kernel = gradient
            types = arguments.gradient_parameters(kind.dtype, kind.options, part == "dkv")
        return Variant(
            dict(choice),
            JobShape(config.tile_rows, config.tile_cols, run),
            for_any_size(kernel, part, types, dict(choice), c=config),
            _longest_first,
            _costs(config, device),
            item_bytes=2,
            merge=combine_for(part, kind, by_table=True, on_gpu=True),
            combine=combine_for(part, kind, by_table=False, on_gpu=True) if is_forward else None,
            clear=for_any_size(
                clear, "clear", {"taken": Pointer("int32"), "blocks": Scalar("int32")}
            ),
        )

    def sink_gradient(self) -> Kernel:
        return for_any_size(sink_gradient, "dsinks", arguments.sink_parameters(), on_gpu=True)


KERNELS = _Hopper()
space, shortlist, write = KERNELS.space, KERNELS.shortlist, KERNELS.write


def _longest_first(steps: np.ndarray) -> Order:
    return np.argsort(-steps, kind="stable")


def _config(part: Part, kind: KernelType, run: int, choice: Choice) -> Config:
    """A stage is a tile of each visited matrix. The last may have room for only one."""
    sides, tiles = (choice["tile_rows"], choice["tile_cols"]), 2 * choice.get("stages", _STAGES)
    return Config(part, kind.head_dim, run, kind.options, *sides, tiles).fitted()


def _tiles(part: Part, kind: KernelType) -> Iterator[Params]:
    """Those that were timed, and have their registers with these score options."""
    for rows, cols in _TIMES[part, padded(kind.head_dim, 64)]:
        if _config(part, kind, LONGEST_RUN, {"tile_rows": rows, "tile_cols": cols}).has_registers:
            yield {"tile_rows": rows, "tile_cols": cols}


def _costs(c: Config, device: Device) -> Costs:
    """A tile that was not timed goes by its area."""
    times = _TIMES[c.part, padded(c.head_dim, 64)]
    by_area = times[64, 64][0] * c.consumers * c.tile_cols // 64, times[64, 64][1] * c.consumers
    step, job = times.get((c.tile_rows, c.tile_cols), by_area)
    factor, blocks = 1 if c.uses_tma else _GATHERING, c.min_blocks
    slot = _MERGED_VALUE_NS * c.head_dim * (2.5 if c.part == "dkv" else 1)
    alone = _LONE_STEP[blocks] / blocks
    return Costs(
        device.units * blocks, step * factor * blocks, job * blocks, alone, _MERGE_NS, slot
    )
