"""Copies into shared memory that run ahead of the arithmetic, through a ring of stages.

Where all threads both copy and multiply, they count groups of copies: `copy_async`,
`commit_copies` and `await_copies`. Where warps have roles, a `Pipeline` passes the stages on.
"""

from orchestrator.kernels.common.cuda import ThreadBlock, ptx, sync_block, sync_cluster
from orchestrator.kernels.common.ir import (
    Condition,
    Int,
    T,
    Value,
    Variable,
    apply,
    constant,
    emit,
    let,
    select,
    when,
)
from orchestrator.kernels.common.shared_memory import Region

# Policies for L2, as PTX's createpolicy makes them on Hopper.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def copy_async(target: Value, source: Value, exists: Condition = True) -> None:
    """Start to copy one piece. Where it doesn't exist, zeros are written and nothing is read."""
    size = select(exists, constant(16, "uint32"), 0)
    ptx("cp.async.cg.shared.global", target, source, 16, size)


def copy_word_async(target: Value, source: Value) -> None:
    ptx("cp.async.ca.shared.global", target, source, 4)


def commit_copies() -> None:
    ptx("cp.async.commit_group")


def await_copies(pending: int) -> None:
    """Until only so many groups are unfinished, in all threads of the block."""
    ptx("cp.async.wait_group", pending)
    sync_block()


def fence_async_proxy() -> None:
    """Without this, wgmma and TMA may not see what threads have written to shared memory."""
    ptx("fence.proxy.async.shared::cta")


def prefetch(address: Value) -> None:
    """Its line, into L2."""
    ptx("prefetch.global.L2", address)


def initialized(threads: ThreadBlock) -> None:
    """All threads call this once they have made their pipelines."""
    if threads.cluster > 1:
        sync_cluster()
    else:
        sync_block()


class Pipeline:
    """Stages that a producer fills and consumer warps empty. Each thread keeps its own place.

    A stage has two mbarriers. `full` opens after so many `arrivals` and all expected bytes. `empty`
    opens once all consumer warps have released the stage, in all thread blocks of the cluster.
    """

    @staticmethod
    def size(stages: int) -> int:
        return 2 * stages

    def __init__(
        self, threads: ThreadBlock, barriers: Region, stages: int, arrivals: int, warps: int
    ) -> None:
        self._threads, self._barriers, self._stages = threads, barriers, stages
        self._words = barriers.memory.view("int32", 4 * len(barriers.memory))
        thread, releases = threads.thread, warps * threads.cluster
        with when(thread < stages):
            ptx("mbarrier.init.shared.b64", self._full(thread), constant(arrivals, "uint32"))
            ptx("mbarrier.init.shared.b64", self._empty(thread), constant(releases, "uint32"))
            ptx("fence.mbarrier_init.release.cluster")
        self.phase = Variable("int32", 0)
        self.stage = Variable("int32", 0)
        self.previous = Variable("int32")

    @property
    def full(self) -> Value:
        """The barrier to which this stage's copies report."""
        return self._full(self.stage)

    def advance(self) -> None:
        self.previous.set(self.stage)
        self.stage.set(self.stage + 1)
        with when(self.stage == self._stages):
            self.stage.set(0)
            self.phase.set(self.phase ^ 1)

    def await_empty(self) -> None:
        emit(T.cuda.mbarrier_wait, self._empty(self.stage), self.phase ^ 1)

    def expect(self, pieces: Int) -> None:
        """Arrive, and announce so many pieces of bulk copies."""
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.full, let(pieces * 16).to("uint32"))

    def copy_bulk(self, target: Value, source: Value, pieces: Value) -> None:
        instruction = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        ptx(instruction, target, source, (pieces * 16).to("uint32"), self.full)

    def arrive_after_copies(self) -> None:
        """Arrive once this thread's `copy_async` have landed."""
        ptx("cp.async.mbarrier.arrive.noinc.shared.b64", self.full)

    def hold_for_copies(self) -> None:
        """The stage also waits for this thread's `copy_async`. That is none of the `arrivals`."""
        ptx("cp.async.mbarrier.arrive.shared.b64", self.full)

    def write_note(self, word: int, value: Value) -> None:
        """A stage has four words, in which the producer can tell the consumers what it holds."""
        self._words[self._note(word)] = value

    def note(self, word: Int) -> Value:
        return self._words[self._note(word)]

    def await_full(self) -> None:
        emit(T.cuda.mbarrier_wait, self.full, self.phase)

    def release(self, stage: Value) -> None:
        """All threads of a consumer warp call this."""
        lane, cluster = self._threads.thread % 32, self._threads.cluster
        if cluster == 1:
            with when(lane == 0):
                ptx("mbarrier.arrive.shared.b64", self._empty(stage), constant(1, "uint32"))
            return
        with when(lane < cluster):
            remote = Variable("uint32")
            own = apply(T.cuda.cvta_generic_to_shared, self._empty(stage))
            ptx("mapa.shared::cluster.u32", remote, own, lane.to("uint32"))
            ptx("mbarrier.arrive.shared::cluster.b64", remote)

    def close(self) -> None:
        """All threads call this last, so that none ends while another block may still signal it."""
        if self._threads.cluster > 1:
            sync_cluster()

    def _full(self, stage: Value) -> Value:
        return self._barriers.address(stage * 2)

    def _empty(self, stage: Value) -> Value:
        return self._barriers.address(stage * 2 + 1)

    def _note(self, word: Int) -> Int:
        return self._barriers.start * 4 + 2 + self.stage * 8 + word // 2 * 4 + word % 2
