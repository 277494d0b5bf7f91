"""The command, for a process that is forked with its imports done."""

import os
import sys
from importlib import import_module

import orchestrator.config.validate
import orchestrator.report.figures
import orchestrator.sweeps.run
import orchestrator.tracking.client  # noqa: F401
from orchestrator import cli
from orchestrator.util.imports import freeze_objects

import_module("mlflow.store.tracking.sqlalchemy_store")  # After the client, which keeps it quiet.
freeze_objects()  # Or each child would copy these pages as it collects.


def command_in(folder, arguments, environment=None):
    """Its output goes to the files 1 and 2."""
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(str(stream), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    os.environ.update(environment or {}, CUDA_VISIBLE_DEVICES="", KERNELSWEEP_LOCKS=str(folder))
    sys.path += [os.path.abspath(path) for path in (environment or {}).values()]
    sys.argv = ["run.py", *arguments]
    sys.modules["ray"] = None  # Importing it fails.
    cli.main()
