"""Runs one point in a child process, which leaves the caller's Ray, Hydra and signals alone."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_COMMAND = "from orchestrator.cli import main; main()"
_BAD_INPUT = 2


@contextmanager
def run(
    arguments: Sequence[str], environment: Mapping[str, str] = {}, start: str | None = None
) -> Iterator[tuple[dict[str, Any], Path]]:
    """The point's row, and the folder of its kernel. Relative paths count from `start`.

    Raises ValueError for bad input, and RuntimeError where no kernel ran and passed the check.
    """
    own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONUTF8": "1"}
    with tempfile.TemporaryDirectory() as name:
        done = subprocess.run(
            [sys.executable, "-Pc", _COMMAND, *arguments, override("hydra.run.dir", name)],
            cwd=start,
            env={**os.environ, **own, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode == _BAD_INPUT:
            raise ValueError(re.split("^error: ", done.stderr, flags=re.M)[-1].strip())
        if not (results := Path(name, "results.jsonl")).exists():
            raise RuntimeError(f"kernelsweep ended with code {done.returncode}: {done.stderr}")
        row = json.loads(results.read_bytes())
        if row["status"] != "ok":
            raise RuntimeError(f"{row['status']}: {row['error']}")
        yield row, Path(name, "kernels", "0")


def escaped(text: str) -> str:
    """Hydra would interpolate ${...}."""
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + "\\${", text)


def override(key: str, value: Any) -> str:
    return f"{key}={_spelt(value)}"


def _spelt(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        text = re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * bool(m[2]), escaped(str(value)))
        return f"'{text}'"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelt(part)}" for key, part in value.items()) + "}"
    if isinstance(value, Sequence):
        return f"[{','.join(map(_spelt, value))}]"
    return json.dumps(value.item() if hasattr(value, "item") else value)
