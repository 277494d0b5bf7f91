"""MLflow gives a search's runs in pages."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


def all_runs(
    mlflow: "MlflowClient", experiments: list[str], query: str, size: int
) -> Iterator["Run"]:
    """Newest first. A page of `size` is asked for once it is needed."""
    token = None
    while True:
        page = mlflow.search_runs(experiments, query, max_results=size, page_token=token)
        yield from page
        if not (token := page.token):
            return
