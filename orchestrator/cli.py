"""The command: `python run.py ARGS` and `kernelsweep ARGS`."""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.config.arguments import respelt
from orchestrator.config.compose import Composed, by_key, compose_jobs, resolved
from orchestrator.config.messages import of_hydra
from orchestrator.errors import UsageError


def main() -> None:
    package = Path(__file__).parent
    installed = package / "conf"
    conf = installed if installed.is_dir() else package.parent / "conf"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we report them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _reporting_errors():
            if sys.argv[1:2] == ["doctor"]:
                from orchestrator import doctor

                return doctor.main(sys.argv[2:])
            sys.argv[1:] = respelt(sys.argv[1:])
            hydra.main(config_path=str(conf), config_name="config", version_base="1.3")(_single)()
    except KeyboardInterrupt:
        print("interrupted: the same command goes on from here", file=sys.stderr)
        sys.exit(130)
    finally:
        # Collecting MLflow's modules at exit would take a second, but Triton reports what is left.
        if "triton" not in sys.modules:
            gc.freeze()


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        message = str(error) if isinstance(error, UsageError) else of_hydra(error)
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)


def launch(loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]]) -> None:
    """Run the jobs of `-m` as one sweep."""
    HydraConfig.instance().set_config(master)  # For ${hydra:...} in configs.
    _run(compose_jobs(loader, master, jobs), master.hydra.sweep.dir)


@_reporting_errors()  # Hydra would add a line of its own to an error that left a job.
def _single(config: DictConfig) -> None:
    runtime = HydraConfig.get().runtime
    _run([Composed(resolved(config), by_key(runtime.choices), {})], runtime.output_dir)


def _run(jobs: Iterable[Composed], folder: str) -> None:
    # Imported late, so that --help and --cfg answer at once.
    from orchestrator.config.validate import validate
    from orchestrator.sweep import run_sweep

    arguments = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
    # Paths are relative to where the command was typed, also under hydra.job.chdir.
    with chdir(HydraConfig.get().runtime.cwd):
        settings, requests = validate(jobs)
        settings = settings.model_copy(update={"workdir": os.path.expanduser(settings.workdir)})
        if not run_sweep(settings, requests, Path(folder), arguments):
            sys.exit(1)
