"""Asks Ray's autoscaler for nodes, by tasks that fit on none of the present ones and do nothing.

Ray's own `request_resources` holds for the whole cluster: it would replace another job's request,
and outlive a driver that is killed. These tasks end with their driver.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import ray

from orchestrator.engine.executor import Demand
from orchestrator.engine.nodes import Node

_MODEL = "accelerator_type:"  # It starts the name of a resource that each node with GPUs has.


class _Shape(NamedTuple):
    """What one task asks for."""

    cpus: int
    gpus: int
    model: str | None = None


@ray.remote(max_retries=0)
def _placeholder() -> None:
    pass


class NodeRequests:
    """The tasks that stand for what a sweep lacks."""

    def __init__(self) -> None:
        self._tasks: dict[_Shape, list[Any]] = {}
        self._present: list[str] = []

    def ask(self, demands: Iterable[Demand], nodes: list[Node], cluster: dict[str, Any]) -> None:
        """These replace all earlier ones. `cluster` has each living node's resources."""
        wanted: Counter[_Shape] = Counter()
        for demand in demands:
            wanted[_shape(demand, nodes, cluster)] += demand.slots
        self._ask(wanted, cluster)

    def ask_for_gpus(self, count: int, cluster: dict[str, Any]) -> None:
        """Of any model."""
        self._ask(Counter({_Shape(0, 1): count}), cluster)

    def _ask(self, wanted: Counter[_Shape], cluster: dict[str, Any]) -> None:
        is_outdated, self._present = sorted(cluster) != self._present, sorted(cluster)
        elsewhere = {"ray.io/node-id": f"!in({','.join(self._present)})"}
        for shape in wanted.keys() | self._tasks.keys():
            tasks = self._tasks.setdefault(shape, [])
            while len(tasks) > max(0, wanted[shape] * (not is_outdated)):
                ray.cancel(tasks.pop())
            task = _placeholder.options(
                num_cpus=shape.cpus,
                num_gpus=shape.gpus,
                resources={shape.model: 0.001} if shape.model else None,
                label_selector=elsewhere,
            )
            tasks += [task.remote() for _ in range(wanted[shape] - len(tasks))]


def _shape(demand: Demand, nodes: list[Node], cluster: dict[str, Any]) -> _Shape:
    """It names the model only on a mixed cluster, since not every autoscaler knows its nodes'."""
    if not (device := demand.device):
        return _Shape(1, 0)
    if device.kind == "cpu":
        return _Shape(device.units, 0)
    models = {id_: name for id_, own in cluster.items() for name in own if name.startswith(_MODEL)}
    fitting = (models.get(node.id) for node in nodes if node.count(device))
    return _Shape(0, 1, next(fitting, None) if len(set(models.values())) > 1 else None)
