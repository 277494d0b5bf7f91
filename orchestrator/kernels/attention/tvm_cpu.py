"""Attention on a CPU."""

from orchestrator.kernels.attention import arguments, tvm_cpu_gradient_kernel, tvm_cpu_kernel
from orchestrator.kernels.attention.call import PRODUCTS, KernelType, Part, Variant
from orchestrator.kernels.attention.tvm_combine import combine_for
from orchestrator.kernels.attention.tvm_cpu_job import Config
from orchestrator.kernels.attention.tvm_sinks_kernel import sink_gradient
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.program import Kernel, for_any_size
from orchestrator.kernels.common.simd import allows_tile, registers, vector_lanes
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import JobShape
from orchestrator.util.devices import Device

_LARGEST_HEAD = 512  # A job's queries and outputs lie on its thread's stack.


def unsupported(problem: Problem, device: Device) -> str | None:
    if reason := not_on_a_cpu(problem, device):
        return reason
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"TVM's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


class _Cpu(Kernels):
    def space_of(self, part: Part, kind: KernelType, rows: int, device: Device) -> Space:
        axes = {"reg_rows": (2, 4, 8, 16), "reg_strips": (1, 2, 4), "tile_cols": (16, 32, 64)}
        if part != "attention":
            return Space({name: axes[name] for name in ("reg_strips", "tile_cols")})
        return Space(axes, lambda config: allows_tile(device, config))

    def shortlist_of(self, part: Part, space: Space) -> list[Params]:
        return [{"tile_cols": 16}, {"tile_cols": 64}, {"reg_strips": 1}, {"reg_strips": 2}]

    def suggest(self, part: Part, kind: KernelType, mask: Mask, device: Device) -> list[Params]:
        """A job has a vector of rows or more, and where it can no more than one block's."""
        return [
            {"reg_strips": 2 if min(mask.block[0], mask.shape[0]) > vector_lanes(device) else 1}
        ]

    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        lanes = vector_lanes(device)
        strips = int(params.get("reg_strips", 2 if lanes < 16 else 1))
        choice = {
            "reg_rows": registers(device) // 2 // strips,
            "reg_strips": strips,
            "tile_cols": 32,
        }
        choice |= {name: int(value) for name, value in params.items()}
        tile = TileShape(choice["reg_rows"], strips, lanes)
        config = Config(
            kind.head_dim, tile, JobShape(tile.width, choice["tile_cols"], run), kind.options
        )
        if part == "attention":
            kernel = tvm_cpu_kernel.attention
            types = arguments.forward_parameters(kind.dtype, kind.options)
        else:
            kernel = tvm_cpu_gradient_kernel.gradient
            types = arguments.gradient_parameters(kind.dtype, kind.options, by_key=part == "dkv")
            del choice["reg_rows"]
        return Variant(
            dict(choice),
            config.shape,
            for_any_size(kernel, part, types, dict(choice), c=config),
            order=lambda steps: balance.for_shares(steps + 1, device.units),
            costs=_costs(part, kind, config.shape, lanes, device),
            item_bytes=4,
            merge=combine_for(part, kind, by_table=True, on_gpu=False),
            by_query=True,
        )

    def sink_gradient(self) -> Kernel:
        return for_any_size(sink_gradient, "dsinks", arguments.sink_parameters(), on_gpu=False)


def _costs(part: Part, kind: KernelType, shape: JobShape, lanes: int, device: Device) -> Costs:
    """A vector's multiply-add takes about 0.2 ns, and a row's way through memory 1 ns a value."""
    step = PRODUCTS[part] * shape.rows * shape.step * kind.head_dim / lanes * 0.2
    step *= 1 if shape.run > 1 else 1.1
    row = kind.head_dim * 1.0
    return Costs(device.units, step, shape.rows * row, 1.0, 5000, row / device.units)


KERNELS = _Cpu()
space, shortlist, write = KERNELS.space, KERNELS.shortlist, KERNELS.write
