"""`orchestrator.sweep`, and the sweeps of one point behind `tuned` and `tune_expression`."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.api.call import SweepCall, overrides_of
from orchestrator.api.values import command_line
from orchestrator.engine.result import Row
from orchestrator.sweeps.run import Finished
from orchestrator.util.errors import as_value_error

if TYPE_CHECKING:
    import pandas as pd


def sweep(
    *, overrides: Sequence[str] = (), workdir: "str | os.PathLike[str]" = ".", **keys: Any
) -> "pd.DataFrame":
    """Run a sweep, log it to MLflow, and return the frame of `results`.

    `keys` are config keys. A list is an axis, and any other value is fixed. A mask may also be an
    array, a path or a function, and `backend` a callable on the op's inputs. `overrides` are
    further keys as on the command line. Jobs run in local processes, or with `cluster="local"`,
    `"ray"` or a head's address on Ray. Raises ValueError for bad input.
    """
    from orchestrator.api.frame import frame_of

    if isinstance(overrides, str):
        raise TypeError("overrides should be a list of texts")
    cluster, ray = keys.pop("cluster", None), sys.modules.get("ray")
    has_address = "cluster.address" in (*keys, *(text.partition("=")[0] for text in overrides))
    if cluster == "ray" and not has_address and ray and ray.is_initialized():
        cluster = ray.get_runtime_context().gcs_address
    if isinstance(cluster, str) and ":" in cluster:
        keys |= {"cluster": "ray", "cluster.address": cluster}
    elif cluster is not None:
        keys["cluster"] = cluster
    folder = Path(workdir).expanduser().absolute()
    with as_value_error():
        arguments, values = command_line(keys, folder)
    finished = _run(SweepCall([*arguments, *overrides], folder, "sweep", values))
    return frame_of(finished.rows, finished.name, finished.run_id)


@contextmanager
def one_kernel(call: SweepCall, in_child: bool = False) -> Iterator[tuple[Row, Path]]:
    """The point's row, and the folder of its kernel.

    Raises ValueError for bad input, and RuntimeError where no kernel ran and passed the check.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*call.arguments, *overrides_of({"hydra.sweep.dir": folder})]
        rows = _run(dataclasses.replace(call, arguments=arguments), in_child).rows
        if len(rows) != 1:
            raise ValueError(f"the keys should give one point, and give {len(rows)}")
        if rows[0]["status"] != "ok":
            raise RuntimeError("{status}: {error}".format(**rows[0]))
        yield rows[0], Path(folder, "kernels", "0")


def _run(call: SweepCall, in_child: bool = False) -> Finished:
    """A process can be the driver of only one Ray session, which may be the caller's."""
    clusters = [text[8:].strip("'") for text in call.arguments if text.startswith("cluster=")]
    if not in_child and clusters[-1:] in ([], ["none"]):
        return call.run()
    from orchestrator.api.call import run_in_child

    return run_in_child(call)
