"""The command: `python run.py ARGS` and `kernelsweep ARGS`."""

import argparse
import gc
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import hydra
from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig

from orchestrator.config.arguments import respelt
from orchestrator.config.job import missing_variable
from orchestrator.config.loader import CONF
from orchestrator.config.messages import as_usage_error
from orchestrator.sweeps.axes import Space
from orchestrator.util.errors import UsageError
from orchestrator.util.imports import freeze_objects
from orchestrator.util.instruction_sets import lift_limits
from orchestrator.util.threads import any_left

_SUBCOMMANDS = "status", "ui", "report", "compare", "export", "doctor", "cache", "node"


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we report them.
    os.environ.pop("MPLBACKEND", None)  # A notebook names one that only its own Python may have.
    # By default, collections would take a third of a large sweep's time here, and find little.
    gc.set_threshold(100_000)
    lift_limits(os.environ)  # Before NumPy loads, since a device's record names its BLAS kernels.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every locale has µ and ×.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # And not under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        _command()
    except KeyboardInterrupt:
        with suppress(OSError):
            print("interrupted: the same command goes on from here", file=sys.stderr)
        _leave(130)
    except SystemExit as end:
        _leave(end.code)
    _leave(0)


def _command() -> None:
    with _reporting_errors():
        if (name := "".join(sys.argv[1:2])) in _SUBCOMMANDS:
            importlib.import_module(f"orchestrator.cli.{name}").main(sys.argv[2:])
        else:
            sys.argv[1:] = respelt(sys.argv[1:])
            _hydra()


def _hydra() -> None:
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(_single)()
    except ValueError as error:  # Flags that don't go together have no error class of their own.
        if str(error).startswith(("Only one of --run", "The --resolve flag")):
            raise UsageError(str(error)) from None
        raise
    except KeyError as error:
        if name := missing_variable(error):
            raise UsageError(f"hydra.job.env_copy has {name}, which is not set") from None
        raise


def _leave(code: str | int | None) -> NoReturn:
    if any_left() and isinstance(code, int):
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(code)
    freeze_objects()
    sys.exit(code)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        with as_usage_error():
            yield
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def launch(loader: ConfigLoader, master: DictConfig, jobs: Space) -> None:
    """Run them as one sweep."""
    from orchestrator.config.launch import launch_many  # Late, so that --help answers at once.

    if not launch_many(loader, master, jobs, "command", {}).succeeded:
        sys.exit(1)


@_reporting_errors()  # Hydra would add a line of its own to an error that left a job.
def _single(config: DictConfig) -> None:
    from orchestrator.config.launch import launch_one

    if not launch_one(config).succeeded:
        sys.exit(1)


def parsed(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Each subcommand takes the workdir, also as a sweep spells it."""
    parser.add_argument("--workdir", default=".", help="the folder with mlflow.db and the cache")
    return parser.parse_args([re.sub("^workdir=", "--workdir=", a) for a in arguments])
