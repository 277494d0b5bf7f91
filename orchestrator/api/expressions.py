"""`tune_expression`, for other programs."""

import base64
import json
import os
import sys
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from orchestrator.api.call import SweepCall
from orchestrator.api.sweeping import one_kernel
from orchestrator.config.arguments import escaped
from orchestrator.util.files import read_folder

_OWN_KEYS = "seq_len", "batch", "heads", "head_dim"


@dataclass(frozen=True)
class KernelLaunch:
    """One of the kernels that a call of a `TunedKernel` starts."""

    kernel: str
    args: tuple[str, ...]  # Buffers: those of the operands, and those inside the workspace.
    grid: tuple[int, int, int] | None  # A CPU's kernel has no grid and no block.
    block: tuple[int, int, int] | None
    dynamic_shared_bytes: int


@dataclass(frozen=True)
class TunedKernel:
    """A scheduled expression, with the source and the launch code that run it elsewhere."""

    source: str = field(repr=False)
    launch_code: str = field(repr=False)
    time_us: float | None  # None if the device stayed busy. It is then the default schedule.
    launches: tuple[KernelLaunch, ...]
    workspace_bytes: int
    files: dict[str, bytes] = field(repr=False)  # By name, as in a sweep's kernels/POINT.
    row: dict[str, Any] = field(repr=False)  # As in results.jsonl.


def tune_expression(
    expression: "str | os.PathLike[str] | Any",
    inputs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, int | float | str] | None = None,
    dtype: str = "auto",
    device: str = "auto",
    trials: int = 256,
    workdir: "str | os.PathLike[str]" = ".",
    overrides: Sequence[str] = (),
) -> TunedKernel:
    """Schedule, compile, check and time a tensor expression: text, a path, or a `te.Tensor`.

    With `trials=0` it gets the default schedule. The expression's code is run. The work happens in
    a child process, so the caller's Ray, Hydra, TVM and signals are left alone.

    Raises ValueError for bad input, and RuntimeError where no kernel ran and passed the check.
    """
    sizes = dict(sizes or {})
    config = {key: sizes.pop(key) for key in _OWN_KEYS if key in sizes} | {
        "op": {**sizes, **_code(expression), "inputs": dict(inputs or {})},
        "dtype": dtype,
        "device": device,
    }
    tuning = ["tuning=full", f"tuning.trials={trials}"] if trials else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").mkdir()
        text = json.dumps(config, ensure_ascii=False, default=_plain)
        (folder / "call" / "it.yaml").write_text(f"# @package _global_\n{text}", encoding="utf-8")
        arguments = [f"--config-dir={folder}", "op=expr", "+call=it", *tuning, *overrides]
        call = SweepCall(arguments, Path(workdir).expanduser().absolute(), "tuned")
        with one_kernel(call, in_child=True) as (row, kernel):
            return _read(row, read_folder(kernel))


def _code(expression: Any) -> dict[str, str]:
    if isinstance(expression, str):
        return {"text": escaped(expression)}
    if isinstance(expression, os.PathLike):
        return {"path": escaped(os.fspath(expression))}
    tvm = sys.modules.get("tvm")
    tensors = expression if isinstance(expression, list | tuple) else [expression]
    if not (tvm and tensors and all(isinstance(tensor, tvm.te.Tensor) for tensor in tensors)):
        raise ValueError(f"the expression should be text, a path or a te.Tensor: {expression!r}")
    saved = tvm.ir.save_json(tvm.runtime.convert(list(tensors)))
    packed = base64.b64encode(zlib.compress(saved.encode(), 9))
    load = f"list(tvm.ir.load_json(zlib.decompress(base64.b64decode({packed!r})).decode()))"
    return {"text": f"import base64, zlib\n{load}"}


def _plain(value: Any) -> object:
    """NumPy's and TVM's numbers and shapes."""
    try:
        return int(value) if hasattr(value, "__index__") else [int(side) for side in value]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{value!r} is neither a size nor a shape") from error


def _read(row: dict[str, Any], files: dict[str, bytes]) -> TunedKernel:
    summary = json.loads(files["summary.json"])

    return TunedKernel(
        source=files.get("kernel.cu", files["kernel.tvm.py"]).decode(),
        launch_code=(files.get("launch.cu") or files["launch.py"]).decode(),
        time_us=row["time_us"],
        launches=TypeAdapter(tuple[KernelLaunch, ...]).validate_python(summary["launches"]),
        workspace_bytes=summary["workspace_bytes"],
        files=files,
        row=row,
    )
