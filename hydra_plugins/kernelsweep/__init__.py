"""kernelsweep's sweeper and launcher, which Hydra accepts only from this namespace.

Every Hydra program in the environment imports this, so it loads nothing of ours until it runs.
"""

from collections.abc import Sequence

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class KernelSweeper(Sweeper):
    """Hydra's grid sweep, whose jobs are neither listed nor composed before the first one starts.

    Each of `grids` adds its keys to `params`, and the sweep has the points of all of them.
    """

    def __init__(
        self, params: dict[str, str] | None = None, grids: list[dict[str, str]] | None = None
    ) -> None:
        """Both are read from the config, as for a sweep from Python."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._loader, self._config = hydra_context.config_loader, config
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        from orchestrator.cli import launch
        from orchestrator.config.launch import space_of

        space = space_of(self._loader, self._config, arguments)
        if isinstance(self._launcher, KernelLauncher):
            return launch(self._loader, self._config, space)
        for job in self._launcher.launch(list(space), initial_job_idx=0):
            _ = job.return_value  # Raises a job's error, under another launcher than ours.


class KernelLauncher(Launcher):
    """Runs all jobs as one sweep, so that they share Ray, the builds and a parent run."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._loader, self._config = hydra_context.config_loader, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from orchestrator.cli import launch
        from orchestrator.sweeps.axes import Space

        launch(self._loader, self._config, Space.of_jobs(job_overrides))
        return []
