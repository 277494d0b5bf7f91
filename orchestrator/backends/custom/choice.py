"""Chooses the back end that suits the kernel of a file for `op=custom`."""

import os

from orchestrator.backends.base import Backend
from orchestrator.backends.custom.function import OwnFunction
from orchestrator.backends.custom.native import Native
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.triton.custom import needs_its_launcher
from orchestrator.ops.base import Op
from orchestrator.ops.custom.op import Custom
from orchestrator.util.sources.triton_kernels import is_kernel


def own_backend(op: Op, configured: Backend) -> tuple[str, Backend] | None:
    """With its name in the results. None leaves the config's, which for `op=custom` is Triton."""
    if not (isinstance(op, Custom) and isinstance(configured, Triton)):
        return None
    kernel = op.file.get("kernel")
    if not op.has_args:
        return None
    if isinstance(kernel, str | os.PathLike):
        return (native := Native.of(op)).language, native
    if needs_its_launcher(op):
        return "callable", OwnFunction(interpret=configured.interpret)
    return ("callable", OwnFunction()) if callable(kernel) and not is_kernel(kernel) else None
