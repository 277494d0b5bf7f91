import os
import signal
from functools import partial

import pytest

from orchestrator.executors.writer_pool import LongList, WriterPool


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


@pytest.mark.parametrize("count", [0, 1, 1000, 2001])
def test_a_long_list_reaches_a_writer_whole(count):
    rows = [{"point": point} for point in range(count)]
    with WriterPool(1, pytest.fail) as pool:
        assert pool.run(partial(list, LongList(rows))) == rows
