"""Does nothing. Where a mask is empty, the time is that of a bare call."""

from orchestrator.kernels.common import cuda


def nothing(*, on_gpu: bool) -> None:
    if on_gpu:
        cuda.launch(1, 32)
