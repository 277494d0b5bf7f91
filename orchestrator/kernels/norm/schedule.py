"""The parameters of layernorm and softmax, which TVM's kernels and the templates share.

A CPU has independent sums, which hide the latency of an addition. A GPU's threads share a row.
"""

import math

from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

_MOST_THREADS = 1024
_MOST_VALUES = 64  # That a thread keeps. With 1024 threads it has 64 registers, and so half.
_BLOCK_THREADS = 128


def piece(problem: Problem) -> int:
    """The values of one load, which takes up to 16 bytes and stays aligned from row to row."""
    return math.gcd(problem.sizes["n"], 16 // ITEM_BYTES[problem.dtype])


def turns(problem: Problem, threads: int) -> int:
    """The loads of each thread."""
    return -(-problem.sizes["n"] // (piece(problem) * threads))


def is_resident(problem: Problem, threads: int) -> bool:
    """Whether registers hold the row, so that it is read once."""
    return turns(problem, threads) * piece(problem) <= _MOST_VALUES >> (threads == _MOST_THREADS)


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    if device.kind == "cpu":
        return Space({"accumulators": (1, 2, 4, 8)})

    def allows(config: dict[str, int]) -> bool:
        threads, block = config["threads"], config["threads"] * config["block_rows"]
        useful = threads < 2 * problem.sizes["n"] // piece(problem)
        fits = is_resident(problem, threads) or threads >= 512
        return useful and fits and 64 <= block <= max(512, threads)

    sizes = [2**power for power in range(11)]
    return Space({"threads": sizes, "block_rows": sizes[:9]}, allows)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    configs = list(space(problem, device, planner))
    if device.kind == "cpu":
        return configs
    return [c for c in configs if c["block_rows"] == _block_rows(int(c["threads"]))]


def choose(problem: Problem, device: Device, given: Params) -> Params:
    """A thread takes 32 bytes of its row, or 64 where that leaves the GPU enough threads."""
    if device.kind == "cpu":
        return {"accumulators": 4, **given}
    rows, pieces = problem.sizes["m"], problem.sizes["n"] // piece(problem)
    size = problem.sizes["n"] * ITEM_BYTES[problem.dtype]
    share = 64 if size >= 2048 and rows * size >= 64 * 2048 * device.units else 32
    wanted = min(_MOST_THREADS, pieces, -(-size // share))
    threads = int(given.get("threads", 1 << (wanted - 1).bit_length()))
    return {"threads": threads, "block_rows": _block_rows(threads), **given}


def _block_rows(threads: int) -> int:
    return max(1, _BLOCK_THREADS // threads)
