"""The function that a candidate compiles."""

from typing import NamedTuple

import tvm
from tvm.script import tirx

from orchestrator.backends.base import Candidate
from orchestrator.backends.tvm.scheduled import RECORD_FILE, SOURCE_FILE


class Parsed(NamedTuple):
    function: tvm.tirx.PrimFunc
    pipeline: str
    buffers: tuple[str, ...]  # The harness's names for its parameters.
    files: dict[str, bytes]


def parse(candidate: Candidate) -> Parsed:
    files = {SOURCE_FILE: candidate.source.encode()}
    if scheduled := candidate.recipe:
        files[RECORD_FILE] = scheduled.record.encode()
        return Parsed(tvm.ir.load_json(scheduled.function), "s_tir", scheduled.buffers, files)
    function = tvm.script.from_source(candidate.source, {"T": tirx})
    # The other pipeline would add barriers to hand-scheduled code, and move its buffers.
    return Parsed(function, "tirx", tuple(param.name for param in function.params), files)
