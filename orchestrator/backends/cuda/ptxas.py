"""What NVIDIA's tools report on a compiled kernel."""

import contextlib
import re
import subprocess
import tempfile

from orchestrator.util.environment import copy_of_environment

_RESOURCES = {
    "registers": r"Used (\d+) registers",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
    "stack_bytes": r"(\d+) bytes stack frame",
    "shared_bytes": r"(\d+) bytes smem",
}


def resources(log: str) -> dict[str, dict[str, int]]:
    """From the log of ptxas, which leaves out what a kernel doesn't use."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        kernel: {
            name: int(found[1]) if (found := re.search(pattern, report)) else 0
            for name, pattern in _RESOURCES.items()
        }
        for kernel, report in zip(parts[::2], parts[1::2], strict=True)
    }


def inspected(cubin: bytes, *command: str) -> bytes:
    """What a tool that takes a cubin's file prints. Nothing, where the tool is missing."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        variables = copy_of_environment()
        return subprocess.run([*command, file.name], env=variables, capture_output=True).stdout
    return b""
