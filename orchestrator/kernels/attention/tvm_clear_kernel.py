"""Zeroes the counts by which the thread blocks of Hopper's attention take their tasks."""

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Buffer, Value


def clear(taken: Buffer, blocks: Value) -> None:
    taken[cuda.launch(blocks, 1).block] = 0
