"""The command: `python run.py ARGS` and `kernelsweep ARGS`."""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.config.compose import Composed, compose_jobs, resolved
from orchestrator.config.messages import of_hydra
from orchestrator.errors import UsageError


class _PointsFailedError(Exception):
    """The results have said it all; only the exit code is left."""


def main() -> None:
    package = Path(__file__).parent
    installed = package / "conf"
    conf = installed if installed.is_dir() else package.parent / "conf"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we report them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        hydra.main(config_path=str(conf), config_name="config", version_base="1.3")(_single)()
    except _PointsFailedError:
        sys.exit(1)
    except (UsageError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        print(f"error: {of_hydra(error)}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("interrupted: the same command goes on from here", file=sys.stderr)
        sys.exit(130)
    finally:
        gc.freeze()  # Collecting MLflow's modules at exit would take a second.


def launch(loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]]) -> None:
    """Run the jobs of `-m` as one sweep."""
    HydraConfig.instance().set_config(master)  # For ${hydra:...} in configs.
    _run(compose_jobs(loader, master, jobs), master.hydra.sweep.dir)


def _single(config: DictConfig) -> None:
    runtime = HydraConfig.get().runtime
    _run([Composed(resolved(config), dict(runtime.choices), {})], runtime.output_dir)


def _run(jobs: Iterable[Composed], folder: str) -> None:
    # Imported late, so that --help and --cfg answer at once.
    from orchestrator.config.validate import validate
    from orchestrator.sweep import run_sweep

    settings, requests = validate(jobs)
    if not run_sweep(settings, requests, Path(folder), HydraConfig.get().overrides.task[:]):
        raise _PointsFailedError
