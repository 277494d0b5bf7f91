"""Parses a kernel's source."""

import tvm
from tvm.script import tirx

# The pipeline for hand-scheduled code. The default one would add barriers and move buffers.
PIPELINE = "tirx"
SOURCE_FILE = "kernel.tvm.py"


def parse(source: str) -> tvm.tirx.PrimFunc:
    return tvm.script.from_source(source, {"T": tirx})
