"""The keys that hold for all points."""

from pydantic import Field

from orchestrator.cluster.cluster import ClusterSettings
from orchestrator.component import Settings
from orchestrator.store.epochs import CacheMode


class SweepSettings(Settings):
    cluster: ClusterSettings
    cache: CacheMode
    workdir: str
    mlflow_experiment: str = Field(min_length=1, max_length=256)
