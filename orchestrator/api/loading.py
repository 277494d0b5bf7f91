"""`orchestrator.load`, and finding the package that a user means."""

import os
from pathlib import Path

from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import SIGNATURE_FILE, Package, package_in, read_package
from orchestrator.util.errors import UsageError, as_value_error

_MOST_LISTED = 10


def load(run_id: "str | os.PathLike[str]", workdir: "str | os.PathLike[str]" = ".") -> Kernel:
    """The kernel of an MLflow run, or of a folder that holds one. It runs the binaries there.

    Raises ValueError where there is no such run, or the run has no kernel to take.
    """
    with as_value_error():
        return Kernel(find_package(os.fspath(run_id), os.fspath(workdir)))


def find_package(name: str, workdir: str) -> Package:
    """`name` is a kernel's folder, a point's run, or a sweep that has one working point."""
    folder = Path(name).expanduser()
    if name and (folder / SIGNATURE_FILE).is_file():
        return package_in(folder)

    from orchestrator.tracking.reader import open_reader
    from orchestrator.tracking.sweeps import find_sweep

    run, files = None, {}
    if not (name and folder.exists()):
        with open_reader(Path(workdir)) as reader:
            if run := reader.point(name):
                files = reader.files(run, "kernel")
    if run is None:
        sweep = find_sweep(name, Path(workdir))
        rows = [row for row in sweep.rows if row["status"] == "ok" and row["run_id"]]
        if len(rows) != 1:
            times = (f"{r['time_us']:.4g} µs" if r["time_us"] else "no time" for r in rows)
            lines = [
                f"\n  {r['run_id']}  {r['name']}: {t}" for r, t in zip(rows, times, strict=True)
            ]
            choice = ", so name one run:" + "".join(lines[:_MOST_LISTED]) if rows else ""
            more = "\n  results.csv has the others." * (len(rows) > _MOST_LISTED)
            raise UsageError(f"{name} is a sweep with {len(rows)} logged kernels{choice}{more}")
        return find_package(rows[0]["run_id"], str(sweep.workdir))
    if SIGNATURE_FILE in files:
        return read_package(files, f"the kernel of run {name}")
    tags, backend = run.data.tags, run.data.params.get("backend")
    if tags.get("status") != "ok":
        why = f"it ended as {tags.get('status')}: {tags.get('error')}"
    elif not files:
        why = f"its artifacts are not at {run.info.artifact_uri}"
    elif backend in ("torch", "numpy"):
        why = f"backend={backend} only calls that library"
    else:
        why = f"backend={backend} gives none"
    raise UsageError(f"run {name} has no kernel to take: {why}")
