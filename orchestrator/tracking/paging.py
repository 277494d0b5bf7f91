"""MLflow gives a search's results in pages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run
    from mlflow.store.entities import PagedList

T = TypeVar("T")


def all_runs(
    mlflow: "MlflowClient", experiments: list[str], query: str, size: int
) -> Iterator["Run"]:
    """Newest first. A page of `size` is asked for once it is needed."""
    return _paged(partial(mlflow.search_runs, experiments, query, max_results=size))


def all_experiments(mlflow: "MlflowClient", size: int) -> Iterator["Experiment"]:
    return _paged(partial(mlflow.search_experiments, max_results=size))


def _paged(search: Callable[..., "PagedList[T]"]) -> Iterator[T]:
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return
