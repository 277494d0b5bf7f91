"""Chooses a CPU's register tile, and the tiles that go with it."""

import math

import numpy as np
from numpy.typing import NDArray

from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Choice, Cut, Schedule, ceil_div
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.kernels.masked_matmul import tvm_cpu_kernel
from orchestrator.planning import balance
from orchestrator.planning.tiles import Tiling, Work
from orchestrator.util.devices import Device

_ROWS = 4
_STORE_STEPS = 8  # Storing a register tile takes about as long as so many values of k.


def choose(work: Work, cut: Cut, device: Device, given: Choice) -> Schedule:
    bm, bn, bk = work.block
    lanes = given.get("lanes") or min(vector_lanes(device), 1 << (bn - 1).bit_length())
    per_block = ceil_div(bn, lanes)
    accumulators = 16 if registers(device) == 32 else 12

    options = []
    for height in dict.fromkeys((bm, max(bm, _ROWS // bm * bm))):
        rows = ceil_div(height, ceil_div(height, _ROWS))
        most = min(8, accumulators // rows)
        # Narrower tiles leave fewer strips over, and skip more of what an input mask drops.
        for strips in dict.fromkeys((most, 2, *([1] if work.input is not None else []))):
            choice = {"lanes": lanes, "reg_rows": rows, "reg_strips": strips} | given
            width = choice["reg_strips"] // math.gcd(choice["reg_strips"], per_block)
            if work.input is None and work.depth * bk <= 256:
                width = 2 * choice["reg_strips"]
            tiling = cut(max(height, given.get("reg_rows", 0)), width * bn)
            options.append((_cycles(tiling, choice), tiling, choice))
    costs, tiling, choice = min(options, key=lambda option: option[0].sum())
    tile = TileShape(choice["reg_rows"], choice["reg_strips"], choice["lanes"])
    tiling = tiling.ordered(balance.for_shares(costs, device.units))
    return Schedule(tvm_cpu_kernel.product, {"tile": tile}, tiling, choice)


def _cycles(tiling: Tiling, choice: Choice) -> NDArray[np.float64]:
    """For each tile, on a core with two FMA and two load ports, and four cycles of latency."""
    (bm, bn, bk), rows, strips = tiling.work.block, choice["reg_rows"], choice["reg_strips"]

    def step(wide: int) -> float:
        return max(4.5, rows * wide / 2, (rows + wide) / 2)

    full, rest = np.divmod(tiling.widths * ceil_div(bn, choice["lanes"]), strips)
    band = (full * step(strips) + rest * step(1)) * (tiling.depths * float(bk) + _STORE_STEPS)
    return band * ceil_div(tiling.height * bm, rows)
