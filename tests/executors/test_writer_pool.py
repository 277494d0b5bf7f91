import os
import signal
from functools import partial

from orchestrator.executors.writer_pool import WriterPool


def die_unless_in(pid):
    if os.getpid() != pid:
        os.kill(os.getpid(), signal.SIGSEGV)
    return "done here"


def test_work_runs_beside_the_driver_which_takes_over_from_a_writer_that_dies():
    warnings = []
    with WriterPool(1, warnings.append) as pool:
        assert pool.submit(os.getpid).result() != os.getpid()
        assert pool.run(partial(die_unless_in, os.getpid())) == "done here"
        assert pool.run(os.getpid) != os.getpid()
    assert ["Segmentation fault" in warning for warning in warnings] == [True]
