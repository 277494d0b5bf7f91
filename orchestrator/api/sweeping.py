"""`orchestrator.sweep`: turns keyword arguments into a command line, and runs that.

Arrays and callables get names there. `tuned` and `tune_expression` run sweeps of one point.
"""

import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.api.call import SweepCall, overrides_of, run_in_child
from orchestrator.config.arguments import respelt, spelt
from orchestrator.config.compose import PythonValue, PythonValues
from orchestrator.engine.result import Row
from orchestrator.masks.function import is_block_mask
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.ops.user import UserOp
from orchestrator.sweeps.run import Finished, Invocation
from orchestrator.util import archive
from orchestrator.util.errors import UsageError, as_value_error
from orchestrator.util.files import writable_folder, write_atomically
from orchestrator.util.keys import digest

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

    finished = _run(sweep_call(keys, overrides, workdir, "sweep"))
    return frame_of(finished.rows, finished.name, finished.run_id)


def sweep_call(
    keys: dict[str, Any],
    overrides: Sequence[str],
    workdir: "str | os.PathLike[str]",
    how: Invocation,
) -> SweepCall:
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
    return SweepCall([*arguments, *overrides], folder, how, values)


def size_key(name: str) -> str:
    """The config key of one of a user's sizes."""
    return name if name in UserOp.model_fields else f"+op.{name}"


@contextmanager
def with_kernels(call: SweepCall, in_child: bool = False) -> Iterator[tuple[Finished, Path]]:
    """With the temporary folder that has each point's kernel. Raises ValueError for bad input."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*call.arguments, *overrides_of({"hydra.sweep.dir": folder})]
        yield (
            _run(dataclasses.replace(call, arguments=arguments), in_child),
            Path(folder, "kernels"),
        )


@contextmanager
def one_kernel(call: SweepCall, in_child: bool = False) -> Iterator[tuple[Row, Path]]:
    """The point's row, and the folder of its kernel.

    Raises ValueError for bad input, and RuntimeError where no kernel ran and passed the check.
    """
    with with_kernels(call, in_child) as (finished, folder):
        if len(rows := finished.rows) != 1:
            raise ValueError(f"the keys should give one point, and give {len(rows)}")
        if rows[0]["status"] != "ok":
            raise RuntimeError("{status}: {error}".format(**rows[0]))
        yield rows[0], folder / "0"


def _run(call: SweepCall, in_child: bool = False) -> Finished:
    """A process can be the driver of only one Ray session, which may be the caller's."""
    clusters = [text[8:].strip("'") for text in call.arguments if text.startswith("cluster=")]
    if not in_child and clusters[-1:] in ([], ["none"]):
        return call.run()
    return run_in_child(call)


_MASKS_FOLDER = "kernelsweep-cache/masks"


def command_line(keys: Mapping[str, Any], workdir: Path) -> tuple[list[str], PythonValues]:
    """A list is an axis, and any other value is fixed."""
    arguments, named = [], dict[tuple[str, str], PythonValue]()
    for key, given in keys.items():
        values = list(given) if isinstance(given, list) else [given]
        if not values:
            raise UsageError(f"{key}=[] gives no values")
        for at, value in enumerate(values):
            if key in ("backend", "mask", *MASK_KEYS) and not isinstance(value, str | Mapping):
                values[at] = name = _free_name(value, values)
                named[key, name] = _stand_in(key, name, value, workdir)
        arguments.append(f"{key}={','.join(spelt(value, literal=True) for value in values)}")
    return arguments, named


def _free_name(value: Any, others: list[Any]) -> str:
    if isinstance(value, os.PathLike):
        stem = "file"
    elif callable(value) or is_block_mask(value):
        stem = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    else:
        stem = "none" if value is None else "array"
    names = (stem.strip("<>") + f"_{number}" * (number > 1) for number in itertools.count(1))
    return next(name for name in names if name not in [o for o in others if isinstance(o, str)])


def _stand_in(key: str, name: str, value: Any, workdir: Path) -> PythonValue:
    function = None
    if key == "backend":
        from orchestrator.util.callables import pickled

        if not callable(value):
            raise TypeError(f"backend should be a back end's name or a callable, not {value!r}")
        keys = {"backend": "numpy", "backend._target_": "orchestrator.backends.function.Function"}
        function = pickled(value, f"backend={name}")
    elif value is None:
        keys = {key: "none"}
    elif callable(value) or is_block_mask(value):
        keys, function = {key: "function", f"{key}.function": name}, value
    else:
        path = value if isinstance(value, os.PathLike) else saved_mask(value, key, workdir)
        keys = {key: "file", f"{key}.path": os.path.abspath(path)}
    return PythonValue(tuple(respelt(overrides_of(keys))), function)


def saved_mask(mask: Any, key: str, workdir: Path) -> Path:
    arrays = _of_sparse(mask) or {"mask": _as_numpy(mask)}
    if any(array.dtype.kind not in "biuf" or not array.ndim for array in arrays.values()):
        raise TypeError(
            f"{key} should be a pattern's name, a path, a function, a BlockMask or an array"
        )
    if "mask" in arrays:
        arrays["mask"] = np.atleast_2d(arrays["mask"])
    name = f"{digest(*arrays.values())[:32]}.npz"
    path = writable_folder(workdir / _MASKS_FOLDER, "the folder") / name
    write_atomically(path, archive.npz(arrays), durably=False)
    return path


def _of_sparse(mask: Any) -> dict[str, np.ndarray] | None:
    """The entries of a sparse matrix of SciPy's or torch's. Those at one place are summed."""
    if hasattr(mask, "tocoo") and mask.ndim == 2:
        (coo := mask.tocoo(copy=True)).sum_duplicates()
        rows, columns, values = coo.row, coo.col, coo.data
    elif (
        hasattr(mask, "detach")
        and "sparse" in str(mask.layout)
        and mask.sparse_dim() == mask.ndim == 2
    ):
        coo = mask.detach().cpu().to_sparse_coo().coalesce()
        (rows, columns), values = coo.indices().numpy(), _as_numpy(coo.values())
    else:
        return None
    return {"row": rows, "col": columns, "data": values, "shape": np.array(mask.shape)}


def _as_numpy(mask: Any) -> np.ndarray:
    """Floats that NumPy cannot save, such as bfloat16, become float32, which holds them exactly."""
    if hasattr(mask, "detach"):
        mask = mask.detach().cpu().to_dense()
        mask = mask.float() if mask.is_floating_point() and mask.element_size() < 4 else mask
    array = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
    is_foreign = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_foreign else array
