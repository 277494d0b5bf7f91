"""The config keys that hold for a whole sweep."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.engine.executor import ClusterSettings
from orchestrator.engine.result import FIGURES
from orchestrator.store.epochs import CacheMode
from orchestrator.util import units
from orchestrator.util.component import Settings


class SearchSettings(Settings):
    """The keys under `sweep.search`."""

    trials: int | None = Field(default=None, gt=0)
    minimize: str | None = None
    maximize: str | None = None
    parallel: int = Field(default=4, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**32)

    @property
    def figure(self) -> str:
        return self.maximize or self.minimize or "time_us"

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if self.minimize and self.maximize:
            raise ValueError("set minimize or maximize, and not both")
        if self.figure not in FIGURES:
            raise ValueError(f"{self.figure} is no figure of a result: {', '.join(FIGURES)}")
        if (self.minimize or self.maximize) and not self.trials:
            raise ValueError("a search needs sweep.search.trials")
        return self


class SpaceSettings(Settings):
    """The keys under `sweep`."""

    zip: list[Annotated[list[str], Field(min_length=2)]] = Field(default_factory=list)
    named: dict[str, dict[str | int, dict[str, Any]]] | None = None
    where: list[str] = Field(default_factory=list)
    max_points: int = Field(default=100_000, gt=0)
    search: SearchSettings = SearchSettings()
    seconds: float | None = Field(default=None, gt=0)
    dry_run: bool = False
    kernels: bool = False

    @field_validator("zip", mode="before")
    @classmethod
    def _one_group_needs_no_list(cls, value: object) -> object:
        flat = isinstance(value, list) and value and all(isinstance(v, str) for v in value)
        return [value] if flat else value or []

    @field_validator("where", mode="before")
    @classmethod
    def _one_constraint_needs_no_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or []

    @field_validator("seconds", mode="before")
    @classmethod
    def _with_a_unit(cls, value: object) -> object:
        return units.seconds(value) if isinstance(value, str) else value


class SweepSettings(Settings):
    """The top-level keys that cannot differ between points."""

    cluster: ClusterSettings
    cache: CacheMode
    workdir: str
    mlflow_experiment: str = Field(min_length=1, max_length=256)
