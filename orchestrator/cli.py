"""The command: `python run.py ARGS` and `kernelsweep ARGS`."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, cast

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.config.arguments import respelt
from orchestrator.config.compose import Composed, Composer, Single, Source, by_key, resolved
from orchestrator.config.job import missing_variable, whole_sweep
from orchestrator.config.messages import of_hydra
from orchestrator.errors import UsageError
from orchestrator.garbage import spare_imports
from orchestrator.instruction_sets import lift_limits
from orchestrator.space.axes import Space
from orchestrator.threads import any_left

if TYPE_CHECKING:
    from orchestrator.space.settings import SpaceSettings


_SUBCOMMANDS = "ui", "report", "compare", "export", "doctor", "cache", "node"


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we report them.
    os.environ.pop("MPLBACKEND", None)  # A notebook names one that only its own Python may have.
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
    package = Path(__file__).parent
    installed = package / "conf"
    conf = installed if installed.is_dir() else package.parent / "conf"
    with _reporting_errors():
        if (name := "".join(sys.argv[1:2])) in _SUBCOMMANDS:
            importlib.import_module(f"orchestrator.commands.{name}").main(sys.argv[2:])
        else:
            sys.argv[1:] = respelt(sys.argv[1:])
            _hydra(conf)


def _hydra(conf: Path) -> None:
    try:
        hydra.main(config_path=str(conf), config_name="config", version_base="1.3")(_single)()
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
    spare_imports()
    sys.exit(code)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        message = str(error) if isinstance(error, UsageError) else of_hydra(error)
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)


def space_of(
    loader: ConfigLoader, master: DictConfig, grids: list[list[str]], arguments: list[str]
) -> Space:
    """The jobs of `-m`."""
    from orchestrator.config.expand import expand

    with whole_sweep(master):
        return expand(loader, grids, arguments, _space_settings(master))


def launch(loader: ConfigLoader, master: DictConfig, jobs: Space | Sequence[Sequence[str]]) -> None:
    """Run them as one sweep."""
    space = jobs if isinstance(jobs, Space) else Space.of_jobs(jobs)
    with whole_sweep(master):
        composer = Composer(loader, master, space)
        _run(space, composer, _space_settings(master), master.hydra.sweep.dir)


@_reporting_errors()  # Hydra would add a line of its own to an error that left a job.
def _single(config: DictConfig) -> None:
    runtime, settings = HydraConfig.get().runtime, _space_settings(config)
    if HydraConfig.get().mode is RunMode.RUN:
        needs = {"zip": settings.zip, "named": settings.named, "search": settings.search.trials}
        for key in (key for key, value in needs.items() if value):
            raise UsageError(f"sweep.{key} needs a sweep: add -m")
    with open_dict(config):
        config.pop("sweep", None)
    job = Composed(resolved(config), by_key(runtime.choices), {})
    _run(Space.of_jobs([()]), Single(job), settings, runtime.output_dir)


def _space_settings(config: DictConfig) -> "SpaceSettings":
    # Imported late, as is all below, so that --help and --cfg answer at once.
    from orchestrator.config.validate import space_settings

    return space_settings(config)


def _run(space: Space, source: Source, settings: "SpaceSettings", folder: str) -> None:
    from orchestrator.config.validate import Validator
    from orchestrator.space.agenda import Agenda
    from orchestrator.sweep import run_sweep
    from orchestrator.timesheet import Timesheet

    arguments = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
    environment = {name: os.environ[name] for name in HydraConfig.get().job.env_set}
    timesheet = Timesheet()
    # Paths are relative to where the command was typed, also under hydra.job.chdir.
    with chdir(HydraConfig.get().runtime.cwd):
        validator = Validator(source, settings)
        agenda = Agenda(space, validator, settings)
        if settings.search.trials:
            from orchestrator.space.search import Search

            agenda = Search(space, validator, settings)
        with timesheet.timing("planning"):
            head = agenda.head()
        if not run_sweep(
            validator.settings, agenda, head, Path(folder), arguments, timesheet, environment
        ):
            sys.exit(1)
