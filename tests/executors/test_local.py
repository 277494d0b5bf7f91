import asyncio
import functools
import os
import pickle
import time

import pytest

from orchestrator.engine.jobs import CPU_LOCK, Job
from orchestrator.executors import local
from orchestrator.executors.local import LocalExecutor
from orchestrator.util import caches
from tests.support import is_alive


def hang(path):
    path.write_text(str(os.getpid()))
    time.sleep(3600)


@pytest.mark.parametrize("lock", [None, CPU_LOCK])
def test_abandoned_jobs_end_or_never_start(tmp_path, lock):
    executor = LocalExecutor(1, False, {}, ())
    worker = executor.worker(executor.nodes[0], "cpu", 0)

    async def follow(name):
        work = pickle.dumps(functools.partial(hang, tmp_path / name))
        async for _ in worker.stream(Job("measure", work, 3600, {}), lock):
            pass

    async def leave_once_one_runs():
        tasks = [asyncio.create_task(follow(name)) for name in "abc"]
        while not any(path.read_text() for path in tmp_path.iterdir()):
            await asyncio.sleep(0.02)
        for task in tasks:
            task.cancel()

    asyncio.run(leave_once_one_runs())
    executor.release()
    (started,) = tmp_path.iterdir()
    assert not is_alive(int(started.read_text()))


@pytest.mark.parametrize("folder", ["kernels", "backends"])
def test_an_edit_of_the_package_ends_the_warm_workers(tmp_path, monkeypatch, folder):
    """They would go on running the code that they have imported."""
    (tmp_path / folder).mkdir()
    monkeypatch.setattr(local, "PACKAGE", tmp_path)
    monkeypatch.setattr(local, "_pool", local._Pool())

    def supervisor(text):
        (tmp_path / folder / "helper.py").write_text(text)
        caches.forget()
        executor = LocalExecutor(1, False, {}, ())
        return executor.worker(executor.nodes[0], "build", 0)._supervisor

    first = supervisor("LANES = 8")
    assert supervisor("LANES = 8") is first
    assert supervisor("LANES = 4") is not first
