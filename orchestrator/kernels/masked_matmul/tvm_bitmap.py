"""The launches of a product with W as bitmaps and values, and their parameters."""

import dataclasses
import math

import numpy as np

from orchestrator.kernels.common.space import Choice, Space, ceil_div, power_of_two
from orchestrator.kernels.masked_matmul.compressed import Launches, Planned, Sizes, blocks_for
from orchestrator.kernels.masked_matmul.tvm_bitmap_kernel import (
    Config,
    bitmap_product,
    pack_bitmap_values,
)
from orchestrator.masks.mask import Mask
from orchestrator.planning.bitmaps import PIECE, STEP, plan_bitmaps, span_for
from orchestrator.util.devices import Device

TOKENS = 8, 16, 32, 64  # A thread block has the first of these that is enough, or the last.
_GROUP_ROWS = 64, 32, 16
_INPUT_ROWS = 12  # Loading a step of I takes as long as expanding so many rows.
_SHALLOW = 16  # Steps.
_LEAST_SPLIT = 64  # Steps. Below this, a split saves less than the launch that adds splits costs.


def space(sizes: Sizes, device: Device) -> Space:
    tokens = [count for count in TOKENS if count < 2 * sizes.n or count == TOKENS[0]]
    return Space({"cta_rows": _GROUP_ROWS[::-1], "cta_cols": tokens, "warps": (4, 8, 16)})


def plan(mask: Mask, sizes: Sizes, device: Device, given: Choice) -> Planned:
    """The groups are those whose last wave ends soonest."""

    def blocks(rows: int) -> int:
        return sizes.repeats * sizes.layouts * ceil_div(sizes.m, rows)

    def time(rows: int) -> int:
        return ceil_div(blocks(rows), device.units) * (rows + _INPUT_ROWS)

    rows = given.get("cta_rows") or min(_GROUP_ROWS, key=time)
    tables = plan_bitmaps(mask, rows)
    splits = max(1, min(device.units // blocks(rows), ceil_div(sizes.k, STEP) // _LEAST_SPLIT))
    if splits > 1:
        each = np.arange(sizes.rows, dtype=np.int32)
        tables["sums"] = np.column_stack([each, each * splits, np.full_like(each, splits)])
    quarter = rows * STEP // PIECE // 4  # Stages grow in such steps, so that masks share builds.
    stage = max(1, ceil_div(int(np.diff(tables["offsets"]).max()), quarter)) * quarter
    numbers = {"cta_rows": rows, "splits": splits, "stage": stage}
    numbers["span"] = span_for(mask, tables["bitmaps"])
    return Planned(tables, numbers | {"entries": int(tables["offsets"][-1]) * PIECE})


def add_call(launches: Launches, numbers: Choice, given: Choice) -> Choice:
    """Returns the parameters that it chose."""
    sizes, device, count = launches.sizes, launches.device, numbers["entries"]
    words, splits, span = numbers["cta_rows"] // 16, numbers["splits"], numbers["span"]
    groups, steps = sizes.layouts * ceil_div(sizes.m, 16 * words), ceil_div(sizes.k, STEP)
    launches.scalars |= {"splits": splits, "values_stride": count * (sizes.copies > 1)}
    launches.scalars["w_stride"] = sizes.m * sizes.k * (not sizes.shared_w)
    launches.scalars["i_stride"] = sizes.n * sizes.k * (not sizes.shared_i)
    launches.reserve("values", count * sizes.copies)
    blocks = blocks_for(32 * sizes.copies * groups * steps)
    launches.add(pack_bitmap_values, blocks, once=True, words=words, span=span)

    blocks, cut_rows = sizes.repeats * groups * splits, sizes.rows * (splits > 1)
    tokens, warps = _shape(sizes, device, blocks, steps)
    tokens, unit = given.get("cta_cols", tokens), math.gcd(sizes.k, 8)
    config = Config(words, tokens, 1, numbers["stage"], span, unit, sizes.is_linear)
    warps = min(given.get("warps", warps), _most_warps(config, device))
    config = dataclasses.replace(config, warps=warps)
    launches.reserve_partials(cut_rows * splits)
    launches.add(bitmap_product, blocks * ceil_div(sizes.n, tokens), c=config)
    launches.add_sums(cut_rows)
    return {"cta_rows": 16 * words, "cta_cols": tokens, "warps": warps}


def _shape(sizes: Sizes, device: Device, blocks: int, steps: int) -> tuple[int, int]:
    """A thread block's tokens and warps. All calls whose tokens round up alike get the same.

    All warps should be resident at once. A shallow product only waits for its loads, so its tokens
    are shared out among more blocks.
    """
    tokens = min(max(TOKENS[0], power_of_two(sizes.n)), TOKENS[-1])
    is_shallow, warps = steps <= _SHALLOW, min(16, power_of_two(steps))
    while is_shallow and tokens > 16 and blocks <= device.units:
        tokens, blocks = tokens // 2, 2 * blocks
    while warps > 4 and blocks * warps > device.units * (8 if is_shallow else 16):
        warps //= 2
    return tokens, warps


def _most_warps(config: Config, device: Device) -> int:
    """By shared memory and by registers, of which 16 warps have 128 for each thread."""
    shared_bytes = 2**10 * (227 if device.arch == "sm_90" else 99)
    fitting = shared_bytes // (16 * config.room)
    registers = 4 * config.fragments + config.tokens
    return min(16 if registers <= 64 else 8, 1 << (fitting.bit_length() - 1))
