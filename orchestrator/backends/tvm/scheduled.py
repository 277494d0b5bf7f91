"""What passes from scheduling a tensor expression to compiling it."""

from dataclasses import dataclass

# The values of the parameter `schedule`, which hand-written kernels don't have.
DEFAULT, SEARCHED = "default", "searched"
SOURCE_FILE, RECORD_FILE = "kernel.tvm.py", "record.json"


@dataclass(frozen=True)
class Scheduled:
    function: str  # As JSON.
    buffers: tuple[str, ...]  # The harness's names for its parameters.
    record: str
    key: str  # The JSON of equal functions can differ.
