"""The shared memory of Hopper's attention, and the pipelines between its producer and consumers.

A thread block stays, and takes task after task. Its last warpgroup is the producer, and each of the
others is a consumer with 64 of a job's rows. Three pipelines pass on the tasks, the jobs' own
operands, and the tiles of the two matrices that they visit.
"""

from collections.abc import Iterator

from orchestrator.kernels.attention.arguments import Arguments
from orchestrator.kernels.attention.tvm_cuda_config import TASK_STAGES, Config
from orchestrator.kernels.attention.tvm_cuda_job import Task
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Int, Value, break_loop, let, serial, when
from orchestrator.kernels.common.pipeline import Pipeline, fence_async_proxy, initialized
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile, shared_memory


class Stages:
    """Making it launches the kernel."""

    def __init__(self, c: Config, a: Arguments) -> None:
        self.c, self.a = c, a
        self.threads = threads = cuda.launch(a.grid, 128 * (c.consumers + 1), c.min_blocks)
        self._own, self._tiles, rest = shared_memory(threads, *c.shared_sizes)
        self.role, pipelines = cuda.warpgroup(threads), []
        for stages, arrivals in ((TASK_STAGES, 1), (c.own_stages, 4), (c.tiles, 4)):
            pipelines.append(Pipeline(threads, rest, stages, arrivals, warps=4 * c.consumers))
            rest += Pipeline.size(stages)
        (self.tasks, self.own, self.ring), self._statistics = pipelines, rest
        initialized(threads)

    def own_tile(self, which: int, consumer: Int = 0) -> SwizzledTile:
        """One of the job's own operands, from a consumer's rows on. Results leave through it."""
        start = (self.own.stage * self.c.owned + which) * self.c.rows_size + consumer * (64 * 8)
        return SwizzledTile((self._own + start).computed(), self.c.tile_rows)

    def tile(self, stage: Value) -> SwizzledTile:
        return SwizzledTile(self._tiles + stage * self.c.tile_size, self.c.tile_cols)

    def statistics(self, stage: Value) -> Region:
        """In the backward pass by key, Q's tile has its log-sum-exps, and dO's its deltas."""
        return self._statistics + stage * (self.c.tile_cols // 4)

    def noted_task(self) -> Task:
        """Its job is -1 if there are no more."""
        return Task(*(cuda.from_lane(self.tasks.note(word), 0) for word in range(3)))

    def each_task(self) -> Iterator[Task]:
        """The consumers' loop."""
        if self.c.moves_registers:
            cuda.set_registers(self.c.consumer_registers, more=True)
        for _ in serial(self.a.blocks + 1, rolled=True):
            self.tasks.await_full()
            task = self.noted_task()
            with when(task.job < 0):
                break_loop()
            self.tasks.release(self.tasks.stage)
            self.tasks.advance()
            yield task
            cuda.sync_warp()
            self.own.release(self.own.stage)
            self.own.advance()

    def await_own(self) -> None:
        self.own.await_full()
        fence_async_proxy()

    def take(self) -> Value:
        """The ring's next stage, once it is full."""
        self.ring.await_full()
        if not self.c.uses_tma:
            fence_async_proxy()
        stage = let(self.ring.stage)
        self.ring.advance()
        return stage
