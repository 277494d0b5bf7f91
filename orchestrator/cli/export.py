"""`kernelsweep export`: writes a run's kernel as a folder that works without kernelsweep."""

import argparse
import keyword
import re
import shlex
import sys
from pathlib import Path

from orchestrator.api.loading import find_package
from orchestrator.cli import parsed
from orchestrator.export.folder import TARGETS, export_files
from orchestrator.util.errors import UsageError
from orchestrator.util.files import writable_folder, write_files

# The export's own files and modules would hide these, or be hidden by them.
_TAKEN = {"example", "data", "kernel", "torch", "tensorflow", "numpy", "c", "m", "stdint", "stddef"}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep export", description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's id, a kernel's folder, or a sweep of one point")
    add("--to", required=True, choices=TARGETS, help="what will call it")
    add("--name", help="of its files, functions and op; by default the op's")
    add("-o", "--output", metavar="FOLDER", help="by default NAME_c, NAME_torch or NAME_tensorflow")
    add("--force", action="store_true", help="write into a folder that has files")
    options = parsed(parser, arguments)
    if options.name is not None and not _is_free(options.name):
        raise UsageError(
            f"--name {options.name}: should be lower-case letters, digits and single underscores, "
            "start with a letter, and be no keyword or library's name"
        )
    package = find_package(options.run, options.workdir)
    name = options.name or _usual_name(package.signature.op)
    files = export_files(package, options.to, name)
    folder = Path(options.output or f"{name}_{options.to}").expanduser()
    if folder.is_dir() and any(folder.iterdir()) and not options.force:
        raise UsageError(f"{folder} has files already: choose another --output, or add --force")
    write_files(writable_folder(folder, "the folder"), files)
    print(f"Wrote {folder}. Its README.md has the interface. To build and try it:")
    print(f"  make -C {shlex.quote(str(folder))} run")


def _is_free(name: str) -> bool:
    taken = name in _TAKEN or name in sys.stdlib_module_names or keyword.iskeyword(name)
    return bool(re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", name)) and not taken


def _usual_name(op: str) -> str:
    """A user's op is named after its file."""
    name = "_".join(re.findall("[a-z0-9]+", op.lower().removesuffix(".py")))
    return name if _is_free(name) else f"op_{name}".rstrip("_")
